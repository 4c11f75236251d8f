"""Narrow weights and FP8 pages across the hand-off and through a failover."""

import os
import random
import signal

import pytest

from tests.e2e.calls import LLAMA_8B_SHAPE, body, exact, generate, stream, total
from tests.models.tiny import tiny_model
from tests.running import running_cluster

FLAGS = ["--kv-cache-dtype=fp8", "--deterministic", "--kv-tokens=8192", "--max-running-requests=16"]
WIDE_LAYERS = ["--load-format=dummy", '--json-model-override-args={"num_hidden_layers": 2}']


@pytest.mark.parametrize("quantization", ["fp8", "int4"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_reply_is_the_same_after_a_hand_off_and_a_kill(device, quantization, tmp_path):
    tiny_model("qwen2", tmp_path, intermediate_size=128)
    model = [tmp_path] if device == "cpu" else [LLAMA_8B_SHAPE, *WIDE_LAYERS]
    flags = [*FLAGS, f"--quantization={quantization}", "--transport=tcp", "--decode=2", "--no-restart"]
    new_tokens = 300 if device == "cpu" else 2000
    call = body(random.Random(0).choices(range(256), k=700), new_tokens, seed=1, temperature=0.9)
    with running_cluster(*model, *flags) as cluster:
        whole = generate(cluster, call)
        assert total(cluster, "decode", "kv_tokens_received") == 700
        events = stream(cluster, call | {"cache_salt": "anew"})
        next(events)
        [busy] = cluster.wait_until(lambda: [node for node in cluster.nodes("decode") if node["running"]])
        os.kill(busy["pid"], signal.SIGKILL)
        *_, last = events
        assert exact(last) == exact(whole)
        assert total(cluster, "prefill", "prompt_tokens_computed") > 1400  # it took up the history again

"""`--deterministic`: one answer, bit for bit, however the work was split."""

import random

import pytest

from tests.e2e.calls import LLAMA_8B_SHAPE, SMOLLM, body, exact, generate, generate_all, stream, total
from tests.running import running_cluster

SAMPLING = {"temperature": 0.9, "top_p": 0.95, "top_k": 50, "frequency_penalty": 0.3, "repetition_penalty": 1.1}
# Real models' widths, so that the real tiles and splits are at work. More layers would repeat the same kernels.
TWO_LAYERS = ["--load-format=dummy", '--json-model-override-args={"num_hidden_layers": 2}']
NARROW_LAYERS = [SMOLLM, *TWO_LAYERS]
WIDE_LAYERS = [LLAMA_8B_SHAPE, *TWO_LAYERS]


@pytest.mark.parametrize(
    ("model", "lengths", "new_tokens"),
    [(NARROW_LAYERS, [7, 16, 21, 70], 80), pytest.param(WIDE_LAYERS, [7, 500, 512, 1400], 700, marks=pytest.mark.gpu)],
)
def test_batch_chunks_cache_retraction_and_hand_off_change_no_bit(model, lengths, new_tokens):
    common = [*model, "--deterministic", "--max-running-requests=16"]
    rng = random.Random(0)
    requests = [body(rng.choices(range(20_000), k=n), new_tokens, seed=n, **SAMPLING) for n in lengths]
    with running_cluster(*common, "--prefill=0", "--kv-tokens=8192") as single:
        alone = [exact(generate(single, request)) for request in requests]

    pool_tokens = sum(lengths) + new_tokens * 2
    with running_cluster(*common, "--chunked-prefill-size=13", f"--kv-tokens={pool_tokens}") as split:
        # Slow prompts can stagger the requests so that they fit. Once cached, they start together and cannot.
        for _ in range(5):
            assert list(map(exact, generate_all(split, requests))) == alone
            if total(split, "decode", "retractions"):
                break
        assert total(split, "decode", "retractions") > 0 and total(split, "decode", "kv_tokens_received") > 0
        again = generate(split, requests[-1])
        assert exact(again) == alone[-1] and again["meta_info"]["cached_tokens"] > 0


@pytest.mark.parametrize(
    ("model", "length", "target_ms"),
    [(NARROW_LAYERS, 60, 1), pytest.param(WIDE_LAYERS, 6000, 2, marks=pytest.mark.gpu)],
)
def test_chunks_sized_for_an_itl_target_change_no_bit(model, length, target_ms):
    request = body(random.Random(0).choices(range(20_000), k=length), 4, seed=1, **SAMPLING)
    flags = ["--deterministic", "--prefill=0", "--kv-tokens=16384", f"--itl-target={target_ms}"]
    with running_cluster(*model, *flags) as cluster:
        alone = generate(cluster, request)  # with no stream to protect, in one chunk
        running = stream(cluster, body([1, 2, 3], 8000))
        next(running)
        paced = generate(cluster, request | {"cache_salt": "again"})
        running.close()
        assert exact(paced) == exact(alone) and paced["meta_info"]["cached_tokens"] == 0

"""Every feature at once, through the deaths of the prefill node, the decode node and the router in turn."""

import copy
import json
import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e.calls import body, http, idle_nodes, post, stream
from tests.models.tiny import tiny_model
from tests.router.text_models import byte_level_backend, write_model
from tests.running import running_cluster, wait_until

PROCESSORS = """
import time

def alternate(logits, prompt, output, params):
    logits[len(output) % params["period"] :: params["period"]] -= 50
    return logits

def spell(logits, prompt, output, params):
    if (token := params.get(str(len(output)))) is not None:
        logits[token] += 1000
    return logits

def brake(logits, prompt, output, params):
    time.sleep(0.05)
    return logits
"""
BACKEND = byte_level_backend()
# The first token that `write_model` adds. The closing marker is plain text.
THINK = BACKEND.get_vocab_size()
LONG = {"max_tokens": 300, "seed": 5, "temperature": 0.9}
ENDLESS = LONG | {"ignore_eos": True}
MESSAGES = [{"role": "user", "content": "the cat sat"}]
PROMPT = random.Random(0).choices(range(256), k=120)
ROW = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "green"]}, "ok": {"type": "boolean"}},
    "required": ["colour", "ok"],
    "additionalProperties": False,
}
ROWS = {"type": "object", "properties": {"rows": {"type": "array", "items": ROW, "minItems": 20}}, "required": ["rows"]}
READOUTS = {
    "logprob_start_len": 3,
    "top_logprobs_num": 2,
    "token_ids_logprob": [9],
    "return_entropy": True,
    "return_hidden_states": True,
}
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
FORM = {"response_format": {"type": "json_schema", "json_schema": {"name": "rows", "schema": ROWS}}}
TOOLS = {"tools": [{"type": "function", "function": {"name": "paint", "parameters": ROWS}}], "tool_choice": "required"}


def chat(reasoning_tokens=0):
    asked = LONG | {"messages": MESSAGES, "max_tokens": 600}
    if not reasoning_tokens:
        return asked | {"logit_bias": {THINK: -100}}
    script = [THINK, *map(BACKEND.token_to_id, "z" * reasoning_tokens + "</think>")]
    return asked | {"custom_logit_processor": "spell", "custom_params": dict(enumerate(script))}


STREAMS = {
    "choices": (COMPLETIONS, ENDLESS | {"prompt": [PROMPT, PROMPT[:40]], "n": 3, "logit_bias": {"70": 4}}),
    "echo": (COMPLETIONS, LONG | {"prompt": PROMPT, "echo": True, "logprobs": 2, "min_tokens": 299, "stop": "a"}),
    "regex": (COMPLETIONS, LONG | {"prompt": "a", "max_tokens": 600, "regex": "([a-z]{8}-forced-){99}"}),
    "processor": (
        COMPLETIONS,
        ENDLESS | {"prompt": "a", "custom_logit_processor": "alternate", "custom_params": {"period": 3}},
    ),
    "schema": (CHAT, chat() | FORM),
    "tools": (CHAT, chat() | TOOLS),
    # The kills find one inside its reasoning, and the other past it.
    "thinking": (CHAT, chat(reasoning_tokens=200) | FORM),
    "thought": (CHAT, chat(reasoning_tokens=1) | TOOLS),
    "responses": ("/v1/responses", {"input": "the cat", "max_output_tokens": 300, "seed": 5, "ignore_eos": True}),
    "readouts": ("/generate", body(PROMPT, 200, seed=5, temperature=0.9) | READOUTS),
    "embeds": (
        "/generate",
        {
            "input_embeds": [[random.Random(row).gauss(0, 0.3)] * 32 + [0.1] * 32 for row in range(30)],
            "sampling_params": {"max_new_tokens": 300, "seed": 5, "ignore_eos": True},
        },
    ),
}
SCORE = {"query": PROMPT, "items": [[1], [2, 3]], "label_token_ids": [4, 5]}


def retell(path, chunks):
    """What a client keeps of a stream, however it was cut into chunks."""
    if path == "/generate":
        passing = ("id", "e2e_latency", "cached_tokens")
        return chunks[-1]["output_ids"], {k: v for k, v in chunks[-1]["meta_info"].items() if k not in passing}
    if path == "/v1/responses":
        return "".join(chunk.get("delta", "") for chunk in chunks), chunks[-1]["type"]
    told = {}
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        delta, own = choice.get("delta", {}), told.setdefault(choice["index"], [])
        told.setdefault("reasoning", []).extend(delta.get("reasoning_content") or "")
        own += choice.get("text") or delta.get("content") or ""
        for call in delta.get("tool_calls") or ():
            own += (call["function"].get("name") or "") + call["function"].get("arguments", "")
        told.setdefault(f"logprobs {choice['index']}", []).extend((choice["logprobs"] or {}).get("token_logprobs", ()))
        own += choice["finish_reason"] or ""
    return told


class Run:
    def __init__(self, cluster, salt):
        self.chunks = {name: [] for name in STREAMS}
        threads = ThreadPoolExecutor(len(STREAMS))
        self.futures = {name: threads.submit(self._read, cluster, name, salt) for name in STREAMS}
        threads.shutdown(wait=False)

    def wait_until_all_advance(self):
        before = {name: len(chunks) for name, chunks in self.chunks.items()}
        wait_until(
            lambda: all(len(self.chunks[name]) > before[name] + 3 or self.futures[name].done() for name in STREAMS)
        )
        assert not [(name, future.result()) for name, future in self.futures.items() if future.done()]

    def answers(self):
        return {name: future.result() for name, future in self.futures.items()}

    def _read(self, cluster, name, salt):
        path, payload = STREAMS[name]
        with http.stream("POST", cluster.url + path, json=payload | {"stream": True, "cache_salt": salt}) as reply:
            assert reply.status_code == 200, reply.read()
            for line in reply.iter_lines():
                if line.startswith("data: {"):
                    self.chunks[name].append(json.loads(line.removeprefix("data: ")))
                    assert "error" not in self.chunks[name][-1], line
        return retell(path, self.chunks[name])


@pytest.fixture
def cluster(tmp_path):
    write_model("qwen2", tmp_path, copy.deepcopy(BACKEND))
    tiny_model("qwen2", tmp_path, vocab_size=320, eos_token_id=BACKEND.token_to_id("</s>"))
    (tmp_path / "steering.py").write_text(PROCESSORS)
    flags = [
        "--deterministic",
        "--chunked-prefill-size=48",
        "--kv-tokens=16384",
        "--device=cpu",
        "--reasoning-parser=qwen3",
    ]
    processors = "--logit-processors=alternate=steering:alternate,spell=steering:spell,brake=steering:brake"
    with running_cluster(tmp_path, *flags, processors, env={"PYTHONPATH": str(tmp_path)}) as cluster:
        yield cluster


def test_no_feature_notices_a_killed_node_or_router(cluster):
    right = Run(cluster, "calm").answers()
    assert "".join(right["regex"][0]).count("-forced-") > 10 and "".join(right["tools"][0]).startswith('paint{"rows"')
    for name, length, answer in (("thinking", 200, '{"rows"'), ("thought", 1, 'paint{"rows"')):
        assert right[name]["reasoning"] == ["z"] * length
        assert "".join("".join(right[name][0]).split()).startswith(answer)

    # This stream slows every step, so that each kill finds all the others under way.
    brake = stream(cluster, body([1], 1500) | {"custom_logit_processor": "brake"})
    next(brake)
    [prefill] = cluster.nodes("prefill")
    os.killpg(prefill["pid"], signal.SIGSTOP)  # so that it dies with every prompt still to compute
    with ThreadPoolExecutor(1) as thread:
        scores = thread.submit(post, cluster, "/v1/score", SCORE)
        run = Run(cluster, "stormy")
        cluster.wait_until(lambda: cluster.nodes("decode")[0]["running"] > len(STREAMS))
        os.killpg(prefill["pid"], signal.SIGKILL)
        run.wait_until_all_advance()
        os.kill(cluster.nodes("decode")[0]["pid"], signal.SIGKILL)
    run.wait_until_all_advance()
    os.kill(cluster.cluster()["routers"][0]["pid"], signal.SIGKILL)
    brake.close()
    assert run.answers() == right
    assert scores.result().json()["scores"] == post(cluster, "/v1/score", SCORE).json()["scores"]
    idle_nodes(cluster)

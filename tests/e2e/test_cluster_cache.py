"""One cache across real nodes: a conversation's pages are computed once and sent once, through a drain too."""

import json
import os
import random
import signal
from collections import Counter

import pytest

from tests.e2e.calls import body, generate, idle_nodes, post, stream
from tests.e2e.test_failover import router_metric
from tests.models.tiny import tiny_model
from tests.router.text_models import write_model
from tests.running import running_cluster

PAGE, REPLY_TOKENS = 16, 40
# Each of these is one token wherever it stands, so a reply comes back as the tokens that were generated.
DIGITS = "345789"
TEMPLATE = "{% for message in messages %}{{ message.role }}:{{ message.content }};{% endfor %}assistant:"
# The long ones cross the hand-off, and the prefill node must then fetch what only the decode node has.
TURN_TOKENS = (600, 20, 7, 33, 700, 12, 5, 40, 800, 9)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = write_model("qwen2", tmp_path_factory.mktemp("chat"), chat_template=TEMPLATE)
    tiny_model("qwen2", folder, max_position_embeddings=4096)
    flags = ["--decode=2", "--local-prefill=auto", "--deterministic", "--device=cpu", "--kv-tokens=16384"]
    # A model this small computes a page about as fast as it could fetch one.
    with running_cluster(folder, *flags, "--kv-prefetch=always", "--no-restart") as cluster:
        vocab = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
        cluster.only_digits = {vocab[digit]: 100 for digit in DIGITS}
        yield cluster


class Counters:
    """Of each node, since the last look."""

    def __init__(self, cluster):
        self._cluster, self._before = cluster, {}
        self.since()

    def since(self):
        computed, received = Counter(), Counter()
        for node in idle_nodes(self._cluster):
            before, self._before[node["id"]] = self._before.get(node["id"], node), node
            computed[node["id"]] = node["prompt_tokens_computed"] - before["prompt_tokens_computed"]
            received[node["id"]] = node["kv_tokens_received"] - before["kv_tokens_received"]
        return +computed, +received

    def once(self, is_complete):
        """/cluster lags a little, so this adds up until the counts are whole."""
        computed, received = Counter(), Counter()

        def add():
            for total, more in zip((computed, received), self.since(), strict=True):
                total.update(more)
            return is_complete(computed, received)

        self._cluster.wait_until(add, 30)
        return computed, received


def chat(cluster, messages, salt):
    sampling = {"seed": 1, "temperature": 1, "logit_bias": cluster.only_digits, "logprobs": True}
    payload = {"model": cluster.model, "messages": messages, "max_tokens": REPLY_TOKENS, "cache_salt": salt}
    reply = post(cluster, "/v1/chat/completions", payload | sampling).raise_for_status().json()
    return (
        reply["choices"][0],
        reply["usage"]["prompt_tokens"],
        reply["usage"]["prompt_tokens_details"]["cached_tokens"],
    )


def test_ten_turns_compute_only_their_new_text_and_send_no_page_twice(cluster):
    counters, rng, messages, history, uncached = Counters(cluster), random.Random(0), [], 0, 0
    for length in TURN_TOKENS:
        messages.append({"role": "user", "content": "".join(rng.choices(DIGITS, k=length))})
        choice, prompt_tokens, cached_tokens = chat(cluster, messages, "first")
        assert history - PAGE <= cached_tokens <= history
        messages.append({"role": "assistant", "content": choice["message"]["content"]})
        history, uncached = prompt_tokens + REPLY_TOKENS, uncached + prompt_tokens - cached_tokens
    computed, received = counters.once(lambda computed, _: computed.total() >= uncached)
    new_text = history - len(TURN_TOKENS) * REPLY_TOKENS
    assert new_text <= computed.total() <= new_text + PAGE * len(TURN_TOKENS)
    # Only a hand-off's last, partial page can travel again, once it is full.
    assert sum(TURN_TOKENS[::4]) < received.total() <= history + PAGE * len(TURN_TOKENS)
    assert sorted(name.split("-")[0] for name in received) == ["decode", "prefill"]
    assert router_metric(cluster, "baton_router_local_prefills_total") == 0

    assert chat(cluster, messages[:-1], "second") == (choice, prompt_tokens, 0)
    computed, _ = counters.once(lambda computed, _: computed.total() >= prompt_tokens)
    assert computed.total() == prompt_tokens


def test_a_short_prompt_is_computed_in_place_while_a_long_one_has_the_prefill_node(cluster):
    # Behind so long a queue, no noise in the nodes' measured costs can favour the hand-off.
    rng, metric = random.Random(2), "baton_router_chosen_local_prefills_total"
    counters, chosen = Counters(cluster), router_metric(cluster, metric)
    generate(cluster, body([rng.choices(range(256), k=length) for length in (4000, 8)], 2))
    computed, _ = counters.once(lambda computed, _: computed.total() >= 4008)
    assert {name.split("-")[0]: tokens for name, tokens in computed.items()} == {"prefill": 4000, "decode": 8}
    assert router_metric(cluster, metric) == chosen + 1


def test_a_drain_sends_the_pages_along_and_the_answer_stays(cluster):
    counters, prompt = Counters(cluster), random.Random(1).choices(range(256), k=600)
    payload = body(prompt, 700, temperature=1, seed=1) | {"return_logprob": False}
    right = generate(cluster, payload)
    _, [home] = counters.once(lambda computed, received: computed.total() >= 600 and received)
    [pid] = [node["pid"] for node in cluster.nodes() if node["id"] == home]
    is_draining = False
    for reply in stream(cluster, payload):
        if len(reply["output_ids"]) > 40 and not is_draining:
            os.kill(pid, signal.SIGTERM)
            is_draining = True
    assert reply["output_ids"] == right["output_ids"]
    cluster.wait_until(lambda: len(cluster.nodes("decode")) == 1)
    computed, received = counters.once(lambda _, received: received)
    assert received.total() >= 640 and computed.total() <= PAGE


def test_a_new_router_knows_the_caches_and_a_killed_holder_fails_nothing(cluster):
    def turn(new_tokens):
        history.extend(rng.choices(range(256), k=new_tokens))
        reply = generate(cluster, body(history, 100) | {"return_logprob": False})
        history.extend(reply["output_ids"])
        return reply["meta_info"]["cached_tokens"]

    rng, history = random.Random(2), []
    turn(600)
    [old] = cluster.cluster()["routers"]
    os.kill(old["pid"], signal.SIGKILL)
    cluster.start_part("router")
    cluster.wait_until(lambda: [each["id"] == old["id"] for each in cluster.cluster()["routers"]] == [False])
    cluster.wait_until(lambda: router_metric(cluster, "baton_router_index_pages") > 0)
    # Only the decode node has the reply's pages.
    assert turn(700) >= 700 - PAGE

    [prefill] = cluster.nodes("prefill")
    os.kill(prefill["pid"], signal.SIGKILL)
    assert turn(800) >= 1500 - PAGE

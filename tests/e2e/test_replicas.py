"""`--dp-size`: a request runs on the replica that it names, and outlives it.

Prompts run on two ranks and replies on one, and --deterministic gives the bits of a single rank in this process.
"""

import os
import random
import signal

import openai
import pytest

from baton.client.sync import Baton
from baton.cluster.errors import RequestError
from tests.e2e.calls import body, exact, generate, http, idle_nodes, post, stream
from tests.e2e.test_failover import router_metric
from tests.models import drive
from tests.models.tiny import tiny_model
from tests.router.text_models import write_model
from tests.running import running_cluster

FLAGS = ["--device=cpu", "--dp-size=2", "--prefill-tp-size=2", "--deterministic", "--kv-tokens=2048", "--no-restart"]
PROMPT_TOKENS = 64
FIRST, SECOND = {("prefill", 0), ("decode", 0)}, {("prefill", 1), ("decode", 1)}


def test_a_request_runs_on_its_replica_by_every_door_and_outlives_it(tmp_path):
    tiny_model("qwen2", write_model("qwen2", tmp_path), vocab_size=2048)  # with room for the chat template's tokens
    rng = random.Random(0)
    with (
        running_cluster(tmp_path, *FLAGS) as cluster,
        openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="none", max_retries=0) as client,
        Baton(cluster.grpc_address) as baton,
    ):
        places = {load["id"]: (load["role"], load["dp_rank"]) for load in http.get(f"{cluster.url}/get_load").json()}
        assert sorted(places.values()) == sorted(FIRST | SECOND)

        def work():
            nodes = idle_nodes(cluster)
            return {places[node["id"]]: node["prompt_tokens_computed"] + node["kv_tokens_received"] for node in nodes}

        def runs_on(expected, call):
            before = work()
            call(rng.choices(range(256), k=PROMPT_TOKENS))
            cluster.wait_until(lambda: {place for place, now in work().items() if now > before[place]} == expected, 20)

        def named(rank):
            return {"data_parallel_rank": rank}

        def chat(prompt):
            messages = [{"role": "user", "content": str(prompt[:9])}]
            client.chat.completions.create(model=cluster.model, messages=messages, max_tokens=4, extra_body=named(1))

        def completion(prompt):
            extra = named(1) | {"ignore_eos": True}
            client.completions.create(model=cluster.model, prompt=prompt, n=2, max_tokens=4, extra_body=extra)

        def batch(prompt):
            generate(cluster, body([prompt, prompt[::-1]], 4) | named([0, 0]))

        runs_on(FIRST, batch)
        runs_on(SECOND, completion)
        runs_on(SECOND, chat)
        runs_on(FIRST, lambda prompt: baton.generate(prompt, max_new_tokens=4, ignore_eos=True, **named(0)))
        scored = {"items": [[5]], "label_token_ids": [1, 2]} | named(1)
        runs_on(
            {("prefill", 1)}, lambda query: post(cluster, "/v1/score", scored | {"query": query}).raise_for_status()
        )

        for rank in (2, -1, "one"):
            refused = post(cluster, "/generate", body([1], 2) | named(rank))
            assert (refused.status_code, refused.json()["error"]["param"]) == (400, "data_parallel_rank")
        with pytest.raises(RequestError, match="the ranks that exist are 0, 1"):
            baton.generate([1], **named(2))

        prompt, nodes = rng.choices(range(256), k=PROMPT_TOKENS), cluster.nodes()
        (alone,) = drive.generate(drive.load(tmp_path, deterministic=True), [prompt], 400)
        events = stream(cluster, body(prompt, 400) | named(1))
        next(event for event in events if len(event["output_ids"]) > 3)
        for node in nodes:
            if places[node["id"]] in SECOND:
                os.kill(node["pid"], signal.SIGKILL)
        assert exact(list(events)[-1]) == (tuple(alone.tokens), tuple(each.logprob for each in alone.samples))
        assert router_metric(cluster, "baton_router_failovers_total") >= 1
        cluster.wait_until(lambda: len(cluster.nodes()) == 2)
        runs_on(FIRST, completion)

"""The router's own gRPC API, with no gateway or client of ours in between."""

import os
import signal
from collections import defaultdict
from contextlib import contextmanager

import grpc
import pytest

from baton.proto import inference_pb2 as pb
from baton.proto.inference_pb2_grpc import InferenceStub
from tests.e2e.calls import ADMIN_KEY, total
from tests.running import running_cluster

PROMPT = [(7 * index) % 250 for index in range(161)]


@contextmanager
def router_of(cluster):
    with grpc.insecure_channel(cluster.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
        yield InferenceStub(channel)


def ask(tokens, new_tokens, n=1, **fields):
    params = {"max_new_tokens": new_tokens, "n": n, "seed": 3, "temperature": 1, "ignore_eos": True}
    return pb.GenerateRequest(input_ids={"ids": tokens}, sampling_params=params, **fields)


def replies(events):
    tokens = defaultdict(list)
    for event in events:
        tokens[event.choice] += event.token_ids
    return [tokens[index] for index in sorted(tokens)]


def refusal(call):
    with pytest.raises(grpc.RpcError) as caught:
        list(call())
    return caught.value.code(), pb.Error.FromString(dict(caught.value.trailing_metadata())["baton-error-bin"])


def test_choices_differ_and_cost_one_prefill_and_one_transfer(tiny_cluster):
    def work():
        computed = total(tiny_cluster, "prefill", "prompt_tokens_computed")
        return computed, total(tiny_cluster, "decode", "kv_tokens_received")

    with router_of(tiny_cluster) as router:
        before = work()
        asked = ask(PROMPT, 12, n=5, cache_salt="choices", return_logprob=True, logprob_start_len=1)
        events = list(router.Generate(asked))
        tiny_cluster.wait_until(lambda: work() == tuple(count + len(PROMPT) for count in before), 10)
        reports = [event.prompt for event in events if event.HasField("prompt")]
        assert len(reports[0].logprobs) == len(PROMPT) - 1 and reports == reports[:1] * 5
        assert len(set(map(tuple, replies(events)))) == 5
        assert replies(router.Generate(ask(PROMPT, 12))) == replies(events)[:1]


def test_a_flush_needs_the_admin_key_and_empties_every_cache(tiny_cluster):
    with router_of(tiny_cluster) as router:
        cached = [list(router.Generate(ask(PROMPT, 2, cache_salt="flush")))[-1].cached_tokens for _ in range(2)]
        assert refusal(lambda: router.FlushCache(pb.FlushCacheRequest()))[1].code == pb.ERROR_CODE_FORBIDDEN
        total(tiny_cluster, "prefill", "running")
        flushed = router.FlushCache(pb.FlushCacheRequest(), metadata=[("authorization", f"Bearer {ADMIN_KEY}")])
        cached.append(list(router.Generate(ask(PROMPT, 2, cache_salt="flush")))[-1].cached_tokens)
        assert cached == [0, 160, 0] and flushed.nodes == 2 and flushed.pages >= 20


def test_text_survives_tokenising_and_the_model_describes_itself(smol_cluster):
    with router_of(smol_cluster) as router:
        tokens = router.Tokenize(pb.TokenizeRequest(text="naïve 猫")).token_ids
        assert router.Detokenize(pb.DetokenizeRequest(token_ids=tokens)).text == "naïve 猫"
        assert refusal(lambda: router.Detokenize(pb.DetokenizeRequest(token_ids=[-1])))[1].param == "token_ids"
        assert refusal(lambda: router.Tokenize(pb.TokenizeRequest(model="x", text="a")))[0] == grpc.StatusCode.NOT_FOUND
        info = router.GetModelInfo(pb.GetModelInfoRequest())
        assert (info.model_type, info.hidden_size, info.vocab_size, info.is_generation) == ("llama", 576, 49152, True)


def test_a_cluster_without_a_decode_node_scores_and_a_session_outlives_the_node_that_joins(tiny_text_model):
    flags = ("--deterministic", "--kv-tokens=4096")
    with running_cluster(tiny_text_model, "--decode=0", *flags) as cluster, router_of(cluster) as router:
        score = pb.GenerateRequest(input_ids={"ids": PROMPT}, score={"label_token_ids": [1, 2], "apply_softmax": True})
        assert sum(list(router.Generate(score))[-1].result) == pytest.approx(1)
        status, error = refusal(lambda: router.Generate(ask(PROMPT, 2)))
        assert status == grpc.StatusCode.UNAVAILABLE and "no decode node" in error.message

        for _ in range(2):
            cluster.start_part("decode", *flags, "--threads=1")
        cluster.wait_until(lambda: [node["state"] for node in cluster.nodes("decode")] == ["ready"] * 2)
        session = {"id": router.OpenSession(pb.OpenSessionRequest()).session_id}
        [first] = replies(router.Generate(ask(PROMPT, 8, rid="first", session_params=session)))
        holder = cluster.wait_until(lambda: [node for node in cluster.nodes("decode") if node["kv_tokens_received"]])
        os.kill(holder[0]["pid"], signal.SIGKILL)
        second = ask([5, 6], 8, session_params=session | {"rid": "first"})
        assert replies(router.Generate(second)) == replies(router.Generate(ask([*PROMPT, *first, 5, 6], 8)))
        router.CloseSession(pb.CloseSessionRequest(session_id=session["id"]))
        assert refusal(lambda: router.Generate(second))[1].code == pb.ERROR_CODE_SESSION_NOT_FOUND

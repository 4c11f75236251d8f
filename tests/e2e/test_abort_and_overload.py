"""Aborts in every state, deadlines, priority and a full queue."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest

from baton.proto import inference_pb2 as pb
from baton.proto.inference_pb2_grpc import InferenceStub
from tests.e2e.calls import body, generate, http, idle_nodes, post, total
from tests.models.tiny import tiny_model
from tests.running import running_cluster

# Neither a prompt nor a reply of this length ends before a test does.
ENDLESS = 30_000
SLOTS = 2
QUEUE = 2


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    tiny_model("llama", folder := tmp_path_factory.mktemp("model"), max_position_embeddings=2 * ENDLESS)
    limits = [f"--max-running-requests={SLOTS}", f"--max-queued-requests={QUEUE}", "--chunked-prefill-size=1"]
    with running_cluster(folder, *limits, "--transport=tcp", "--device=cpu") as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def nothing_is_left(cluster):
    yield
    idle_nodes(cluster)


@pytest.fixture
def stub(cluster):
    with grpc.insecure_channel(cluster.grpc_address) as channel:
        yield InferenceStub(channel)


def endless(rid="", prompt_tokens=3):
    sampling = {"max_new_tokens": ENDLESS, "ignore_eos": True}
    return pb.GenerateRequest(
        rid=rid, input_ids={"ids": random.choices(range(512), k=prompt_tokens)}, sampling_params=sampling
    )


@contextmanager
def occupying(stub, count, prompt_tokens=3):
    calls = [stub.Generate(endless(prompt_tokens=prompt_tokens)) for _ in range(count)]
    assert all(next(call).HasField("accepted") for call in calls)
    yield
    for call in calls:
        call.cancel()


def count(cluster, role, field):
    return cluster.nodes(role)[0][field]


# For each state: the requests ahead, their prompts, the request's own prompt, and how to tell that it is there.
STATES = {
    "queued": (SLOTS, 3, 3, lambda cluster: count(cluster, "decode", "waiting") == 1),
    "reserved": (1, ENDLESS, 40, lambda cluster: count(cluster, "prefill", "waiting") == 1),
    "in prefill and transfer": (0, 0, ENDLESS, lambda cluster: count(cluster, "prefill", "running") == 1),
    "decoding": (0, 0, 3, lambda cluster: count(cluster, "decode", "kv_pages")["in_use"] > 2),
}


@pytest.mark.parametrize("how", ["abort", "disconnect"])
@pytest.mark.parametrize("state", STATES)
def test_a_request_is_freed_on_every_node_in_every_state(cluster, stub, state, how):
    ahead, their_prompt, prompt_tokens, is_there = STATES[state]
    payload = body(random.choices(range(512), k=prompt_tokens), ENDLESS) | {"rid": "mine", "stream": True}
    with occupying(stub, ahead, their_prompt):
        with http.stream("POST", f"{cluster.url}/generate", json=payload) as response:
            cluster.wait_until(lambda: is_there(cluster))
            twin = post(cluster, "/generate", body([1], 1) | {"rid": "mine"})
            assert twin.json()["error"]["code"] == "duplicate_request"
            if how == "abort":
                assert post(cluster, "/abort_request", {"rid": "mine"}).json() == {"aborted": 1}
                assert b'"finish_reason":{"type":"abort"}' in response.read()
        cluster.wait_until(lambda: not is_there(cluster) and count(cluster, "decode", "running") == ahead)


def test_admin_calls_are_off_without_an_admin_key(cluster, stub):
    assert post(cluster, "/abort_request", {"abort_all": True}).status_code == 403
    with pytest.raises(grpc.RpcError, match="admin calls are off"):
        stub.Abort(pb.AbortRequest(abort_all=True))


def test_past_the_queues_limit_the_answer_is_503_at_once(cluster, stub):
    with occupying(stub, SLOTS + QUEUE):
        refusal = post(cluster, "/generate", body([1], 5))
        assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
        with pytest.raises(grpc.RpcError) as error:
            next(stub.Generate(endless()))
        assert error.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    idle_nodes(cluster)
    assert len(generate(cluster, body([1], 5))["output_ids"]) == 5


def test_priority_preempts_a_running_request(cluster, stub):
    retractions = total(cluster, "decode", "retractions")
    with occupying(stub, SLOTS):
        cluster.wait_until(lambda: count(cluster, "decode", "kv_pages")["in_use"] > 2 * SLOTS)
        assert len(generate(cluster, body([1], 5) | {"priority": 50})["output_ids"]) == 5
    assert total(cluster, "decode", "retractions") == retractions + 1


def test_a_deadline_frees_the_nodes(stub):
    with pytest.raises(grpc.RpcError) as error:
        list(stub.Generate(endless(prompt_tokens=ENDLESS), timeout=0.5))
    assert error.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED


def test_an_unreadable_or_huge_message_costs_only_its_own_stream(cluster, stub):
    with grpc.insecure_channel(cluster.grpc_address) as channel, ThreadPoolExecutor() as threads:
        raw = channel.stream_stream("/baton.v1.Inference/Multiplex")
        with pytest.raises(grpc.RpcError) as error:
            list(raw(iter([b"\xff\xff\xff"])))
        assert error.value.code() == grpc.StatusCode.INVALID_ARGUMENT
        flood = pb.MultiplexRequest(starts=[{"tag": tag} for tag in range(20_000)])
        refusals = threads.submit(lambda: sum(len(each.events) for each in stub.Multiplex(iter([flood]))))
        assert len(generate(cluster, body([1], 5))["output_ids"]) == 5
        assert refusals.result() == 20_000

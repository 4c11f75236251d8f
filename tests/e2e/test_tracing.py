"""One cluster with traces, JSON logs and a request log. The tests that kill come last."""

import json
import os
import secrets
import signal
from urllib.parse import unquote

import grpc
import psutil
import pytest

from baton.client.sync import Baton
from baton.proto import inference_pb2 as pb
from baton.proto.inference_pb2_grpc import InferenceStub
from tests.e2e.calls import ADMIN_KEY, body, http
from tests.otlp import receiving
from tests.running import running_cluster, wait_until

CALLER = "00f067aa0ba902b7"
SECRET = "PRIVATE"  # the tiny model knows only single bytes
FORGERY = '\n{"time": "never", "message": "forged"}\n\x1b[2J\x9b'
ALL_ROLES = {"baton-gateway", "baton-router", "baton-prefill", "baton-decode"}


@pytest.fixture(scope="module")
def receiver():
    with receiving() as receiver:
        yield receiver


@pytest.fixture(scope="module")
def cluster(tiny_text_model, receiver):
    flags = ["--decode=2", "--routers=2", "--no-restart", "--log-format=json", "--log-level=debug"]
    flags += [f"--otlp-traces-endpoint={receiver.grpc_address}", f"--admin-key={ADMIN_KEY}"]
    with running_cluster(tiny_text_model, *flags, env={"OTEL_BSP_SCHEDULE_DELAY": "50"}) as cluster:
        yield cluster


def new_trace(flags="01"):
    trace_id = secrets.token_hex(16)
    return trace_id, {"traceparent": f"00-{trace_id}-{CALLER}-{flags}"}


def connected(receiver, trace_id, jobs=2, root=CALLER):
    """The trace, once it has the nodes' jobs and each span's parent."""

    def whole():
        spans = receiver.trace(trace_id)
        orphans = {span.parent for span in spans} - {span.id for span in spans}
        return orphans == {root} and len(named(spans, "job")) >= jobs and spans

    return wait_until(whole, 20)


def named(spans, name):
    return [span for span in spans if span.name == name]


def records(cluster, **wanted):
    """Fails unless every line that the cluster has printed is a JSON object."""
    lines = cluster.log().split("\n")[:-1]
    return [record for record in map(json.loads, lines) if wanted.items() <= record.items()]


def admin(cluster, path, **fields):
    return http.post(cluster.url + path, json=fields, headers={"authorization": f"Bearer {ADMIN_KEY}"})


def complete(cluster, headers=None, **fields):
    fields = {"model": cluster.model, "prompt": SECRET, "max_tokens": 4, "ignore_eos": True} | fields
    return http.post(f"{cluster.url}/v1/completions", json=fields, headers=headers)


def test_a_request_is_one_trace_through_all_four_roles_and_their_logs(cluster, receiver):
    trace_id, headers = new_trace()
    reply = complete(cluster, headers)
    spans = connected(receiver, trace_id)
    by_id = {span.id: span for span in spans}
    tree = {(span.service, span.name, getattr(by_id.get(span.parent), "name", None)) for span in spans}
    assert tree - {("baton-router", "wait for a node", "request")} == {
        ("baton-gateway", "POST /v1/completions", None),
        ("baton-gateway", "router attempt", "POST /v1/completions"),
        ("baton-router", "request", "router attempt"),
        *(("baton-router", name, "request") for name in ("tokenize", "attempt")),
        *((service, "job", "attempt") for service in ("baton-prefill", "baton-decode")),
        *(("baton-prefill", name, "job") for name in ("queue", "prefill")),
        *(("baton-decode", name, "job") for name in ("reservation", "transfer", "decode")),
    }
    assert all(span.member.startswith(span.service.removeprefix("baton-")) and not span.error for span in spans)
    order = [named(spans, name)[0].start for name in ("request", "reservation", "prefill", "decode")]
    assert order == sorted(order)
    assert named(spans, "request")[0].attributes["gen_ai.usage.output_tokens"] == 4
    assert SECRET.encode() not in receiver.raw

    assert reply.headers["x-request-id"] == reply.json()["id"]
    logged = records(cluster, request_id=reply.json()["id"], trace_id=trace_id)
    assert {record["process"] for record in logged} == {"gateway", "prefill", "decode"}  # the request log is off


def test_the_callers_flags_and_mistakes_are_honoured(cluster, receiver):
    unsampled, headers = new_trace("00")
    complete(cluster, headers)
    rid = complete(cluster, {"traceparent": "00-not-a-trace"}).json()["id"]
    [record] = wait_until(lambda: records(cluster, request_id=rid, process="gateway"))
    assert {span.service for span in connected(receiver, record["trace_id"], root="")} == ALL_ROLES
    assert records(cluster, trace_id=unsampled)
    assert not receiver.trace(unsampled)

    refused, headers = new_trace()
    assert complete(cluster, headers, model=SECRET).status_code == 404
    assert named(connected(receiver, refused, jobs=0), "router attempt")[0].error == "model_not_found"
    assert wait_until(lambda: named(receiver.trace(refused), "request"))[0].error == "model_not_found"


def test_grpc_callers_continue_a_trace_by_metadata_or_by_the_field(cluster, receiver):
    (by_metadata, metadata), (by_field, field) = new_trace(), new_trace()
    with grpc.insecure_channel(cluster.grpc_address) as channel:
        request = pb.GenerateRequest(text=SECRET, sampling_params={"max_new_tokens": 2, "ignore_eos": True})
        list(InferenceStub(channel).Generate(request, metadata=tuple(metadata.items())))
    with Baton(cluster.grpc_address) as client:
        client.generate(SECRET, max_new_tokens=2, ignore_eos=True, **field)
    for trace_id in (by_metadata, by_field):
        assert {span.service for span in connected(receiver, trace_id)} == ALL_ROLES - {"baton-gateway"}


@pytest.mark.parametrize("level", range(4))
def test_each_level_of_the_request_log_shows_its_share(cluster, level):
    results = admin(cluster, "/configure_logging", log_requests=True, log_requests_level=level).json()["results"]
    assert [each["result"]["log_requests_level"] for each in results if "router" in each["id"]] == [level] * 2
    rid = f"level {level}{FORGERY}"
    reply = complete(cluster, rid=rid, temperature=0.25)
    assert unquote(reply.headers["x-request-id"]) == rid
    arrived, ended = records(cluster, logger="baton.requests", request_id=rid)
    assert (arrived["message"], ended["message"], ended["outcome"]) == ("request arrived", "request ended", "length")
    assert 0 < ended["tokenize_s"] < ended["first_token_s"] <= ended["total_s"]
    assert ('"temperature": 0.25' in json.dumps(arrived)) == (level >= 1)
    assert (SECRET in json.dumps([arrived, ended])) == ("outputs" in ended) == (level >= 2)
    assert not records(cluster, message="forged")

    refusal = complete(cluster, prompt="X" * 3000)
    arrived, ended = records(cluster, logger="baton.requests", request_id=refusal.headers["x-request-id"])
    assert len(arrived.get("request", {}).get("text", "")) == [0, 0, 2048, 3000][level]
    assert ended["outcome"] == "context_length_exceeded"

    session = f"a session of level {level}"
    http.post(f"{cluster.url}/generate", json={"text": "a", "rid": f"turn {level}", "session_params": {"id": session}})
    logged = records(cluster, logger="baton.requests", request_id=f"turn {level}")
    assert logged and (session in json.dumps(logged)) == (level == 3)


def test_the_request_log_is_turned_off_and_refuses_what_it_cannot_do(cluster):
    assert admin(cluster, "/configure_logging", log_requests_level=4).status_code == 400
    assert admin(cluster, "/configure_logging", log_requests=True, node=cluster.nodes()[0]["id"]).status_code == 400
    admin(cluster, "/configure_logging", log_requests=False).raise_for_status()
    assert not records(cluster, logger="baton.requests", request_id=complete(cluster).json()["id"])


def test_an_engines_raw_stacks_become_records(cluster):
    [engine] = psutil.Process(cluster.nodes()[0]["pid"]).children()
    engine.send_signal(signal.SIGUSR1)
    wait_until(lambda: any("engine_loop.py" in record["message"] for record in records(cluster, logger="output")))


def interrupted(cluster, find_victim):
    """The trace's id and the victim's, after a reply in whose middle that was killed."""
    trace_id, headers = new_trace()
    admin(cluster, "/configure_logging", log_requests=True, log_requests_level=0).raise_for_status()
    admin(cluster, "/slow_down", forward_sleep_time=0.05).raise_for_status()
    payload = body(range(1, 40), 200) | {"stream": True}
    with http.stream("POST", f"{cluster.url}/generate", json=payload, headers=headers) as response:
        events = (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))
        next(event for event in events if len(event["output_ids"]) > 2)
        victim = wait_until(lambda: find_victim(trace_id))
        os.kill(victim["pid"], signal.SIGKILL)
        wait_until(lambda: admin(cluster, "/slow_down").is_success)
        assert len([*events][-1]["output_ids"]) == 200
    return trace_id, victim["id"]


def test_a_killed_decode_node_shows_as_a_failed_attempt_and_then_the_next(cluster, receiver):
    trace_id, victim = interrupted(cluster, lambda _: next((n for n in cluster.nodes("decode") if n["running"]), None))
    spans = connected(receiver, trace_id, jobs=3)
    first, second = named(spans, "attempt")
    assert (first.attributes["baton.node"], first.error) == (victim, f"failover: {victim} was lost")
    assert (second.attributes["baton.cause"], second.error) == ("failover", None)
    assert first.end <= second.start
    assert second.attributes["baton.tokens.delivered"] > 2
    assert named(spans, "decode")[0].member == second.attributes["baton.node"] != victim
    assert {span.service for span in spans} == ALL_ROLES
    assert any(f"{victim} was lost" in record["message"] for record in records(cluster, trace_id=trace_id))


def test_a_killed_router_shows_in_the_same_way(cluster, receiver):
    def router_of(trace_id):
        [arrived] = records(cluster, trace_id=trace_id, message="request arrived")
        return next(router for router in cluster.cluster()["routers"] if router["pid"] == arrived["pid"])

    trace_id, victim = interrupted(cluster, router_of)
    wait_until(lambda: {"POST /generate", "request"} <= {span.name for span in receiver.trace(trace_id)})
    first, second = named(receiver.trace(trace_id), "router attempt")
    [request] = named(receiver.trace(trace_id), "request")
    assert first.error.startswith("failover: router")
    assert (second.error, second.attributes["baton.resumed"]) == (None, True)
    assert request.parent == second.id
    assert request.member != victim

"""Requests through the real admission and dispatcher, to nodes that the test plays."""

import asyncio
import itertools
import threading

import pytest

from baton.cluster.errors import RequestError
from baton.cluster.outgoing import Outgoing
from baton.proto import inference_pb2 as pb
from baton.proto.node_pb2 import Failure, Flushed, Output
from baton.router.admission import Admission
from baton.router.dispatcher import Dispatcher
from baton.router.flushes import Flushes
from baton.router.grammar_trial import Trials
from baton.router.placement import Fleet
from tests.router.test_dispatcher import FakeNode
from tests.router.test_intake import request
from tests.router.text_models import text_model


class Node(FakeNode):
    def __init__(self, router, name, **fields):
        self.closed_sessions, self.flushes = [], []
        self.close_session, self.flush = self.closed_sessions.append, self.flushes.append
        super().__init__(router.dispatcher, name, vocab_size=300, hidden_size=1024, **fields)

    def sample(self, job, offset=0, token=20, **fields):
        self.say(outputs=[Output(attempt=job.attempt, position=len(job.tokens) + offset, token=token, **fields)])


class Router:
    def __init__(self):
        self.dispatcher = Dispatcher("router", Fleet("m"), 10, itertools.count(1).__next__)
        self.admission = Admission(text_model("llama2").intake, self.dispatcher, 2, 10)
        self.stream = Outgoing(pb.MultiplexResponse)

    async def start(self, **fields):
        start = pb.MultiplexRequest.Start(request=request(**fields))
        opened = self.admission.start(start, self.stream, lambda _: None)
        await until(lambda: opened.ended or opened.choices)
        return opened

    async def messages(self):
        await until(lambda: not self.admission.open)
        self.stream.close()
        return [message async for message in self.stream]

    async def events(self):
        return [event for message in await self.messages() for event in message.events]


async def until(predicate):
    async with asyncio.timeout(30):
        while not predicate():
            await asyncio.sleep(0.001)


@pytest.fixture
def router():
    return Router()


async def test_choices_follow_their_leader_and_gather_again_when_their_node_dies(router):
    prefill, first, second = (Node(router, name) for name in ("p", "d1", "d2"))
    await router.start(n=3, seed=7)
    prefill.sample(first.jobs[0])
    assert len(first.jobs) == 1
    first.sample(first.jobs[0])
    seeds = [job.sampling.seed for job in first.jobs]
    assert [job.prefill.id for job in first.jobs] == ["p", "", ""] and seeds[0] == 7 and len(set(seeds)) == 3
    router.dispatcher.on_node_lost("d1", 0)
    [leader] = second.jobs
    second.sample(leader)
    assert [job.prefill.id for job in second.jobs] == ["p", "", ""]
    assert sorted(job.sampling.seed for job in second.jobs) == sorted(seeds)


@pytest.mark.parametrize("length", [3, 900])
async def test_a_prompt_is_reported_on_once_for_all_choices_and_never_after_a_failover(router, length):
    _, first, second = (Node(router, name) for name in ("p", "d1", "d2"))
    await router.start(n=2, input_ids={"ids": [7] * length}, return_logprob=True, logprob_start_len=1)
    first.sample(first.jobs[0], prompt={"logprobs": [-1.0] * (length - 1)}, retractions=2)
    router.dispatcher.on_node_lost("d1", 0)
    for index in range(2):
        second.sample(second.jobs[index], finish=pb.FINISH_REASON_LENGTH, retractions=1)
    assert [job.HasField("readout") for job in first.jobs + second.jobs] == [True, False, False, False]
    events = await router.events()
    for index, (tokens, retractions) in enumerate([(2, 3), (1, 1)]):
        own = [event for event in events[1:] if event.choice == index]
        assert [len(event.prompt.logprobs) for event in own] == [length - 1] + [0] * (len(own) - 1)
        assert (own[-1].finish.completion_tokens, own[-1].finish.retractions) == (tokens, retractions)


async def test_a_report_holds_the_prompt_without_the_replys_first_token(router):
    node = Node(router, "d")
    await router.start(echo=True, return_logprob=True, logprob_start_len=0)
    node.sample(node.jobs[0], prompt={"logprobs": [-1.0, -2.0]}, finish=pb.FINISH_REASON_LENGTH)
    report = (await router.events())[-1].prompt
    assert report.token_ids == [entry.token_id for entry in report.logprobs] == [7, 8, 9]


async def test_large_reports_travel_in_messages_of_their_own(router):
    node = Node(router, "d")
    await router.start(n=3, input_ids={"ids": [7] * 512}, return_hidden_states=True, max_new_tokens=0)
    for index in range(3):
        report = {"prompt": {"hidden_states": bytes(2**21)}} if index == 0 else {}
        node.sample(node.jobs[index], no_token=True, finish=pb.FINISH_REASON_LENGTH, **report)
    assert [message.ByteSize() // 2**20 for message in await router.messages()] == [2, 2, 2]


@pytest.mark.parametrize("moment", ["unprepared", "waiting", "reporting"])
async def test_an_abort_finishes_every_choice(router, moment):
    node = Node(router, "d")
    asked = {"n": 3, "rid": "r", "input_ids": {"ids": [7] * 900}, "echo": True}
    if moment == "unprepared":
        router.admission.start(pb.MultiplexRequest.Start(request=request(**asked)), router.stream, lambda _: None)
    else:
        await router.start(**asked)
    if moment == "reporting":
        node.sample(node.jobs[0])
    router.admission.abort("r")
    finishes = [(event.choice, event.finish.reason) for event in await router.events() if event.HasField("finish")]
    assert sorted(finishes) == [(index, pb.FINISH_REASON_ABORT) for index in range(3)]
    assert node.cancels == [job.attempt for job in node.jobs]


async def test_an_invalid_job_fails_all_its_choices_with_no_failover(router):
    node, other = Node(router, "d1"), Node(router, "d2")
    await router.start(n=2)
    node.sample(node.jobs[0])
    node.say(failures=[Failure(attempt=node.jobs[1].attempt, cause=Failure.CAUSE_INVALID, message="bad processor")])
    errors = [(event.error.code, event.error.message) for event in await router.events() if event.HasField("error")]
    assert errors == [(pb.ERROR_CODE_INVALID_REQUEST, "bad processor")] and len(node.cancels) == 2 and not other.jobs


async def test_a_reply_that_cannot_be_written_fails_alone(router):
    node = Node(router, "d")
    broken, healthy = await router.start(return_logprob=True), await router.start()
    node.sample(node.jobs[0], top_tokens=[1], top_logprobs=[])
    node.sample(node.jobs[1])
    assert broken.ended and not healthy.ended and node.cancels == [node.jobs[0].attempt]


async def test_each_choice_counts_against_the_queue(router):
    Node(router, "d")
    first = await router.start(n=9)
    assert not first.ended and (await router.start(n=2)).ended
    first.end()
    assert not (await router.start(n=10)).ended


async def test_a_resume_continues_only_the_listed_choices_with_their_own_seeds(router):
    node = Node(router, "d")
    first = await router.start(n=3, return_hidden_states=True)
    node.sample(node.jobs[0], prompt={"hidden_states": bytes(3 * 4096)}, hidden_state=bytes(4096))
    choices = [{"index": 0, "output_ids": [20]}, {"index": 2}]
    await router.start(n=3, return_hidden_states=True, resume={"accepted": first.accepted, "choices": choices})
    node.sample(node.jobs[3], prompt={"hidden_states": bytes(3 * 4096)}, hidden_state=bytes(4096))
    again = [(job.sampling.seed, len(job.tokens), job.HasField("readout")) for job in node.jobs[3:]]
    assert again == [(node.jobs[2].sampling.seed, 3, True), (node.jobs[0].sampling.seed, 4, False)]


async def test_a_processor_runs_only_on_nodes_that_have_it(router):
    Node(router, "p1"), Node(router, "d1")
    busy = {"load": {"running": 5, "queued_tokens": 99}, "logit_processors": ["ban"]}
    _, decode = Node(router, "p2", **busy), Node(router, "d2", **busy)
    await router.start(custom_logit_processor="ban")
    assert [job.prefill.id for job in decode.jobs] == ["p2"]


async def test_work_that_ends_with_the_prompt_prefers_a_prefill_node_and_fails_over_to_any(router):
    prefill, decode = Node(router, "p", load={"queued_tokens": 900}), Node(router, "d")
    await router.start(score={"label_token_ids": [4]})
    assert prefill.jobs and not decode.jobs
    router.dispatcher.on_node_lost("p", 0)
    decode.sample(decode.jobs[0], no_token=True, finish=pb.FINISH_REASON_LENGTH, listed_logprobs=[0.0])
    assert (await router.events())[-1].result == [1.0]


async def test_a_session_stays_with_its_nodes_and_tells_them_of_its_end(router):
    prefill, decode = Node(router, "p1"), Node(router, "d1")
    router.admission.sessions.open(pb.OpenSessionRequest(session_id="s"), float("inf"))
    await router.start(rid="a", session_params={"id": "s"})
    decode.sample(decode.jobs[0], finish=pb.FINISH_REASON_LENGTH)
    await router.start()
    idle = Node(router, "p2"), Node(router, "d2")
    second = await router.start(session_params={"id": "s", "rid": "a"})
    job = decode.jobs[-1]
    assert (job.prefill.id, job.tokens) == ("p1", [7, 8, 9, 20, 7, 8, 9])  # one token left no pages on d1
    second.end()
    router.admission.sessions.close("s", 0)
    assert [node.closed_sessions for node in (prefill, decode, *idle)] == [[job.session], [job.session], [], []]


@pytest.mark.parametrize(
    ("computes_prompts", "turn", "prefill_id"),
    [
        (True, {"input_ids": {"ids": [7] * 512}}, ""),
        (True, {"input_ids": {"ids": [7] * 513}}, "p"),
        (True, {"input_ids": {"ids": [7] * 512}, "return_logprob": True, "logprob_start_len": 1}, "p"),
        (False, {}, "p"),
    ],
)
async def test_a_short_turn_is_computed_where_the_session_has_its_pages(router, computes_prompts, turn, prefill_id):
    _, decode = Node(router, "p"), Node(router, "d", computes_prompts=computes_prompts)
    router.admission.sessions.open(pb.OpenSessionRequest(session_id="s"), float("inf"))
    await router.start(rid="a", session_params={"id": "s"})
    decode.sample(decode.jobs[0])
    decode.sample(decode.jobs[0], 1, finish=pb.FINISH_REASON_LENGTH)
    await router.start(session_params={"id": "s", "rid": "a"}, **turn)
    assert decode.jobs[1].prefill.id == prefill_id and not router.dispatcher.counts["local_prefills"]


async def test_slow_trials_hold_up_no_grammar_that_has_had_its_own(router, monkeypatch):
    Node(router, "d")
    may_end = threading.Event()
    monkeypatch.setattr(Trials, "fault", lambda _, source: "slow" if "slow" in source and may_end.wait() else "")
    await router.start(regex="known")
    try:
        for count in range(6):
            start = pb.MultiplexRequest.Start(request=request(regex="slow" + "w" * count))
            router.admission.start(start, router.stream, lambda _: None)
        assert (await router.start(regex="known")).choices
    finally:
        may_end.set()
    await until(lambda: len(router.admission.open) == 2)


async def test_a_flush_waits_for_every_node_and_names_the_silent(router):
    nodes, flushes = (Node(router, "p"), Node(router, "d")), Flushes(router.dispatcher.fleet)

    async def flush(answering, timeout_s, error=""):
        flushing = asyncio.create_task(flushes.flush(timeout_s))
        await asyncio.sleep(0)
        for node in answering:
            flushes.on_answers(node.id, [Flushed(id=node.flushes[-1], pages=3, error=error)])
        return await flushing

    assert await flush(nodes, 30) == pb.FlushCacheResponse(nodes=2, pages=6)
    with pytest.raises(RequestError, match=r"^d did not confirm"):
        await flush(nodes[:1], 0.01)
    with pytest.raises(RequestError, match=r"^d: read-only \(2 of 2"):
        await flush(nodes, 30, "read-only")

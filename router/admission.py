"""The router's open requests: admission, preparation off the event loop, deadlines and aborts."""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from baton.cluster.errors import RequestError
from baton.cluster.logs import about
from baton.cluster.outgoing import Outgoing
from baton.cluster.page_keys import model_of
from baton.proto import inference_pb2 as pb
from baton.proto.cluster_pb2 import ROLE_DECODE, ROLE_PREFILL
from baton.router.batches import Batch
from baton.router.choice import Choice
from baton.router.dispatcher import Dispatcher
from baton.router.grammar import UntriedGrammar
from baton.router.intake import Intake, Prepared
from baton.router.journal import Held, Journal
from baton.router.limits import Limits
from baton.router.media.inputs import media_inputs
from baton.router.media.worker import Encoded
from baton.router.observers import Observers
from baton.router.open_request import OpenRequest
from baton.router.pool import Pool
from baton.router.sessions import History, Sessions

# A request this small is prepared in less time than a hop to a thread takes.
INLINE_BYTES = 2048
# Token ids need no tokenising, and their copying holds the interpreter's lock in any thread.
INLINE_TOKEN_IDS = 16384
# Few, since tokenising takes a hundred times a text's size in memory.
TOKENIZER_THREADS = 4
# Apart from those, so that a run of slow grammars holds up only other grammars that are new.
GRAMMAR_THREADS = 2
LIMITS_POLL_S = 0.1
# A resumed request was admitted once, so it gets room beyond the queue's limit, though not without end.
RESUME_ALLOWANCE = 16384
# A batch needs room for at most the whole queue, or for this many if that is more. Else a large one could never run.
BATCH_ROOM = 128

T = TypeVar("T")

log = logging.getLogger(__name__)


class Admission:
    def __init__(
        self,
        intake: Intake,
        dispatcher: Dispatcher,
        max_queued: int,
        node_wait_s: float,
        session_timeout_s: float = 600.0,
        expects_decode: bool = True,
    ) -> None:
        self.open: dict[str, OpenRequest] = {}
        self.draining = False
        self.observers = Observers()
        self.sessions = Sessions(session_timeout_s, dispatcher.close_session)
        self.intake = intake
        self.expects_decode = expects_decode and intake.pooler.generates
        self._dispatcher = dispatcher
        self._max_queued = max_queued
        self._node_wait_s = node_wait_s
        self._threads = ThreadPoolExecutor(TOKENIZER_THREADS, "tokenizer")
        self._grammar_threads = ThreadPoolExecutor(GRAMMAR_THREADS, "grammars")
        # One, since it holds the interpreter's lock in turns with the loop.
        self._report_thread = ThreadPoolExecutor(1, "reports")
        # These two are by whether a request generates.
        self._limits: dict[bool, Limits] = {}
        self._open_choices = {False: 0, True: 0}
        # What is still to happen to each open request: its preparation and its deadline.
        self._pending: dict[OpenRequest, list[asyncio.Task[None] | asyncio.TimerHandle]] = {}

    def limits(self) -> Limits | None:
        """For a generation, where the cluster can serve one."""
        return self._limits_for(generates=True) or self._limits_for(generates=False)

    def start(
        self,
        start: pb.MultiplexRequest.Start,
        stream: Outgoing[pb.MultiplexResponse],
        on_end: Callable[[int], object],
        batch: Batch | None = None,
    ) -> OpenRequest:
        """Whatever becomes of the request, a refusal too, is an event on `stream`, and then `on_end` gets its tag."""
        message = start.request
        message.rid = message.rid or message.resume.accepted.rid or secrets.token_hex(16)
        forget = partial(self._forget, on_end, batch)
        request = OpenRequest(message, start.tag, stream, self._dispatcher, forget, self.observers)
        self.observers.tell("on_open", request, message)
        try:
            self._admit(request, message, batch)
        except RequestError as error:
            request.on_error(error)
            return request
        self.open[request.rid] = request
        self._open_choices[request.generates] += len(request.indices)
        arrived, timeout_s = time.monotonic(), start.timeout_s if start.timeout_s > 0 else math.inf
        times = arrived, arrived + timeout_s
        pending = self._pending[request] = []
        if timeout_s < math.inf:
            late = RequestError("the request's deadline has passed", code=pb.ERROR_CODE_DEADLINE_EXCEEDED)
            pending.append(asyncio.get_running_loop().call_later(timeout_s, request.on_error, late))
        if not (_is_quick(message) and (limits := self._limits_for(request.generates))):
            pending.append(asyncio.create_task(self._prepare(request, message, times, batch)))
            return request
        try:
            read = self._read(request, message, limits, None, times)
            _run_in_turn(request, batch, partial(self._run, request, message, limits, None, *read))
        except Exception as error:
            _refuse(request, error)
        return request

    def abort(self, rid: str | None) -> int:
        """None aborts every request. Returns how many there were."""
        chosen = [self.open[each] for each in (self.open if rid is None else [rid]) if each in self.open]
        for request in chosen:
            request.abort()
        return len(chosen)

    def refuse_if_draining(self) -> None:
        if self.draining:
            raise RequestError("this router is draining", code=pb.ERROR_CODE_DRAINING)

    async def in_thread(self, work: Callable[[], T]) -> T:
        """For tokenising and the like, of which only a few may run at once."""
        return await asyncio.wrap_future(self._threads.submit(work))

    def _admit(self, request: OpenRequest, message: pb.GenerateRequest, batch: Batch | None) -> None:
        if batch:
            batch.add(request)
        self.refuse_if_draining()
        self.intake.check(message)
        if request.generates and not (self.expects_decode or self._dispatcher.fleet.expected(ROLE_DECODE).nodes):
            text = "this cluster has no decode node (--decode 0), so it generates nothing; max_new_tokens must be 0"
            raise RequestError(text, code=pb.ERROR_CODE_UNAVAILABLE)
        resumes = message.HasField("resume")
        if twin := self.open.get(message.rid):
            if not (resumes and twin.accepted == message.resume.accepted):
                text = f"a request with rid {message.rid!r} is already open"
                raise RequestError(text, "rid", pb.ERROR_CODE_DUPLICATE_REQUEST)
            # Its caller lost the stream before this router noticed.
            twin.may_resume = True
            twin.on_error(RequestError("the request was resumed on another stream", "rid", pb.ERROR_CODE_UNAVAILABLE))
        self._check_queue(request, batch, self._max_queued + RESUME_ALLOWANCE * resumes)

    def _check_queue(self, request: OpenRequest, batch: Batch | None, limit: int) -> None:
        """A batch's earlier requests hold their places already."""
        ahead = batch.choices - len(request.indices) if batch else 0
        if ahead < max(self._max_queued, BATCH_ROOM) and self._queued_with(request, ahead) > limit:
            text = f"the queue is full: {self._max_queued} requests may wait (--max-queued-requests)"
            if batch:
                text += f", and a batch of {batch.size} is admitted whole or not at all"
            elif len(request.indices) > 1:
                text += f", and this one counts as {len(request.indices)}"
            raise RequestError(text, code=pb.ERROR_CODE_OVERLOADED)

    def _pool_for(self, generates: bool) -> Pool:
        """The nodes that such a request waits for."""
        fleet = self._dispatcher.fleet
        if not generates and (prefills := fleet.expected(ROLE_PREFILL)).nodes:
            return prefills
        return fleet.expected(ROLE_DECODE)

    def _limits_for(self, generates: bool) -> Limits | None:
        """Those of the roomiest node that could serve, or the last known ones while there is none."""
        pool, decodes = self._pool_for(generates), self._dispatcher.fleet.expected(ROLE_DECODE)
        if nodes := pool.by_length:
            most = nodes[-1]
            if decodes.computes_prompts and decodes.by_length[-1].max_length > most.max_length:
                most = decodes.by_length[-1]
            size = most.capacity
            self._limits[generates] = Limits(
                size.vocab_size,
                size.context_length,
                size.kv_tokens,
                nodes[0].max_length,
                size.hidden_size,
                pool.processors,
            )
        return self._limits.get(generates)

    def _queued_with(self, request: OpenRequest, ahead: int) -> int:
        pool, count = self._pool_for(request.generates), len(request.indices)
        beyond_slots = self._open_choices[request.generates] + count - pool.slots
        # Reports also show other routers' requests, and those that wait for pages rather than for a slot.
        reported = pool.waiting()
        return max(beyond_slots, reported + ahead + count if reported else 0)

    async def _prepare(
        self, request: OpenRequest, message: pb.GenerateRequest, times: tuple[float, float], batch: Batch | None
    ) -> None:
        arrived = times[0]
        try:
            history = self.sessions.history(message, arrived) if message.HasField("session_params") else None
            while (limits := self._limits_for(request.generates)) is None:
                if self._dispatcher.fleet.waits_on_purpose():
                    arrived = time.monotonic()
                elif time.monotonic() - arrived >= self._node_wait_s:
                    raise self._dispatcher.no_node_error(request.generates)
                await asyncio.sleep(LIMITS_POLL_S)
            if encoded := await self.intake.media.prepare(message):
                self.intake.media.hold(request, encoded, copies=len(request.indices))
            read = partial(self._read, request, message, limits, history, times, encoded)
            try:
                prepared, choices = await self.in_thread(read)
            except UntriedGrammar:
                prepared, choices = await asyncio.wrap_future(self._grammar_threads.submit(read, may_try_grammar=True))
            _run_in_turn(request, batch, partial(self._run, request, message, limits, history, prepared, choices))
        except Exception as error:
            _refuse(request, error)

    def _read(
        self,
        request: OpenRequest,
        message: pb.GenerateRequest,
        limits: Limits,
        history: History | None,
        times: tuple[float, float],
        encoded: Sequence[Encoded] = (),
        may_try_grammar: bool = False,
    ) -> tuple[Prepared, list[Choice]]:
        prepared = self.intake.prepare_checked(message, limits, history, may_try_grammar, encoded)
        prepared.job.rid, prepared.job.traceparent = request.rid, request.traceparent
        choices = request.build_choices(message, prepared, self.intake, times)
        self._dispatcher.fleet.hash_ahead(choices[0].journal.keys)
        return prepared, choices

    def _run(
        self,
        request: OpenRequest,
        message: pb.GenerateRequest,
        limits: Limits,
        history: History | None,
        prepared: Prepared,
        choices: list[Choice],
    ) -> None:
        request.plan_events(message, prepared.job, self.intake, limits.hidden_size, self._report_thread)
        if history:
            self._join_session(request, message, history, choices[0].journal)
        request.run(prepared.accepted, choices, message)

    def _join_session(
        self, request: OpenRequest, message: pb.GenerateRequest, history: History, journal: Journal
    ) -> None:
        turn = self.sessions.begin(history, message, journal.job, request.abort)
        journal.affinity = history.session.affinity
        if history.parent and history.tokens and history.parent.model == model_of(journal.job):
            journal.held = Held(history.parent.home_id, len(history.tokens))

        def end(tokens: list[int] | None) -> None:
            turn.home_id, turn.model = journal.home_id, model_of(journal.job)
            self.sessions.end(history.session, turn, tokens, time.monotonic())

        request.keep_tokens(turn.start, end)

    def _forget(self, on_end: Callable[[int], object], batch: Batch | None, request: OpenRequest) -> None:
        if self.open.get(request.rid) is request:
            del self.open[request.rid]
            self._open_choices[request.generates] -= len(request.indices)
        for pending in self._pending.pop(request, ()):
            pending.cancel()
        self.intake.media.release(request)
        on_end(request.tag)
        if batch:
            batch.on_end(request)


def _run_in_turn(request: OpenRequest, batch: Batch | None, run: Callable[[], None]) -> None:
    """At once, or when its whole batch is ready."""

    def run_or_refuse() -> None:
        try:
            run()
        except Exception as error:
            _refuse(request, error)

    if batch:
        batch.on_ready(request, run_or_refuse)
    else:
        run()


def _refuse(request: OpenRequest, error: Exception) -> None:
    if not isinstance(error, RequestError):
        log.error("a request could not be prepared", exc_info=error, extra=about(request.rid, request.traceparent))
        error = RequestError("the router could not prepare the request", code=pb.ERROR_CODE_INTERNAL)
    request.on_error(error)


def _is_quick(message: pb.GenerateRequest) -> bool:
    params = message.sampling_params
    if params.n > 1 or params.logit_bias or params.HasField("grammar") or message.HasField("session_params"):
        return False
    if media_inputs(message):
        return False
    if message.HasField("input_ids") and not message.HasField("resume"):
        return len(message.input_ids.ids) <= INLINE_TOKEN_IDS
    return not (message.HasField("input_embeds") or message.chat.tools) and message.ByteSize() <= INLINE_BYTES

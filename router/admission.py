"""The router's open requests: admission, preparation off the event loop, deadlines and aborts."""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from baton.cluster.errors import RequestError
from baton.cluster.outgoing import Outgoing
from baton.proto import inference_pb2 as pb
from baton.proto.cluster_pb2 import ROLE_DECODE
from baton.router.dispatcher import Dispatcher
from baton.router.intake import Intake, Limits, Prepared
from baton.router.journal import Journal
from baton.router.open_request import OpenRequest
from baton.router.reply import Reply

# A request this small is prepared in less time than a hop to a thread takes.
INLINE_BYTES = 2048
# Token ids need no tokenising, and their copying holds the interpreter's lock in any thread.
INLINE_TOKEN_IDS = 16384
# Few, since tokenising takes a hundred times a text's size in memory.
TOKENIZER_THREADS = 4
LIMITS_POLL_S = 0.1
# A resumed request was admitted once, so it gets room beyond the queue's limit, though not without end.
RESUME_ALLOWANCE = 16384

log = logging.getLogger(__name__)


class Admission:
    def __init__(self, intake: Intake, dispatcher: Dispatcher, max_queued: int, node_wait_s: float) -> None:
        self.open: dict[str, OpenRequest] = {}
        self.draining = False
        self._intake = intake
        self._dispatcher = dispatcher
        self._max_queued = max_queued
        self._node_wait_s = node_wait_s
        self._threads = ThreadPoolExecutor(TOKENIZER_THREADS, "tokenizer")
        self._limits: Limits | None = None
        # What is still to happen to each open request: its preparation and its deadline.
        self._pending: dict[OpenRequest, list[asyncio.Task[None] | asyncio.TimerHandle]] = {}

    def limits(self) -> Limits | None:
        """Those of the roomiest decode node, or the last known ones while there is none."""
        if nodes := self._dispatcher.fleet.pool(ROLE_DECODE).by_length:
            most = nodes[-1].capacity
            self._limits = Limits(most.vocab_size, most.context_length, most.kv_tokens, nodes[0].max_length)
        return self._limits

    def start(
        self,
        start: pb.MultiplexRequest.Start,
        stream: Outgoing[pb.MultiplexResponse],
        on_end: Callable[[int], object],
    ) -> OpenRequest:
        """Whatever becomes of the request, a refusal too, is an event on `stream`, and then `on_end` gets its tag."""
        message = start.request
        message.rid = message.rid or message.resume.accepted.rid or secrets.token_hex(16)
        request = OpenRequest(message, start.tag, stream, partial(self._forget, on_end))
        try:
            self._admit(message)
        except RequestError as error:
            request.on_error(error)
            return request
        self.open[request.rid] = request
        timeout_s = start.timeout_s if start.timeout_s > 0 else math.inf
        pending = self._pending[request] = [asyncio.create_task(self._prepare(request, message, timeout_s))]
        if timeout_s < math.inf:
            late = RequestError("the request's deadline has passed", code=pb.ERROR_CODE_DEADLINE_EXCEEDED)
            pending.append(asyncio.get_running_loop().call_later(timeout_s, request.on_error, late))
        return request

    def abort(self, rid: str | None) -> int:
        """None aborts every request. Returns how many there were."""
        chosen = [self.open[each] for each in (self.open if rid is None else [rid]) if each in self.open]
        for request in chosen:
            request.abort()
        return len(chosen)

    def _admit(self, message: pb.GenerateRequest) -> None:
        if self.draining:
            raise RequestError("this router is draining", code=pb.ERROR_CODE_DRAINING)
        self._intake.check(message)
        resumes = message.HasField("resume")
        if twin := self.open.get(message.rid):
            if not (resumes and twin.accepted == message.resume.accepted):
                text = f"a request with rid {message.rid!r} is already open"
                raise RequestError(text, "rid", pb.ERROR_CODE_DUPLICATE_REQUEST)
            # Its caller lost the stream before this router noticed.
            twin.on_error(RequestError("the request was resumed on another stream", "rid", pb.ERROR_CODE_UNAVAILABLE))
        if self._queued_with_one_more() > self._max_queued + RESUME_ALLOWANCE * resumes:
            text = f"the queue is full: {self._max_queued} requests may wait (--max-queued-requests)"
            raise RequestError(text, code=pb.ERROR_CODE_OVERLOADED)

    def _queued_with_one_more(self) -> int:
        decodes = self._dispatcher.fleet.pool(ROLE_DECODE)
        beyond_slots = len(self.open) + 1 - decodes.slots
        # Reports also show other routers' requests, and those that wait for pages rather than for a slot.
        reported = decodes.waiting()
        return max(beyond_slots, reported + 1 if reported else 0)

    async def _prepare(self, request: OpenRequest, message: pb.GenerateRequest, timeout_s: float) -> None:
        arrived = time.monotonic()
        try:
            while (limits := self.limits()) is None:
                if time.monotonic() - arrived >= self._node_wait_s:
                    raise self._dispatcher.no_node_error()
                await asyncio.sleep(LIMITS_POLL_S)
            if _is_quick(message):
                prepared, reply = self._read(message, limits)
            else:
                prepared, reply = await asyncio.wrap_future(self._threads.submit(self._read, message, limits))
            journal = Journal(prepared.job, request, arrived, arrived + timeout_s)
            request.prepare(prepared.accepted, reply, journal)
            self._dispatcher.submit(journal, time.monotonic())
        except RequestError as error:
            request.on_error(error)
        except Exception:
            log.exception("request %r could not be prepared", request.rid)
            request.on_error(RequestError("the router could not prepare the request", code=pb.ERROR_CODE_INTERNAL))

    def _read(self, message: pb.GenerateRequest, limits: Limits) -> tuple[Prepared, Reply]:
        prepared = self._intake.prepare_checked(message, limits)
        return prepared, Reply(self._intake.tokenizer, message, prepared)

    def _forget(self, on_end: Callable[[int], object], request: OpenRequest) -> None:
        if self.open.get(request.rid) is request:
            del self.open[request.rid]
        for pending in self._pending.pop(request, ()):
            pending.cancel()
        if request.journal:
            self._dispatcher.cancel(request.journal)
            request.journal = None  # they refer to each other, and a prompt should not wait for the collector
        on_end(request.tag)


def _is_quick(message: pb.GenerateRequest) -> bool:
    if message.HasField("input_ids") and not message.HasField("resume"):
        return len(message.input_ids.ids) <= INLINE_TOKEN_IDS
    return message.ByteSize() <= INLINE_BYTES

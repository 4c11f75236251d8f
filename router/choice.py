"""One choice of a request: its journal's tokens, on their way into the caller's stream."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Protocol

from baton.cluster.errors import RequestError
from baton.cluster.logs import about
from baton.cluster.outgoing import BYTES_PER_WEIGHT, Outgoing
from baton.proto import inference_pb2 as pb
from baton.proto.node_pb2 import Job, Output, PromptOutput
from baton.router.journal import Journal
from baton.router.reply import Reply

MAX_EVENT_BYTES = 60 * 2**20

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Common:
    """What the choices of one request share."""

    tag: int
    stream: Outgoing[pb.MultiplexResponse]
    token_weight: int = 1
    cached_tokens: int | None = None
    first_token_at: float | None = None
    # Whether a choice's first event reports on the prompt, and where to write that if it takes long.
    has_report: bool = False
    report_thread: Executor | None = None
    # The first choice alone asks a node for it.
    prompt: PromptOutput | None = None
    # A task's result, from its one output.
    read_result: Callable[[Output], list[float]] | None = None


class Owner(Protocol):
    rid: str
    traceparent: str
    ended: bool

    def on_placed(self) -> None: ...

    def on_finish(self, choice: "Choice") -> None: ...

    def on_error(self, error: RequestError) -> None: ...


class Choice:
    """While the caller's stream is busy, tokens join one event."""

    def __init__(
        self, index: int, job: Job, reply: Reply, common: Common, owner: Owner, times: tuple[float, float]
    ) -> None:
        """`times` are the request's arrival and its deadline."""
        self.journal = Journal(job, self, *times)
        self.journal.on_version = self.use_version
        # The weights that made its latest tokens.
        self.version = ""
        # Set at the finish.
        self.completion_tokens = 0
        self.finish: pb.Finish | None = None
        self.result: Sequence[float] = ()
        self.index = index
        self.reply = reply
        self._common = common
        self._owner = owner
        self._is_flowing = False
        # What has come while the first event is being written. None among them is an abort, and a text a version.
        self._backlog: list[Output | str | None] | None = None
        self._message: pb.MultiplexResponse | None = None
        self._event = pb.GenerateEvent()

    def on_placed(self) -> None:
        self._owner.on_placed()

    def on_error(self, error: RequestError) -> None:
        self._owner.on_error(error)

    def on_output(self, output: Output) -> None:
        try:
            if self._is_flowing:
                if self.reply.add(output, event := self._open_event()):
                    self._finish(event)
            elif self._backlog is not None:
                self._backlog.append(output)
            else:
                self._on_first(output)
        except Exception as error:  # it must not break the node's stream, which other requests share
            self._give_up(error)

    def use_version(self, version: str) -> None:
        """For the outputs from now on, which then join no earlier event."""
        if self._backlog is not None:
            self._backlog.append(version)
        elif version != self.version:
            self.version, self._message = version, None

    def abort(self) -> None:
        if self._backlog is not None:
            self._backlog.append(None)
        else:
            self.reply.abort(event := self._open_event())
            self._finish(event)

    def close(self) -> None:
        self.journal.on_begin = self.journal.on_version = None
        del self.journal  # they refer to each other, and a prompt should not wait for the collector

    def _on_first(self, output: Output) -> None:
        common = self._common
        common.first_token_at = common.first_token_at or time.monotonic()
        if common.cached_tokens is None:
            common.cached_tokens = output.cached_tokens
        if not (common.has_report and output.position == self.journal.job.prompt_length):
            self._is_flowing = True
            self.on_output(output)
            return
        if output.HasField("prompt"):
            common.prompt = output.prompt
        if common.report_thread is None:
            self._send_first(*self._write_first(output))
        else:
            self._backlog = []
            written = asyncio.get_running_loop().run_in_executor(common.report_thread, self._write_first, output)
            written.add_done_callback(self._on_written)

    def _write_first(self, output: Output) -> tuple[pb.GenerateEvent, int]:
        """The event and its size in bytes."""
        common = self._common
        event = pb.GenerateEvent(tag=common.tag, choice=self.index, cached_tokens=common.cached_tokens)
        event.weight_version = self.version
        if self._owner.ended:
            return event, 0
        if common.prompt is not None and not output.HasField("prompt"):
            output, own = Output(prompt=common.prompt), output
            output.MergeFrom(own)
        self.reply.add(output, event)
        if common.read_result:
            event.result.extend(common.read_result(output))
        return event, event.ByteSize()

    def _on_written(self, written: "asyncio.Future[tuple[pb.GenerateEvent, int]]") -> None:
        backlog, self._backlog = self._backlog or [], None
        if error := written.exception():
            self._give_up(error)
        elif not self._owner.ended:
            self._send_first(*written.result())
        for output in backlog:
            if self._owner.ended or not self._is_flowing:
                break
            if output is None:
                self.abort()
            elif isinstance(output, str):
                self.use_version(output)
            else:
                self.on_output(output)

    def _send_first(self, event: pb.GenerateEvent, size: int) -> None:
        if size > MAX_EVENT_BYTES:  # admission could only estimate the length of the tokens' texts
            message = f"the prompt's report has {size} bytes, too many for one message; ask for fewer logprobs"
            self.on_error(RequestError(message, "logprob_start_len"))
            return
        sent = self._common.stream.message(1 + size // BYTES_PER_WEIGHT).events.add()
        sent.CopyFrom(event)
        self.result = event.result[:]
        self._is_flowing = True
        if sent.HasField("finish"):
            self._finish(sent)

    def _finish(self, event: pb.GenerateEvent) -> None:
        self._is_flowing = False
        self.completion_tokens = event.finish.completion_tokens
        event.finish.retractions = self.journal.retractions
        event.finish.draft_tokens, event.finish.draft_tokens_accepted = self.journal.drafts
        self.finish = event.finish
        self._owner.on_finish(self)

    def _give_up(self, error: BaseException) -> None:
        owner = self._owner
        log.error("a reply could not be written", exc_info=error, extra=about(owner.rid, owner.traceparent))
        self.on_error(RequestError("the router could not write the reply", code=pb.ERROR_CODE_INTERNAL))

    def _open_event(self) -> pb.GenerateEvent:
        common = self._common
        message = common.stream.message(common.token_weight)
        if message is not self._message:
            self._message = message
            event = self._event = message.events.add()  # keywords would take twice as long
            event.tag = common.tag
            event.weight_version = self.version
            if self.index:
                event.choice = self.index
            if common.cached_tokens:
                event.cached_tokens = common.cached_tokens
        return self._event

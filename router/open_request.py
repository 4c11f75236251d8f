"""One caller's request, from its arrival to its last event."""

from collections.abc import Callable

from baton.cluster.errors import RequestError
from baton.cluster.outgoing import Outgoing
from baton.proto import inference_pb2 as pb
from baton.proto.node_pb2 import Output
from baton.router.journal import Journal
from baton.router.reply import Reply


class OpenRequest:
    """Writes a journal's tokens into its caller's stream. While that stream is busy, they join one event."""

    def __init__(
        self,
        request: pb.GenerateRequest,
        tag: int,
        stream: Outgoing[pb.MultiplexResponse],
        on_end: Callable[["OpenRequest"], None],
    ) -> None:
        self.rid = request.rid
        self.tag = tag
        self.stream = stream
        self.ended = False
        self.journal: Journal | None = None
        self.accepted = pb.Accepted(rid=request.rid)
        self._on_end = on_end
        self._reply: Reply | None = None
        self._announced = False
        self._cached_tokens = request.resume.cached_tokens if request.resume.output_ids else None
        self._token_weight = 1 + request.top_logprobs_num
        self._message: pb.MultiplexResponse | None = None
        self._event = pb.GenerateEvent()

    def prepare(self, accepted: pb.Accepted, reply: Reply, journal: Journal) -> None:
        self.accepted, self._reply, self.journal = accepted, reply, journal

    def on_placed(self) -> None:
        self._announced = True
        self._open_event().accepted.CopyFrom(self.accepted)
        self._message = None  # the record travels in an event of its own

    def on_output(self, output: Output) -> None:
        assert self._reply is not None
        if self._cached_tokens is None:
            self._cached_tokens = output.cached_tokens
        if self._reply.add(output, self._open_event()):
            self.end()

    def on_error(self, error: RequestError) -> None:
        if not self.ended:
            self.stream.message().events.add(tag=self.tag, error=error.to_proto())
            self.end()

    def abort(self) -> None:
        if not self._announced:
            self.on_placed()
        if self._reply:
            self._reply.abort(self._open_event())
        else:
            self._open_event().finish.reason = pb.FINISH_REASON_ABORT
        self.end()

    def end(self) -> None:
        """No more events follow. Safe to call twice."""
        if not self.ended:
            self.ended = True
            self._on_end(self)

    def _open_event(self) -> pb.GenerateEvent:
        message = self.stream.message(self._token_weight)
        if message is not self._message:
            self._message = message
            event = self._event = message.events.add()  # keywords would take twice as long
            event.tag = self.tag
            if self._cached_tokens:
                event.cached_tokens = self._cached_tokens
        return self._event

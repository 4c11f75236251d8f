"""The one Multiplex stream to a router, which all requests to that router share."""

import asyncio
import itertools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import grpc
from google.protobuf.message import Error as ProtobufError

from baton.client.inbox import Inbox, RouterLost
from baton.client.together import Seat
from baton.cluster.channels import open_channel
from baton.cluster.errors import RequestError
from baton.cluster.keys import bearer_metadata
from baton.cluster.tls import MutualTls
from baton.proto import inference_pb2 as pb
from baton.proto.inference_pb2_grpc import InferenceStub

log = logging.getLogger(__name__)

MULTIPLEX = "/baton.v1.Inference/Multiplex"
REOPEN_DELAY_S = 0.25
# A message over the channel's limit would break the stream for every request on it. One holds at most both of these.
MAX_REQUEST_BYTES = 48 << 20
BATCH_BYTES = 1 << 20
# What a router may send ahead of our reading. Past it, the router joins tokens into fewer events, so a reader that
# falls behind catches up; gRPC's own window grows to hold seconds of events.
WINDOW_BYTES = 64 << 10
# A router's own account of a refusal, which is finer than its status.
ERROR_KEY = "baton-error-bin"
REFUSALS = {
    grpc.StatusCode.INVALID_ARGUMENT: pb.ERROR_CODE_INVALID_REQUEST,
    grpc.StatusCode.NOT_FOUND: pb.ERROR_CODE_SESSION_NOT_FOUND,
    grpc.StatusCode.ALREADY_EXISTS: pb.ERROR_CODE_DUPLICATE_REQUEST,
    grpc.StatusCode.RESOURCE_EXHAUSTED: pb.ERROR_CODE_OVERLOADED,
    grpc.StatusCode.UNAUTHENTICATED: pb.ERROR_CODE_UNAUTHENTICATED,
    grpc.StatusCode.PERMISSION_DENIED: pb.ERROR_CODE_FORBIDDEN,
}


class RouterLink:
    """`on_change` is called whenever `connected` or `dialling` changes."""

    def __init__(self, address: str, on_change: Callable[[], None], api_key: str | None, tls: MutualTls | None) -> None:
        self.address = address
        self.connected = False
        # Until the first try to connect has ended, either way.
        self.dialling = True
        self.draining = False
        # Set while the router turns our key down.
        self.refusal: RequestError | None = None
        self._on_change = on_change
        self._channel = open_channel(address, tls, WINDOW_BYTES)
        self._metadata = bearer_metadata(api_key)
        self.stub = InferenceStub(self._channel)
        # It takes bytes, so that a long prompt is serialised once. Two messages end to end read as one with both.
        self._multiplex = self._channel.stream_stream(MULTIPLEX, response_deserializer=pb.MultiplexResponse.FromString)
        self._tags = itertools.count(1)
        self._inboxes: dict[int, Inbox] = {}
        self._starts: dict[int, bytes] = {}
        self._cancels: list[int] = []
        self._unsent = asyncio.Event()

    @contextmanager
    def request(
        self, request: pb.GenerateRequest, timeout_s: float, choices: int = 1, seat: Seat | None = None
    ) -> Iterator[Inbox]:
        """Starts a request, and on the way out cancels it unless all its `choices` have ended."""
        assert self.connected
        tag = next(self._tags)
        self._starts[tag] = _start_message(tag, request, timeout_s, seat)
        inbox = self._inboxes[tag] = Inbox(choices)
        self._unsent.set()
        try:
            yield inbox
        finally:
            if self._inboxes.pop(tag, None) is not None and self._starts.pop(tag, None) is None:
                self._cancels.append(tag)
                self._unsent.set()

    async def run(self) -> None:
        """Keeps the stream open until cancelled."""
        async with self._channel:
            await self._dial()
            while True:
                await self._channel.channel_ready()
                await self._serve_stream()
                await asyncio.sleep(REOPEN_DELAY_S)

    async def _dial(self) -> None:
        while (state := self._channel.get_state(try_to_connect=True)) != grpc.ChannelConnectivity.READY:
            if state == grpc.ChannelConnectivity.TRANSIENT_FAILURE:
                self.dialling = False
                self._on_change()
                return
            await self._channel.wait_for_state_change(state)

    async def _serve_stream(self) -> None:
        call = self._multiplex(metadata=self._metadata)
        writer = asyncio.create_task(self._write(call))
        self.connected, self.dialling, self.draining = True, False, False
        self._on_change()
        reason, refusal = "closed its stream", None
        try:
            while (response := await call.read()) is not grpc.aio.EOF:
                for event in response.events:
                    self._deliver(event)
        except grpc.aio.AioRpcError as error:
            reason = f"was lost ({error.code().name})"
            if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                refusal = RequestError(f"Router {self.address}: {error.details()}", code=pb.ERROR_CODE_UNAUTHENTICATED)
        finally:
            writer.cancel()
            call.cancel()
            self.refusal = refusal
            self._disconnect(f"router {self.address} {reason}")

    def _deliver(self, event: pb.GenerateEvent) -> None:
        inbox = self._inboxes.get(event.tag)
        if inbox is None:  # it crossed our cancel
            return
        if event.HasField("error"):
            del self._inboxes[event.tag]
            if event.error.code == pb.ERROR_CODE_DRAINING:
                self.draining = True
                inbox.fail(RouterLost(f"router {self.address} is draining"))
            else:
                inbox.fail(RequestError.from_proto(event.error))
            return
        if event.HasField("finish"):
            inbox.open_choices -= 1
            if not inbox.open_choices:
                del self._inboxes[event.tag]
        inbox.put(event)

    async def _write(self, call: grpc.aio.StreamStreamCall) -> None:
        with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):  # the reader sees the same failure
            while True:
                await self._unsent.wait()
                self._unsent.clear()
                # Cancels go first and alone, so that a retry may reuse the rid of what it replaces.
                if self._cancels:
                    cancels, self._cancels = self._cancels, []
                    await call.write(pb.MultiplexRequest(cancels=cancels).SerializeToString())
                    self._unsent.set()
                elif self._starts:
                    await call.write(self._take_starts())
                    self._unsent.set()

    def _take_starts(self) -> bytes:
        message = bytearray()
        for tag in list(self._starts):
            message += self._starts.pop(tag)
            if len(message) > BATCH_BYTES:
                break
        return bytes(message)

    def _disconnect(self, reason: str) -> None:
        if self._inboxes:
            log.warning("%s with %d requests open", reason, len(self._inboxes))
        for inbox in self._inboxes.values():
            inbox.fail(self.refusal or RouterLost(reason))
        self._inboxes.clear()
        self._starts.clear()
        self._cancels.clear()
        self.connected = False
        self._on_change()


def refusal_in(error: grpc.aio.AioRpcError) -> RequestError | None:
    """What the router said, or None if the call failed with no word from it."""
    if detail := dict(tuple(error.trailing_metadata() or ())).get(ERROR_KEY):
        return RequestError.from_proto(pb.Error.FromString(detail))
    return RequestError(error.details(), code=REFUSALS[error.code()]) if error.code() in REFUSALS else None


def _start_message(tag: int, request: pb.GenerateRequest, timeout_s: float, seat: Seat | None) -> bytes:
    """Checked here, so that a failure is this caller's and not the shared stream's."""
    message = pb.MultiplexRequest()
    try:
        start = message.starts.add(tag=tag, timeout_s=timeout_s)
        start.request.CopyFrom(request)
        if seat:
            start.batch, start.batch_size = seat
        data = message.SerializeToString()
        if len(data) > MAX_REQUEST_BYTES:
            raise RequestError(f"The request is larger than {MAX_REQUEST_BYTES >> 20} MiB.")
        if request.HasField("chat"):  # the one part that can nest without end
            pb.MultiplexRequest.FromString(data)
    except ProtobufError as error:
        raise RequestError("The request is nested too deeply.") from error
    return data

"""The asynchronous client of the routers' gRPC API."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterable, Iterable
from typing import TYPE_CHECKING, Any, Self

import grpc

from baton.client.changes import Bytes, change_model
from baton.client.inbox import RouterLost
from baton.client.link import ERROR_KEY as ERROR_KEY
from baton.client.link import REFUSALS, RouterLink, refusal_in
from baton.client.received import Received
from baton.client.routers import Routers
from baton.client.together import Together
from baton.client.tries import one_try
from baton.cluster.errors import RequestError
from baton.cluster.keys import bearer_metadata
from baton.cluster.tls import MutualTls
from baton.proto import inference_pb2 as pb
from baton.proto.admin_pb2 import AdminRequest, AdminResponse
from baton.proto.model_pb2 import ChangeModelRequest, ChangeModelResponse, GetWeightsRequest, GetWeightsResponse

if TYPE_CHECKING:
    from baton.cluster.tracer import Tracer

ROUTER_WAIT_S = 60.0
MAX_TRIES = 8
CALL_TIMEOUT_S = 5.0
# For calls whose work grows with their input, or that wait for nodes.
LONG_CALL_TIMEOUT_S = 60.0
TWIN_WAIT_S = 4.0


class Client:
    """Use as `async with Client(addresses) as client`. Every failure is a `RequestError`.

    A request waits up to `router_wait_s` each time that it needs a router, and fails once `max_tries` routers in a row
    were lost before they gave it a token.
    """

    def __init__(
        self,
        addresses: Iterable[str] = (),
        router_wait_s: float = ROUTER_WAIT_S,
        max_tries: int = MAX_TRIES,
        *,
        api_key: str | None = None,
        tls: MutualTls | None = None,
        tracer: "Tracer | None" = None,
    ) -> None:
        self.tracer = tracer
        self._router_wait_s = router_wait_s
        self._max_tries = max_tries
        self._routers = Routers(api_key, tls)
        self._api_key = api_key
        self._routers.update(addresses)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Requests that are still open fail."""
        await self._routers.close()

    def set_routers(self, addresses: Iterable[str]) -> None:
        """A router that is left out stays in use for as long as its stream lives."""
        self._routers.update(addresses)

    async def generate(
        self, request: pb.GenerateRequest, timeout_s: float | None = None, together: Together | None = None
    ) -> AsyncGenerator[pb.GenerateEvent, None]:
        """The request's events: `accepted` in the first, `finish` in each choice's last, and all else once.

        Events of one choice that the caller is too slow for are merged. Closing the generator cancels the request.
        """
        deadline = None if timeout_s is None else time.monotonic() + timeout_s
        attempt = pb.GenerateRequest()
        attempt.CopyFrom(request)
        attempt.rid = request.rid or uuid.uuid4().hex
        received = Received(request)
        session_id, asked = request.session_params.id, set[RouterLink]()
        tries, twin_gone_at = 0, 0.0
        if together and (session_id or received.accepted is not None):  # it has a router of its own, or was admitted
            together.leave()
            together = None
        try:
            while True:
                seat = await together.gather() if together else None
                if session_id:
                    link = await self._find_session(session_id, asked)
                else:
                    key = together.key if together else attempt.rid
                    link = self._routers.choose(key) or await self._wait_for_router(key, deadline)
                progress_before = received.progress()
                try:
                    with (
                        one_try(self.tracer, request.traceparent, attempt, link.address),
                        link.request(attempt, _time_left_s(deadline), received.open_choices(), seat) as inbox,
                    ):
                        while True:
                            event = await inbox.get()
                            if together:
                                together.leave()
                                together = None
                            if not received.add(event):
                                continue
                            if event.HasField("finish"):
                                received.finish(event.choice)
                                if not received.open_choices():
                                    break
                            yield event
                    yield event
                    return
                except RouterLost as loss:
                    tries = 0 if received.progress() > progress_before else tries + 1
                    if tries >= self._max_tries:
                        raise _unavailable(f"Gave up after {tries} tries without progress: {loss}.") from None
                    if received.accepted is not None:
                        attempt.resume.CopyFrom(received.to_resume())
                    twin_gone_at = time.monotonic() + TWIN_WAIT_S
                except RequestError as error:
                    if session_id and error.code == pb.ERROR_CODE_SESSION_NOT_FOUND:
                        asked.add(link)
                    # A router may still hold the first try, for as long as it takes to notice the broken stream.
                    elif error.code == pb.ERROR_CODE_DUPLICATE_REQUEST and time.monotonic() <= twin_gone_at:
                        await asyncio.sleep(TWIN_WAIT_S / 20)
                    else:
                        raise
        finally:
            if together:
                together.leave()

    async def abort(self, rid: str) -> int:
        """Ends the request with FINISH_REASON_ABORT, wherever it runs. Returns how many requests that was."""
        return (await self._call("Abort", pb.AbortRequest(rid=rid))).aborted

    async def abort_all(self, admin_key: str) -> int:
        return (await self._call("Abort", pb.AbortRequest(abort_all=True), admin_key)).aborted

    async def list_models(self) -> pb.ListModelsResponse:
        return await self._call("ListModels", pb.ListModelsRequest())

    async def get_cluster(self) -> pb.GetClusterResponse:
        return await self._call("GetCluster", pb.GetClusterRequest())

    async def get_model_info(self) -> pb.ModelInfo:
        return await self._call("GetModelInfo", pb.GetModelInfoRequest())

    async def tokenize(self, request: pb.TokenizeRequest) -> pb.TokenizeResponse:
        return await self._call("Tokenize", request, timeout_s=LONG_CALL_TIMEOUT_S)

    async def detokenize(self, request: pb.DetokenizeRequest) -> pb.DetokenizeResponse:
        return await self._call("Detokenize", request, timeout_s=LONG_CALL_TIMEOUT_S)

    async def flush_cache(self, admin_key: str) -> pb.FlushCacheResponse:
        return await self._call("FlushCache", pb.FlushCacheRequest(), admin_key, LONG_CALL_TIMEOUT_S)

    async def admin(self, request: AdminRequest, admin_key: str) -> AdminResponse:
        return await self._call("Admin", request, admin_key, LONG_CALL_TIMEOUT_S)

    async def change_model(
        self, request: ChangeModelRequest, admin_key: str, data: AsyncIterable[Bytes] | None = None
    ) -> ChangeModelResponse:
        """`data` is an upload's file. Every client asks the same router, which makes one change at a time."""
        if link := await self._routers.next_for("ChangeModel", ()):
            return await change_model(link, request, admin_key, data)
        raise self._routers.refusal() or _unavailable("No router is connected, so nothing has changed.")

    async def get_weights(self, request: GetWeightsRequest, admin_key: str) -> GetWeightsResponse:
        return await self._call("GetWeights", request, admin_key, LONG_CALL_TIMEOUT_S)

    async def open_session(self, session_id: str = "", timeout_s: float = 0, capacity_tokens: int = 0) -> str:
        """Returns the id. The session opens on the router that every client will ask for it first."""
        session_id = session_id or uuid.uuid4().hex
        request = pb.OpenSessionRequest(session_id=session_id, timeout_s=timeout_s, capacity_tokens=capacity_tokens)
        reason, asked = "No router is connected.", set[RouterLink]()
        while link := await self._routers.next_for(session_id, asked):
            asked.add(link)
            try:
                return (await self._ask(link, "OpenSession", request)).session_id
            except RouterLost as loss:
                reason = str(loss)
        raise self._routers.refusal() or _unavailable(reason)

    async def close_session(self, session_id: str) -> None:
        asked: set[RouterLink] = set()
        while True:
            link = await self._find_session(session_id, asked)
            asked.add(link)
            try:
                await self._ask(link, "CloseSession", pb.CloseSessionRequest(session_id=session_id))
                return
            except RouterLost:
                continue
            except RequestError as error:
                if error.code != pb.ERROR_CODE_SESSION_NOT_FOUND:
                    raise

    async def _wait_for_router(self, rid: str, deadline: float | None) -> RouterLink:
        wait_s = self._router_wait_s if deadline is None else min(self._router_wait_s, _time_left_s(deadline))
        try:
            async with asyncio.timeout(wait_s):
                return await self._routers.wait_for(rid)
        except TimeoutError:
            if wait_s < self._router_wait_s:
                raise _deadline_exceeded() from None
            raise _unavailable(f"No router could be reached within {wait_s:g} s.") from None

    async def _find_session(self, session_id: str, asked: set[RouterLink]) -> RouterLink:
        """Never waits for a router to return, since it would have lost its sessions."""
        if link := await self._routers.next_for(session_id, asked):
            return link
        message = f"No router holds session {session_id[:200]!r}. It was closed, expired, or was lost with its router."
        raise self._routers.refusal() or RequestError(message, "session_params", pb.ERROR_CODE_SESSION_NOT_FOUND)

    async def _call(self, method: str, request: Any, key: str | None = None, timeout_s: float = CALL_TIMEOUT_S) -> Any:
        """Asks each connected router in turn. Probes use these calls, so they never wait for a router to appear."""
        reason = "No router is connected."
        for link in await self._routers.dialled():
            try:
                return await self._ask(link, method, request, key, timeout_s)
            except RouterLost as loss:
                reason = str(loss)
        raise self._routers.refusal() or _unavailable(reason)

    async def _ask(
        self, link: RouterLink, method: str, request: Any, key: str | None = None, timeout_s: float = CALL_TIMEOUT_S
    ) -> Any:
        metadata = bearer_metadata(key or self._api_key)
        try:
            return await getattr(link.stub, method)(request, timeout=timeout_s, metadata=metadata)
        except grpc.aio.AioRpcError as error:
            refusal = refusal_in(error)
            if refusal and error.code() in REFUSALS:
                raise refusal from None
            silence = f"Router {link.address} did not answer ({error.code().name}: {error.details()})."
            raise RouterLost(error.details() if refusal else silence) from None
        except grpc.aio.UsageError:  # the link was closed while we asked another
            raise RouterLost(f"Router {link.address} has left.") from None


def _time_left_s(deadline: float | None) -> float:
    """As `Start.timeout_s` has it: 0 for no deadline."""
    if deadline is None:
        return 0.0
    if (left_s := deadline - time.monotonic()) <= 0:
        raise _deadline_exceeded()
    return left_s


def _deadline_exceeded() -> RequestError:
    return RequestError("The request's deadline passed.", code=pb.ERROR_CODE_DEADLINE_EXCEEDED)


def _unavailable(message: str) -> RequestError:
    return RequestError(message, code=pb.ERROR_CODE_UNAVAILABLE)

"""The asynchronous client of the routers' gRPC API."""

import asyncio
import copy
import time
import uuid
from array import array
from collections.abc import AsyncGenerator, Iterable
from typing import Any, Self

import grpc

from baton.client.inbox import RouterLost
from baton.client.link import RouterLink
from baton.client.routers import Routers
from baton.cluster.errors import RequestError
from baton.cluster.keys import bearer_metadata
from baton.cluster.tls import MutualTls
from baton.proto import inference_pb2 as pb

ROUTER_WAIT_S = 60.0
MAX_TRIES = 8
CALL_TIMEOUT_S = 5.0
TWIN_WAIT_S = 4.0
REFUSALS = {
    grpc.StatusCode.INVALID_ARGUMENT: pb.ERROR_CODE_INVALID_REQUEST,
    grpc.StatusCode.UNAUTHENTICATED: pb.ERROR_CODE_UNAUTHENTICATED,
    grpc.StatusCode.PERMISSION_DENIED: pb.ERROR_CODE_FORBIDDEN,
}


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
    ) -> None:
        self._router_wait_s = router_wait_s
        self._max_tries = max_tries
        self._routers = Routers(api_key, tls)
        self._api_key = api_key
        self._routers.update(addresses)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._routers.close()

    def set_routers(self, addresses: Iterable[str]) -> None:
        """A router that is left out stays in use for as long as its stream lives."""
        self._routers.update(addresses)

    async def generate(
        self, request: pb.GenerateRequest, timeout_s: float | None = None
    ) -> AsyncGenerator[pb.GenerateEvent, None]:
        """The request's events: `accepted` in the first, `finish` in the last, and each token and character once.

        Events that the caller is too slow for are merged. Closing the generator cancels the request.
        """
        deadline = None if timeout_s is None else time.monotonic() + timeout_s
        attempt = pb.GenerateRequest()
        attempt.CopyFrom(request)
        attempt.rid = request.rid or uuid.uuid4().hex
        received = _Received(request.resume)
        tries, twin_gone_at = 0, 0.0
        while True:
            link = self._routers.choose(attempt.rid) or await self._wait_for_router(attempt.rid, deadline)
            tokens_before = len(received.output_ids)
            try:
                with link.request(attempt, _time_left_s(deadline)) as inbox:
                    while True:
                        event = await inbox.get()
                        if received.add(event):
                            yield event
                        if event.HasField("finish"):
                            return
            except RouterLost as loss:
                tries = 0 if len(received.output_ids) > tokens_before else tries + 1
                if tries >= self._max_tries:
                    raise _unavailable(f"Gave up after {tries} tries without progress: {loss}.") from None
                if received.accepted is not None:
                    attempt.resume.CopyFrom(received.to_resume())
                twin_gone_at = time.monotonic() + TWIN_WAIT_S
            except RequestError as error:
                # A router may still hold the first try, for as long as it takes to notice the broken stream.
                if error.code != pb.ERROR_CODE_DUPLICATE_REQUEST or time.monotonic() > twin_gone_at:
                    raise
                await asyncio.sleep(TWIN_WAIT_S / 20)

    async def abort(self, rid: str) -> int:
        """Ends the request with FINISH_REASON_ABORT, wherever it runs. Returns how many requests that was."""
        return (await self._call("Abort", pb.AbortRequest(rid=rid))).aborted

    async def abort_all(self, admin_key: str) -> int:
        return (await self._call("Abort", pb.AbortRequest(abort_all=True), admin_key)).aborted

    async def list_models(self) -> pb.ListModelsResponse:
        return await self._call("ListModels", pb.ListModelsRequest())

    async def get_cluster(self) -> pb.GetClusterResponse:
        return await self._call("GetCluster", pb.GetClusterRequest())

    async def _wait_for_router(self, rid: str, deadline: float | None) -> RouterLink:
        wait_s = self._router_wait_s if deadline is None else min(self._router_wait_s, _time_left_s(deadline))
        try:
            async with asyncio.timeout(wait_s):
                return await self._routers.wait_for(rid)
        except TimeoutError:
            if wait_s < self._router_wait_s:
                raise _deadline_exceeded() from None
            raise _unavailable(f"No router could be reached within {wait_s:g} s.") from None

    async def _call(self, method: str, request: Any, key: str | None = None) -> Any:
        """Asks each connected router in turn. Probes use these calls, so they never wait for a router to appear."""
        reason, metadata = "No router is connected.", bearer_metadata(key or self._api_key)
        for link in self._routers.connected():
            try:
                return await getattr(link.stub, method)(request, timeout=CALL_TIMEOUT_S, metadata=metadata)
            except grpc.aio.AioRpcError as error:
                if error.code() in REFUSALS:
                    raise RequestError(error.details(), code=REFUSALS[error.code()]) from None
                reason = f"Router {link.address} did not answer ({error.code().name})."
            except grpc.aio.UsageError:  # the link was closed while we asked another
                continue
        raise self._routers.refusal() or _unavailable(reason)


class _Received:
    """What a resume must tell the next router."""

    def __init__(self, earlier: pb.Resume) -> None:
        self.accepted = earlier.accepted if earlier.HasField("accepted") else None
        self.output_ids = array("I", earlier.output_ids)
        self._text_length = earlier.text_length
        self._cached_tokens = earlier.cached_tokens

    def add(self, event: pb.GenerateEvent) -> bool:
        """False if `event` holds nothing new for the caller."""
        news = True
        if event.HasField("accepted"):
            if self.accepted is None:
                self.accepted = copy.deepcopy(event.accepted)  # or it would keep the whole batch of events alive
            else:
                event.ClearField("accepted")
                news = bool(event.token_ids or event.text or event.HasField("finish"))
        self.output_ids.fromlist(event.token_ids[:])
        event.text_offset = self._text_length
        self._text_length += len(event.text)
        self._cached_tokens = event.cached_tokens or self._cached_tokens
        return news

    def to_resume(self) -> pb.Resume:
        return pb.Resume(
            accepted=self.accepted,
            output_ids=self.output_ids,
            text_length=self._text_length,
            cached_tokens=self._cached_tokens,
        )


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

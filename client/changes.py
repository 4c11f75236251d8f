"""One `ChangeModel` call. It has no deadline, and is never sent twice: a lost router may have made the change."""

import asyncio
from collections.abc import AsyncIterable
from contextlib import suppress

import grpc

from baton.client.link import RouterLink, refusal_in
from baton.cluster.errors import RequestError
from baton.cluster.keys import bearer_metadata
from baton.proto import inference_pb2 as pb
from baton.proto.model_pb2 import ChangeModelRequest, ChangeModelResponse

PIECE_BYTES = 1 << 20

Bytes = bytes | bytearray | memoryview


async def change_model(
    link: RouterLink, request: ChangeModelRequest, admin_key: str, data: AsyncIterable[Bytes] | None
) -> ChangeModelResponse:
    """If `data` raises, the call is cancelled, so the router never takes a part for the whole."""
    call = link.stub.ChangeModel(metadata=bearer_metadata(admin_key))
    is_sent = False

    async def send() -> None:
        nonlocal is_sent
        with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):  # the call has ended, and its status says why
            await call.write(request)
            if data is not None:
                await _upload(call, data)
            is_sent = True
            await call.done_writing()

    sending = asyncio.create_task(send())
    # A write that fails after the router's answer would make grpc.aio replace that answer with an internal error.
    call.add_done_callback(lambda _: sending.cancel())
    try:
        await asyncio.wait([sending])
        if not sending.cancelled():
            sending.result()
        return await call
    except grpc.aio.AioRpcError as error:
        raise refusal_in(error) or _lost(link, is_sent) from None
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise _lost(link, is_sent) from None  # the link has closed its channel
    finally:
        sending.cancel()
        call.cancel()


async def _upload(call: grpc.aio.StreamUnaryCall, data: AsyncIterable[Bytes]) -> None:
    """In pieces of one size, however the data comes."""
    piece = bytearray()
    async for chunk in data:
        rest = memoryview(chunk).cast("B")
        while len(rest) >= (room := PIECE_BYTES - len(piece)):
            await call.write(ChangeModelRequest(data=b"".join((piece, rest[:room]))))
            piece, rest = bytearray(), rest[room:]
        piece += rest
    if piece:
        await call.write(ChangeModelRequest(data=bytes(piece)))


def _lost(link: RouterLink, is_sent: bool) -> RequestError:
    outcome = (
        "before it answered, so the change may or may not have been made. The cluster's state shows which."
        if is_sent
        else "before it had the whole call, so nothing has changed."
    )
    return RequestError(f"Router {link.address} was lost {outcome}", code=pb.ERROR_CODE_UNAVAILABLE)

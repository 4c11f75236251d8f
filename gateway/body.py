"""From a request's bytes to plain JSON values, within stated limits."""

import asyncio
import codecs
from itertools import accumulate
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request

from baton.cluster.errors import RequestError

# Room for a request's 32 MiB of images or audio, in base64.
MAX_BODY_BYTES = 48 << 20
MAX_DEPTH = 64
MAX_VALUES = 2_000_000
MAX_STRINGS = 200_000
MAX_CONTAINERS = 100_000
BODY_TIMEOUT_S = 60.0
# A larger body or reply is worked on in a thread, so that other streams go on meanwhile.
INLINE_BYTES = 128 << 10

_NOT_STRUCTURE = bytes(byte for byte in range(256) if byte not in b'"[]{},')
_DEPTH_STEP = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}


async def read_json(request: Request) -> Any:
    body = await read_body(request)
    return decode_json(body) if len(body) <= INLINE_BYTES else await asyncio.to_thread(decode_json, body)


async def read_body(request: Request) -> bytes:
    too_large = f"The body is larger than {MAX_BODY_BYTES >> 20} MiB."
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise HTTPException(413, too_large)
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise HTTPException(413, too_large)
    except TimeoutError:
        message = f"The body did not arrive within {BODY_TIMEOUT_S:g} s."
        raise HTTPException(408, message, {"connection": "close"}) from None
    return bytes(body)


def decode_json(body: bytes) -> Any:
    body = body.removeprefix(codecs.BOM_UTF8)
    _check_structure(body)
    try:
        return msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(f"The body is not valid JSON: {error}.") from None


def _check_structure(body: bytes) -> None:
    """Measures the JSON without building it, since a small body can decode to a very large heap."""
    if len(body) < MAX_CONTAINERS and body.count(b"[") + body.count(b"{") <= MAX_DEPTH:
        return  # too small to pass any limit
    marks = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    if marks.count(b'"') > 2 * MAX_STRINGS:
        raise RequestError(f"The body has more than {MAX_STRINGS} strings.")
    outside_strings = b"".join(marks.split(b'"')[::2])
    if outside_strings.count(b",") >= MAX_VALUES:
        raise RequestError(f"The body has more than {MAX_VALUES} values.")
    brackets = outside_strings.replace(b",", b"")
    if max(accumulate(map(_DEPTH_STEP.__getitem__, brackets[: 2 * MAX_CONTAINERS])), default=0) > MAX_DEPTH:
        raise RequestError(f"The body is nested more than {MAX_DEPTH} levels deep.")
    if len(brackets) > 2 * MAX_CONTAINERS:
        raise RequestError(f"The body has more than {MAX_CONTAINERS} arrays and objects.")

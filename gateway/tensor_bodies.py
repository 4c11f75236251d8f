"""The body of /update_weights_from_tensor: a safetensors file of any size, or JSON that holds some in base64."""

import asyncio
import base64
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request

from baton.client.changes import Bytes
from baton.cluster.errors import RequestError
from baton.gateway.body import BODY_TIMEOUT_S, decode_json
from baton.gateway.model_fields import Update, UpdateFromTensor, UpdateFromUpload

# JSON is held in memory, about three times over.
MAX_JSON_BYTES = 2 << 30
# A safetensors file starts with the length of its JSON header.
LENGTH_BYTES = 8
PARAM = "serialized_named_tensors"


class _Entry(msgspec.Struct):
    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]


async def read_update(request: Request) -> tuple[Update, AsyncIterator[Bytes] | None]:
    """The first bytes say which kind of body it is, since few callers set a content type for a file."""
    chunks, body = _chunks(request), bytearray()
    while len(body) <= LENGTH_BYTES and (chunk := await anext(chunks, None)) is not None:
        body += chunk
    options = _query_options(request)
    if _is_safetensors(body):
        return UpdateFromUpload.parse(options), _joined([body], chunks)
    if not body.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{") and body.strip():
        raise _not_safetensors("The body", "")
    async for chunk in chunks:
        body += chunk
        if len(body) > MAX_JSON_BYTES:
            raise HTTPException(413, f"JSON takes at most {MAX_JSON_BYTES >> 30} GiB; send the file as the body.")
    given = await asyncio.to_thread(lambda: decode_json(bytes(body)))
    if not isinstance(given, dict):
        raise _not_safetensors("The body", "")
    if twice := options.keys() & given.keys():
        raise RequestError(f"{min(twice)[:100]!r} is in both the query and the body.", min(twice)[:100])
    fields = UpdateFromTensor.parse(given | options)
    if (texts := fields.serialized_named_tensors) is None:
        return fields, None
    return fields, _joined(await asyncio.to_thread(_one_file, [texts] if isinstance(texts, str) else texts))


async def _chunks(request: Request) -> AsyncIterator[bytes]:
    """The whole may take any time, but a sender that has stalled must not hold up every other change."""
    stream = request.stream()
    while True:
        try:
            async with asyncio.timeout(BODY_TIMEOUT_S):
                chunk = await anext(stream, None)
        except TimeoutError:
            raise RequestError(f"The body stalled for {BODY_TIMEOUT_S:g} s, so nothing has changed.") from None
        if chunk is None:
            return
        yield chunk


async def _joined(first: list[Bytes], rest: AsyncIterator[bytes] | None = None) -> AsyncIterator[Bytes]:
    for part in first:
        yield part
    if rest:
        async for chunk in rest:
            yield chunk


def _query_options(request: Request) -> dict[str, Any]:
    """A query has only text, so each value takes its field's type. What does not fit stays, to be refused by name."""
    options: dict[str, Any] = dict(request.query_params)
    for field in msgspec.structs.fields(UpdateFromUpload):
        if field.name in options and isinstance(field.default, bool | int):
            with suppress(msgspec.ValidationError):
                options[field.name] = msgspec.convert(options[field.name], field.type, strict=False)
    return options


def _is_safetensors(data: Bytes) -> bool:
    """No header reaches 4 GiB, and neither JSON nor a pickle starts like this."""
    return data[4 : LENGTH_BYTES + 1] == b"\0\0\0\0{"


def _one_file(texts: list[str]) -> list[Bytes]:
    """SGLang's scripts send the same text for each rank. Texts that differ are parts of one update."""
    files = [_decoded(text) for text in dict.fromkeys(texts)]
    if len(files) == 1:
        return [files[0]]
    header: dict[str, _Entry] = {}
    parts: list[Bytes] = []
    start = 0
    for file in files:
        entries, data = _split(file)
        for name, entry in entries.items():
            if name in header:
                raise RequestError(f"{PARAM} holds the tensor {name[:200]!r} twice.", PARAM)
            begin, end = entry.data_offsets
            header[name] = _Entry(entry.dtype, entry.shape, (start + begin, start + end))
        parts.append(data)
        start += len(data)
    text = msgspec.json.encode(header)
    return [len(text).to_bytes(LENGTH_BYTES, "little") + text, *parts]


def _decoded(text: str) -> bytes:
    try:
        data = base64.b64decode(text.replace("\n", ""), validate=True)
    except ValueError:
        raise RequestError(f"{PARAM} is not base64.", PARAM) from None
    if not _is_safetensors(data):
        raise _not_safetensors(PARAM, PARAM)
    return data


def _split(file: bytes) -> tuple[dict[str, _Entry], memoryview]:
    data_start = LENGTH_BYTES + int.from_bytes(file[:LENGTH_BYTES], "little")
    try:
        header = decode_json(file[LENGTH_BYTES:data_start])
        header.pop("__metadata__", None)
        entries = msgspec.convert(header, dict[str, _Entry])
    except (RequestError, msgspec.ValidationError):
        raise RequestError(f"{PARAM} holds a safetensors file with a broken header.", PARAM) from None
    data = memoryview(file)[data_start:]
    offsets = [offset for entry in entries.values() for offset in entry.data_offsets]
    if (min(offsets, default=0), max(offsets, default=0)) != (0, len(data)):
        raise RequestError(
            f"{PARAM} holds a safetensors file that is truncated, or longer than its header says.", PARAM
        )
    return entries, data


def _not_safetensors(what: str, param: str) -> RequestError:
    return RequestError(
        f"{what} is not a safetensors file. A pickle, such as SGLang's MultiprocessingSerializer makes, would run a "
        f"caller's code on the server. Send safetensors.torch.save(tensors) as the body or in base64 as {PARAM}, or "
        "CUDA handles as cuda_ipc.",
        param,
    )

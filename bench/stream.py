"""One streamed completion, and when each of its tokens came."""

import time
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec


@dataclass
class Stream:
    prompt_tokens: int
    started_s: float
    ended_s: float = 0.0
    # For each chunk that had tokens: when it came, and how many had come by then.
    times_s: list[float] = field(default_factory=list)
    totals: list[float] = field(default_factory=list)
    cached_tokens: int = 0
    error: str = ""


class _Choice(msgspec.Struct):
    text: str | None = None
    token_ids: list[int] | None = None
    finish_reason: str | None = None


class _Chunk(msgspec.Struct):
    choices: tuple[_Choice, ...] = ()
    usage: dict[str, Any] | None = None
    error: Any = None


class _Failure(Exception):
    pass


async def run_stream(session: aiohttp.ClientSession, url: str, body: dict[str, Any]) -> Stream:
    """A failure is recorded in the result, never raised."""
    content = msgspec.json.encode({**body, "stream": True, "stream_options": {"include_usage": True}})
    stream = Stream(len(body["prompt"]), time.perf_counter())
    try:
        async with session.post(url, data=content, headers={"content-type": "application/json"}) as response:
            if response.status != 200:
                raise _Failure(f"HTTP {response.status}: {await response.text(errors='replace')}")
            _apply_usage(stream, await _read(response, stream))
        if (tokens := round(stream.totals[-1]) if stream.totals else 0) != body["max_tokens"]:
            raise _Failure(f"the reply had {tokens} tokens, not {body['max_tokens']}")
    except (_Failure, aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
        stream.error = " ".join(str(error).split())[:300] or type(error).__name__
    stream.ended_s = time.perf_counter()
    return stream


async def _read(response: aiohttp.ClientResponse, stream: Stream) -> dict[str, Any]:
    """Returns the usage, if the server sent it."""
    decode = msgspec.json.Decoder(_Chunk).decode
    usage: dict[str, Any] = {}
    pending, total, done = b"", 0, False
    async for data in response.content.iter_any():
        now_s, before = time.perf_counter(), total
        *lines, pending = (pending + data).split(b"\n")
        for line in lines:
            if not line.startswith(b"data:"):
                continue
            if (payload := line[5:].strip()) == b"[DONE]":
                done = True
                continue
            chunk = decode(payload)
            if chunk.error:
                raise _Failure(chunk.error)
            usage = chunk.usage or usage
            for choice in chunk.choices:
                if choice.token_ids is not None:
                    total += len(choice.token_ids)
                elif choice.text or not choice.finish_reason:
                    total += 1
        if total > before:
            stream.times_s.append(now_s)
            stream.totals.append(total)
    if not done:
        raise _Failure("the stream ended without [DONE]")
    return usage


def _apply_usage(stream: Stream, usage: dict[str, Any]) -> None:
    stream.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    # A server that sends no token_ids may still put several tokens in a chunk. Spread its count evenly.
    if stream.totals and (tokens := usage.get("completion_tokens")):
        stream.totals = [total * tokens / stream.totals[-1] for total in stream.totals]

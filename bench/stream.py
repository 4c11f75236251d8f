"""One streamed completion, and when each of its tokens came."""

import time
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec

MAX_LINE_BYTES = 1 << 24


@dataclass
class Stream:
    prompt_tokens: int
    started_s: float
    ended_s: float = 0.0
    # For each read that brought tokens: when it came, and how many had come by then.
    times_s: list[float] = field(default_factory=list)
    totals: list[float] = field(default_factory=list)
    cached_tokens: int = 0
    error: str = ""
    # How long after it was due it was sent.
    late_s: float = 0.0


class _Delta(msgspec.Struct):
    role: str | None = None
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: _Delta | None = None
    token_ids: list[int] | None = None
    finish_reason: str | None = None

    def tokens(self) -> int:
        if self.token_ids is not None:
            return len(self.token_ids)
        delta = self.delta
        if self.text or (delta and (delta.content or delta.reasoning_content or delta.reasoning)):
            return 1
        # A token may have no text. But a chat's opening chunk can leave before the prompt has been computed.
        return 0 if self.finish_reason or (delta and delta.role) else 1


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Chunk(msgspec.Struct):
    choices: tuple[_Choice, ...] | None = None
    usage: _Usage | None = None
    error: Any = None


class _Failure(Exception):
    pass


async def run_stream(session: aiohttp.ClientSession, url: str, body: dict[str, Any], input_len: int) -> Stream:
    """A failure is recorded in the result, never raised."""
    content = msgspec.json.encode({**body, "stream": True, "stream_options": {"include_usage": True}})
    stream = Stream(input_len, time.perf_counter())
    try:
        async with session.post(url, data=content, headers={"content-type": "application/json"}) as response:
            if response.status != 200:
                raise _Failure(f"HTTP {response.status}: {await response.text(errors='replace')}")
            _apply_usage(stream, await _read(response, stream))
        if stream.prompt_tokens < input_len:
            raise _Failure(f"the server cut the prompt to {stream.prompt_tokens} tokens")
        tokens = round(stream.totals[-1]) if stream.totals else 0
        if not tokens or (body.get("ignore_eos") and tokens != body["max_tokens"]):
            raise _Failure(f"the reply had {tokens} tokens, not {body['max_tokens']}")
    except (_Failure, aiohttp.ClientError, TimeoutError, msgspec.DecodeError, UnicodeDecodeError) as error:
        stream.error = " ".join(str(error).split())[:300] or type(error).__name__
    stream.ended_s = time.perf_counter()
    return stream


async def _read(response: aiohttp.ClientResponse, stream: Stream) -> _Usage:
    decode = msgspec.json.Decoder(_Chunk).decode
    usage, pending, total, done = _Usage(), b"", 0, False
    async for data in response.content.iter_any():
        now_s, before = time.perf_counter(), total
        *lines, pending = (pending + data).split(b"\n")
        if len(pending) > MAX_LINE_BYTES:
            raise _Failure(f"a line of the stream is longer than {MAX_LINE_BYTES} bytes")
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
            for choice in chunk.choices or ():
                total += choice.tokens()
        if total > before:
            stream.times_s.append(now_s)
            stream.totals.append(total)
    if not done:
        raise _Failure("the stream ended without [DONE]")
    return usage


def _apply_usage(stream: Stream, usage: _Usage) -> None:
    stream.prompt_tokens = usage.prompt_tokens or stream.prompt_tokens
    stream.cached_tokens = (usage.prompt_tokens_details or _PromptDetails()).cached_tokens or 0
    # A server that sends no token_ids may still put several tokens in a chunk. Spread its count evenly.
    if stream.totals and (tokens := usage.completion_tokens):
        stream.totals = [total * tokens / stream.totals[-1] for total in stream.totals]

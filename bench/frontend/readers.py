"""Callers that cost far less than the server that they measure: they keep what arrives, and count it afterwards."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from baton.bench.frontend.pace import IDLE_STEPS_PER_S
from baton.cluster.addresses import split_address
from baton.cluster.channels import open_channel
from baton.cluster.errors import StartError
from baton.proto import inference_pb2 as pb

PROMPT = [1] * 16
# No row lasts long enough to reach it.
ENDLESS_TOKENS = 1_000_000
TOKEN_IDS = re.compile(rb'"token_ids":\[([0-9,]+)\]')
LAST_CHUNK = b"\r\n0\r\n\r\n"


class Count(NamedTuple):
    events: int
    tokens: int


@dataclass
class Streams:
    """What each open connection has received, and how to count a run of those bytes."""

    count: Callable[[list[bytes]], Count]
    received: list[list[bytes]] = field(default_factory=list)


class Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self.received: list[bytes] = []
        self._wanted = b""
        self._seen: asyncio.Future[float] | None = None

    def data_received(self, data: bytes) -> None:
        self.received.append(data)
        if self._seen:
            self._look()

    def connection_lost(self, error: Exception | None) -> None:
        if self._seen and not self._seen.done():
            self._seen.set_exception(StartError("the server closed a connection in the middle of a reply"))

    def until(self, wanted: bytes) -> "asyncio.Future[float]":
        """The time at which these bytes had arrived."""
        self._wanted = wanted
        seen = self._seen = asyncio.get_running_loop().create_future()
        self._look()
        return seen

    def _look(self) -> None:
        assert self._seen
        now, reply = time.perf_counter(), b"".join(self.received)
        if self._wanted in reply:
            self._seen.set_result(now)
        elif b'"error"' in reply:
            self._seen.set_exception(StartError(f"a request failed: {reply.splitlines()[-1][:300]!r}"))
        else:
            return
        self._seen = None


def completion_request(prompt: list[int], max_tokens: int, steps_per_s: int) -> bytes:
    fields = {"prompt": prompt, "max_tokens": max_tokens, "seed": steps_per_s, "stream": True, "ignore_eos": True}
    body = msgspec.json.encode(fields)
    return b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)


async def first_token_times_s(address: str, prompt: list[int], requests: int, pause_s: float) -> list[float]:
    """One request at a time, on one connection. The pause lets every process go back to sleep."""
    request, times_s = completion_request(prompt, 1, IDLE_STEPS_PER_S), []
    transport, connection = await asyncio.get_running_loop().create_connection(Connection, *split_address(address))
    try:
        for _ in range(requests):
            await asyncio.sleep(pause_s)
            connection.received.clear()
            sent_at = time.perf_counter()
            transport.write(request)
            times_s.append(await connection.until(b"data: ") - sent_at)
            await connection.until(LAST_CHUNK)
    finally:
        transport.close()
    return times_s


@asynccontextmanager
async def http_streams(address: str, count: int, steps_per_s: int) -> AsyncIterator[Streams]:
    """Streams that have all had their first event."""
    loop, request = asyncio.get_running_loop(), completion_request(PROMPT, ENDLESS_TOKENS, steps_per_s)
    opened = [await loop.create_connection(Connection, *split_address(address)) for _ in range(count)]
    try:
        for transport, _ in opened:
            transport.write(request)
        await asyncio.gather(*(connection.until(b"data: ") for _, connection in opened))
        yield Streams(_count_sse, [connection.received for _, connection in opened])
    finally:
        for transport, _ in opened:
            transport.close()


@asynccontextmanager
async def grpc_streams(address: str, count: int, steps_per_s: int) -> AsyncIterator[Streams]:
    """The same on one Multiplex call, as a gateway makes it."""
    params = pb.SamplingParams(max_new_tokens=ENDLESS_TOKENS, seed=steps_per_s, ignore_eos=True)
    request = pb.GenerateRequest(input_ids=pb.TokenIds(ids=PROMPT), sampling_params=params)
    starts = pb.MultiplexRequest(starts=[pb.MultiplexRequest.Start(tag=tag, request=request) for tag in range(count)])
    received: list[bytes] = []
    async with open_channel(address) as channel:
        call = channel.stream_stream("/baton.v1.Inference/Multiplex")()
        await call.write(starts.SerializeToString())
        waiting = set(range(count))
        while waiting:
            for event in pb.MultiplexResponse.FromString(await call.read()).events:
                if event.HasField("error"):
                    raise StartError(f"a request failed: {event.error.message}")
                if event.token_ids:
                    waiting.discard(event.tag)

        async def read() -> None:
            while isinstance(message := await call.read(), bytes):
                received.append(message)

        reader = asyncio.create_task(read())
        try:
            yield Streams(_count_grpc, [received])
        finally:
            reader.cancel()
            call.cancel()


def _count_sse(chunks: list[bytes]) -> Count:
    lists = TOKEN_IDS.findall(b"".join(chunks))
    return Count(len(lists), len(lists) + b"".join(lists).count(b","))


def _count_grpc(messages: list[bytes]) -> Count:
    sizes = [len(event.token_ids) for each in messages for event in pb.MultiplexResponse.FromString(each).events]
    return Count(len(sizes), sum(sizes))

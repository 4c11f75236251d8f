"""The shapes of load: waves, a closed loop and an open loop."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager
from itertools import islice
from typing import Any, NoReturn

import aiohttp
from tqdm import tqdm

from baton.bench.prompts import Prompts
from baton.bench.stream import Stream, run_stream
from baton.bench.workload import Request, Workload
from baton.cluster.keys import bearer_metadata

SILENCE_TIMEOUT_S = 600
WARM_UP_TOKENS = 4


class Load:
    """Each shape runs inside `level`."""

    def __init__(self, session: aiohttp.ClientSession, url: str, workload: Workload) -> None:
        self._session = session
        self._prompts = Prompts(workload)
        self._url = url + self._prompts.path
        self._sent = self._ended = 0

    async def warm_up(self, like: Request) -> Stream:
        request = Request(like.input_len, min(WARM_UP_TOKENS, like.output_len))
        return await self._send(request, self._prompts.body(request))

    @asynccontextmanager
    async def level(self, label: str, total: int | None) -> AsyncIterator[None]:
        """One row of the report, with prefixes and a progress bar of its own."""
        self._prompts.renew()
        self._sent = self._ended = 0
        with tqdm(total=total, desc=label, unit=" requests", leave=False, disable=None) as bar:
            drawing = asyncio.create_task(self._draw(bar))
            try:
                yield
            finally:
                drawing.cancel()

    async def wave(self, requests: Iterator[Request], concurrency: int) -> list[Stream]:
        prepared = [(request, self._prompts.body(request)) for request in islice(requests, concurrency)]
        return await asyncio.gather(*(self._send(*each) for each in prepared))

    async def closed_loop(self, requests: Iterator[Request], concurrency: int, duration_s: float) -> list[Stream]:
        """Each of `concurrency` users sends a request as soon as its last has ended."""
        streams, deadline_s = [], time.perf_counter() + duration_s

        async def user() -> None:
            for request in requests:
                streams.append(await self._send(request, self._prompts.body(request)))
                if time.perf_counter() >= deadline_s:
                    return

        await asyncio.gather(*(user() for _ in range(concurrency)))
        return streams

    async def open_loop(self, requests: Iterable[Request], speed: float = 1.0) -> list[Stream]:
        """Each request leaves when it is due, however many are still running."""
        tasks, start_s = [], time.perf_counter()
        async with asyncio.TaskGroup() as group:
            for request in requests:
                body, due_s = self._prompts.body(request), start_s + request.at_s / speed
                await asyncio.sleep(due_s - time.perf_counter())
                tasks.append(group.create_task(self._send(request, body, due_s)))
                await asyncio.sleep(0)  # lets it leave before the next prompt is made
        return [task.result() for task in tasks]

    async def _send(self, request: Request, body: dict[str, Any], due_s: float | None = None) -> Stream:
        self._sent += 1
        stream = await run_stream(self._session, self._url, body, request.input_len)
        self._ended += 1
        if due_s is not None:
            stream.late_s = max(0.0, stream.started_s - due_s)
        return stream

    async def _draw(self, bar: "tqdm[NoReturn]") -> None:
        while True:
            bar.n = self._ended
            bar.set_postfix_str(f"{self._sent - self._ended} running")
            await asyncio.sleep(0.5)


def open_session(api_key: str | None = None) -> aiohttp.ClientSession:
    # Each request gets a new connection, so that none meets one that the server has just closed as idle.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    timeout = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=SILENCE_TIMEOUT_S)
    return aiohttp.ClientSession(connector=connector, timeout=timeout, headers=bearer_metadata(api_key))

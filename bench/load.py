"""The shape of the load: a closed loop of waves, each of which starts when the last has ended."""

import asyncio
import random
from dataclasses import dataclass

import aiohttp
from tqdm import tqdm

from baton.bench.stream import Stream, run_stream
from baton.cluster.keys import bearer_metadata

SILENCE_TIMEOUT_S = 600
WARM_UP_TOKENS = 4


@dataclass(frozen=True)
class Workload:
    model: str
    vocab_size: int
    input_len: int
    output_len: int
    temperature: float
    seed: int


class Load:
    def __init__(self, session: aiohttp.ClientSession, url: str, workload: Workload) -> None:
        self._session = session
        self._url = f"{url}/v1/completions"
        self._workload = workload
        self._random = random.Random(workload.seed)

    async def warm_up(self) -> Stream:
        body = self._body() | {"max_tokens": min(WARM_UP_TOKENS, self._workload.output_len)}
        return await run_stream(self._session, self._url, body)

    async def waves(self, concurrency: int, count: int) -> list[list[Stream]]:
        waves = []
        total = concurrency * count
        with tqdm(total=total, desc=f"concurrency {concurrency}", unit="request", leave=False, disable=None) as bar:
            for _ in range(count):
                bodies = [self._body() for _ in range(concurrency)]
                tasks = [asyncio.create_task(run_stream(self._session, self._url, body)) for body in bodies]
                pending = set(tasks)
                while pending:
                    done, pending = await asyncio.wait(pending, timeout=1)
                    bar.update(len(done))
                    bar.refresh()
                waves.append([task.result() for task in tasks])
        return waves

    def _body(self) -> dict[str, object]:
        workload = self._workload
        return {
            "model": workload.model,
            "prompt": self._random.choices(range(workload.vocab_size), k=workload.input_len),
            "max_tokens": workload.output_len,
            "temperature": workload.temperature,
            "ignore_eos": True,
        }


def open_session(api_key: str | None = None) -> aiohttp.ClientSession:
    # Each request gets a new connection, so that none meets one that the server has just closed as idle.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    timeout = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=SILENCE_TIMEOUT_S)
    return aiohttp.ClientSession(connector=connector, timeout=timeout, headers=bearer_metadata(api_key))

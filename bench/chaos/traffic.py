"""Requests sent over and over, each answer compared with the one that was recorded before any fault."""

import asyncio
import contextlib
import itertools
import random
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from functools import partial

import aiohttp

from baton.bench.chaos.answers import Answer, Failed, Refused, ask
from baton.bench.chaos.cluster import Cluster, Stuck
from baton.bench.chaos.workload import Body, draw_requests, stop_strings
from baton.cluster.model_files import has_tokenizer

RECORDING_CLIENTS = 8
RETRY_DELAY_S = 0.1
MAX_EXAMPLES = 20


@dataclass
class Tally:
    answered: int = 0
    refused: int = 0
    failed: int = 0
    changed: int = 0
    # The first few that failed or changed.
    examples: list[str] = field(default_factory=list)


class Traffic:
    def __init__(
        self, session: aiohttp.ClientSession, url: str, recorded: list[tuple[Body, Answer]], may_refuse: bool
    ) -> None:
        self.tally = Tally()
        self._session = session
        self._url = url
        self._recorded = recorded
        self._may_refuse = may_refuse
        self._numbers = itertools.count()
        self._longest_pause_s = 0.0
        # When each open request was sent or last got a chunk.
        self._heard_at: dict[int, float] = {}

    async def send_one(self) -> bool:
        """Sends the next request, and says whether it got an answer."""
        number = next(self._numbers)
        lap, index = divmod(number, len(self._recorded))
        body, expected = self._recorded[index]
        # Prefixes are shared within a lap. Without the salt, every later lap would be a cache hit and move no pages.
        body = body | {"cache_salt": f"lap {lap}"}
        self._heard_at[number] = time.monotonic()
        try:
            answer = await ask(self._session, self._url, body, partial(self._on_chunk, number))
        except Failed as error:
            if self._may_refuse and isinstance(error, Refused):
                self.tally.refused += 1
            else:
                self.tally.failed += 1
                self._note(f"request {index} failed: {error}")
            return False
        finally:
            del self._heard_at[number]
        self.tally.answered += 1
        if differences := answer.differences(expected):
            self.tally.changed += 1
            self._note(f"request {index} changed in {', '.join(differences)}")
        return True

    @contextlib.asynccontextmanager
    async def flowing(self, clients: int) -> AsyncIterator[None]:
        """Keeps that many requests open, and at the end of the block waits for their answers."""
        stopping = False

        async def client() -> None:
            while not stopping:
                if not await self.send_one():
                    await asyncio.sleep(RETRY_DELAY_S)

        tasks = [asyncio.create_task(client()) for _ in range(clients)]
        try:
            yield
            stopping = True
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    def all_moved_since(self, moment: float) -> bool:
        return all(heard_at >= moment for heard_at in self._heard_at.values())

    def take_longest_pause_s(self) -> float:
        """Of those that any stream has come out of since the last call."""
        pause_s, self._longest_pause_s = self._longest_pause_s, 0.0
        return pause_s

    def _on_chunk(self, number: int, waited_s: float) -> None:
        self._heard_at[number] = time.monotonic()
        self._longest_pause_s = max(self._longest_pause_s, waited_s)

    def _note(self, example: str) -> None:
        if len(self.tally.examples) < MAX_EXAMPLES:
            self.tally.examples.append(example)


async def record(cluster: Cluster, seed: int, count: int) -> list[tuple[Body, Answer]]:
    """Seeded requests with their fault-free answers. A model with no tokenizer gets no text and no stop strings."""
    [model] = (await cluster.get("/v1/models"))["data"]
    nodes = (await cluster.get("/get_server_info"))["nodes"]
    limit = min(min(node["context_length"], node["kv_tokens"]) for node in nodes)
    with_text = has_tokenizer(cluster.parts[0].settings.model)
    bodies = draw_requests(random.Random(seed), count, model["vocab_size"], limit, with_text)
    clients = asyncio.Semaphore(RECORDING_CLIENTS)

    async def answer_to(body: Body) -> Answer:
        while True:
            with contextlib.suppress(Refused):  # the queue may be shorter than RECORDING_CLIENTS
                return await ask(cluster.session, cluster.url, body, lambda _: None)
            cluster.check_alive()
            await asyncio.sleep(RETRY_DELAY_S)

    async def record_one(index: int, body: Body) -> tuple[Body, Answer]:
        async with clients:
            answer = await answer_to(body)
            if index % 5 < 2 and (stop := stop_strings(random.Random(body["seed"]), answer.text)):
                body = body | {"stop": stop}
                answer = await answer_to(body)
        return body, answer

    tasks = [asyncio.create_task(record_one(index, body)) for index, body in enumerate(bodies)]
    try:
        return await asyncio.gather(*tasks)
    except Failed as error:
        raise Stuck(f"a request failed before any fault: {error}") from None
    finally:
        for task in tasks:
            task.cancel()

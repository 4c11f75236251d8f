"""Several requests with several choices each, run as one: all are accepted or none, and one failure ends them all."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable, Sequence
from contextlib import aclosing, suppress
from typing import Any

from baton.client.client import Client
from baton.client.merge import Merge
from baton.client.together import Together
from baton.cluster.errors import RequestError
from baton.gateway.reply import choice_ranges
from baton.proto import inference_pb2 as pb

MAX_BATCH_CHOICES = 4096
# What the requests of a batch have in common is copied into each.
MAX_SHARED_BYTES = 64 << 20

Events = AsyncGenerator[pb.GenerateEvent, None]


def copies(request: pb.GenerateRequest, count: int, param: str) -> list[pb.GenerateRequest]:
    """A batch that still lacks its prompts, which are in the field `param`. Its rids are `<rid>-0` and so on."""
    if count == 1:
        return [request]
    if not 0 < count * (request.sampling_params.n or 1) <= MAX_BATCH_CHOICES:
        raise RequestError(f"{param} must ask for 1 to {MAX_BATCH_CHOICES} replies in all.", param)
    shared = request.SerializeToString()
    if count * len(shared) > MAX_SHARED_BYTES:
        limit = f"{MAX_SHARED_BYTES >> 20} MiB"
        raise RequestError(f"The other fields, repeated for each item of {param}, come to more than {limit}.", param)
    requests = [pb.GenerateRequest.FromString(shared) for _ in range(count)]
    if request.rid:
        for index, each in enumerate(requests):
            each.rid = f"{request.rid}-{index}"
    return requests


class Batch:
    """Gives its events once, as `Reply` describes them. `rid` is the id of the whole, which no router knows."""

    def __init__(self, client: Client, requests: Sequence[pb.GenerateRequest], rid: str) -> None:
        self.rid = rid
        self.ranges = choice_ranges(requests)
        self._client = client
        self._requests = requests
        self._together = Together(len(requests), requests[0].rid) if len(requests) > 1 else None
        self._unfinished = len(requests)
        self._is_aborted = False
        self._reads: set[asyncio.Timeout] = set()

    def stream(self) -> Events:
        """The first event comes once every request is accepted."""
        sources = self._sources()
        return sources[0] if len(sources) == 1 else _interleaved(sources)

    async def whole(self, observe: Callable[[pb.GenerateEvent], object]) -> list[pb.GenerateEvent]:
        """One merged event for each choice. `observe` sees the events as they come."""
        sources = self._sources()
        choices: dict[int, Merge] = {}

        async def read(source: Events) -> None:
            async with aclosing(source):
                async for event in source:
                    observe(event)
                    if event.HasField("accepted"):
                        choices[event.choice] = Merge(event)
                    else:
                        choices[event.choice].add(event)

        await (read(sources[0]) if len(sources) == 1 else _all(map(read, sources)))
        return [choices[index].event() for index in range(len(choices))]

    def abort(self) -> int:
        """Ends the requests that have not finished, and says how many they are."""
        if self._is_aborted:
            return 0
        self._is_aborted = True
        for read in self._reads:
            read.reschedule(0)
        return self._unfinished

    def _sources(self) -> list[Events]:
        """None of them starts until it is read."""
        requests, choices = self._requests, self.ranges[-1].stop
        if choices == 1 and not self.rid:
            return [self._client.generate(requests[0])]
        if choices > MAX_BATCH_CHOICES:
            raise RequestError(f"n must ask for at most {MAX_BATCH_CHOICES} replies in all.", "n")
        labels = [f"Item {index} of the batch: " for index in range(len(requests))] if len(requests) > 1 else [""]
        return list(map(self._item, requests, self.ranges, labels))

    async def _item(self, request: pb.GenerateRequest, choices: range, label: str) -> Events:
        # The choices that have not finished, and how many tokens each has.
        open_tokens = dict.fromkeys(choices, 0)
        unsent: pb.Accepted | None = pb.Accepted(rid=request.rid, model=request.model)
        async with aclosing(self._client.generate(request, None, self._together)) as source:
            while open_tokens and (event := await self._read(source, label)) is not None:
                if event.HasField("accepted"):
                    unsent = None
                    for choice in choices:
                        yield pb.GenerateEvent(accepted=event.accepted, choice=choice)
                    event.ClearField("accepted")
                event.choice += choices.start
                open_tokens[event.choice] += len(event.token_ids)
                if event.HasField("finish"):
                    del open_tokens[event.choice]
                yield event
        self._unfinished -= 1
        for choice, tokens in open_tokens.items():
            finish = pb.Finish(reason=pb.FINISH_REASON_ABORT, completion_tokens=tokens)
            yield pb.GenerateEvent(accepted=unsent, choice=choice, finish=finish)

    async def _read(self, source: Events, label: str) -> pb.GenerateEvent | None:
        """None once the batch is aborted, which sets off the timeout."""
        if not self._is_aborted:
            with suppress(TimeoutError):
                async with asyncio.timeout(None) as read:
                    self._reads.add(read)
                    try:
                        return await anext(source)
                    except RequestError as error:
                        raise RequestError(label + error.message, error.param, error.code) from None
                    finally:
                        self._reads.remove(read)
        return None


async def _interleaved(sources: Sequence[Events]) -> Events:
    # It is short, so that a slow reader's events wait in the client, which merges them.
    queue: asyncio.Queue[pb.GenerateEvent | Exception | None] = asyncio.Queue(len(sources))
    accepted = asyncio.Barrier(len(sources))

    async def forward(source: Events) -> None:
        async with aclosing(source):
            first = await anext(source)
            await accepted.wait()
            await queue.put(first)
            async for event in source:
                await queue.put(event)

    async def forward_all() -> None:
        try:
            await _all(map(forward, sources))
        except Exception as error:
            await queue.put(error)
        else:
            await queue.put(None)

    forwarding = asyncio.create_task(forward_all())
    try:
        while (item := await queue.get()) is not None:
            if isinstance(item, Exception):
                raise item
            yield item
    finally:
        forwarding.cancel()


async def _all(work: Iterable[Coroutine[Any, Any, None]]) -> None:
    """Raises the first failure, once the rest is cancelled."""
    try:
        async with asyncio.TaskGroup() as tasks:
            for each in work:
                tasks.create_task(each)
    except* RequestError as failures:
        raise failures.exceptions[0] from None

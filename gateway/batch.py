"""Several requests with several choices each, run as one: all are accepted or none, and one failure ends them all."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable, Sequence
from contextlib import aclosing
from typing import Any

from baton.client.client import Client
from baton.client.merge import Merge
from baton.cluster.errors import RequestError
from baton.gateway.reply import choice_ranges
from baton.proto import inference_pb2 as pb

MAX_BATCH_CHOICES = 4096
# What the requests of a batch have in common is copied into each.
MAX_SHARED_BYTES = 64 << 20
# A whole reply's requests take turns, so that a large batch does not overflow the router's queue by itself.
WINDOW_REQUESTS = 128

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


def stream_events(client: Client, requests: Sequence[pb.GenerateRequest]) -> Events:
    """The events as `Reply` describes them. The first comes once every request is accepted."""
    sources = _sources(client, requests)
    return sources[0] if len(sources) == 1 else _interleaved(sources)


async def whole_events(
    client: Client, requests: Sequence[pb.GenerateRequest], observe: Callable[[pb.GenerateEvent], object]
) -> list[pb.GenerateEvent]:
    """One merged event for each choice. `observe` sees the events as they come."""
    sources = _sources(client, requests)
    waiting = iter(sources)
    choices: dict[int, Merge] = {}

    async def take_turns() -> None:
        for source in waiting:
            async with aclosing(source):
                async for event in source:
                    observe(event)
                    if event.HasField("accepted"):
                        choices[event.choice] = Merge(event)
                    else:
                        choices[event.choice].add(event)

    await _all(take_turns() for _ in sources[:WINDOW_REQUESTS])
    return [choices[index].event() for index in range(len(choices))]


def _sources(client: Client, requests: Sequence[pb.GenerateRequest]) -> list[Events]:
    """None of them starts until it is read."""
    ranges = choice_ranges(requests)
    if ranges[-1].stop == 1:
        return [client.generate(requests[0])]
    if ranges[-1].stop > MAX_BATCH_CHOICES:
        raise RequestError(f"n must ask for at most {MAX_BATCH_CHOICES} replies in all.", "n")
    labels = [f"Item {index} of the batch: " for index in range(len(requests))] if len(requests) > 1 else [""]
    return list(map(_renumbered, map(client.generate, requests), ranges, labels))


async def _renumbered(source: Events, choices: range, label: str) -> Events:
    async with aclosing(source):
        try:
            async for event in source:
                if event.HasField("accepted"):
                    for choice in choices:
                        yield pb.GenerateEvent(accepted=event.accepted, choice=choice)
                    event.ClearField("accepted")
                event.choice += choices.start
                yield event
        except RequestError as error:
            raise RequestError(label + error.message, error.param, error.code) from None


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

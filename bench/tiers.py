"""Times a first token from each lower tier, and what writing to that tier costs other work."""

import asyncio
import random
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import aiohttp

from baton.bench.stream import Stream, run_stream
from baton.bench.table import format_table
from baton.cluster.errors import StartError

# A server's pool should hold this many prompts.
POOL_PROMPTS = 3
STREAMS, WAVES = 32, 3
# Every model has these tokens.
TOKEN_IDS = range(3, 200)
QUIET_S = 0.2


@dataclass(frozen=True)
class TierRow:
    """Times are medians."""

    tier: str
    # First tokens: of new prompts one after another, and of prompts that the pool has evicted.
    new_s: float
    evicted_s: float
    least_cached_tokens: int
    # With many short requests at once, each of whose pages is written to the tier.
    tokens_per_s: float
    token_gap_s: float


def prompts_seen(rounds: int) -> int:
    """How many prompts a tier should hold."""
    return rounds + max(rounds, POOL_PROMPTS) + 1


async def measure_tier(tier: str, url: str, model: str, tokens: int, rounds: int, store: Path) -> TierRow:
    rng = random.Random(0)
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session:

        async def send(prompt: list[int], new_tokens: int = 1) -> Stream:
            body = {"model": model, "prompt": prompt, "max_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
            stream = await run_stream(session, f"{url}/v1/completions", body, len(prompt))
            if stream.error:
                raise StartError(f"a request failed: {stream.error}")
            return stream

        async def alone(prompt: list[int]) -> Stream:
            await _until_quiet(store)
            return await send(prompt)

        async def short_requests() -> list[Stream]:
            return [await send(rng.choices(TOKEN_IDS, k=tokens // 16), 2 + tokens // 64) for _ in range(WAVES)]

        prompts = [rng.choices(TOKEN_IDS, k=tokens) for _ in range(prompts_seen(rounds))]
        for prompt in prompts[:rounds]:
            await alone(prompt)
        _, *new = [await send(prompt) for prompt in prompts[rounds:]]
        evicted = [await alone(prompt) for prompt in prompts[:rounds]]
        await _until_quiet(store)
        start = time.perf_counter()
        short = [one for some in await asyncio.gather(*(short_requests() for _ in range(STREAMS))) for one in some]
        tokens_per_s = sum(stream.totals[-1] for stream in short) / (time.perf_counter() - start)
    new_s, evicted_s = (median(one.times_s[0] - one.started_s for one in some) for some in (new, evicted))
    gap_s = median((stream.times_s[-1] - stream.times_s[0]) / (stream.totals[-1] - 1) for stream in short)
    return TierRow(tier, new_s, evicted_s, min(stream.cached_tokens for stream in evicted), tokens_per_s, gap_s)


def describe(rows: list[TierRow]) -> str:
    """The first row is that of a server with no tier."""
    return format_table(
        [
            ["tier", *(row.tier for row in rows)],
            ["first token of an evicted prompt, ms", *(f"{row.evicted_s * 1e3:.1f}" for row in rows)],
            ["sooner by", *(f"{rows[0].evicted_s / row.evicted_s:.1f}x" for row in rows)],
            ["cached tokens, at least", *(f"{row.least_cached_tokens:,}" for row in rows)],
            ["first token of new prompts, ms", *(f"{row.new_s * 1e3:.1f}" for row in rows)],
            [f"{STREAMS} streams, tokens/s", *(f"{row.tokens_per_s:,.0f}" for row in rows)],
            [f"{STREAMS} streams, ms a token", *(f"{row.token_gap_s * 1e3:.2f}" for row in rows)],
        ],
        text_columns=1,
    )


async def _until_quiet(store: Path) -> None:
    """Until no file has come or gone for a while."""
    seen = None
    while seen != (seen := [folder.stat().st_mtime_ns for folder in store.iterdir()]):
        await asyncio.sleep(QUIET_S)

"""The search for the highest load that meets the latency targets."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

MOST_DOUBLINGS = 6
# The search ends when its bounds are within this ratio.
PRECISION = 1.05


@dataclass(frozen=True)
class Bounds:
    """Either is None if the search reached the end of its range first."""

    highest_met: float | None
    lowest_missed: float | None


async def search(start: float, meets_targets: Callable[[float], Awaitable[bool]]) -> Bounds:
    """Doubles or halves the load until the answer changes, then bisects."""
    met = missed = None
    level = start
    while start / 2**MOST_DOUBLINGS <= level <= start * 2**MOST_DOUBLINGS:
        if await meets_targets(level):
            met = level
        else:
            missed = level
        if met is None or missed is None:
            level = level / 2 if met is None else level * 2
        elif missed / met > PRECISION:
            level = float(f"{math.sqrt(met * missed):.3g}")
        else:
            break
    return Bounds(met, missed)

"""The clock of a server that only emits tokens."""

import asyncio
import time

# Between rows: few enough to cost nothing, and enough not to hold up the next row.
IDLE_STEPS_PER_S = 50


class Pace:
    def __init__(self) -> None:
        self._due = 0.0

    async def wait(self, steps_per_s: int) -> None:
        """Until the next step. Timers count whole milliseconds, so a late step shortens the wait after it."""
        now = time.monotonic()
        self._due = max(self._due + 1 / steps_per_s, now)
        await asyncio.sleep(self._due - now)

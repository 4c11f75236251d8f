"""A scheduler whose steady streams cost nothing from step to step.

Between one page and the next, nothing is decided about a stream: each step gives it a token. So it is parked, and only
counted. It is put back, with the tokens that it got meanwhile, for each plan that could treat it otherwise: when it
needs a page, is about to end, is cancelled, or pages run short. The plans come out as the plain scheduler's do.
"""

from array import array
from bisect import insort
from collections.abc import Callable
from heapq import heappop, heappush
from operator import attrgetter
from typing import NamedTuple

from baton.engine.core.pacing import Pacer
from baton.engine.core.page_pool import PagePool
from baton.engine.core.plan import Plan, Span
from baton.engine.core.scheduler import Scheduler
from baton.engine.core.sequence import Sequence, Status
from baton.proto.cluster_pb2 import Load
from baton.proto.node_pb2 import Job

# The one token that the simulated model samples.
TOKEN = 0


class _Parked(NamedTuple):
    sequence: Sequence
    # The first step that it sits out, and its length in that step.
    step: int
    length: int
    will_grow: bool


class ParkingScheduler(Scheduler):
    def __init__(
        self,
        pool: PagePool,
        chunk_tokens: int,
        max_running: int,
        pacer: Pacer | None,
        on_tokens: Callable[[Sequence, range], None],
    ) -> None:
        """`on_tokens` hears in which steps a stream got tokens that no `commit` has returned."""
        super().__init__(pool, chunk_tokens, max_running, pacer)
        self.parks = True
        self.parked: dict[int, _Parked] = {}
        self._on_tokens = on_tokens
        # The plan that each is due for, with its rank. An entry that is out of date only puts a stream back early.
        self._due: list[tuple[int, tuple[float, int]]] = []
        self._step_sum = self._length_sum = self._growing = 0
        self._in_flight = Plan()
        self._quiet_plans = 0
        # Stands for all that are parked, or the engine would not run their step.
        self._stand_in = Span(Sequence(Job(tokens=[TOKEN], prompt_length=1), 0), 0, 0, array("i"), False)

    def parked_keys(self, step: int) -> int:
        """The sum of the parked streams' lengths in that step."""
        return self._length_sum + len(self.parked) * step - self._step_sum

    def skippable_steps(self) -> int:
        """How many of the next plans would hold the parked streams alone, if nothing arrives."""
        # A pacer looks back on the last two plans.
        if not self.parked or self._quiet_plans < 1 + bool(self.pacer) or self.has_retired_pages:
            return 0
        return self._due[0][0] - self._planned_step - 1

    def skip(self, steps: int) -> None:
        self._planned_step += steps
        self._committed_step += steps
        self._in_flight.number += steps

    def put_all_back(self) -> None:
        for attempt in list(self.parked):
            self._put_back(attempt)
        self._due.clear()

    def plan(self, now: float) -> Plan:
        step = self._planned_step + 1
        if self.parks:
            self._admitted[:] = [sequence for sequence in self._admitted if not self._park(sequence, step)]
        while self._due and self._due[0][0] <= step:
            self._put_back(heappop(self._due)[1][1])
        plan = self._in_flight = super().plan(now)
        self._quiet_plans = 0 if plan.spans or plan.revoked else self._quiet_plans + 1
        if self.parked:
            plan.spans.append(self._stand_in)
        return plan

    def end(self, attempt: int) -> None:
        self._put_back(attempt)
        super().end(attempt)

    def load(self) -> Load:
        load, count = super().load(), len(self.parked)
        load.running += count
        load.streams += count
        load.stream_tokens += self.parked_keys(self._planned_step)
        load.tokens_generated += count * self._planned_step - self._step_sum
        return load

    def _stream_lengths(self) -> list[int]:
        """The pacer takes only their count and their sum."""
        lengths = super()._stream_lengths()
        if self.parked:
            lengths += [self.parked_keys(self._planned_step)] + [0] * (len(self.parked) - 1)
        return lengths

    def _victim(self, short_of_pages: bool) -> Sequence | None:
        if short_of_pages:
            self.put_all_back()
        return super()._victim(short_of_pages)

    def _spare_pages(self) -> int:
        return super()._spare_pages() + self._growing

    def _park(self, sequence: Sequence, step: int) -> bool:
        if sequence.pending_row is None or sequence.status is not Status.RUNNING:
            return False
        length = sequence.length
        steps = min(sequence.target_length, len(sequence.pages) * self.pool.page_size + 1) - length
        if steps < 2 or sequence.computed != length - 1:
            return False
        parked = self.parked[sequence.attempt] = _Parked(sequence, step, length, self._will_grow(sequence))
        self._count(parked, 1)
        heappush(self._due, (step + steps, sequence.rank))
        return True

    def _put_back(self, attempt: int) -> None:
        if (parked := self.parked.pop(attempt, None)) is None:
            return
        self._count(parked, -1)
        sequence, plan = parked.sequence, self._in_flight
        insort(self._admitted, sequence, key=attrgetter("rank"))
        if plan.number < parked.step:
            return
        steps = range(parked.step, plan.number)
        sequence.tokens += array("i", [TOKEN]) * len(steps)
        self._tokens_generated += len(steps)
        self._on_tokens(sequence, steps)
        end = sequence.computed = len(sequence.tokens)
        sequence.last_step, sequence.pending_row = plan.number, len(plan.sampling)
        plan.sampling.append(Span(sequence, end - 1, end, sequence.pages, True))

    def _count(self, parked: _Parked, sign: int) -> None:
        self.max_running -= sign
        self._step_sum += sign * parked.step
        self._length_sum += sign * parked.length
        self._growing += sign * parked.will_grow

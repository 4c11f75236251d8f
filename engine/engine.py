"""The step loop. Step n+1 is on the device before the host looks at step n."""

from collections.abc import Callable
from typing import NamedTuple

from baton.engine.core.plan import Plan, Runner, Sampled, Span
from baton.engine.core.scheduler import Scheduler
from baton.engine.core.sequence import Sequence


class Finished(NamedTuple):
    """What a step left behind: spans whose KV is in the pool, and new tokens."""

    spans: list[Span]
    tokens: list[tuple[Sequence, Sampled]]


class Engine:
    def __init__(self, scheduler: Scheduler, runner: Runner) -> None:
        self.scheduler = scheduler
        self._runner = runner
        # How many have been launched.
        self.steps = 0
        self._in_flight: tuple[Plan, Callable[[], list[Sampled]]] | None = None
        self._settled: Finished | None = None

    @property
    def busy(self) -> bool:
        """Whether another step is due even if nothing new arrives."""
        return self._in_flight is not None or self.scheduler.has_retired_pages

    def launch(self, now: float, prepare: Callable[[Plan, float], None] | None = None) -> Plan:
        """The first half of a step, which waits only to draft. `prepare` sees the plan before the runner does."""
        if self._in_flight and self.scheduler.awaits(self._in_flight[0]):
            (before, wait), self._in_flight = self._in_flight, None
            self._settled = Finished(before.spans, self.scheduler.settle(before, wait()))
        plan = self.scheduler.plan(now)
        if prepare:
            prepare(plan, now)
        if plan.spans:
            self.steps += 1
            self._runner.forward(plan)
        return plan

    def collect(self, launched: Plan) -> Finished:
        """The second half, which waits for the step before."""
        finished, self._settled = self._settled or Finished([], []), None
        if self._in_flight:
            plan, wait = self._in_flight
            finished = Finished(plan.spans, self.scheduler.commit(plan, wait()))
        # Penalties need the tokens that were just committed.
        self._in_flight = (launched, self._runner.sample(launched)) if launched.spans else None
        return finished

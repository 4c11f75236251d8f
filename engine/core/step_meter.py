"""Times an engine's steps from the moments at which they are planned, and learns what work costs."""

from collections import deque
from typing import NamedTuple

from baton.cluster.costs import LIGHT_ROWS, STEP_FIELDS, CostModel, Work, chunk_pairs
from baton.engine.core.plan import Plan
from baton.engine.core.step_cost import StepCost
from baton.proto.cluster_pb2 import Costs

# Learning from a step takes a tenth of a millisecond, so it is done at most this often: for decode and mixed steps.
LEARN_INTERVALS_S = (0.2, 0.02)


class _Planned(NamedTuple):
    plan: Plan
    at: float


class StepMeter:
    def __init__(self, known: Costs | None = None) -> None:
        """With `known` costs, it learns nothing."""
        self.busy_s = 0.0
        self.cost = StepCost()
        self._known = known
        self._planned: deque[_Planned] = deque(maxlen=3)
        self._learn_at = [0.0, 0.0]

    def costs(self) -> Costs:
        costs = Costs(**dict(zip(STEP_FIELDS, self.cost.weights, strict=True)))
        if self._known is not None:
            costs.CopyFrom(self._known)
        return costs

    def model(self) -> CostModel:
        return CostModel(self.costs())

    def on_plan(self, plan: Plan, now: float) -> None:
        """Planning runs a step ahead, so the step before the last has just been waited for."""
        planned = self._planned
        if len(planned) >= 2 and planned[-2].plan.spans:
            was_queued = len(planned) == 3 and planned[0].plan.spans
            duration_s = now - planned[-1 if was_queued else -2].at
            self.busy_s += duration_s
            self._learn(planned[-2].plan, duration_s - planned[-1].plan.drafting_s, now)
        planned.append(_Planned(plan, now))

    def on_idle(self) -> None:
        self._planned.clear()

    def _learn(self, plan: Plan, duration_s: float, now: float) -> None:
        if self._known is None and duration_s > 0 and now >= self._learn_at[plan.mixed]:
            self._learn_at[plan.mixed] = now + LEARN_INTERVALS_S[plan.mixed]
            self.cost.observe(work_of(plan), duration_s)


def work_of(plan: Plan) -> Work:
    rows, mixed = len(plan.token_ids), int(plan.mixed)
    chunks = [span for span in plan.spans if span.end - span.start > 1]
    stream_keys = sum(span.end for span in plan.spans if span.end - span.start == 1)
    pairs, keys = sum(chunk_pairs(span.start, span.end) for span in chunks), sum(span.end for span in chunks)
    return Work(1 - mixed, mixed, rows, max(0, rows - LIGHT_ROWS), stream_keys, pairs, keys)

"""How long a step takes, learnt from the steps before it.

The time is a sum of terms with weights that are never negative, so more work never looks cheaper. The weights come
from least squares on relative errors, in which older steps count for less and less.
"""

from copy import deepcopy
from operator import mul

from baton.cluster.costs import LIGHT_ROWS as LIGHT_ROWS
from baton.cluster.costs import Work as Work

# Each step that is observed leaves earlier steps of its kind this much of their weight.
MEMORY = 0.99
# A stalled host says little about the next step, so an observation counts as off by this factor at most.
MOST_SURPRISE = 2.0
STEPS_TO_SETTLE = 4
SWEEPS = 16
FIRST_SWEEPS = 500
TERMS = range(len(Work._fields))


class _Sums:
    """The normal equations of one kind of step."""

    def __init__(self) -> None:
        self.steps = 0
        self.products = [[0.0 for _ in TERMS] for _ in TERMS]
        self.totals = [0.0 for _ in TERMS]

    def add(self, work: Work, duration_s: float) -> None:
        terms = [term / duration_s for term in work]
        self.steps += 1
        self.totals = [MEMORY * total + term for total, term in zip(self.totals, terms, strict=True)]
        for row, factor in zip(self.products, terms, strict=True):
            row[:] = [MEMORY * product + factor * term for product, term in zip(row, terms, strict=True)]


class StepCost:
    def __init__(self) -> None:
        # Kept apart, so that a long run of decode steps does not wipe out what is known of chunks.
        self._sums = (_Sums(), _Sums())
        self._anchors: tuple[_Sums, ...] = ()
        self._weights = [0.0 for _ in TERMS]

    @property
    def weights(self) -> list[float]:
        return self._weights

    def anchor(self, steps: list[tuple[Work, float]]) -> None:
        """These steps and their times never fade, so that a long run of like steps cannot distort others' costs."""
        for work, duration_s in steps:
            self._sums[work.mixed].add(work, duration_s)
        self._anchors = deepcopy(self._sums)
        self._fit(FIRST_SWEEPS)

    def knows(self, work: Work) -> bool:
        """Whether enough steps of this kind have been seen for a prediction to mean something."""
        return self._sums[work.mixed].steps >= STEPS_TO_SETTLE

    def predict_s(self, work: Work) -> float:
        return float(sum(map(mul, self._weights, work)))

    def observe(self, work: Work, duration_s: float) -> None:
        if self.knows(work) and (predicted_s := self.predict_s(work)):
            duration_s = min(max(duration_s, predicted_s / MOST_SURPRISE), predicted_s * MOST_SURPRISE)
        self._sums[work.mixed].add(work, duration_s)
        self._fit()

    def _fit(self, sweeps: int = SWEEPS) -> None:
        """Coordinate descent from the last weights, which are nearly right already."""
        parts = (*self._sums, *self._anchors)
        products = [list(map(sum, zip(*(part.products[i] for part in parts), strict=True))) for i in TERMS]
        totals = list(map(sum, zip(*(part.totals for part in parts), strict=True)))
        weights = self._weights
        for _ in range(sweeps):
            for i, row in enumerate(products):
                if row[i]:
                    error = totals[i] - sum(map(mul, row, weights))
                    weights[i] = max(0.0, weights[i] + error / row[i])

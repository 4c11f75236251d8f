"""Step costs from timings."""

from itertools import combinations

import numpy as np

from baton.bench.planning.profile import LEAST_STEP_S, StepCosts
from baton.cluster.costs import STEP_FIELDS, Work


def fit_costs(works: list[Work], times_s: list[float]) -> tuple[StepCosts, list[float]]:
    """Least squares on relative errors, with no negative cost. Also gives each timing's error."""
    terms = np.array(works, dtype=float) / np.array(times_s)[:, None]
    scales = terms.max(axis=0)
    # A term that no timing has would get rounding noise for its cost.
    present = np.flatnonzero(scales)
    candidates = []
    # The best fit is the unconstrained one of some subset of the terms, and there are few.
    for size in range(1, len(present) + 1):
        for subset in map(list, combinations(present, size)):
            weights = np.zeros(len(STEP_FIELDS))
            scaled = terms[:, subset] / scales[subset]
            weights[subset] = np.linalg.lstsq(scaled, np.ones(len(terms)))[0] / scales[subset]
            if weights.min() >= 0:
                candidates.append(weights)
    best = min(candidates, key=lambda weights: float(np.sum((terms @ weights - 1) ** 2)))
    costs = {name: float(f"{weight:.4g}") for name, weight in zip(STEP_FIELDS, best, strict=True)}
    for name in ("decode_step_s", "mixed_step_s"):
        costs[name] = max(costs[name], LEAST_STEP_S)
    return StepCosts(**costs), (terms @ list(costs.values()) - 1).tolist()

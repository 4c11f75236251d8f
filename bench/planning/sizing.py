"""The searches: for the fewest nodes that carry a load, and for the most load that some nodes carry."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from baton.bench.planning.outcome import Outcome
from baton.bench.planning.profile import Profile
from baton.bench.planning.roles import Change
from baton.bench.search import PRECISION
from baton.bench.workload import Request
from baton.cluster.costs import CostModel

# Of a cluster's splits, those nearest to the estimate. Up to eight nodes, that is all.
SPLITS_TRIED = 7
LEVEL_STEP = 1.45
MOST_LEVEL_STEPS = 12


class Split(NamedTuple):
    prefill: int
    decode: int

    def __str__(self) -> str:
        return f"{self.prefill} + {self.decode}"


@dataclass(frozen=True)
class Trial:
    split: Split
    # The trace's speed, or the request rate.
    level: float
    offered_per_s: float
    outcome: Outcome
    # What one cache would have hit, as large as those of the nodes that take the prompts. None for a stopped run.
    one_cache_tokens: int | None
    # Of the hits on those nodes, by "device" and "peer".
    hit_tokens: dict[str, int]
    counts: dict[str, int]
    # Under --auto-roles, where `split` is only the first.
    changes: list[Change] | None = None

    @property
    def layout(self) -> str:
        return str(self.split) if self.changes is None else f"auto from {self.split}"


class Answer(NamedTuple):
    """Either is None if nothing that was tried met the targets."""

    disaggregated: Trial | None
    not_disaggregated: Trial | None


class Demand(NamedTuple):
    """A rough count of the nodes that a load keeps busy, with no cache. Searches start from it."""

    prefill: float
    decode: float


Attempt = Callable[[Split, float], Trial]


def estimate_demand(profile: Profile, requests: Sequence[Request], itl_target_s: float | None) -> Demand:
    costs, step = CostModel(profile.costs()), profile.step
    prefill_s = sum(costs.prompt_s(0, each.input_len, profile.chunk_tokens) for each in requests)
    decode_s = sum(each.output_len * (step.row_s + step.stream_key_s * each.input_len) for each in requests)
    # Each step's fixed cost takes its share of the time between tokens.
    usable = max(0.1, 1 - step.decode_step_s / itl_target_s) if itl_target_s else 0.7
    span_s = max(requests[-1].at_s, 1.0)
    return Demand(prefill_s / span_s, decode_s / usable / span_s)


def fewest_nodes(attempt: Attempt, level: float, demand: Demand, most_nodes: int, with_alone: bool) -> Answer:
    def first_met(splits: list[Split]) -> Trial | None:
        trials = (attempt(split, level) for split in splits)
        return next((trial for trial in trials if trial.outcome.meets_targets), None)

    start = math.ceil(sum(demand))
    alone = _least(lambda nodes: first_met([Split(0, nodes)]), 1, start, most_nodes) if with_alone else None
    start = alone.split.decode if alone else start
    return Answer(_least(lambda nodes: first_met(_splits(nodes, demand)), 2, start, most_nodes), alone)


def highest_load(attempt: Attempt, nodes: int, level: float, demand: Demand, with_alone: bool) -> Answer:
    """`demand` is that at `level`."""
    start = _rounded(0.8 * level * nodes / max(sum(demand), 1e-6))
    alone = _highest(attempt, Split(0, nodes), start) if with_alone else None
    best = None
    for split in _splits(nodes, demand):
        if best is None:
            best = _highest(attempt, split, alone.level if alone else start)
        # A split that cannot beat the best so far needs no search of its own.
        elif (trial := attempt(split, _rounded(best.level * PRECISION))).outcome.meets_targets:
            best = _highest(attempt, split, _rounded(trial.level * PRECISION**4), met=trial)
    return Answer(best, alone)


def highest_auto_load(attempt: Attempt, nodes: int, level: float, fixed: Answer) -> Trial | None:
    """`attempt` switches roles. It starts from even halves, so it is told nothing about the load."""
    start = max((trial.level for trial in fixed if trial), default=level)
    return _highest(attempt, Split(nodes // 2, nodes - nodes // 2), start)


def _splits(nodes: int, demand: Demand) -> list[Split]:
    ideal = nodes * demand.prefill / max(sum(demand), 1e-6)
    counts = sorted(range(1, nodes), key=lambda prefill: abs(prefill - ideal))
    return [Split(prefill, nodes - prefill) for prefill in counts[:SPLITS_TRIED]]


def _least(meets: Callable[[int], Trial | None], lowest: int, start: int, highest: int) -> Trial | None:
    """Strides from `start` until the answer changes, and then bisects."""
    best, missed, met = None, lowest - 1, highest + 1
    nodes, stride = start, 1
    while met - missed > 1:
        nodes = min(max(nodes, missed + 1), met - 1)
        if trial := meets(nodes):
            best, met = trial, nodes
        else:
            missed = nodes
        nodes = (missed + met) // 2 if best and missed >= lowest else nodes + (-stride if best else stride)
        stride *= 2
    return best


def _highest(attempt: Attempt, split: Split, level: float, met: Trial | None = None) -> Trial | None:
    """If no load misses within the range, the highest that was tried."""
    missed, steps = math.inf, 0
    while steps <= MOST_LEVEL_STEPS:
        if (trial := attempt(split, level)).outcome.meets_targets:
            met = trial
        else:
            missed = level
        if met is None or missed == math.inf:
            level, steps = _rounded(level * LEVEL_STEP if met else level / LEVEL_STEP), steps + 1
        elif missed / met.level > PRECISION * 1.005:
            level = _rounded(math.sqrt(missed * met.level))
        else:
            break
    return met


def _rounded(level: float) -> float:
    return float(f"{level:.3g}")

"""How likely a draft token is to be kept, given that the one before it was."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

from baton.engine.core.sequence import Sequence

# Evidence fades towards this, so drafts that were given up are tried again.
HOPE = 0.8
# What is known beforehand weighs as much as this many tokens.
PRIOR_TOKENS = 2.0
SEQUENCE_HALF_LIFE_TOKENS = 64
NODE_HALF_LIFE_STEPS = 256


@dataclass(slots=True)
class _Evidence:
    half_life: int
    kept: float = 0.0
    tried: float = 0.0
    at: int = 0

    def rate(self, prior: float, at: int) -> float:
        weight = self._weight(at)
        return (weight * self.kept + PRIOR_TOKENS * prior) / (weight * self.tried + PRIOR_TOKENS)

    def add(self, kept: int, tried: int, at: int) -> None:
        weight = self._weight(at)
        self.kept, self.tried, self.at = weight * self.kept + kept, weight * self.tried + tried, at

    def _weight(self, at: int) -> float:
        return float(0.5 ** ((at - self.at) / self.half_life))


class Acceptance:
    """By the drafter's grade. A sequence starts from the node's rate, and moves to its own."""

    def __init__(self) -> None:
        self._node: dict[int, _Evidence] = {}
        self._own: WeakKeyDictionary[Sequence, dict[int, _Evidence]] = WeakKeyDictionary()

    def rate(self, sequence: Sequence, grade: int, step: int) -> float:
        prior = self._node[grade].rate(HOPE, step) if grade in self._node else HOPE
        own = self._own.get(sequence, {}).get(grade)
        return own.rate(prior, len(sequence.tokens)) if own else prior

    def observe(self, sequence: Sequence, grade: int, step: int, drafted: int, kept: int) -> None:
        tried = min(kept + 1, drafted)  # those after the first wrong one had no chance
        self._node.setdefault(grade, _Evidence(NODE_HALF_LIFE_STEPS)).add(kept, tried, step)
        own = self._own.setdefault(sequence, {}).setdefault(grade, _Evidence(SEQUENCE_HALF_LIFE_TOKENS))
        own.add(kept, tried, len(sequence.tokens))

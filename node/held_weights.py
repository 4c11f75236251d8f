"""The weights that a node serves, and those that it has staged and may yet apply."""

import math
from dataclasses import dataclass

from baton.node.background import Background
from baton.node.served_model import ServedModel, Staged
from baton.proto.cluster_pb2 import WeightVersion

# A router may die just after it has announced an update. Another then asks for it within this time.
ORPHAN_GRACE_S = 30.0


@dataclass
class Candidate:
    staged: Staged
    # The id of the weights that the node held when it began to stage these.
    base: str
    # The router through which a trainer lends the memory that they lie in, if it does.
    lent_through: str = ""
    # That router has gone or its call is over, so the trainer may write to them again.
    may_change: bool = False
    # Until when they are kept although they are not wanted.
    kept_until: float = -math.inf


class HeldWeights:
    def __init__(self, model: ServedModel, background: Background, version: str, start_digest: str) -> None:
        self.version = WeightVersion(version=version)
        self._model = model
        self._background = background
        self._start_digest = start_digest
        self._candidates: dict[str, Candidate] = {}

    @property
    def fingerprint(self) -> str:
        """As in `Fingerprint.weights`."""
        return self.version.id or self._start_digest

    @property
    def deadline(self) -> float:
        """When a `prune` is due."""
        return min((each.kept_until for each in self._candidates.values() if each.kept_until >= 0), default=math.inf)

    def keep(self, weights_id: str, candidate: Candidate) -> None:
        self._drop(weights_id)
        self._candidates[weights_id] = candidate

    def prune(self, wanted: WeightVersion, now: float) -> None:
        for weights_id, candidate in list(self._candidates.items()):
            if weights_id == wanted.id != self.version.id:
                candidate.kept_until = -math.inf
            elif candidate.kept_until <= now:
                self._drop(weights_id)

    def detach(self, router_id: str) -> None:
        for candidate in self._candidates.values():
            candidate.may_change |= candidate.lent_through == router_id

    def end_loan(self, weights_id: str) -> None:
        if (candidate := self._candidates.get(weights_id)) and candidate.lent_through:
            candidate.may_change = True

    def must_copy(self, wanted: WeightVersion) -> bool:
        """Whether they are staged here, but can be trusted only once they have been copied and checked again."""
        return wanted.id in self._candidates and self._candidates[wanted.id].may_change

    def can_apply(self, wanted: WeightVersion) -> bool:
        candidate = self._candidates.get(wanted.id)
        if candidate is None or candidate.may_change or wanted.digest not in ("", candidate.staged.digest):
            return False
        return candidate.staged.whole or candidate.base == self.version.id

    def apply(self, wanted: WeightVersion) -> None:
        self._model.apply(wanted.id, self._candidates[wanted.id].staged)
        self.version = wanted
        self._drop(wanted.id)

    def _drop(self, weights_id: str) -> None:
        if candidate := self._candidates.pop(weights_id, None):
            self._background.run(candidate.staged.close)

"""The prompts that this router has just placed, whose pages no node can have announced yet."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import islice

from baton.router.node_view import NodeView

# Of the nodes that are computing one prefix, the latest so many are looked at.
MAX_NODES = 4
# Counts of pages: 1, 2, ... 16, 18, ... 32, 36, ... They are few, and within an eighth of any prefix's length.
CHECKPOINTS = (*range(1, 8), *(eighths << doublings for doublings in range(24) for eighths in range(8, 16)))
NOBODY: dict[NodeView, int] = {}


class Promises:
    def __init__(self) -> None:
        # For a page's key, how many attempts will bring it to each node. Neighbours share one, so none is changed.
        self._counts: dict[int, dict[NodeView, int]] = {}
        self._open: dict[int, tuple[NodeView, list[int]]] = {}
        # A node's events may come a little after its token. So a kept promise lasts for one more whole `tick`.
        self._kept: list[tuple[NodeView, list[int]]] = []
        self._expiring: list[tuple[NodeView, list[int]]] = []

    def __len__(self) -> int:
        return len(self._counts)

    def make(self, attempt: int, node: NodeView, keys: Sequence[int]) -> None:
        chosen = [keys[pages - 1] for pages in CHECKPOINTS[: bisect_right(CHECKPOINTS, len(keys))]]
        self._open[attempt] = node, chosen
        self._count(node, chosen, 1)

    def end(self, attempt: int, is_kept: bool) -> None:
        """Safe to call twice."""
        if promise := self._open.pop(attempt, None):
            if is_kept:
                self._kept.append(promise)
            else:
                self._count(*promise, -1)

    def tick(self) -> None:
        for promise in self._expiring:
            self._count(*promise, -1)
        self._expiring, self._kept = self._kept, []

    def match(self, keys: Sequence[int]) -> dict[NodeView, int]:
        """How many leading pages each node will hold."""
        found: dict[NodeView, int] = {}
        if not keys or keys[0] not in self._counts:
            return found
        known = bisect_right(
            CHECKPOINTS, False, key=lambda pages: pages > len(keys) or keys[pages - 1] not in self._counts
        )
        size = 0
        # Whoever has a checkpoint has all before it, so only a larger set has anyone new.
        for pages in reversed(CHECKPOINTS[:known]):
            if len(counts := self._counts[keys[pages - 1]]) > size:
                size = len(counts)
                for node in islice(reversed(counts), MAX_NODES):
                    found.setdefault(node, pages)
                if len(found) >= MAX_NODES:
                    break
        return found

    def _count(self, node: NodeView, keys: list[int], change: int) -> None:
        by_key, last, new = self._counts, None, NOBODY
        for key in keys:
            if (old := by_key.get(key, NOBODY)) is not last:
                last, new = old, {**old, node: old.get(node, 0) + change}
                if not new[node]:
                    del new[node]
            if new:
                by_key[key] = new
            else:
                del by_key[key]

"""The prompts that this router has just placed, whose pages no node can have announced yet."""

from collections.abc import Iterator, Sequence
from itertools import islice

from baton.router.node_view import NodeView

# Of the nodes that are computing one prefix, the latest so many are looked at.
MAX_NODES = 8


def _checkpoints(page_count: int) -> Iterator[int]:
    """1, 2, ... 16, 18, ... 32, 36, ...: few for a long prompt, and within an eighth of any prefix's length."""
    pages = 1
    while pages <= page_count:
        yield pages
        pages += 1 << max(0, pages.bit_length() - 4)


class Promises:
    def __init__(self) -> None:
        # For a page's key, how many attempts will bring it to each node.
        self._counts: dict[int, dict[NodeView, int]] = {}
        self._open: dict[int, tuple[NodeView, list[int]]] = {}
        # A node's events may come a little after its token. So a kept promise lasts for one more whole `tick`.
        self._kept: list[tuple[NodeView, list[int]]] = []
        self._expiring: list[tuple[NodeView, list[int]]] = []

    def __len__(self) -> int:
        return len(self._counts)

    def make(self, attempt: int, node: NodeView, keys: Sequence[int]) -> None:
        chosen = [keys[pages - 1] for pages in _checkpoints(len(keys))]
        self._open[attempt] = node, chosen
        for key in chosen:
            counts = self._counts.setdefault(key, {})
            counts[node] = counts.get(node, 0) + 1

    def end(self, attempt: int, is_kept: bool) -> None:
        """Safe to call twice."""
        if promise := self._open.pop(attempt, None):
            if is_kept:
                self._kept.append(promise)
            else:
                self._forget(*promise)

    def tick(self) -> None:
        for promise in self._expiring:
            self._forget(*promise)
        self._expiring, self._kept = self._kept, []

    def match(self, keys: Sequence[int]) -> dict[NodeView, int]:
        """How many leading pages each node will hold."""
        found: dict[NodeView, int] = {}
        for pages in _checkpoints(len(keys)):
            if (counts := self._counts.get(keys[pages - 1])) is None:
                break
            for node in islice(reversed(counts), MAX_NODES):
                found[node] = pages
        return found

    def _forget(self, node: NodeView, keys: list[int]) -> None:
        for key in keys:
            counts = self._counts[key]
            if counts[node] > 1:
                counts[node] -= 1
            elif len(counts) > 1:
                del counts[node]
            else:
                del self._counts[key]

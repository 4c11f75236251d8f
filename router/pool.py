"""Nodes that can stand in for each other, kept in order so that no request has to look at them all."""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

from baton.router.node_view import NodeView

Cost = tuple[float, ...]


class Ranking:
    """Cheapest first, and in the order of `nodes` where costs are equal."""

    def __init__(self, nodes: Sequence[NodeView], cost: Callable[[NodeView], Cost]) -> None:
        self._nodes = nodes
        self._cost = cost
        self._key_of = {node: (*cost(node), index) for index, node in enumerate(nodes)}
        self._keys = sorted(self._key_of.values())

    def __iter__(self) -> Iterator[NodeView]:
        return (self._nodes[int(key[-1])] for key in self._keys)

    def update(self, node: NodeView) -> None:
        old = self._key_of[node]
        if (new := (*self._cost(node), old[-1])) != old:
            del self._keys[bisect_left(self._keys, old)]
            insort(self._keys, new)
            self._key_of[node] = new


class Pool:
    """A fixed set of nodes, ranked by each of `costs`. Tell it of each change in a node's load."""

    def __init__(self, nodes: Iterable[NodeView], costs: Iterable[Callable[[NodeView], Cost]]) -> None:
        self.nodes = list(nodes)
        self.by_length = sorted(self.nodes, key=lambda node: node.max_length)
        self.slots = sum(node.slots for node in self.nodes)
        self.kv_tokens = sum(node.capacity.kv_tokens for node in self.nodes)
        self.computes_prompts = any(node.capacity.computes_prompts for node in self.nodes)
        self.processors = frozenset(name for node in self.nodes for name in node.capacity.logit_processors)
        self._rankings = [Ranking(self.nodes, cost) for cost in costs]
        self._waiting_at = {node: node.waiting for node in self.nodes}
        self._waiting = sum(self._waiting_at.values())
        # A load changes several times for each time that the order is needed.
        self._stale: set[NodeView] = set()

    def __contains__(self, node: NodeView) -> bool:
        return node in self._waiting_at

    def on_load(self, node: NodeView) -> None:
        if node in self._waiting_at:
            self._stale.add(node)

    def waiting(self) -> int:
        """The requests that wait at these nodes, by their reports."""
        self._refresh()
        return self._waiting

    def leaders(self, count: int, length: int, processor: str = "", adapter: str = "") -> Iterator[NodeView]:
        """The first `count` of each ranking, among the nodes that can hold `length` tokens and have the other two."""
        self._refresh()
        for ranking in self._rankings:
            yield from islice((node for node in ranking if node.can_serve(length, processor, adapter)), count)

    def _refresh(self) -> None:
        for node in self._stale:
            self._waiting += node.waiting - self._waiting_at[node]
            self._waiting_at[node] = node.waiting
            for ranking in self._rankings:
                ranking.update(node)
        self._stale.clear()

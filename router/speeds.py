"""How fast nodes compute prompts, by their reports."""

import re

from baton.cluster.costs import CostModel
from baton.proto.cluster_pb2 import Capacity, Costs

# The prompt by which nodes' speeds are compared, and the chunk of a node that states none.
SAMPLE_TOKENS = 2048
# Until some node has measured its costs, only tokens are compared, so any figure will do.
ASSUMED_TOKEN_S = 1e-4

Kind = tuple[str, int, int]


def kind_of(capacity: Capacity) -> Kind:
    """The same for "cuda:0 (NVIDIA H100)" and "cuda:1 (NVIDIA H100)"."""
    return re.sub(r":\d+", "", capacity.device), capacity.ranks, capacity.chunk_tokens


class Speed:
    def __init__(self, costs: Costs, chunk_tokens: int) -> None:
        self.model = CostModel(costs)
        self.chunk_tokens = chunk_tokens or SAMPLE_TOKENS
        self.received_token_s = costs.received_token_s
        # For a token of a typical prompt.
        self.token_s = self.prompt_s(0, SAMPLE_TOKENS) / SAMPLE_TOKENS

    def prompt_s(self, start: int, end: int) -> float:
        return self.model.prompt_s(start, end, self.chunk_tokens)


class Speeds:
    """One speed for each kind of node, from the latest report of any such node, or else of any node.

    Like nodes measure unlike costs. Were those believed, one node of a quiet cluster would get every new prompt, and
    the others' caches would stay empty. And one slow fetch would drive a conversation to a node that has timed none.
    """

    def __init__(self) -> None:
        self._latest = Costs(row_s=ASSUMED_TOKEN_S)
        self._costs: dict[Kind, Costs] = {}
        self._speeds: dict[Kind, tuple[Costs, Speed]] = {}

    def report(self, kind: Kind, costs: Costs) -> None:
        # A copy, or it would keep the whole frame alive.
        self._latest = self._costs[kind] = Costs()
        self._latest.CopyFrom(costs)

    def of(self, kind: Kind) -> Speed:
        costs = self._costs.get(kind, self._latest)
        if (known := self._speeds.get(kind)) is None or known[0] is not costs:
            known = self._speeds[kind] = costs, Speed(costs, chunk_tokens=kind[2])
        return known[1]

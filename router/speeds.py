"""How fast nodes compute prompts, by their reports."""

import re
from functools import cached_property

from baton.cluster.costs import CostModel
from baton.proto.cluster_pb2 import Capacity, Costs

# The prompt by which nodes' speeds are compared, and the chunk of a node that states none.
SAMPLE_TOKENS = 2048
# Until some node has measured its costs, only tokens are compared, so any figure will do.
ASSUMED_TOKEN_S = 1e-4
# A placement asks for the same few times again and again.
KEPT_TIMES = 16

Kind = tuple[str, int, int]


def kind_of(capacity: Capacity) -> Kind:
    """The same for "cuda:0 (NVIDIA H100)" and "cuda:1 (NVIDIA H100)"."""
    return re.sub(r":\d+", "", capacity.device), capacity.ranks, capacity.chunk_tokens


class Speed:
    """One report's costs. Most reports are never read, so nothing is worked out before it is needed."""

    def __init__(self, costs: Costs, chunk_tokens: int) -> None:
        self.chunk_tokens = chunk_tokens or SAMPLE_TOKENS
        self.received_token_s = costs.received_token_s
        self._costs = costs
        self._times_s: dict[tuple[int, int], float] = {}

    @cached_property
    def model(self) -> CostModel:
        return CostModel(self._costs)

    @cached_property
    def token_s(self) -> float:
        """For a token of a typical prompt."""
        return self.prompt_s(0, SAMPLE_TOKENS) / SAMPLE_TOKENS

    def prompt_s(self, start: int, end: int) -> float:
        if (time_s := self._times_s.get((start, end))) is None:
            if len(self._times_s) >= KEPT_TIMES:
                self._times_s.clear()
            time_s = self._times_s[start, end] = self.model.prompt_s(start, end, self.chunk_tokens)
        return time_s


class Speeds:
    """One speed for each kind of node, from the latest report of any such node, or else of any node.

    Like nodes measure unlike costs. Were those believed, one node of a quiet cluster would get every new prompt, and
    the others' caches would stay empty. And one slow fetch would drive a conversation to a node that has timed none.
    """

    def __init__(self) -> None:
        self._latest = Speed(Costs(row_s=ASSUMED_TOKEN_S), SAMPLE_TOKENS)
        self._by_kind: dict[Kind, Speed] = {}

    def report(self, kind: Kind, speed: Speed) -> None:
        self._latest = self._by_kind[kind] = speed

    def of(self, kind: Kind) -> Speed:
        return self._by_kind.get(kind, self._latest)

"""How long work takes on a node, from the costs that it has measured."""

from operator import mul
from typing import NamedTuple

from baton.proto.cluster_pb2 import Costs

# Up to about here a GPU's matmuls wait for their weights, and a further row costs little.
LIGHT_ROWS = 192
# The field of `Costs` that each term of `Work` is paid at.
STEP_FIELDS = ("decode_step_s", "mixed_step_s", "row_s", "dense_row_s", "stream_key_s", "chunk_pair_s", "chunk_key_s")


class Work(NamedTuple):
    """The terms of a step's time. Decode and mixed steps run different kernels, so each has its own fixed cost."""

    decode: int  # 1 or 0
    mixed: int
    rows: int
    dense_rows: int  # those beyond LIGHT_ROWS
    stream_keys: int
    # A chunk's attention, in pairs of a token and a key, and in keys alone for a chunk too short to fill the device.
    chunk_pairs: int
    chunk_keys: int


def chunk_pairs(start: int, end: int) -> int:
    return (end - start) * (start + end + 1) // 2


class CostModel:
    def __init__(self, costs: Costs) -> None:
        self._weights = tuple(getattr(costs, name) for name in STEP_FIELDS)

    def work_s(self, work: Work) -> float:
        return float(sum(map(mul, self._weights, work)))

    def step_s(self, streams: int, stream_tokens: int, start: int = 0, end: int = 0) -> float:
        """One step, in which `streams` decode beside a prompt's positions from `start` up to `end`."""
        rows, mixed = streams + end - start, int(end > start)
        dense_rows = max(0, rows - LIGHT_ROWS)
        return self.work_s(
            Work(1 - mixed, mixed, rows, dense_rows, stream_tokens, chunk_pairs(start, end), end * mixed)
        )

    def prompt_s(self, start: int, end: int, chunk_tokens: int) -> float:
        """A prompt's positions from `start` up to `end`, with the node to themselves."""
        whole, rest = divmod(end - start, chunk_tokens)
        dense_rows = whole * max(0, chunk_tokens - LIGHT_ROWS) + max(0, rest - LIGHT_ROWS)
        keys = whole * start + chunk_tokens * whole * (whole + 1) // 2 + (end if rest else 0)
        return self.work_s(Work(0, whole + (rest > 0), end - start, dense_rows, 0, chunk_pairs(start, end), keys))

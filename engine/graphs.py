"""CUDA graphs for small steps, whose kernels are too short for Python to launch in time."""

from array import array
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from baton.engine.adapters import Adapters
from baton.engine.core.plan import Plan
from baton.kernels.attention_work import MOST_PADDED_CHUNKS
from baton.kernels.batch import Batch, BatchBuilder

# A longer step keeps the GPU busy for as long as Python takes to launch it.
MOST_MIXED_ROWS = 1024
# cuBLAS takes about as long for a part of this many rows as for all of them, and sometimes longer.
MIXED_ROW_MULTIPLE = 128
# An idle GPU starts a graph only once all of it has been launched. So a step's first layers are a graph of their own.
OPENING_LAYERS = 2


def bucket_sizes(max_rows: int) -> list[int]:
    """Few enough to capture quickly. Steps stay small, since a padding row costs its share of every matmul."""
    sizes = [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128]
    while sizes[-1] < max_rows:
        sizes.append(sizes[-1] + (32 if sizes[-1] < 256 else 64 if sizes[-1] < 1024 else 256))
    return [size for size in sizes if size < max_rows] + [max_rows]


def mixed_bucket_sizes(max_tokens: int) -> list[int]:
    largest = min(max_tokens, MOST_MIXED_ROWS)
    sizes = [MIXED_ROW_MULTIPLE // 2, *range(MIXED_ROW_MULTIPLE, largest, MIXED_ROW_MULTIPLE)]
    return [size for size in sizes if size < largest] + [largest]


class Captured(NamedTuple):
    parts: list[torch.cuda.CUDAGraph]
    batch: Batch
    hidden: torch.Tensor


class StepGraphs:
    """`forward` maps a batch, whose `extra` starts with its token ids, to hidden states. If `layered`, it also
    takes `stored`, as `Stepper.hidden` does.

    Decode steps, in which every row samples, have graphs of their own that launch no prefill kernel. The output head
    stays outside the graphs. It is one launch, and each graph would keep its own rows of logits. Steps with
    adapters have a second set of graphs, so that the others launch nothing for them.
    """

    def __init__(
        self,
        forward: Callable[..., torch.Tensor],
        builder: BatchBuilder,
        max_rows: int,
        max_tokens: int,
        adapters: Adapters | None = None,
        layered: bool = False,
    ) -> None:
        self._builder = builder
        self._adapters = adapters
        self._sizes = {
            False: bucket_sizes(max_rows),
            True: mixed_bucket_sizes(max_tokens) if builder.graph_tokens else [],
        }
        self._graphs: dict[tuple[int, bool, bool], Captured] = {}
        kinds = (False, True) if adapters else (False,)
        buckets = [(size, mixed, kind) for mixed, sizes in self._sizes.items() for size in sizes for kind in kinds]
        memory_pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            # Largest first, so that the others fit in the memory that it leaves.
            for size, mixed, adapted in sorted(buckets, reverse=True):
                batch = builder.build([], _extra(array("i"), array("i"), size, mixed), pad_to=size, mixed=mixed)
                if adapters and adapted:
                    batch = replace(batch, lora=adapters.prepare([], size).work)
                forward(batch)  # kernels cannot be compiled, nor cuBLAS set up, during a capture
                # A step of one row has no drafts, so it is always launched while the step before still runs.
                self._graphs[size, mixed, adapted] = _capture(forward, batch, memory_pool, layered and size > 1)
        stream.synchronize()

    def covers(self, plan: Plan) -> bool:
        if plan.readings or plan.embedded:
            return False
        return not plan.mixed or (
            len(plan.token_ids) <= max(self._sizes[True], default=0)
            and sum(span.end - span.start > 1 for span in plan.spans) <= MOST_PADDED_CHUNKS
            and self._builder.suits_graphs(plan.spans)
        )

    def replay(self, plan: Plan, every_row: bool = False) -> torch.Tensor:
        """The hidden states of the rows that sample, or of all. The next replay may overwrite them."""
        sizes = self._sizes[plan.mixed]
        size = sizes[bisect_left(sizes, len(plan.token_ids))]
        rows = plan.sampling_rows() if plan.mixed else array("i")
        self._builder.refill(plan.spans, _extra(plan.token_ids, rows, size, plan.mixed), size, plan.mixed)
        if self._adapters and plan.adapted:
            self._adapters.prepare(plan.spans, size).page_in()
        parts, batch, hidden = self._graphs[size, plan.mixed, plan.adapted]
        for graph in parts:
            graph.replay()
        if every_row or not plan.mixed:
            return hidden[: len(plan.token_ids)]
        return hidden.index_select(0, batch.extra[size : size + len(rows)])


def _extra(token_ids: "array[int]", rows: "array[int]", size: int, mixed: bool) -> "array[int]":
    extra = array("i", [0]) * (2 * size if mixed else size)
    extra[: len(token_ids)] = token_ids
    extra[size : size + len(rows)] = rows
    return extra


def _capture(forward: Callable[..., torch.Tensor], batch: Batch, memory_pool: Any, with_opening: bool) -> Captured:
    """torch.cuda.graph() would synchronise and empty the allocator's cache for every size."""
    parts = [torch.cuda.CUDAGraph()]
    options = {"pool": memory_pool, "capture_error_mode": "thread_local"}

    def stored(layers: int) -> None:
        if layers == OPENING_LAYERS:
            parts[-1].capture_end()
            parts.append(torch.cuda.CUDAGraph())
            parts[-1].capture_begin(**options)

    parts[0].capture_begin(**options)
    try:
        return Captured(parts, batch, forward(batch, stored=stored) if with_opening else forward(batch))
    finally:
        if torch.cuda.is_current_stream_capturing():  # unless the fault came between two parts
            parts[-1].capture_end()

"""CUDA graphs for decode steps, whose kernels are too short for Python to launch in time."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

import torch

from baton.engine.core.plan import Span
from baton.kernels.batch import Batch, BatchBuilder


def bucket_sizes(max_rows: int) -> list[int]:
    """Few enough to capture quickly. Steps stay small, since a padding row costs its share of every matmul."""
    sizes = [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128]
    while sizes[-1] < max_rows:
        sizes.append(sizes[-1] + (32 if sizes[-1] < 256 else 64 if sizes[-1] < 1024 else 256))
    return [size for size in sizes if size < max_rows] + [max_rows]


class DecodeGraphs:
    """`forward` maps a batch, whose `extra` holds its token ids, to hidden states.

    The output head stays outside the graphs. It is one launch, and each graph would keep its own rows of logits.
    """

    def __init__(self, forward: Callable[[Batch], torch.Tensor], builder: BatchBuilder, max_rows: int) -> None:
        self._builder = builder
        self._sizes = bucket_sizes(max_rows)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, torch.Tensor]] = {}
        memory_pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            # Largest first, so that the others fit in the memory that it leaves.
            for size in reversed(self._sizes):
                batch = self._padded([], [], size)
                forward(batch)  # kernels cannot be compiled, nor cuBLAS set up, during a capture
                graph = torch.cuda.CUDAGraph()
                # torch.cuda.graph() would synchronise and empty the allocator's cache for every size.
                graph.capture_begin(pool=memory_pool, capture_error_mode="thread_local")
                try:
                    self._graphs[size] = graph, forward(batch)
                finally:
                    graph.capture_end()
        stream.synchronize()

    def replay(self, spans: Sequence[Span], token_ids: Sequence[int]) -> torch.Tensor:
        """The hidden states of spans of one token each. The next replay may overwrite them."""
        size = self._sizes[bisect_left(self._sizes, len(spans))]
        self._padded(spans, token_ids, size)  # fills the buffer that the graph reads
        graph, hidden = self._graphs[size]
        graph.replay()
        return hidden[: len(spans)]

    def _padded(self, spans: Sequence[Span], token_ids: Sequence[int], size: int) -> Batch:
        return self._builder.build(spans, [*token_ids, *[0] * (size - len(spans))], pad_to=size)

"""A step's metadata: where each row sits in its sequence and in the pool, and how attention divides the work.

Rows are the spans' tokens, end to end. Everything the GPU needs is packed into one int32 buffer and sent in one copy.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import sub
from typing import Protocol

import numpy as np
import torch

from baton.kernels.attention_cpu import CpuWork
from baton.kernels.attention_work import MOST_PADDED_CHUNKS, Geometry, GpuPlan, GpuWork, Ints, Spans, WorkPlanner, ranks
from baton.kernels.latent_work import LatentPlan, LatentPlanner, LatentWork
from baton.kernels.lora import LoraWork
from baton.kernels.rope import Axes

MAX_EXTRA_PER_ROW = 8


class Span(Protocol):
    """Positions `start` up to `end` of one sequence, whose page table covers at least `end`."""

    @property
    def start(self) -> int: ...
    @property
    def end(self) -> int: ...
    @property
    def pages(self) -> "array[int]": ...


class Share(Protocol):
    """The part of a batch's attention that a library has taken."""

    def attend(self, q: torch.Tensor, cache: torch.Tensor, out: torch.Tensor, scale: float) -> torch.Tensor:
        """Returns `out` with the share's rows filled, or another tensor if they are all the rows."""


class Library(Protocol):
    """Attention kernels that are not ours."""

    def take(self, spans: Spans, pad_to: int) -> tuple[Share | None, Spans]:
        """Its share of the spans, and what it leaves. A share of a padded batch is every row."""


@dataclass(frozen=True)
class Batch:
    """Shares no memory with the spans that it was built from."""

    positions: torch.Tensor  # int32 [rows]; 0 in a padding row
    slots: torch.Tensor  # int32 [rows]; -1 in a padding row
    extra: torch.Tensor  # int32; the caller's own values
    geometry: Geometry
    work: CpuWork | GpuWork | LatentWork
    shares: tuple[Share, ...] = ()
    # None if no row has an adapter.
    lora: LoraWork | None = None
    # None unless the model has several rotary axes.
    axes: Axes | None = None


class BatchBuilder:
    """Builds batches for one model. With `exact`, a row's attention depends on its own sequence alone, bit for bit.

    A padded batch has at most `graph_rows` spans, and as many rows unless it is mixed: then up to `graph_tokens`.
    """

    def __init__(
        self,
        *,
        heads: int,
        kv_heads: int,
        head_dim: int,
        page_size: int,
        dtype: torch.dtype,
        device: torch.device,
        context_length: int,
        graph_rows: int = 0,
        graph_tokens: int = 0,
        exact: bool = False,
        fp8_cache: bool = False,
        latent: bool = False,
        libraries: Sequence[Library] = (),
    ) -> None:
        self._geometry = Geometry(heads, kv_heads, head_dim, page_size, dtype, exact, fp8_cache, latent)
        self.dtype = dtype
        self._libraries = libraries
        self._device = device
        self._context_length = context_length
        self._graph_rows = graph_rows
        self.graph_tokens = graph_tokens
        self._planner = self._new_planner()
        pages = -(-context_length // page_size)
        work_words = self._planner.most_words(graph_rows, graph_tokens) if self._planner else 0
        words = max(graph_rows, graph_tokens) * (2 + MAX_EXTRA_PER_ROW) + graph_rows * pages + work_words + 32
        self._padding = np.array([[0], [-1]], np.int32).repeat(max(graph_rows, graph_tokens), axis=1)
        self._graph_buffer = torch.zeros(words, dtype=torch.int32, device=device)

    def _new_planner(self) -> WorkPlanner | None:
        if self._device.type == "cpu":
            return None
        gpu = torch.cuda.get_device_properties(self._device)
        shared_bytes = gpu.shared_memory_per_block_optin  # type: ignore[attr-defined]
        planner = LatentPlanner if self._geometry.latent else WorkPlanner
        return planner(self._geometry, self._context_length, gpu.multi_processor_count, shared_bytes)

    def suits_graphs(self, spans: Sequence[Span]) -> bool:
        """False if their attention is so much faster in a batch with no padding that it pays for the launches."""
        return not isinstance(self._planner, LatentPlanner) or self._planner.suits_graphs(self._flatten(spans))

    def build(self, spans: Sequence[Span], extra: Sequence[int] = (), pad_to: int = 0, mixed: bool = False) -> Batch:
        """Starts the copy on the current stream and returns at once. `extra` (token ids, say) rides along in it.

        `pad_to` is for CUDA graphs: there may be no span, and each is one token, but for MOST_PADDED_CHUNKS of them
        if `mixed`. All batches with the same `pad_to`, `mixed` and `len(extra)` have the same addresses and launch the
        same grids, so a graph captured with one replays any other. Padded batches share their memory: queue the work
        for one before building the next.
        """
        sections, plan, shares = self._arrange(spans, extra, pad_to, mixed)
        if isinstance(plan, Spans):
            positions, slots, sent = (torch.tensor(section, dtype=torch.int32) for section in sections)
            return Batch(positions, slots, sent, self._geometry, CpuWork(self._geometry, plan))
        buffer, offsets = self._send(sections, fixed=pad_to > 0)
        views = (buffer[offset : offset + len(section)] for offset, section in zip(offsets, sections, strict=True))
        positions, slots, sent, *lists = views
        work = LatentWork(plan, *lists) if isinstance(plan, LatentPlan) else GpuWork(plan, *lists)
        return Batch(positions, slots, sent, self._geometry, work, shares)

    def refill(self, spans: Sequence[Span], extra: Sequence[int], pad_to: int, mixed: bool) -> None:
        """As `build`, for a caller that has such a padded batch already. The GPU may be waiting for this."""
        self._send(self._arrange(spans, extra, pad_to, mixed)[0], fixed=True)

    def _arrange(
        self, spans: Sequence[Span], extra: Sequence[int], pad_to: int, mixed: bool
    ) -> tuple[list[Ints], Spans | GpuPlan | LatentPlan, tuple[Share, ...]]:
        """The sections to send. A CPU has no plan but the spans."""
        flat = self._flatten(spans)
        positions, slots = self._place(flat)
        if pad_to:
            most_rows, most_chunks = (self.graph_tokens, MOST_PADDED_CHUNKS) if mixed else (self._graph_rows, 0)
            chunks = 0 if len(positions) == len(spans) else np.count_nonzero(flat.ends - flat.starts > 1)
            if not len(positions) <= pad_to <= most_rows or chunks > most_chunks or len(spans) > self._graph_rows:
                raise ValueError(f"{len(spans)} spans of {len(positions)} tokens cannot be padded to {pad_to} rows")
            if len(extra) > MAX_EXTRA_PER_ROW * most_rows:
                raise ValueError(f"a padded batch takes at most {MAX_EXTRA_PER_ROW} extra values for each graph row")
            padded = self._padding[:, :pad_to].copy()
            padded[0, : len(positions)], padded[1, : len(slots)] = positions, slots
            positions, slots = padded[0], padded[1]
        sections = [positions, slots, np.asarray(extra, np.int32)]
        if self._planner is None:
            return sections, flat, ()
        shares: tuple[Share, ...] = ()
        for library in self._libraries:
            share, flat = library.take(flat, pad_to)
            shares += () if share is None else (share,)
        room = 0 if shares else min(pad_to, self._graph_rows), pad_to if mixed else 0
        if isinstance(self._planner, LatentPlanner):
            latent_plan = self._planner.plan_latent(flat, *room)
            return [*sections, *latent_plan.sections], latent_plan, shares
        plan = self._planner.plan(flat, *room)
        return [*sections, plan.arrivals, plan.words], plan, shares

    def _flatten(self, spans: Sequence[Span]) -> Spans:
        """In plain Python, since a step that the GPU waits for has too few spans to repay numpy's calls."""
        page_size = self._geometry.page_size
        starts, ends = [span.start for span in spans], [span.end for span in spans]
        lengths, counts = list(map(sub, ends, starts)), [-(-end // page_size) for end in ends]
        if spans and (min(starts) < 0 or min(lengths) < 1 or max(ends) > self._context_length):
            raise ValueError(f"a span must hold at least one position, from 0 up to {self._context_length}")
        tables = b"".join([span.pages[:count] for span, count in zip(spans, counts, strict=True)])
        *first_rows, _ = accumulate(lengths, initial=0)
        *table_starts, pages = accumulate(counts, initial=0)
        if len(tables) != 4 * pages:
            raise ValueError("a span's page table must be an array('i') that covers its end")
        columns = np.array((starts, ends, first_rows, table_starts), np.int32)
        return Spans(columns[0], columns[1], columns[2], columns[3], np.frombuffer(tables, np.int32))

    def _place(self, spans: Spans) -> tuple[Ints, Ints]:
        """Each row's position and slot."""
        page_size, positions, table_starts = self._geometry.page_size, spans.starts, spans.table_starts
        if np.count_nonzero((lengths := spans.ends - spans.starts) - 1):
            owner, rank = ranks(lengths)
            positions, table_starts = positions[owner] + rank, table_starts[owner]
        index, offset = np.divmod(positions, page_size)
        return positions, spans.tables[table_starts + index] * page_size + offset

    def _send(self, sections: list[Ints], fixed: bool) -> tuple[torch.Tensor, list[int]]:
        """Returns their buffer on the device, and where each starts."""
        # Triton compiles a variant for each pointer alignment, so every section starts on 16 bytes.
        *offsets, words = accumulate([-(-len(section) // 4) * 4 for section in sections], initial=0)
        # torch's pinned allocator does not reuse a block until the copy from it has run.
        staging = torch.empty(words, dtype=torch.int32, pin_memory=self._device.type == "cuda")
        host = staging.numpy()
        for offset, section in zip(offsets, sections, strict=True):
            host[offset : offset + len(section)] = section
        buffer = self._graph_buffer[:words] if fixed else torch.empty_like(staging, device=self._device)
        buffer.copy_(staging, non_blocking=True)
        return buffer, offsets

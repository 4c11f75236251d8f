"""Positions on three rotary axes, from a job's media alone, so that every node and rank finds the same.

An image's tokens share a time, and count rows and columns from there. The text after it goes on from the largest of
these, so it lags behind its positions. A reply keeps the last lag, which is the request's position offset.
"""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray

from baton.engine.core.plan import Span
from baton.engine.core.sequence import Sequence
from baton.kernels.rope import Axes
from baton.models.media import MediaConfig
from baton.models.registry import Architecture
from baton.proto.node_pb2 import Job

Shifts = NDArray[np.int32]
NO_SHIFTS: Shifts = np.zeros((0, 3), np.int32)


def job_shifts(job: Job) -> Shifts:
    """[positions, 3]: each place on the axes, less the position. The last row holds for all later positions too."""
    parts, position, offset = [], 0, 0
    for item in job.media:
        (run,) = item.runs
        parts.append(np.full((run.start - position, 3), offset))
        parts.append(np.indices(tuple(item.grid)).reshape(3, -1).T - np.arange(run.length)[:, None] + offset)
        position, offset = run.start + run.length, offset + max(item.grid) - run.length
    return np.concatenate([*parts, np.full((1, 3), offset)], dtype=np.int32)


class StepAxes:
    """A step's shifts, at an address that graphs can keep. For the thread that queues the steps."""

    def __init__(self, pair_axes: tuple[int, ...], max_rows: int, device: torch.device) -> None:
        self._of_pair = torch.tensor(pair_axes, dtype=torch.int32, device=device)
        self._shifts = torch.zeros((max_rows, 3), dtype=torch.int32, device=device)
        self._shifted_rows = 0
        self._known: WeakKeyDictionary[Sequence, Shifts] = WeakKeyDictionary()

    def write(self, spans: Iterable[Span]) -> None:
        self.put(self.of_spans(spans))

    def of_spans(self, spans: Iterable[Span]) -> Shifts:
        """[rows, 3], as far as the last row that has media."""
        parts, rows, covered_rows = [NO_SHIFTS], 0, 0
        for span in spans:
            if span.sequence.has_media:
                parts += [np.zeros((rows - covered_rows, 3), np.int32), self._of_span(span)]
                covered_rows = rows + span.end - span.start
            rows += span.end - span.start
        return np.concatenate(parts) if covered_rows else NO_SHIFTS

    def put(self, shifts: Shifts) -> None:
        """Leaves all later rows, such as padding, with no shift."""
        stale_rows, self._shifted_rows = self._shifted_rows, len(shifts)
        if rows := max(stale_rows, len(shifts)):
            staging = torch.zeros((rows, 3), dtype=torch.int32, pin_memory=self._shifts.is_cuda)
            staging.numpy()[: len(shifts)] = shifts
            self._shifts[:rows].copy_(staging, non_blocking=True)

    def of_rows(self, rows: int) -> Axes | None:
        """On a GPU, one graph serves steps with and without media."""
        return Axes(self._shifts[:rows], self._of_pair) if self._shifted_rows or self._shifts.is_cuda else None

    def _of_span(self, span: Span) -> Shifts:
        if (shifts := self._known.get(span.sequence)) is None:
            shifts = self._known[span.sequence] = job_shifts(span.sequence.job)
        return shifts.take(np.arange(span.start, span.end), axis=0, mode="clip")


def step_axes(architecture: Architecture, max_rows: int, device: torch.device) -> StepAxes | None:
    pair_axes = architecture.pair_axes if isinstance(architecture, MediaConfig) else ()
    return StepAxes(pair_axes, max_rows, device) if pair_axes else None

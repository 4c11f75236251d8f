"""The gateway's counts, as plain numbers in memory that its workers share.

Each worker writes only its own rows, and a replacement goes on where the dead one stopped. So any worker can add them
all up, nothing is locked, and no count is ever lost.
"""

import mmap
import os
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from baton.gateway.labels import Combinations, Values, most_combinations

if TYPE_CHECKING:
    Row = memoryview[float]
else:
    Row = memoryview

ROW_CELLS = 512
CELL_BYTES = 8


@dataclass(frozen=True)
class TallyFiles:
    """What a worker needs to join a tally. It inherits the descriptors."""

    workers: int
    names: Values
    max_values: int
    cells_fd: int
    labels_fd: int

    @classmethod
    def create(cls, workers: int = 1, names: Values = (), max_values: int = 1) -> Self:
        files = cls(workers, names, max_values, os.memfd_create("baton-metrics"), os.memfd_create("baton-labels"))
        # Only the rows in use take memory.
        os.ftruncate(files.cells_fd, most_combinations(names, max_values) * workers * ROW_CELLS * CELL_BYTES)
        for fd in (files.cells_fd, files.labels_fd):
            weakref.finalize(files, os.close, fd)
        return files


class Tally:
    """A row for each worker and each combination of custom labels."""

    def __init__(self, files: TallyFiles) -> None:
        self.files = files
        self.combinations = Combinations(files.names, files.max_values, files.labels_fd)
        self._cells = memoryview(mmap.mmap(files.cells_fd, 0)).cast("d")

    def row(self, combination: int, worker: int) -> Row:
        start = (combination * self.files.workers + worker) * ROW_CELLS
        return self._cells[start : start + ROW_CELLS]

    def sums(self, combination: int) -> list[float]:
        rows = (self.row(combination, worker).tolist() for worker in range(self.files.workers))
        return list(map(sum, zip(*rows, strict=True)))

"""Where a checkpoint's tensor lives once the model is built."""

import math
from dataclasses import dataclass
from typing import Protocol, cast

import torch
from torch import Tensor

from baton.models.cuts import Cut


class Rows(Protocol):
    """A tensor, or a packed matrix that can be read like one."""

    def __getitem__(self, rows: slice, /) -> Tensor: ...


class WritableRows(Rows, Protocol):
    """All but narrow weights, which are never updated."""

    def __setitem__(self, rows: slice, values: Tensor, /) -> None: ...


@dataclass
class Place:
    """The rows from `first_row` on, in each of `homes`. Only a tied tensor has more than one."""

    cut: Cut
    dtype: torch.dtype
    homes: list[Rows]
    first_row: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.cut.shape

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self, start: int, stop: int) -> Tensor:
        """It may be a view, which the next `write` changes."""
        return self.homes[0][self.first_row + start : self.first_row + min(stop, self.shape[0])].to(self.dtype)

    def write(self, start: int, values: Tensor) -> None:
        """On a GPU this keeps every address, so captured graphs stay valid."""
        for home in self.homes:
            cast(WritableRows, home)[self.first_row + start : self.first_row + start + len(values)] = values


def scale_of(name: str) -> str:
    """The name of an FP8 tensor's scales."""
    return f"{name}_scale"

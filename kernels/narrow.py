"""Products with narrow weights: int8, int4, or FP8 scaled by blocks. The inputs stay wide.

A weight is `(value - zero) * scale`, with a scale for each group of a row's inputs. It is widened as it is read, so a
product is the one that a wide layer of those weights would give.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear

from baton.kernels.linear import check_rows_are_independent

INT4_GROUP = 64


@dataclass(frozen=True)
class Narrow:
    values: Tensor  # [out, in]: FP8 or int8
    scales: Tensor  # [out, groups]; the last group may be short
    # The inputs that share a scale: a power of two from 16 up, or all.
    group: int
    # For int4 alone: int8 [out, groups]. These and the values are from -8 to 7, and the group is INT4_GROUP.
    zeros: Tensor | None = None

    def __getitem__(self, rows: slice) -> Tensor:
        """These outputs' weights, in float32."""
        wide, groups = (
            self.values[rows].float(),
            torch.arange(self.values.shape[1], device=self.values.device) // self.group,
        )
        return (wide if self.zeros is None else wide - self.zeros[rows, groups]) * self.scales[rows, groups]

    def columns(self, part: range) -> "Narrow":
        """Raises ValueError if they start inside one of several groups."""
        if part.start % self.group and self.scales.shape[1] > 1:
            raise ValueError(f"its inputs share scales in groups of {self.group}, and a rank's start at {part.start}")
        groups = slice(part.start // self.group, -(-part.stop // self.group))
        zeros = None if self.zeros is None else self.zeros[:, groups]
        return Narrow(self.values[:, part.start : part.stop], self.scales[:, groups], self.group, zeros)


class NarrowLinear:
    """x [rows, in] -> [rows, out], both in `dtype`. It keeps a packed copy of the weight."""

    def __init__(self, weight: Narrow, bias: Tensor | None, dtype: torch.dtype, exact: bool = False) -> None:
        self.out_features, self.in_features = weight.values.shape
        self._bias = bias
        self._dtype = dtype
        self._exact = exact
        self._panels = self._packed = None
        if weight.values.is_cpu:
            from baton.kernels import narrow_cpu

            self._panels = narrow_cpu.Panels(weight)
            self.weight_bytes = self._panels.nbytes
        else:
            from baton.kernels import narrow_triton

            if dtype.itemsize != 2:
                raise ValueError(f"on a GPU the dtype must be bfloat16 or float16, not {dtype}")
            if weight.values.is_floating_point() and torch.cuda.get_device_capability(weight.values.device) < (8, 9):
                raise ValueError("FP8 needs a GPU of compute capability 8.9 or more")
            self._packed = narrow_triton.pack(weight, dtype)
            self.weight_bytes = self._packed.values.nbytes + self._packed.scales.nbytes
            for rows in (*narrow_triton.TILE_ROWS, max(narrow_triton.TILE_ROWS) + 1):  # so no request waits to compile
                self(weight.scales.new_zeros(rows, self.in_features, dtype=dtype))
        if exact:
            check_rows_are_independent(self, self.in_features, weight.values.device, dtype)

    def __getitem__(self, rows: slice) -> Tensor:
        """These outputs' weights, as products see them."""
        if self._panels:
            return self._panels.widened()[rows]
        from baton.kernels import narrow_triton

        assert self._packed
        return narrow_triton.widen(self._packed, self._dtype)[rows]

    def __call__(self, x: Tensor) -> Tensor:
        if x.ndim != 2 or x.shape[1] != self.in_features or x.dtype != self._dtype:
            raise ValueError(f"x must be {self._dtype} [rows, {self.in_features}], not {x.dtype} {[*x.shape]}")
        if self._panels:
            out = self._panels.multiply(x.float())
            return (out if self._bias is None else out.add_(self._bias)).to(self._dtype)
        from baton.kernels import narrow_triton, split_linear_triton

        assert self._packed
        if not self._exact and split_linear_triton.is_faster(len(x), self._packed.values):
            return split_linear_triton.linear(x.contiguous(), self._packed, self._bias)
        if 0 < len(x) <= max(narrow_triton.TILE_ROWS):
            return narrow_triton.linear(x.contiguous(), self._packed, self._bias, self._exact)
        return linear(x, self[:], self._bias)

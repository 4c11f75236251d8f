"""A dense layer, by the fastest matrix product for its device and number of rows.

With `exact`, a row's result depends on that row alone, bit for bit. Call `prepare_exact` before making such layers.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch.nn.functional import linear

if TYPE_CHECKING:
    from baton.kernels.linear_cpu import PackedWeight

# Both sides of each change of kernel or tile.
GPU_EXACT_TRIALS = (8, 16, 17, 33, 64, 65, 100, 512)


def prepare_exact(device: torch.device, dtype: torch.dtype) -> None:
    """Sets up this process's BLAS for exact layers, or raises ValueError if it cannot give them."""
    _require_exact_dtype(device, dtype)
    if device.type == "cpu":
        return
    # Split-K is what makes cuBLAS's order of summation depend on the number of rows.
    torch.backends.cuda.preferred_blas_library("cublaslt")
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = (False, False)
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = (False, False)


def _require_exact_dtype(device: torch.device, dtype: torch.dtype) -> None:
    if device.type == "cpu" and dtype != torch.float32:
        raise ValueError(f"exact results on a CPU need float32; the dtype is {dtype}")
    if device.type == "cuda" and dtype not in (torch.bfloat16, torch.float16):
        raise ValueError(f"exact results on a GPU need bfloat16 or float16; the dtype is {dtype}")


class Linear:
    """x [rows, in] -> [rows, out]. On a CPU it may keep a packed copy of `weight` [out, in] and not the original."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None = None, exact: bool = False) -> None:
        if weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
            raise ValueError(f"weight must be [out, in] and bias [out]; weight is {tuple(weight.shape)}")
        self.out_features, self.in_features = weight.shape
        self._bias = bias
        self._dtype = weight.dtype
        self._exact = exact
        self._triton_rows = 0
        self._weight: torch.Tensor | PackedWeight = weight.contiguous()
        if weight.is_cpu and weight.dtype == torch.float32:
            from baton.kernels import linear_cpu

            self._weight = linear_cpu.PackedWeight(self._weight, bias)
            self._bias = None if bias is None else self._weight.bias
        elif weight.is_cuda and weight.itemsize == 2:
            from baton.kernels import linear_triton

            sizes = linear_triton.tile_rows(weight)
            self._triton_rows = max(sizes)
            for rows in (1, *sizes):  # so that no request waits for a compile
                self(weight.new_zeros(rows, self.in_features))
        if exact:
            _require_exact_dtype(weight.device, weight.dtype)
            check_rows_are_independent(self, self.in_features, weight.device, weight.dtype)

    @property
    def weight(self) -> "torch.Tensor | PackedWeight":
        """What products read. Like `bias`, it may be written between them."""
        return self._weight

    @property
    def bias(self) -> torch.Tensor | None:
        return self._bias

    @property
    def weight_bytes(self) -> int:
        """What a product reads, which packing may halve."""
        return self._weight.nbytes

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if x.ndim != 2 or x.shape[1] != self.in_features or x.dtype != self._dtype:
            raise ValueError(f"x must be {self._dtype} [rows, {self.in_features}], not {x.dtype} {[*x.shape]}")
        if not isinstance(self._weight, torch.Tensor):
            return self._weight.multiply(x)
        if 0 < len(x) <= self._triton_rows:
            from baton.kernels import linear_triton, split_linear_triton

            if not self._exact and split_linear_triton.is_faster(len(x), self._weight):
                return split_linear_triton.linear(x.contiguous(), self._weight, self._bias)
            return linear_triton.linear(x.contiguous(), self._weight, self._bias)
        return linear(x, self._weight, self._bias)


def check_rows_are_independent(
    product: Callable[[torch.Tensor], torch.Tensor], inputs: int, device: torch.device, dtype: torch.dtype
) -> None:
    """No BLAS promises this, so try it on this machine with this shape."""
    counts = (1, 3, 20) if device.type == "cpu" else GPU_EXACT_TRIALS
    generator = torch.Generator(device).manual_seed(0)
    x = torch.randn(counts[-1], inputs, generator=generator, device=device, dtype=dtype)
    together = product(x)
    for count in counts[:-1]:
        if not torch.equal(product(x[-count:]), together[-count:]):
            raise ValueError(
                f"exact results are not possible on this {device.type} device: a {together.shape[1]} x "
                f"{inputs} layer rounds differently for {count} and {counts[-1]} rows"
            )

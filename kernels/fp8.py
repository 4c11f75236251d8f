"""Products in 8-bit floats (E4M3). A weight has a scale for each output, and an input one for each row.

A row's scale comes from that row alone, so a batch does not change it. A CPU multiplies the same 8-bit numbers in
float32: it shows what FP8 does to the answers, and saves neither time nor memory.
"""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from baton.kernels import activation, norm
from baton.kernels.linear import Linear

if TYPE_CHECKING:
    from baton.kernels.linear_cpu import PackedWeight

FP8 = torch.float8_e4m3fn
LARGEST = 448.0
# Keeps a row of zeros from dividing by zero.
LEAST_PEAK = 1e-12
# Up to here our kernel streams the weights faster than torch's.
TRITON_ROWS = 64
EXACT_TRIALS = (1, 17, 100, 512, 2048)


class Quantised(NamedTuple):
    values: Tensor  # FP8 [rows, width]
    scales: Tensor  # float32 [rows, 1]


def quantise(x: Tensor) -> Quantised:
    """Scales each row so that its largest number is E4M3's."""
    if x.is_cuda:
        from baton.kernels import fp8_triton

        return Quantised(*fp8_triton.quantise(x))
    wide = x.float()
    scales = wide.abs().amax(1, keepdim=True).clamp_(min=LEAST_PEAK) / LARGEST
    return Quantised((wide / scales).to(FP8), scales)


def rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Quantised, Tensor]:
    """`norm.rms_norm` and `quantise`, in one pass on a GPU."""
    if x.is_cuda:
        from baton.kernels import fp8_triton

        values, scales, total = fp8_triton.rms_norm(x, residual, weight, eps)
        return Quantised(values, scales), total
    normed, total = norm.rms_norm(x, residual, weight, eps)
    return quantise(normed), total


def silu_and_mul(gate_up: Tensor) -> Quantised:
    """`activation.silu_and_mul` and `quantise`, in one pass on a GPU."""
    if gate_up.is_cuda:
        from baton.kernels import fp8_triton

        return Quantised(*fp8_triton.silu_and_mul(gate_up))
    return quantise(activation.silu_and_mul(gate_up))


def require_fp8(device: torch.device, dtype: torch.dtype) -> None:
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        raise ValueError(
            f"FP8 needs a GPU of compute capability 8.9 or more, unlike {torch.cuda.get_device_name(device)}"
        )
    if device.type == "cuda" and dtype != torch.bfloat16:
        raise ValueError(f"FP8 on a GPU needs the dtype bfloat16, not {dtype}")


class Fp8Linear:
    """Quantised [rows, in] -> [rows, out] in `dtype`."""

    def __init__(self, weight: Quantised, bias: Tensor | None, dtype: torch.dtype, exact: bool = False) -> None:
        values = weight.values
        require_fp8(values.device, dtype)
        if values.is_cuda and any(size % 16 for size in values.shape):
            raise ValueError(f"FP8 on a GPU needs layers whose sizes are multiples of 16, not {list(values.shape)}")
        self._weight = values if values.is_cuda else Linear(values.float(), None, exact)
        self._scales = weight.scales.view(1, -1)
        self._bias = bias
        self._dtype = dtype
        # Our kernel and torch's differ in a few results of a million.
        self._triton_rows = 0 if exact else TRITON_ROWS
        if exact and values.is_cuda:
            self._check_rows_are_independent(values)

    @property
    def values(self) -> "Tensor | PackedWeight":
        """What products read, which may be written between them."""
        return self._weight.weight if isinstance(self._weight, Linear) else self._weight

    def __call__(self, x: Quantised) -> Tensor:
        if isinstance(self._weight, Linear):
            out = self._weight(x.values.float()).mul_(x.scales).mul_(self._scales)
            return (out if self._bias is None else out.add_(self._bias)).to(self._dtype)
        if len(x.values) <= self._triton_rows:
            from baton.kernels import fp8_triton

            return fp8_triton.linear(*x, self._weight, self._scales, self._bias, self._dtype)
        return torch._scaled_mm(
            x.values, self._weight.T, x.scales, self._scales, self._bias, out_dtype=self._dtype, use_fast_accum=True
        )

    def _check_rows_are_independent(self, weight: Tensor) -> None:
        """torch picks its kernel by the shape and promises nothing, so try it on this GPU."""
        generator = torch.Generator(weight.device).manual_seed(0)
        x = torch.randn(EXACT_TRIALS[-1], weight.shape[1], generator=generator, device=weight.device, dtype=self._dtype)
        together = self(quantise(x))
        for count in EXACT_TRIALS[:-1]:
            if not torch.equal(self(quantise(x[-count:])), together[-count:]):
                raise ValueError(
                    f"--deterministic is not possible: it rounds differently for {count} and {len(x)} rows"
                )

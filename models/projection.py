"""A layer's matrix product, with the small op that comes before it, since in FP8 that op also quantises."""

from typing import Protocol

from torch import Tensor
from torch.nn.functional import pad

from baton.kernels import fp8
from baton.kernels.activation import silu_and_mul
from baton.kernels.linear import Linear
from baton.kernels.narrow import NarrowLinear
from baton.kernels.norm import rms_norm
from baton.models.config import ModelError
from baton.models.weights import Weights


class Projection(Protocol):
    def __call__(self, x: Tensor) -> Tensor: ...

    def of_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        """Projects the RMSNorm of `x + residual`. Also returns that sum."""

    def of_gate(self, gate_up: Tensor) -> Tensor:
        """Projects silu(gate) * up."""


class DenseProjection:
    def __init__(self, linear: Linear | NarrowLinear) -> None:
        self._linear = linear

    def __call__(self, x: Tensor) -> Tensor:
        return self._linear(x)

    def of_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        normed, residual = rms_norm(x, residual, weight, eps)
        return self._linear(normed), residual

    def of_gate(self, gate_up: Tensor) -> Tensor:
        return self._linear(silu_and_mul(gate_up))


class Fp8Projection:
    def __init__(self, linear: fp8.Fp8Linear) -> None:
        self._linear = linear

    def __call__(self, x: Tensor) -> Tensor:
        return self._linear(fp8.quantise(x))

    def of_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        normed, residual = fp8.rms_norm(x, residual, weight, eps)
        return self._linear(normed), residual

    def of_gate(self, gate_up: Tensor) -> Tensor:
        return self._linear(fp8.silu_and_mul(gate_up))


def load_projection(weights: Weights, prefix: str, names: tuple[str, ...], exact: bool) -> Projection:
    """One layer whose output is the named projections' outputs, side by side."""
    tensors, biases = ([f"{prefix}.{name}.{kind}" for name in names] for kind in ("weight", "bias"))
    if not weights.narrow.isdisjoint(tensors):
        narrow = weights.load_narrow(*tensors)
        try:
            packed = NarrowLinear(narrow, weights.load(*biases) if biases[0] in weights else None, weights.dtype, exact)
        except ValueError as error:
            raise ModelError(f"cannot serve {prefix} in {weights.narrow_format}: {error}") from error
        weights.moved(narrow, packed)
        return DenseProjection(packed)
    if weights.fp8.isdisjoint(tensors):
        weight = weights.load(*tensors)
        return DenseProjection(
            dense_linear(weights, weight, weights.load(*biases) if biases[0] in weights else None, exact)
        )
    quantised = weights.load_fp8(*tensors)
    bias = weights.load(*biases) if biases[0] in weights else None
    try:
        linear = fp8.Fp8Linear(quantised, bias, weights.dtype, exact)
    except ValueError as error:
        raise ModelError(f"cannot serve {prefix} in FP8: {error}") from error
    weights.moved(quantised.values, linear.values)
    return Fp8Projection(linear)


def dense_linear(weights: Weights, weight: Tensor, bias: Tensor | None, exact: bool, spare_rows: int = 0) -> Linear:
    """A layer of tensors that `weights` has loaded, with `spare_rows` more outputs that are zero."""
    rows = pad(weight, (0, 0, 0, spare_rows)) if spare_rows else weight
    try:
        linear = Linear(rows, pad(bias, (0, spare_rows)) if spare_rows and bias is not None else bias, exact)
    except ValueError as error:  # an exact layer tests itself on this device
        raise ModelError(f"cannot keep --deterministic: {error}") from error
    weights.spared_bytes += rows.nbytes - linear.weight_bytes
    weights.moved(weight, linear.weight)
    if bias is not None and linear.bias is not None:
        weights.moved(bias, linear.bias)
    return linear

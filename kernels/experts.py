"""A mixture of experts: a router picks a few gated MLPs for each row, and weighs what they make of it.

This is the layer's description and its CPU path, which gives each expert its own rows. `experts_triton` has the GPU's.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from baton.kernels.activation import silu_and_mul
from baton.kernels.linear import Linear
from baton.kernels.narrow import Narrow, NarrowLinear
from baton.kernels.norm import rms_norm

# The experts that every row passes through. It takes the normed rows.
Shared = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Routing:
    experts: int
    chosen: int
    # Whether the chosen experts' weights are made to sum to 1, before `scale` multiplies them.
    normalise: bool = False
    scale: float = 1.0
    # Scores are a softmax, or else sigmoids to which a bias is added for the choice alone.
    sigmoid: bool = False
    # A row chooses within its best groups. A group ranks by its best softmax score, or by its best two sigmoids.
    groups: int = 1
    chosen_groups: int = 1


@dataclass(frozen=True)
class Stack:
    """The experts' matrices, one above another. Whatever the weights are kept in, the inputs stay wide."""

    values: Tensor  # [experts * outputs, inputs]; int4 has two in a byte, each plus 8, the first in the low half
    scales: Tensor | None = None  # float32 [experts * outputs, groups]
    # As in `Narrow`. With a group of 0, the values are FP8 with a scale for each row, and both may be written.
    group: int = 0
    zeros: Tensor | None = None

    @classmethod
    def of(cls, narrow: Narrow) -> "Stack":
        values = narrow.values
        if narrow.zeros is not None:
            values = (values[:, ::2] + 8).view(torch.uint8) | (values[:, 1::2] + 8).view(torch.uint8) << 4
        return cls(values, narrow.scales, narrow.group, narrow.zeros)

    @property
    def inputs(self) -> int:
        return self.values.shape[1] * (1 if self.zeros is None else 2)

    @property
    def has_groups(self) -> bool:
        """Whether a product must be scaled as it is summed, and not once at its end."""
        return self.zeros is not None or (self.scales is not None and self.scales.shape[1] > 1)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.values, self.scales, self.zeros) if part is not None)

    def narrow(self, rows: slice) -> Narrow:
        assert self.scales is not None and self.group
        values = self.values[rows]
        if self.zeros is None:
            return Narrow(values, self.scales[rows], self.group)
        values = torch.stack([values & 15, values >> 4], dim=-1).flatten(1).view(torch.int8) - 8
        return Narrow(values, self.scales[rows], self.group, self.zeros[rows])

    def __getitem__(self, rows: slice) -> Tensor:
        """Of narrow weights, widened."""
        return self.narrow(rows)[:]


class ExpertWeights(NamedTuple):
    """The stacks hold the experts in `held`. Any other is another rank's, and adds nothing here."""

    norm: Tensor  # [hidden]
    eps: float
    router: Tensor  # [all experts, hidden]
    bias: Tensor | None  # float32 [all experts]
    gate_up: Stack  # each expert's gate above its up
    down: Stack
    held: range
    # The shared experts' gate above their up, and their down, if those are tensors: a kernel may do `Shared`'s work.
    shared: tuple[Tensor, Tensor] | None = None


class Mixture(Protocol):
    # int64 [all experts]: how many tokens have chosen each.
    counts: Tensor
    # Of the stacks, as products read them.
    weight_bytes: int

    def __call__(self, x: Tensor, residual: Tensor, slots: Tensor, shared: Shared | None) -> tuple[Tensor, Tensor]:
        """The mixture for the norm of `x + residual`, and that sum. A row with a negative slot chooses no expert."""


def choose(logits: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
    """Each row's experts and their weights, both [rows, chosen]. No row's bits depend on another row."""
    # torch's sigmoid rounds differently in its vector body and its scalar tail.
    scores = logits.neg().exp_().add_(1).reciprocal_() if routing.sigmoid else logits.softmax(-1)
    merits = logits if bias is None else scores + bias
    if routing.chosen_groups < routing.groups:
        grouped = merits.unflatten(1, (routing.groups, -1))
        ranks = grouped.topk(2 if routing.sigmoid else 1).values.sum(-1)
        closed = torch.ones_like(ranks, dtype=torch.bool).scatter_(1, ranks.topk(routing.chosen_groups).indices, False)
        merits = grouped.masked_fill(closed[..., None], -torch.inf).flatten(1)
    experts = merits.topk(routing.chosen).indices
    gates = scores.gather(1, experts)
    if routing.normalise:
        gates /= gates.cumsum(1)[:, -1:] + 1e-20  # unlike a sum, it adds in one order
    return experts, gates * routing.scale


class CpuStack:
    """A layer for each expert. They read and write as one matrix, one expert's rows at a time."""

    def __init__(self, stack: Stack, experts: int, dtype: torch.dtype, exact: bool) -> None:
        self._outputs = outputs = len(stack.values) // experts
        # Applied to the product, so that an update may write values and scales apart.
        self._scales = None if stack.scales is None or stack.group else stack.scales.view(experts, 1, -1)
        self._layers: list[Linear | NarrowLinear] = []
        for start in range(0, len(stack.values), outputs):
            rows, tried = slice(start, start + outputs), exact and not start  # all have one shape
            self._layers.append(
                NarrowLinear(stack.narrow(rows), None, dtype, tried)
                if stack.group
                else Linear(stack.values[rows].to(dtype), None, tried)
            )
        self.nbytes = sum(layer.weight_bytes for layer in self._layers)

    def multiply(self, x: Tensor, experts: list[int], lengths: list[int]) -> Tensor:
        """`x` has the rows of each of `experts` in turn."""
        products = [self._layers[expert](rows) for expert, rows in zip(experts, x.split(lengths), strict=True)]
        if self._scales is not None:
            products = [product.mul_(self._scales[expert]) for expert, product in zip(experts, products, strict=True)]
        return torch.cat(products)

    def __getitem__(self, rows: slice) -> Tensor:
        expert, start = divmod(rows.start, self._outputs)
        layer = self._layers[expert]
        return (layer.weight if isinstance(layer, Linear) else layer)[start : start + rows.stop - rows.start]

    def __setitem__(self, rows: slice, values: Tensor) -> None:
        expert, start = divmod(rows.start, self._outputs)
        layer = self._layers[expert]
        assert isinstance(layer, Linear), "narrow weights are never updated"
        layer.weight[start : start + len(values)] = values


class CpuExperts:
    def __init__(self, weights: ExpertWeights, routing: Routing, exact: bool) -> None:
        self._routing = routing
        self._norm, self._eps, self._bias, self._held = weights.norm, weights.eps, weights.bias, weights.held
        self.router = Linear(weights.router.float(), None, exact)
        self.gate_up = CpuStack(weights.gate_up, len(weights.held), weights.norm.dtype, exact)
        self.down = CpuStack(weights.down, len(weights.held), weights.norm.dtype, exact)
        self.weight_bytes = self.gate_up.nbytes + self.down.nbytes
        self.counts = torch.zeros(routing.experts, dtype=torch.int64)

    def __call__(self, x: Tensor, residual: Tensor, slots: Tensor, shared: Shared | None) -> tuple[Tensor, Tensor]:
        normed, residual = rms_norm(x, residual, self._norm, self._eps)
        experts, gates = choose(self.router(normed.float()), self._bias, self._routing)
        # A pair is a row and one of its choices. numpy is quicker than torch on so few numbers.
        of_pair, held = np.where(slots[: len(x), None].numpy() < 0, -1, experts.numpy()).ravel(), self._held
        counts = np.bincount(of_pair + 1, minlength=self._routing.experts + 1)[1:]
        self.counts += torch.from_numpy(counts)
        out = torch.zeros_like(normed, dtype=torch.float32)
        if len(pairs := np.flatnonzero((held.start <= of_pair) & (of_pair < held.stop))):
            by_expert = torch.from_numpy(pairs[of_pair[pairs].argsort()])
            touched = np.flatnonzero(counts[held.start : held.stop])
            rows, lists = by_expert // self._routing.chosen, (touched.tolist(), counts[touched + held.start].tolist())
            parts = self.down.multiply(silu_and_mul(self.gate_up.multiply(normed[rows], *lists)), *lists)
            # It adds in the order of the index, so a row's sum goes by expert, whatever the other rows chose.
            out.index_add_(0, rows, parts * gates.view(-1, 1)[by_expert])
        return (out if shared is None else out.add_(shared(normed))).to(x.dtype), residual

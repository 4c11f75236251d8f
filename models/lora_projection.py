"""Where adapters meet a model: around its projections, and only in steps that have any."""

from torch import Tensor

from baton.kernels.activation import silu_and_mul
from baton.kernels.lora import LoraWork, Site, adapt
from baton.kernels.norm import rms_norm
from baton.models.projection import DenseProjection, Projection


def adapted(projection: Projection, name: str, work: LoraWork | None) -> Projection:
    """`name` is that of the first projection that the layer joins."""
    if work is None or name not in work.slots.sites:
        return projection
    return _Adapted(projection, work, work.slots.sites[name])


class _Adapted:
    """A quantised layer still makes its own input, so that rows without an adapter keep their bits."""

    def __init__(self, base: Projection, work: LoraWork, site: Site) -> None:
        self._base = base
        self._work = work
        self._site = site

    def __call__(self, x: Tensor) -> Tensor:
        return adapt(x, lambda: self._base(x), self._work, self._site)

    def of_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        normed, total = rms_norm(x, residual, weight, eps)
        if isinstance(self._base, DenseProjection):
            return self(normed), total
        return adapt(normed, lambda: self._base.of_norm(x, residual, weight, eps)[0], self._work, self._site), total

    def of_gate(self, gate_up: Tensor) -> Tensor:
        if isinstance(self._base, DenseProjection):
            return self(silu_and_mul(gate_up))
        return adapt(silu_and_mul(gate_up), lambda: self._base.of_gate(gate_up), self._work, self._site)

"""The gated MLP, and the norm before it."""

from typing import Protocol

from torch import Tensor

from baton.kernels.batch import Batch
from baton.models.lora_projection import adapted
from baton.models.projection import load_projection
from baton.models.weights import Weights


class FeedForward(Protocol):
    """A layer's second half, which takes each row by itself. In the last layer it may get only the rows that sample."""

    def __call__(self, x: Tensor, residual: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Returns what it makes of the norm of `x + residual`, as this rank's term, and `x + residual` itself."""


class GatedMlp:
    """`prefix` names the layer."""

    def __init__(self, weights: Weights, prefix: str, eps: float, exact: bool) -> None:
        self.eps = eps
        self.names = f"{prefix}.mlp.gate_proj", f"{prefix}.mlp.down_proj"
        self.norm = weights.load(f"{prefix}.post_attention_layernorm.weight")
        self.gate_up = load_projection(weights, f"{prefix}.mlp", ("gate_proj", "up_proj"), exact)
        self.down = load_projection(weights, f"{prefix}.mlp", ("down_proj",), exact)
        self.shard = weights.shard
        self.joins_inputs = not weights.cuts[f"{prefix}.mlp.down_proj.weight"].has_all_rows

    def __call__(self, x: Tensor, residual: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        gate_up, residual = adapted(self.gate_up, self.names[0], batch.lora).of_norm(x, residual, self.norm, self.eps)
        down = adapted(self.down, self.names[1], batch.lora)
        if self.joins_inputs:
            return self.shard.as_term(down.of_gate(self.shard.joined(gate_up, blocks=2))), residual
        return down.of_gate(gate_up), residual

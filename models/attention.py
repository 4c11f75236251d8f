"""Grouped attention with rotary positions, and the norm before it."""

from typing import Any, Protocol

import torch
from torch import Tensor

from baton.kernels.attention import attention
from baton.kernels.batch import Batch
from baton.kernels.rope import rope_and_store
from baton.models.lora_projection import adapted
from baton.models.projection import load_projection
from baton.models.weights import Weights


class Mixer(Protocol):
    """A layer's first half, in three parts: pages may leave after the first, and rows drop out after the second."""

    def store(self, x: Tensor, residual: Tensor | None, batch: Batch, cache: Tensor) -> tuple[Any, Tensor]:
        """Writes the KV of the norm of `x + residual`. Returns the queries and that sum."""

    def attend(self, q: Any, batch: Batch, cache: Tensor) -> Tensor: ...

    def output(self, attended: Tensor, batch: Batch) -> Tensor:
        """Takes each row by itself. Returns this rank's term of a sum over the ranks."""


class Attention:
    """`prefix` names the layer. Biases and the heads' norms are used if the checkpoint has them."""

    def __init__(
        self,
        weights: Weights,
        prefix: str,
        heads: int,
        kv_heads: int,
        head_dim: int,
        eps: float,
        window: int | None,
        rotations: Tensor,
        exact: bool,
    ) -> None:
        own = f"{prefix}.self_attn"
        own_heads, own_kv_heads = len(weights.shard.heads(heads)), len(weights.shard.kv_heads(kv_heads))
        self.head_counts = (own_heads, own_kv_heads, own_kv_heads)
        self.head_dim = head_dim
        self.eps = eps
        self.window = window
        self.rotations = rotations
        self.names = f"{own}.q_proj", f"{own}.o_proj"
        self.norm = weights.load(f"{prefix}.input_layernorm.weight")
        self.qkv = load_projection(weights, own, ("q_proj", "k_proj", "v_proj"), exact)
        self.out = load_projection(weights, own, ("o_proj",), exact)
        norms = (f"{own}.q_norm.weight", f"{own}.k_norm.weight")
        self.q_norm, self.k_norm = (weights.load(name) if name in weights else None for name in norms)

    def store(self, x: Tensor, residual: Tensor | None, batch: Batch, cache: Tensor) -> tuple[Tensor, Tensor]:
        qkv, residual = adapted(self.qkv, self.names[0], batch.lora).of_norm(x, residual, self.norm, self.eps)
        heads = qkv.view(qkv.shape[0], -1, self.head_dim)  # [tokens, heads + 2 * kv_heads, head_dim]
        q, k, v = torch.split_with_sizes(heads, self.head_counts, dim=1)
        places = batch.positions, batch.slots, self.rotations, cache
        rope_and_store(q, k, v, *places, q_norm=self.q_norm, k_norm=self.k_norm, eps=self.eps, axes=batch.axes)
        return q, residual

    def attend(self, q: Tensor, batch: Batch, cache: Tensor) -> Tensor:
        return attention(q, cache, batch, window=self.window).flatten(1)

    def output(self, attended: Tensor, batch: Batch) -> Tensor:
        return adapted(self.out, self.names[1], batch.lora)(attended)

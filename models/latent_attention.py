"""Multi-head latent attention, and the norm before it. `kernels/latent.py` has the arithmetic."""

from dataclasses import dataclass

from torch import Tensor

from baton.kernels.batch import Batch
from baton.kernels.latent import LatentLayer, Queries, absorb_and_store, latent_attention
from baton.models.decoder import linear_shapes
from baton.models.lora_projection import adapted
from baton.models.projection import load_projection
from baton.models.weights import Shapes, Weights

# Of the two norms inside attention, whatever rms_norm_eps says.
INNER_EPS = 1e-6


@dataclass(frozen=True)
class LatentConfig:
    rank: int
    # Of the queries' own bottleneck, if they have one.
    query_rank: int | None
    nope: int
    rope: int
    value_dim: int
    interleaved: bool
    softmax_scale: float
    bias: bool

    @property
    def projections(self) -> tuple[tuple[str, ...], ...]:
        """In order, each with the names that it joins. kv_b_proj is none of them: the kernels apply it."""
        if self.query_rank is None:
            return ("q_proj", "kv_a_proj_with_mqa"), ("o_proj",)
        return ("q_a_proj", "kv_a_proj_with_mqa"), ("q_b_proj",), ("o_proj",)

    def shapes(self, hidden: int, heads: int) -> Shapes:
        q_size = heads * (self.nope + self.rope)
        queries = linear_shapes("self_attn.q_proj", q_size, hidden)
        if self.query_rank is not None:
            queries = {
                **linear_shapes("self_attn.q_a_proj", self.query_rank, hidden, self.bias),
                "self_attn.q_a_layernorm.weight": (self.query_rank,),
                **linear_shapes("self_attn.q_b_proj", q_size, self.query_rank),
            }
        return {
            **queries,
            **linear_shapes("self_attn.kv_a_proj_with_mqa", self.rank + self.rope, hidden, self.bias),
            "self_attn.kv_a_layernorm.weight": (self.rank,),
            **linear_shapes("self_attn.kv_b_proj", heads * (self.nope + self.value_dim), self.rank),
            **linear_shapes("self_attn.o_proj", hidden, heads * self.value_dim, self.bias),
        }


class LatentAttention:
    """`prefix` names the layer. A rank has some of the heads, and makes the whole latent."""

    def __init__(
        self, weights: Weights, prefix: str, config: LatentConfig, eps: float, rotations: Tensor, exact: bool
    ) -> None:
        own = f"{prefix}.self_attn"
        self.eps = eps
        self.width = config.rank + config.rope
        self.norm = weights.load(f"{prefix}.input_layernorm.weight")
        self.projections = [
            (load_projection(weights, own, names, exact), f"{own}.{names[0]}") for names in config.projections
        ]
        self.q_norm = None if config.query_rank is None else weights.load(f"{own}.q_a_layernorm.weight")
        name, by_head = f"{own}.kv_b_proj.weight", (-1, config.nope + config.value_dim)
        expansion, scales = weights.load_fp8(name) if name in weights.fp8 else (weights.load(name), None)
        if name in weights.narrow:  # it is small, and stays wide
            weights.spared_bytes += weights.counted_bytes(name) - expansion.nbytes
        self.layer = LatentLayer(
            expansion=expansion.unflatten(0, by_head),
            scales=None if scales is None else scales.unflatten(0, by_head),
            nope=config.nope,
            norm=weights.load(f"{own}.kv_a_layernorm.weight"),
            eps=INNER_EPS,
            rotations=rotations,
            interleaved=config.interleaved,
            softmax_scale=config.softmax_scale,
        )

    def store(self, x: Tensor, residual: Tensor | None, batch: Batch, cache: Tensor) -> tuple[Queries, Tensor]:
        joined, residual = adapted(*self.projections[0], batch.lora).of_norm(x, residual, self.norm, self.eps)
        q, kv = joined[:, : -self.width], joined[:, -self.width :]
        if self.q_norm is not None:
            q, _ = adapted(*self.projections[1], batch.lora).of_norm(q.contiguous(), None, self.q_norm, INNER_EPS)
        heads = q.unflatten(1, (len(self.layer.expansion), -1))  # [tokens, heads, nope + rope]
        return absorb_and_store(heads, kv, self.layer, cache, batch), residual

    def attend(self, q: Queries, batch: Batch, cache: Tensor) -> Tensor:
        return latent_attention(q, self.layer, cache, batch).flatten(1)

    def output(self, attended: Tensor, batch: Batch) -> Tensor:
        return adapted(*self.projections[-1], batch.lora)(attended)

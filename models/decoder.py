"""The dense decoder of Llama and its relatives: RMSNorm, grouped attention with rotary positions, and a gated MLP."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from baton.kernels.attention import attention
from baton.kernels.batch import Batch
from baton.kernels.lora import LoraWork
from baton.kernels.norm import rms_norm
from baton.kernels.rope import rope_and_store, rope_table
from baton.models.config import ModelError
from baton.models.lora_projection import adapted
from baton.models.projection import dense_linear, load_projection
from baton.models.weights import Shapes, Weights

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
JOINED_PROJECTIONS = (
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    ("self_attn.o_proj",),
    ("mlp.gate_proj", "mlp.up_proj"),
    ("mlp.down_proj",),
)


@dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    # Each layer's sliding window, or None where it sees the whole context.
    windows: tuple[int | None, ...]
    norm_eps: float
    rope: Mapping[str, Any]
    max_positions: int
    tied: bool
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    fp8: bool = False
    # Only the hidden states are wanted, so the checkpoint may be that of the bare stack.
    headless: bool = False

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def shortest_window(self) -> int | None:
        return min(filter(None, self.windows), default=None)

    def tensor_shapes(self) -> Shapes:
        hidden, inner = self.hidden_size, self.intermediate_size
        q_size, kv_size = self.heads * self.head_dim, self.kv_heads * self.head_dim
        layer: dict[str, tuple[int, ...]] = {
            "input_layernorm.weight": (hidden,),
            "post_attention_layernorm.weight": (hidden,),
        }
        for name, outputs, inputs, bias in (
            ("self_attn.q_proj", q_size, hidden, self.qkv_bias),
            ("self_attn.k_proj", kv_size, hidden, self.qkv_bias),
            ("self_attn.v_proj", kv_size, hidden, self.qkv_bias),
            ("self_attn.o_proj", hidden, q_size, self.output_bias),
            ("mlp.gate_proj", inner, hidden, self.mlp_bias),
            ("mlp.up_proj", inner, hidden, self.mlp_bias),
            ("mlp.down_proj", hidden, inner, self.mlp_bias),
        ):
            layer[f"{name}.weight"] = (outputs, inputs)
            if bias:
                layer[f"{name}.bias"] = (outputs,)
        if self.qk_norm:
            layer["self_attn.q_norm.weight"] = layer["self_attn.k_norm.weight"] = (self.head_dim,)
        shapes = {f"model.layers.{i}.{name}": shape for i in range(self.layers) for name, shape in layer.items()}
        shapes |= dict.fromkeys([EMBEDDING] if self.tied else [EMBEDDING, HEAD], (self.vocab_size, hidden))
        return shapes | {"model.norm.weight": (hidden,)}

    def joined_projections(self) -> list[tuple[str, ...]]:
        prefixes = (f"model.layers.{layer}" for layer in range(self.layers))
        return [tuple(f"{prefix}.{name}" for name in names) for prefix in prefixes for names in JOINED_PROJECTIONS]

    def tied_tensors(self) -> dict[str, str]:
        return {HEAD: EMBEDDING} if self.tied else {}

    def without_head(self) -> "DecoderConfig":
        return replace(self, tied=True, headless=True)

    def tensor_name(self, stored: str) -> str | None:
        if not self.headless:
            return stored
        return None if stored.startswith("lm_head.") else "model." + stored.removeprefix("model.")

    def activations_per_token(self) -> int:
        return 3 * self.intermediate_size + 4 * self.hidden_size + 2 * (self.heads + self.kv_heads) * self.head_dim

    def build(self, weights: Weights, context_length: int, exact: bool) -> "Decoder":
        return Decoder(self, weights, context_length, exact)


class Decoder:
    def __init__(self, config: DecoderConfig, weights: Weights, context_length: int, exact: bool) -> None:
        try:
            rotations = rope_table(config.head_dim, context_length, config.rope, weights.device)
        except ValueError as error:
            raise ModelError(f"the model's rope_scaling or rope_parameters cannot be served: {error}") from error
        self.eps = config.norm_eps
        self.embedding = weights.load(EMBEDDING)
        self.blocks = [Block(config, weights, layer, rotations, exact) for layer in range(config.layers)]
        self.norm = weights.load("model.norm.weight")
        self.head = dense_linear(weights, weights.load(HEAD) if HEAD in weights else self.embedding, None, exact)
        # A step reads only its own tokens' rows of the embedding, unless that is the head too.
        self.weight_bytes = (
            weights.size_bytes - weights.spared_bytes - (self.embedding.nbytes if HEAD in weights else 0)
        )

    def forward(
        self,
        token_ids: Tensor,
        batch: Batch,
        pool: Tensor,
        stored: Callable[[int], None] | None = None,
        rows: Tensor | None = None,
        given: Iterable[tuple[int, Tensor]] = (),
        tap: Callable[[str, Tensor], None] | None = None,
    ) -> Tensor:
        x, residual = self.embedding.index_select(0, token_ids), None  # [tokens, hidden]
        for row, embeddings in given:
            x[row : row + len(embeddings)] = embeddings
        if tap:
            tap("model.embed_tokens", x)
        for layer, (block, cache) in enumerate(zip(self.blocks, pool.unbind(), strict=True)):
            q, residual = block.store(x, residual, batch, cache)
            if stored:
                stored(layer)
            x = block.attention.attend(q, batch, cache)
            if rows is not None and block is self.blocks[-1]:  # nothing reads the other rows any more
                x, residual = x.index_select(0, rows), residual.index_select(0, rows)
                if not len(rows):
                    return residual
            x, residual = block.mix(x, residual, batch.lora)
            if tap:
                tap(f"model.layers.{layer}", x + residual)
        return rms_norm(x, residual, self.norm, self.eps)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden)


class Block:
    """Its output is `x + residual`. The sum is left to the next norm, whose kernel does both."""

    def __init__(self, config: DecoderConfig, weights: Weights, layer: int, rotations: Tensor, exact: bool) -> None:
        prefix = f"model.layers.{layer}"
        self.eps = config.norm_eps
        self.attention_norm = weights.load(f"{prefix}.input_layernorm.weight")
        self.attention = Attention(config, weights, f"{prefix}.self_attn", config.windows[layer], rotations, exact)
        self.mlp_norm = weights.load(f"{prefix}.post_attention_layernorm.weight")
        self.gate_up = load_projection(weights, f"{prefix}.mlp", ("gate_proj", "up_proj"), exact)
        self.down = load_projection(weights, f"{prefix}.mlp", ("down_proj",), exact)
        self.names = [f"{prefix}.{names[0]}" for names in JOINED_PROJECTIONS]

    def store(self, x: Tensor, residual: Tensor | None, batch: Batch, cache: Tensor) -> tuple[Tensor, Tensor]:
        """The part before attention. Returns the queries and the residual."""
        project = adapted(self.attention.qkv, self.names[0], batch.lora)
        qkv, residual = project.of_norm(x, residual, self.attention_norm, self.eps)
        return self.attention.store(qkv, batch, cache), residual

    def mix(self, attended: Tensor, residual: Tensor, lora: LoraWork | None = None) -> tuple[Tensor, Tensor]:
        """The part after attention, which takes each row by itself."""
        x = adapted(self.attention.output, self.names[1], lora)(attended)
        gate_up, residual = adapted(self.gate_up, self.names[2], lora).of_norm(x, residual, self.mlp_norm, self.eps)
        return adapted(self.down, self.names[3], lora).of_gate(gate_up), residual


class Attention:
    def __init__(
        self, config: DecoderConfig, weights: Weights, prefix: str, window: int | None, rotations: Tensor, exact: bool
    ) -> None:
        self.head_counts = (config.heads, config.kv_heads, config.kv_heads)
        self.head_dim = config.head_dim
        self.eps = config.norm_eps
        self.window = window
        self.rotations = rotations
        self.qkv = load_projection(weights, prefix, ("q_proj", "k_proj", "v_proj"), exact)
        self.output = load_projection(weights, prefix, ("o_proj",), exact)
        self.q_norm = weights.load(f"{prefix}.q_norm.weight") if config.qk_norm else None
        self.k_norm = weights.load(f"{prefix}.k_norm.weight") if config.qk_norm else None

    def store(self, qkv: Tensor, batch: Batch, cache: Tensor) -> Tensor:
        heads = qkv.view(qkv.shape[0], -1, self.head_dim)  # [tokens, heads + 2 * kv_heads, head_dim]
        q, k, v = torch.split_with_sizes(heads, self.head_counts, dim=1)
        positions, slots = batch.positions, batch.slots
        rope_and_store(
            q, k, v, positions, slots, self.rotations, cache, q_norm=self.q_norm, k_norm=self.k_norm, eps=self.eps
        )
        return q

    def attend(self, q: Tensor, batch: Batch, cache: Tensor) -> Tensor:
        return attention(q, cache, batch, window=self.window).flatten(1)

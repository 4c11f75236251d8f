"""A stack of layers that each attend and then feed forward. Its defaults are Llama's.

Another architecture subclasses the config, and replaces the shapes and the maker of either half.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from baton.kernels.batch import Batch
from baton.kernels.norm import rms_norm
from baton.kernels.rope import rope_table
from baton.models.attention import Attention, Mixer
from baton.models.config import ModelError
from baton.models.cuts import EMBEDDING, FINAL_NORM, HEAD
from baton.models.mlp import FeedForward, GatedMlp
from baton.models.projection import dense_linear
from baton.models.weights import Shapes, Weights

JOINED_PROJECTIONS = (
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    ("self_attn.o_proj",),
    ("mlp.gate_proj", "mlp.up_proj"),
    ("mlp.down_proj",),
)


def linear_shapes(name: str, outputs: int, inputs: int, bias: bool = False) -> Shapes:
    return {f"{name}.weight": (outputs, inputs), **({f"{name}.bias": (outputs,)} if bias else {})}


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

    @property
    def rotary_dim(self) -> int:
        return self.head_dim

    def page_shape(self, page_size: int) -> tuple[int, ...]:
        return 2, self.kv_heads, page_size, self.head_dim

    def attention_shapes(self, layer: int) -> Shapes:
        hidden, q_size, kv_size = self.hidden_size, self.heads * self.head_dim, self.kv_heads * self.head_dim
        norms = ("self_attn.q_norm.weight", "self_attn.k_norm.weight") if self.qk_norm else ()
        return {
            **linear_shapes("self_attn.q_proj", q_size, hidden, self.qkv_bias),
            **linear_shapes("self_attn.k_proj", kv_size, hidden, self.qkv_bias),
            **linear_shapes("self_attn.v_proj", kv_size, hidden, self.qkv_bias),
            **linear_shapes("self_attn.o_proj", hidden, q_size, self.output_bias),
            **dict.fromkeys(norms, (self.head_dim,)),
        }

    def mlp_shapes(self, layer: int) -> Shapes:
        return {
            **linear_shapes("mlp.gate_proj", self.intermediate_size, self.hidden_size, self.mlp_bias),
            **linear_shapes("mlp.up_proj", self.intermediate_size, self.hidden_size, self.mlp_bias),
            **linear_shapes("mlp.down_proj", self.hidden_size, self.intermediate_size, self.mlp_bias),
        }

    def new_attention(self, weights: Weights, layer: int, rotations: Tensor, exact: bool) -> Mixer:
        heads, window = (self.heads, self.kv_heads, self.head_dim), self.windows[layer]
        return Attention(weights, f"model.layers.{layer}", *heads, self.norm_eps, window, rotations, exact)

    def new_mlp(self, weights: Weights, layer: int, exact: bool) -> FeedForward:
        return GatedMlp(weights, f"model.layers.{layer}", self.norm_eps, exact)

    def tensor_shapes(self) -> Shapes:
        hidden = self.hidden_size
        norms = dict.fromkeys(("input_layernorm.weight", "post_attention_layernorm.weight"), (hidden,))
        shapes = {
            f"model.layers.{layer}.{name}": shape
            for layer in range(self.layers)
            for name, shape in {**norms, **self.attention_shapes(layer), **self.mlp_shapes(layer)}.items()
        }
        shapes |= dict.fromkeys([EMBEDDING] if self.tied else [EMBEDDING, HEAD], (self.vocab_size, hidden))
        return shapes | {FINAL_NORM: (hidden,)}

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
    """One rank's part of a stage's layers. The embedding and the head each stay whole, on a single rank."""

    def __init__(self, config: DecoderConfig, weights: Weights, context_length: int, exact: bool) -> None:
        try:
            rotations = rope_table(config.rotary_dim, context_length, config.rope, weights.device)
        except ValueError as error:
            raise ModelError(f"the model's rope_scaling or rope_parameters cannot be served: {error}") from error
        self.shard = shard = weights.shard
        self.eps = config.norm_eps
        self.first_layer = shard.layers(config.layers).start
        output = weights.cuts.get(f"model.layers.{self.first_layer}.self_attn.o_proj.weight")
        self.joins_heads = output is not None and not output.has_all_rows
        if EMBEDDING in weights:
            self.embedding = weights.load(EMBEDDING)
        self.layers = [
            (config.new_attention(weights, layer, rotations, exact), config.new_mlp(weights, layer, exact))
            for layer in shard.layers(config.layers)
        ]
        self.norm = weights.load(FINAL_NORM)
        if shard.leads:
            self.head = dense_linear(weights, weights.load(HEAD) if HEAD in weights else self.embedding, None, exact)
        # A step reads only its own tokens' rows of the embedding, unless that is the head too.
        only_looked_up = shard.embeds and (HEAD in weights or not shard.leads)
        self.weight_bytes = weights.size_bytes - weights.spared_bytes - (self.embedding.nbytes if only_looked_up else 0)

    def forward(
        self,
        token_ids: Tensor,
        batch: Batch,
        pool: Iterable[Tensor],
        stored: Callable[[int], None] | None = None,
        rows: Tensor | None = None,
        given: Iterable[tuple[int, Tensor]] = (),
        tap: Callable[[str, Tensor], None] | None = None,
    ) -> Tensor:
        """For `token_ids`, a later stage takes what the one before returned. All but the last return every row.

        What is `given` may be several times as wide as an embedding. The rest is added to the first layers' outputs.
        """
        shard, residual, given = self.shard, None, tuple(given) if self.shard.embeds else ()
        is_last, is_split = shard.pp_rank == shard.pp_size - 1, shard.tp_size > 1
        x = token_ids if shard.pp_rank else self._embed(token_ids, given, tap)  # [tokens, hidden]
        # A half's output is `x + residual`. The sum is left to the next norm, whose kernel does both.
        for layer, ((attention, mlp), cache) in enumerate(zip(self.layers, pool, strict=False)):
            q, residual = attention.store(x, residual, batch, cache)
            if stored:
                stored(layer)
            x = attention.attend(q, batch, cache)
            if rows is not None and is_last and layer == len(self.layers) - 1:  # nothing reads the other rows any more
                x, residual = x.index_select(0, rows), residual.index_select(0, rows)
                if not len(rows):
                    return residual
            if self.joins_heads:
                x = shard.as_term(attention.output(shard.joined(x), batch))
            else:
                x = attention.output(x, batch)
            x, residual = mlp(self._summed(x) if is_split else x, residual, batch)
            for row, states in given:
                if (added := states[:, (layer + 1) * x.shape[1] :][:, : x.shape[1]]).numel():
                    x[row : row + len(added)] += added
            if is_split:
                x = self._summed(x)
            if tap:
                tap(f"model.layers.{self.first_layer + layer}", x + residual)
        assert residual is not None, "every stage has a layer"
        return rms_norm(x, residual, self.norm, self.eps)[0] if is_last else x + residual

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden)

    def _embed(
        self, token_ids: Tensor, given: Iterable[tuple[int, Tensor]], tap: Callable[[str, Tensor], None] | None
    ) -> Tensor:
        width = len(self.norm)
        x = (
            self.embedding.index_select(0, token_ids)
            if self.shard.embeds
            else self.norm.new_empty(len(token_ids), width)
        )
        for row, states in given:
            x[row : row + len(states)] = states[:, :width]
        if self.shard.tp_size > 1:
            self.shard.peers.broadcast(x)
        if tap:
            tap("model.embed_tokens", x)
        return x

    def _summed(self, term: Tensor) -> Tensor:
        term = term.contiguous()
        self.shard.peers.all_reduce(term)
        return term

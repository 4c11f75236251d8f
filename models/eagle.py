"""EAGLE heads, as their authors publish them. EAGLE-2 uses the same weights as the first.

EAGLE projects a token's embedding and the final state into one input. EAGLE-3 reads three of the target's layers, shows
its attention both vectors, and has an output layer of its own over the commoner tokens.
"""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from baton.kernels.attention import attention
from baton.kernels.batch import Batch
from baton.kernels.norm import rms_norm
from baton.kernels.rope import rope_and_store
from baton.models.checkpoint import weight_files
from baton.models.config import Config, ModelError
from baton.models.decoder import Decoder, DecoderConfig, linear_shapes
from baton.models.draft_head import Head, HeadConfig
from baton.models.families import read_decoder
from baton.models.projection import load_projection
from baton.models.registry import Architecture
from baton.models.weights import Shapes, Weights

LAYER = "model.layers.0"
# Where the `speculators` library keeps the layer's config.
_NESTED_LAYER = "transformer_layer_config"
_TAPS = "eagle_aux_hidden_state_layer_ids"
_STORED_LAYER = re.compile(r"^(midlayer|layers\.0)\.")


@dataclass(frozen=True)
class EagleConfig(HeadConfig):
    joining_bias: bool

    def tensor_shapes(self) -> Shapes:
        hidden = self.layer.hidden_size
        return {
            **linear_shapes("model.fc", hidden, 2 * hidden, self.joining_bias),
            **_layer_shapes(self.layer, hidden, ("post_attention_layernorm",)),
        }

    def tensor_name(self, stored: str) -> str | None:
        return None if stored.startswith("lm_head.") else _tensor_name(stored)

    def build(self, weights: Weights, rotations: Tensor, target: Decoder) -> Head:
        return Eagle(self.layer, weights, rotations, target)


@dataclass(frozen=True)
class Eagle3Config(HeadConfig):
    joining_bias: bool
    taps: tuple[int, ...]
    # The target's id of each token that it can draft.
    tokens: Tensor
    # Whether the residual stream starts from the state's norm, and not from the state.
    norms_residual: bool

    @property
    def tapped_layers(self) -> tuple[int, ...]:
        return self.taps

    def tensor_shapes(self) -> Shapes:
        hidden = self.layer.hidden_size
        return {
            **linear_shapes("model.fc", hidden, len(self.taps) * hidden, self.joining_bias),
            **_layer_shapes(self.layer, 2 * hidden, ("input_layernorm", "hidden_norm", "post_attention_layernorm")),
            "model.norm.weight": (hidden,),
            **linear_shapes("model.lm_head", len(self.tokens), hidden),
        }

    def tensor_name(self, stored: str) -> str | None:
        return _tensor_name(stored)

    def build(self, weights: Weights, rotations: Tensor, target: Decoder) -> Head:
        return Eagle3(self, weights, rotations, target)


class _Attention:
    """Its input has been prepared, so it applies no norm."""

    def __init__(self, config: DecoderConfig, weights: Weights, rotations: Tensor) -> None:
        self.head_counts = config.heads, config.kv_heads, config.kv_heads
        self.rotations = rotations
        self.qkv = load_projection(weights, f"{LAYER}.self_attn", ("q_proj", "k_proj", "v_proj"), exact=False)
        self.out = load_projection(weights, f"{LAYER}.self_attn", ("o_proj",), exact=False)

    def store(self, x: Tensor, residual: Tensor | None, batch: Batch, cache: Tensor) -> tuple[Tensor, Tensor]:
        heads = self.qkv(x).view(len(x), sum(self.head_counts), -1)
        q, k, v = torch.split_with_sizes(heads, self.head_counts, dim=1)
        rope_and_store(q, k, v, batch.positions, batch.slots, self.rotations, cache)
        return q, x if residual is None else residual

    def attend(self, q: Tensor, batch: Batch, cache: Tensor) -> Tensor:
        return attention(q, cache, batch).flatten(1)

    def output(self, attended: Tensor, batch: Batch) -> Tensor:
        return self.out(attended)


class Eagle(Head):
    def __init__(self, layer: DecoderConfig, weights: Weights, rotations: Tensor, target: Decoder) -> None:
        super().__init__(target)
        self.joining = load_projection(weights, "model", ("fc",), exact=False)
        self.attention = _Attention(layer, weights, rotations)
        self.mlp = layer.new_mlp(weights, 0, exact=False)

    def join(self, embedded: Tensor, before: Tensor) -> tuple[Tensor, Tensor | None]:
        return self.joining(torch.cat((embedded, before), dim=1)), None


class Eagle3(Eagle):
    def __init__(self, config: Eagle3Config, weights: Weights, rotations: Tensor, target: Decoder) -> None:
        super().__init__(config.layer, weights, rotations, target)
        self.eps = config.layer.norm_eps
        self.vocab_size = config.layer.vocab_size
        self.norms_residual = config.norms_residual
        self.token_norm = weights.load(f"{LAYER}.input_layernorm.weight")
        self.state_norm = weights.load(f"{LAYER}.hidden_norm.weight")
        self.norm = weights.load("model.norm.weight")
        self.head = load_projection(weights, "model", ("lm_head",), exact=False)
        self.tokens = config.tokens.to(weights.device, copy=True)

    def state_of(self, hidden: Tensor, tapped: Tensor) -> Tensor:
        return self.joining(tapped)

    def join(self, embedded: Tensor, before: Tensor) -> tuple[Tensor, Tensor]:
        token = rms_norm(embedded, None, self.token_norm, self.eps)[0]
        state = rms_norm(before, None, self.state_norm, self.eps)[0]
        return torch.cat((token, state), dim=1), state if self.norms_residual else before

    def logits(self, states: Tensor) -> Tensor:
        own = self.head.of_norm(states, None, self.norm, self.eps)[0]
        return own.new_full((len(own), self.vocab_size), -torch.inf).index_copy_(1, self.tokens, own)


def read_eagle(config: Config, target: Architecture, folder: Path | None) -> HeadConfig:
    """Published configs are silent on biases, so the weights in `folder` say which there are."""
    _refuse_variants(config)
    own = config.section(_NESTED_LAYER) if _NESTED_LAYER in config.values else config
    layer = read_decoder(own.with_defaults(vocab_size=target.vocab_size, max_position_embeddings=2048))
    if layer.layers != 1:
        raise own.refusal("num_hidden_layers", "an EAGLE head has one layer; a whole model is a `draft`")
    if layer.hidden_size != target.hidden_size or layer.vocab_size != target.vocab_size:
        key = "hidden_size" if layer.hidden_size != target.hidden_size else "vocab_size"
        raise own.refusal(key, f"the head was made for another model, since this one has {getattr(target, key)}")
    files = {name: path for path in (weight_files(folder) if folder else ()) for name in _stored_names(path)}
    names = set(map(_tensor_name, files))
    layer = replace(layer, qkv_bias=f"{LAYER}.self_attn.q_proj.bias" in names, windows=(None,))
    is_third = "draft_vocab_size" in config.values or "eagle3" in str(config.get("architectures")).lower()
    if not (is_third or f"{LAYER}.hidden_norm.weight" in names):
        return EagleConfig(layer, folder, "model.fc.bias" in names)
    tokens = torch.arange(config.integer("draft_vocab_size", layer.vocab_size, most=layer.vocab_size))
    if "d2t" in files:
        tokens = _mapped(tokens, safe_open(files["d2t"], "pt").get_tensor("d2t"), layer.vocab_size)
    elif folder and len(tokens) < layer.vocab_size:
        raise ModelError(f"the weights in {folder} lack tensor 'd2t', which a smaller draft_vocab_size needs")
    taps, norms_residual = _taps(config, target.layers), config.flag("norm_before_residual")
    return Eagle3Config(layer, folder, "model.fc.bias" in names, taps, tokens, norms_residual)


def _refuse_variants(config: Config) -> None:
    """Some of these add no tensor. Such a head would load, and then draft badly."""
    for section in (config, *(config.section(key) for key in ("eagle_config", "spec_config") if config.get(key))):
        for key in ("norm_output", "fc_norm", "norm_before_fc", "use_mtp_layernorm"):
            section.require(key, False)


def _stored_names(path: Path) -> list[str]:
    try:
        return list(safe_open(path, "pt").keys())
    except (OSError, SafetensorError) as error:
        raise ModelError(f"{path} is missing, truncated or not a safetensors file: {error}") from error


def _mapped(tokens: Tensor, offsets: Tensor, vocab_size: int) -> Tensor:
    if offsets.shape == tokens.shape and not offsets.is_floating_point():
        mapped = tokens + offsets
        if 0 <= mapped.min() <= mapped.max() < vocab_size:
            return mapped
    raise ModelError(f"tensor 'd2t' must take each of {len(tokens)} draft tokens to one of the model's {vocab_size}")


def _taps(config: Config, layers: int) -> tuple[int, ...]:
    """The layers whose outputs it reads. By default, the inputs of the third, the middle and the third from last."""
    # Under `eagle_config` the key names layers by their outputs, and at the top by their inputs.
    nested = config.section("eagle_config") if config.get("eagle_config") else None
    source, shift = (nested, 0) if nested and nested.get(_TAPS) else (config, 1)
    named = source.get(_TAPS) or [2, layers // 2, layers - 3]
    if not (isinstance(named, list) and all(type(tap) is int and 0 <= tap - shift < layers for tap in named)):
        raise source.refusal(_TAPS, f"the layers that the head reads must be among {layers} layers")
    return tuple(tap - shift for tap in named)


def _tensor_name(stored: str) -> str | None:
    name = _STORED_LAYER.sub("layers.0.", stored.removeprefix("model."))
    return None if name in ("embed_tokens.weight", "d2t", "t2d") else f"model.{name}"


def _layer_shapes(config: DecoderConfig, attention_inputs: int, norms: tuple[str, ...]) -> Shapes:
    shapes = {**config.attention_shapes(0), **config.mlp_shapes(0)}
    for name in (f"self_attn.{part}_proj.weight" for part in "qkv"):
        shapes[name] = shapes[name][0], attention_inputs
    shapes |= {f"{name}.weight": (config.hidden_size,) for name in norms}
    return {f"{LAYER}.{name}": shape for name, shape in shapes.items()}

"""DeepSeek V2 and V3: latent attention, then a few dense layers, then shared and routed experts."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from baton.kernels.experts import Routing
from baton.kernels.latent import MOST_HEAD_DIM, MOST_RANK, MOST_ROPE
from baton.models.attention import Mixer
from baton.models.config import Config
from baton.models.experts import ExpertsConfig, read_routing
from baton.models.families import read_decoder
from baton.models.latent_attention import LatentAttention, LatentConfig
from baton.models.weights import Shapes, Weights

# Transformers' defaults.
_V2 = {
    "vocab_size": 102400,
    "intermediate_size": 11008,
    "max_position_embeddings": 2048,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "moe_intermediate_size": 1407,
}
_V3 = {
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "max_position_embeddings": 4096,
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "moe_intermediate_size": 2048,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "rope_interleave": True,
}
_LAYER = re.compile(r"model\.layers\.(\d+)\.")


@dataclass(frozen=True, kw_only=True)
class DeepseekConfig(ExpertsConfig):
    """Its one KV head is the latent with the rotary key, and `head_dim` is their width."""

    latent: LatentConfig
    # The multi-token prediction layers that a checkpoint holds after the model's own. Only a drafter reads them.
    mtp_layers: int

    @property
    def rotary_dim(self) -> int:
        return self.latent.rope

    def page_shape(self, page_size: int) -> tuple[int, ...]:
        return 1, 1, page_size, self.head_dim

    def attention_shapes(self, layer: int) -> Shapes:
        return self.latent.shapes(self.hidden_size, self.heads)

    def new_attention(self, weights: Weights, layer: int, rotations: Tensor, exact: bool) -> Mixer:
        return LatentAttention(weights, f"model.layers.{layer}", self.latent, self.norm_eps, rotations, exact)

    def joined_projections(self) -> list[tuple[str, ...]]:
        prefixes = [f"model.layers.{layer}.self_attn" for layer in range(self.layers)]
        own = [tuple(f"{prefix}.{name}" for name in names) for prefix in prefixes for names in self.latent.projections]
        return own + [names for names in super().joined_projections() if ".self_attn." not in names[0]]

    def tensor_name(self, stored: str) -> str | None:
        layer = _LAYER.match(stored)
        return None if layer and 0 <= int(layer[1]) - self.layers < self.mtp_layers else super().tensor_name(stored)


def deepseek_v2(config: Config) -> DeepseekConfig:
    config = config.with_defaults(**_V2)
    config.require("scoring_func", "softmax")
    config.require("topk_method", "greedy", "group_limited_greedy")
    config.require("norm_topk_prob", False)  # Transformers ignores it, and DeepSeek's own code does not
    grouped = config.get("topk_method") == "group_limited_greedy"
    scale = config.number("routed_scaling_factor", 1.0)
    routing = read_routing(config, "n_routed_experts", normalise=False, scale=scale, sigmoid=False, grouped=grouped)
    return _read(config, routing, interleaved=True, mtp_layers=0)


def deepseek_v3(config: Config) -> DeepseekConfig:
    config = config.with_defaults(**_V3)
    config.require("scoring_func", "sigmoid")
    config.require("topk_method", "noaux_tc")
    normalise, scale = config.flag("norm_topk_prob"), config.number("routed_scaling_factor", 2.5)
    routing = read_routing(config, "n_routed_experts", normalise=normalise, scale=scale, sigmoid=True, grouped=True)
    mtp_layers = config.integer("num_nextn_predict_layers", config.integer("num_mtp_layers", 1, least=0), least=0)
    return _read(config, routing, config.flag("rope_interleave"), mtp_layers)


def _read(config: Config, routing: Routing, interleaved: bool, mtp_layers: int) -> DeepseekConfig:
    config.require("moe_layer_freq", 1)
    config.require("mlp_bias", False)
    config.require("sliding_window")
    decoder = read_decoder(config.with_defaults(head_dim=MOST_ROPE))  # no size follows from head_dim here
    latent = _read_latent(config.with_defaults(q_lora_rank=1536), decoder.rope, interleaved)
    expert_size = config.integer("moe_intermediate_size")
    return DeepseekConfig(
        **vars(replace(decoder, kv_heads=1, head_dim=latent.rank + latent.rope)),
        routing=routing,
        expert_size=expert_size,
        shared_size=config.integer("n_shared_experts", 0, least=0) * expert_size,
        dense_layers=tuple(range(min(config.integer("first_k_dense_replace", 0, least=0), decoder.layers))),
        latent=latent,
        mtp_layers=mtp_layers,
    )


def _read_latent(config: Config, rope_parameters: Mapping[str, Any], interleaved: bool) -> LatentConfig:
    nope = config.integer("qk_nope_head_dim", 128, most=MOST_HEAD_DIM)
    rope = config.integer("qk_rope_head_dim", 64, most=MOST_ROPE)
    if rope % 2:
        raise config.refusal("qk_rope_head_dim", f"{rope} dimensions cannot be rotated in pairs")
    # YaRN's temperature, which here applies to the unrotated dimensions too.
    factor = max(rope_parameters.get("factor", 1), 1)
    sharpening = 1 + 0.1 * rope_parameters.get("mscale_all_dim", 0) * math.log(factor)
    return LatentConfig(
        rank=config.integer("kv_lora_rank", 512, most=MOST_RANK),
        query_rank=None if config.get("q_lora_rank") is None else config.integer("q_lora_rank"),
        nope=nope,
        rope=rope,
        value_dim=config.integer("v_head_dim", 128, most=MOST_HEAD_DIM),
        interleaved=interleaved,
        softmax_scale=sharpening**2 / math.sqrt(nope + rope),
        bias=config.flag("attention_bias"),
    )

"""Qwen3-MoE: Qwen3's attention, and experts in all layers or some."""

from dataclasses import replace

from baton.models.config import Config
from baton.models.experts import ExpertsConfig, read_routing
from baton.models.families import read_decoder

_DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "num_local_experts": 128,
    "num_experts_per_tok": 8,
}


def qwen3_moe(config: Config) -> ExpertsConfig:
    config = config.with_defaults(**_DEFAULTS)
    sliding = config.flag("use_sliding_window") and config.get("sliding_window") is not None
    dense, bias = (
        read_decoder(config, config.integer("sliding_window") if sliding else None),
        config.flag("attention_bias"),
    )
    plain, step = config.get("mlp_only_layers", []), config.integer("decoder_sparse_step", 1)
    if not isinstance(plain, list) or any(type(layer) is not int for layer in plain):
        raise config.refusal("mlp_only_layers", "it must be a list of layers")
    # Published configs have the first name, and Transformers 5 writes the second.
    key = "num_experts" if config.get("num_experts") is not None else "num_local_experts"
    return ExpertsConfig(
        **vars(replace(dense, qkv_bias=bias, output_bias=bias, qk_norm=True)),
        routing=read_routing(config, key, normalise=config.flag("norm_topk_prob")),
        expert_size=config.integer("moe_intermediate_size"),
        dense_layers=tuple(layer for layer in range(dense.layers) if layer in plain or (layer + 1) % step),
    )

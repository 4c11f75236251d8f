"""Tiny random DeepSeek models, made and saved by Transformers."""

import copy

import transformers

from tests.models.mixtures import seeded_model
from tests.models.tiny import SHAPE

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0, "original_max_position_embeddings": 64}
LATENT = {
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "kv_lora_rank": 48,
    "q_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "n_routed_experts": 16,
    "num_experts_per_tok": 3,
}
GROUPS = {"n_group": 4, "topk_group": 2}
# The first three differ as the published models do.
VARIANTS = {
    "v2-lite": ("v2", {"q_lora_rank": None, "rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}}),
    "v2": ("v2", {"topk_method": "group_limited_greedy", "routed_scaling_factor": 4.0, **GROUPS}),
    "v3": ("v3", {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}, **GROUPS}),
    "v3 with every switch": (
        "v3",
        {
            "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5},
            "rope_interleave": False,
            "attention_bias": True,
            "norm_topk_prob": False,
            "first_k_dense_replace": 0,
            "rms_norm_eps": 1e-2,
            "kv_lora_rank": 44,
            **GROUPS,
        },
    ),
}


def tiny_deepseek(variant, folder, seed=0, **overrides):
    """Saves a seeded float32 model into `folder`, with no tokenizer, and returns it."""
    version, own = copy.deepcopy(VARIANTS[variant])
    config = transformers.AutoConfig.for_model(f"deepseek_{version}", **(SHAPE | LATENT | own | overrides))
    model = seeded_model(config, seed)
    model.save_pretrained(folder)
    return model

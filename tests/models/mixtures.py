"""Tiny random Mixtral and Qwen3-MoE models, made and saved by Transformers."""

import torch
import transformers

from tests.models.tiny import SHAPE

MIXTURES = {
    "mixtral": {"intermediate_size": 128, "num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {
        "head_dim": 32,
        "intermediate_size": 128,
        "moe_intermediate_size": 64,
        "num_experts": 12,
        "num_experts_per_tok": 3,
        "norm_topk_prob": True,
    },
}


def seeded_model(config, seed):
    with torch.random.fork_rng(devices=[]):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if tensor.ndim == 1:
            tensor.copy_(0.2 * noise + name.endswith("norm.weight"))
        else:
            tensor.copy_((3 if "embed_tokens" in name or "lm_head" in name else 1) * noise / noise.shape[-1] ** 0.5)
    return model


def tiny_mixture(family, folder, seed=0, stacked=False, **overrides):
    """Saves a seeded float32 model into `folder` and returns it. Unless `stacked`, as published ones are stored."""
    config = transformers.AutoConfig.for_model(family, **(SHAPE | MIXTURES[family] | overrides))
    model = seeded_model(config, seed)
    model.save_pretrained(folder, save_original_format=not stacked)
    return model


def choices_of(model, tokens, prompt_length):
    """How often each layer's router in Transformers picks each expert. The last gets only the rows that sample."""
    with torch.inference_mode():
        *layers, last = model(torch.tensor([list(tokens)]), output_router_logits=True).router_logits
    picks = (logits.topk(model.config.num_experts_per_tok).indices for logits in (*layers, last[prompt_length - 1 :]))
    return [each.flatten().bincount(minlength=last.shape[1]).tolist() for each in picks]

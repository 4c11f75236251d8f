"""Tiny random models, made and saved by Transformers."""

from pathlib import Path

import torch
import transformers

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")

SHAPE = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 112,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
FAMILY_SHAPE = {"mistral": {"sliding_window": None}, "qwen3": {"head_dim": 32}}


def tiny_model(family: str, folder: Path, **config_overrides):
    """Saves a seeded float32 model of `family` into `folder`, with no tokenizer, and returns it."""
    config = transformers.AutoConfig.for_model(family, **(SHAPE | FAMILY_SHAPE.get(family, {}) | config_overrides))
    with torch.random.fork_rng(devices=[]):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    generator = torch.Generator().manual_seed(FAMILIES.index(family))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(False).copy_(_scaled(name, torch.randn(parameter.shape, generator=generator)))
    if config.tie_word_embeddings:
        model.model.norm.weight[::2] *= -1  # or each token would mostly predict itself
    model.save_pretrained(folder)
    return model


def _scaled(name: str, noise: torch.Tensor) -> torch.Tensor:
    """Transformers' own initialisation gives flat logits, zero biases and unit norms, which would hide mistakes."""
    if name.endswith("norm.weight"):
        return 1 + 0.2 * noise
    if name.endswith("bias"):
        return 0.3 * noise
    # Logits spread over several units.
    gain = 3.0 if "embed_tokens" in name or "lm_head" in name else 1.2
    return gain * noise / noise.shape[1] ** 0.5

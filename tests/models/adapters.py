"""Random adapters, made and saved by PEFT."""

import copy

import peft
import torch


def peft_adapter(model, folder, seed=0, **options):
    """Saves an adapter of a Transformers model into `folder`, and returns a copy of the model that runs it."""
    config = peft.LoraConfig(**({"r": 8, "lora_alpha": 16, "target_modules": "all-linear"} | options))
    adapted = peft.get_peft_model(copy.deepcopy(model), config).eval()
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in adapted.named_parameters():
        if "lora_" in name and parameter.ndim == 2:  # PEFT starts B at zero
            noise = torch.randn(parameter.shape, generator=generator)
            parameter.requires_grad_(False).copy_(0.4 * noise / parameter.shape[1] ** 0.5)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted

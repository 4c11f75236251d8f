"""Makes a Transformers model, or its checkpoint, hold the weights that each narrow format stands for."""

import json

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad

BLOCK = 32


def quantised_by_torchao(model, quantization):
    from torchao.quantization import IntxWeightOnlyConfig, MappingType, PerGroup, quantize_

    int4 = {"weight_dtype": torch.int4, "granularity": PerGroup(64), "mapping_type": MappingType.ASYMMETRIC}
    quantize_(
        model, IntxWeightOnlyConfig(**int4 if quantization == "int4" else {}), lambda _, name: name.endswith("_proj")
    )
    return model


def save_in_blocks(folder, wide_folder):
    """Rewrites `folder` as DeepSeek and Qwen publish FP8, and saves the numbers that it then holds in `wide_folder`."""
    tensors, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    wide = dict(tensors)
    for name, weight in wide.items():
        if "layers." in name and weight.ndim == 2 and not name.endswith(".gate.weight"):
            rows, columns = weight.shape
            blocks = (
                pad(weight, (0, -columns % BLOCK, 0, -rows % BLOCK)).unfold(0, BLOCK, BLOCK).unfold(1, BLOCK, BLOCK)
            )
            scales = tensors[f"{name}_scale_inv"] = blocks.abs().amax((2, 3)) / 448
            scales = scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[:rows, :columns]
            tensors[name] = (weight / scales).to(torch.float8_e4m3fn)
            wide[name] = tensors[name].float() * scales
    method = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [BLOCK] * 2}
    wide_folder.mkdir()
    for place, own, extra in ((folder, tensors, {"quantization_config": method}), (wide_folder, wide, {})):
        save_file(own, place / "model.safetensors", {"format": "pt"})
        (place / "config.json").write_text(json.dumps(config | extra))

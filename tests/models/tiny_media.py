"""Tiny random models of images and audio, made and saved by Transformers, and prompts for both them and Baton."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

import safetensors.torch
import torch
import transformers

from baton.proto.media_pb2 import MEDIA_KIND_AUDIO, MEDIA_KIND_IMAGE, Media
from tests.models.tiny import SHAPE

FAMILIES = ("idefics3", "qwen2_5_vl", "qwen3_vl", "qwen2_audio")
PLACEHOLDER = 511
MEAN, STD = torch.tensor([120.0, 110.0, 100.0]), torch.tensor([60.0, 65.0, 70.0])

_QWEN_VISION = {"depth": 3, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 64}
# A small theta makes every pair turn, so that one on the wrong axis shows.
_QWEN_ROPE = {"rope_type": "default", "rope_theta": 30.0}
_TEXT = {
    "idefics3": {"model_type": "llama", "pad_token_id": 0},
    "qwen2_5_vl": {"rope_parameters": _QWEN_ROPE | {"mrope_section": [2, 3, 3]}},
    "qwen3_vl": {
        "num_hidden_layers": 4,
        "head_dim": 32,
        "rope_parameters": _QWEN_ROPE | {"mrope_section": [7, 5, 4], "mrope_interleaved": True},
    },
    "qwen2_audio": {"model_type": "qwen2"},
}
_ENCODERS = {
    "idefics3": {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "image_size": 64,
        "patch_size": 8,
    },
    "qwen2_5_vl": _QWEN_VISION | {"fullatt_block_indexes": [1], "window_size": 56},
    "qwen3_vl": _QWEN_VISION | {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 25},
    "qwen2_audio": {"d_model": 32, "encoder_ffn_dim": 48, "encoder_layers": 2, "encoder_attention_heads": 2},
}


def tiny_media_model(family: str, folder: Path, text=None, encoder=None, seed=0, **overrides):
    """Saves a seeded float32 model into `folder`, and returns it. `text` and `encoder` override those two configs."""
    is_audio = family == "qwen2_audio"
    placeholder_key = "audio_token_index" if is_audio else "image_token_id"
    values = {
        "text_config": SHAPE | _TEXT[family] | (text or {}),
        "audio_config" if is_audio else "vision_config": _ENCODERS[family] | (encoder or {}),
        placeholder_key: PLACEHOLDER,
    }
    config = transformers.AutoConfig.for_model(family, **(values | overrides))
    with torch.random.fork_rng(devices=[]):
        model = getattr(transformers, type(config).__name__.replace("Config", "ForConditionalGeneration"))(config)
    generator = torch.Generator().manual_seed(10 * seed + FAMILIES.index(family))
    for name, parameter in model.eval().named_parameters():
        parameter.requires_grad_(False).copy_(_scaled(name, torch.randn(parameter.shape, generator=generator)))
    # Transformers would take a generated placeholder for a part of the media.
    model.lm_head.weight[getattr(config, placeholder_key)] = 0
    model.save_pretrained(folder)
    return model


def _scaled(name, noise):
    if noise.ndim == 1:
        return 0.3 * noise if name.endswith("bias") else 1 + 0.2 * noise
    return (3.0 if "embed_tokens" in name or "lm_head" in name else 1.2) * noise / noise[0].numel() ** 0.5


@dataclass
class Prompt:
    tokens: list = field(default_factory=list)
    media: list = field(default_factory=list)
    # What Transformers takes beside the tokens, one for each item.
    inputs: list = field(default_factory=list)

    def logprobs(self, model, reply):
        """Transformers', for each position of the prompt and of the `reply` but its last."""
        ids = torch.tensor([self.tokens + list(reply[:-1])])
        inputs = {key: torch.cat([item[key] for item in self.inputs]) for key in (self.inputs or [()])[0]}
        if model.config.model_type == "idefics3" and inputs:
            inputs["pixel_values"] = inputs["pixel_values"][None]
        if "image_grid_thw" in inputs:
            inputs["mm_token_type_ids"] = (ids == PLACEHOLDER).int()
        elif hasattr(model.model, "rope_deltas"):
            model.model.rope_deltas = None
        with torch.inference_mode():
            return model(input_ids=ids, use_cache=False, **inputs).logits[0].float().log_softmax(-1)


def media_prompt(model, *parts, seed=0):
    """A number stands for as many random tokens, and a pair for an item with about rows x columns tokens."""
    prompt, generator = Prompt(), torch.Generator().manual_seed(seed)
    make = {"idefics3": _tiles, "qwen2_audio": _clip}.get(model.config.model_type, _grid)
    for part in parts:
        if isinstance(part, int):
            prompt.tokens += torch.randint(3, PLACEHOLDER, (part,), generator=generator).tolist()
            continue
        item, tensors, run_lengths, inputs = make(model.config, *part, generator)
        item.tensors = safetensors.torch.save(tensors)
        item.digest = hashlib.sha256(item.tensors).digest()
        for length in run_lengths:
            item.runs.add(start=len(prompt.tokens), length=length)
            prompt.tokens += [PLACEHOLDER] * length + [3]
        prompt.media.append(item)
        prompt.inputs.append(inputs)
    return prompt


def _image(shape, generator):
    pixels = torch.randint(256, (*shape, 3), generator=generator, dtype=torch.uint8)
    return {"pixels": pixels, "mean": MEAN, "std": STD}, ((pixels - MEAN) / STD).permute(0, 3, 1, 2)


def _tiles(config, rows, columns, generator):
    side, tiles = config.vision_config.image_size, -(-rows * columns // 16)
    tensors, values = _image((tiles, side, side), generator)
    return Media(kind=MEDIA_KIND_IMAGE), tensors, [16] * tiles, {"pixel_values": values}


def _grid(config, rows, columns, generator):
    patch = config.vision_config.patch_size
    tensors, values = _image((1, 2 * rows * patch, 2 * columns * patch), generator)
    corners = [(2 * r + i, 2 * c + j) for r in range(rows) for c in range(columns) for i in (0, 1) for j in (0, 1)]
    squares = [values[0, :, y * patch : (y + 1) * patch, x * patch : (x + 1) * patch] for y, x in corners]
    inputs = {
        "pixel_values": torch.stack([square.repeat_interleave(2, dim=0).flatten() for square in squares]),
        "image_grid_thw": torch.tensor([[1, 2 * rows, 2 * columns]]),
    }
    return Media(kind=MEDIA_KIND_IMAGE, grid=[1, rows, columns]), tensors, [rows * columns], inputs


def _clip(config, rows, columns, generator):
    audio, frames = config.audio_config, 4 * rows * columns + rows % 4 - 1
    features = torch.randn(audio.num_mel_bins, 2 * audio.max_source_positions, generator=generator)
    heard = torch.arange(features.shape[1]) < frames
    inputs = {"input_features": features[None], "feature_attention_mask": heard[None].long()}
    tensors = {"features": features, "frames": torch.tensor([frames])}
    return Media(kind=MEDIA_KIND_AUDIO), tensors, [rows * columns], inputs

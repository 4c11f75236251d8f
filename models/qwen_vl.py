"""Qwen2.5-VL and Qwen3-VL: an image of any size is one grid of tokens, placed on three rotary axes.

Qwen3-VL interleaves the axes, and adds features from inside its encoder after the decoder's first layers.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from baton.kernels.rope import pair_axes
from baton.models import families
from baton.models.config import Config
from baton.models.decoder import DecoderConfig
from baton.models.media import Encoder, EncoderConfig, MediaConfig, encoder_values, language_config, shaped

# Memory is planned for an image this large, which is also where the published preprocessors stop.
MAX_IMAGE_TOKENS = 16384


def qwen2_5_vl(config: Config) -> MediaConfig:
    encoder = EncoderConfig(GridEncoder, "qwen2_5_vl_vision", encoder_values(config, "vision_config"))
    text = language_config(config).with_defaults(
        vocab_size=152064,
        hidden_size=8192,
        intermediate_size=29568,
        num_hidden_layers=80,
        num_attention_heads=64,
        num_key_value_heads=8,
        max_window_layers=80,
        rms_norm_eps=1e-5,
        rope_theta=1e6,
    )
    decoder = families.qwen2(_on_one_axis(text))
    axes = _read_axes(text, decoder, [16, 24, 24], interleaved=False)
    return MediaConfig(**vars(decoder), encoder=encoder, pair_axes=axes)


def qwen3_vl(config: Config) -> MediaConfig:
    vision = encoder_values(config, "vision_config")
    text = language_config(config).with_defaults(max_position_embeddings=128000, rope_theta=5e5)
    decoder = families.qwen3(_on_one_axis(text))
    axes = _read_axes(text, decoder, [24, 20, 20], interleaved=True)
    deep = vision.get("deepstack_visual_indexes", [8, 16, 24])
    if not isinstance(deep, list) or len(deep) >= decoder.layers:
        raise config.refusal("vision_config", "its deepstack_visual_indexes must be fewer than the decoder's layers")
    encoder = EncoderConfig(GridEncoder, "qwen3_vl_vision", vision)
    return MediaConfig(**vars(decoder), encoder=encoder, pair_axes=axes, deep_layers=len(deep))


def _on_one_axis(text: Config) -> Config:
    if not isinstance(scaling := text.get("rope_scaling", {}), dict):
        raise text.refusal("rope_scaling", "it must be an object")
    plain = {key: value for key, value in scaling.items() if not key.startswith("mrope_") and value != "mrope"}
    return Config({**text.values, "rope_scaling": plain}, text.unread_overrides)


def _read_axes(text: Config, decoder: DecoderConfig, sections: Any, interleaved: bool) -> tuple[int, ...]:
    scaling, pairs = text.get("rope_scaling", {}), decoder.head_dim // 2
    Config(scaling).require("mrope_interleaved", interleaved)
    sections = scaling.get("mrope_section", sections)
    counts = isinstance(sections, list) and all(type(count) is int and count >= 0 for count in sections)
    if not counts or len(sections) != 3 or sum(sections) != pairs:
        raise text.refusal("rope_scaling", f"its mrope_section must be three counts that add up to {pairs}")
    return pair_axes(sections, interleaved)


class GridEncoder(Encoder):
    kind = "image"

    def new_modules(self, *values: Any) -> dict[str, nn.Module]:
        model_type, vision = values
        visual: Any
        if model_type == "qwen3_vl_vision":
            from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLVisionModel as visual
        else:
            from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import (
                Qwen2_5_VisionTransformerPretrainedModel as visual,
            )
        self.config = visual.config_class(**vision)
        return {"visual": visual(self.config)}

    def encode(self, inputs: Mapping[str, Tensor], run: int) -> Tensor:
        patch, merge = self.config.patch_size, self.config.spatial_merge_size
        height, width = shaped(inputs, "pixels", 1, None, None, 3).shape[1:3]
        (rows, rows_left), (columns, columns_left) = divmod(height, patch * merge), divmod(width, patch * merge)
        if rows_left or columns_left:
            raise ValueError(f"it is {width}x{height}, and the model takes multiples of {patch * merge}")
        if rows * columns > MAX_IMAGE_TOKENS:
            raise ValueError(f"it has {rows * columns} tokens, and the limit is {MAX_IMAGE_TOKENS}")
        # A token's patches lie together. A still image is a clip whose frames are all the same.
        patches = self.normalised(inputs, run).view(rows, merge, patch, columns, merge, patch, -1)
        patches = patches.permute(0, 3, 1, 4, 6, 2, 5).flatten(0, 3)  # [patches, channels, patch, patch]
        frames = torch.stack([patches] * self.config.temporal_patch_size, dim=2).flatten(1)
        grid = torch.tensor([[1, rows * merge, columns * merge]], device=self.device)
        output = self.modules.visual(frames, grid_thw=grid)
        return torch.cat([output.pooler_output, *output.get("deepstack_features", ())], dim=1)

    def activations(self, context_length: int) -> int:
        vision = self.config
        patches = min(context_length, MAX_IMAGE_TOKENS) * vision.spatial_merge_size**2
        return patches * (3 * vision.intermediate_size + 16 * vision.hidden_size)

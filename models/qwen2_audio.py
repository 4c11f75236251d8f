"""Qwen2-Audio: Whisper's encoder reads a clip's log-mel frames, and Qwen2 reads one token for every four of them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from baton.models import families
from baton.models.config import Config
from baton.models.media import Encoder, EncoderConfig, MediaConfig, encoder_values, language_config, shaped


def qwen2_audio(config: Config) -> MediaConfig:
    audio, text = encoder_values(config, "audio_config"), language_config(config)
    text.require("model_type", "qwen2")
    decoder = families.qwen2(text)
    return MediaConfig(**vars(decoder), encoder=EncoderConfig(ClipEncoder, audio, decoder.hidden_size))


class ClipEncoder(Encoder):
    kind = "audio"

    def new_modules(self, *values: Any) -> dict[str, nn.Module]:
        from transformers.models.qwen2_audio.configuration_qwen2_audio import Qwen2AudioEncoderConfig
        from transformers.models.qwen2_audio.modeling_qwen2_audio import Qwen2AudioEncoder

        audio, hidden_size = values
        self.config = Qwen2AudioEncoderConfig(**audio)
        return {
            "audio_tower": Qwen2AudioEncoder(self.config),
            "multi_modal_projector": nn.ModuleDict({"linear": nn.Linear(self.config.d_model, hidden_size)}),
        }

    def encode(self, inputs: Mapping[str, Tensor], run: int) -> Tensor:
        # The features are padded to a fixed length. A convolution halves them, and a pooling at the end does again.
        heard = (int(shaped(inputs, "frames", 1)) + 1) // 2
        features = shaped(inputs, "features", self.config.num_mel_bins, 2 * self.config.max_source_positions)
        mask = torch.arange(self.config.max_source_positions, device=self.device) < heard
        features = features[None].to(self.device, self.dtype)
        states = self.modules.audio_tower(features, attention_mask=mask.view(1, 1, 1, -1)).last_hidden_state
        return self.modules.multi_modal_projector.linear(states[0, : heard // 2])

    def activations(self, context_length: int) -> int:
        audio = self.config
        return audio.max_source_positions * (2 * audio.encoder_ffn_dim + 8 * audio.d_model)

"""SmolVLM, which is Idefics3: a vision transformer reads each square tile by itself, and Llama reads the tiles."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from baton.models import families
from baton.models.config import Config
from baton.models.media import Encoder, EncoderConfig, MediaConfig, encoder_values, language_config, shaped


def smolvlm(config: Config) -> MediaConfig:
    vision, scale_factor = encoder_values(config, "vision_config"), config.integer("scale_factor", 2)
    text = language_config(config)
    text.require("model_type", "llama")
    decoder = families.llama(text)
    return MediaConfig(**vars(decoder), encoder=EncoderConfig(TileEncoder, vision, scale_factor, decoder.hidden_size))


class TileEncoder(Encoder):
    kind = "image"

    def new_modules(self, *values: Any) -> dict[str, nn.Module]:
        from transformers.models.idefics3 import modeling_idefics3 as idefics3
        from transformers.models.idefics3.configuration_idefics3 import Idefics3Config, Idefics3VisionConfig

        vision, scale_factor, hidden_size = values
        self.config = Idefics3VisionConfig(**vision)
        whole: Any = Idefics3Config(vision_config=Idefics3VisionConfig(**vision), scale_factor=scale_factor)
        whole.text_config.hidden_size = hidden_size
        return {
            "vision_model": idefics3.Idefics3VisionTransformer(self.config),
            "connector": idefics3.Idefics3Connector(whole),
        }

    def encode(self, inputs: Mapping[str, Tensor], run: int) -> Tensor:
        shaped(inputs, "pixels", None, self.config.image_size, self.config.image_size, 3)
        tile = self.normalised(inputs, run).permute(2, 0, 1)[None].contiguous()
        return self.modules.connector(self.modules.vision_model(tile).last_hidden_state)[0]

    def activations(self, context_length: int) -> int:
        vision = self.config
        patches = (vision.image_size // vision.patch_size) ** 2
        return patches * (2 * vision.intermediate_size + 8 * vision.hidden_size + patches)

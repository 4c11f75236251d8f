"""DeepSeek V3's multi-token prediction: the layer that its checkpoint holds after the model's own."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from baton.kernels.norm import rms_norm
from baton.models.config import ModelError
from baton.models.decoder import Decoder, linear_shapes
from baton.models.deepseek import DeepseekConfig
from baton.models.draft_head import Head, HeadConfig
from baton.models.projection import load_projection
from baton.models.registry import Architecture
from baton.models.weights import Shapes, Weights

_NORMS = ("enorm", "hnorm", "shared_head.norm")
# The checkpoint repeats the model's own under these names.
_BORROWED = ("embed_tokens.", "shared_head.head.")


@dataclass(frozen=True)
class MtpConfig(HeadConfig):
    @property
    def prefix(self) -> str:
        return f"model.layers.{self.layer.layers}"

    def tensor_shapes(self) -> Shapes:
        config, hidden = self.layer, self.layer.hidden_size
        shapes = {
            **{f"{name}.weight": (hidden,) for name in (*_NORMS, "input_layernorm", "post_attention_layernorm")},
            **linear_shapes("eh_proj", hidden, 2 * hidden),
            **config.attention_shapes(config.layers),
            **config.mlp_shapes(config.layers),
        }
        return {f"{self.prefix}.{name}": shape for name, shape in shapes.items()}

    def tensor_name(self, stored: str) -> str | None:
        own = stored.removeprefix(f"{self.prefix}.")
        return None if own == stored or own.startswith(_BORROWED) else stored

    def build(self, weights: Weights, rotations: Tensor, target: Decoder) -> Head:
        return Mtp(self, weights, rotations, target)


class Mtp(Head):
    def __init__(self, config: MtpConfig, weights: Weights, rotations: Tensor, target: Decoder) -> None:
        super().__init__(target)
        layer = config.layer
        self.eps = layer.norm_eps
        self.token_norm, self.state_norm, self.norm = (weights.load(f"{config.prefix}.{n}.weight") for n in _NORMS)
        self.joining = load_projection(weights, config.prefix, ("eh_proj",), exact=False)
        self.attention = layer.new_attention(weights, layer.layers, rotations, exact=False)
        self.mlp = layer.new_mlp(weights, layer.layers, exact=False)

    def join(self, embedded: Tensor, before: Tensor) -> tuple[Tensor, None]:
        token = rms_norm(embedded, None, self.token_norm, self.eps)[0]
        state = rms_norm(before, None, self.state_norm, self.eps)[0]
        return self.joining(torch.cat((token, state), dim=1)), None

    def conclude(self, x: Tensor, residual: Tensor) -> Tensor:
        return rms_norm(x, residual, self.norm, self.eps)[0]


def read_mtp(target: Architecture, folder: Path | None) -> MtpConfig:
    """Of several such layers, the first makes every draft."""
    if not isinstance(target, DeepseekConfig) or not target.mtp_layers:
        raise ModelError("only DeepSeek V3 has such a layer, and only if its num_nextn_predict_layers is not 0")
    return MtpConfig(target, folder)

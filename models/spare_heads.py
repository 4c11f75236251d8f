"""Gives a model further attention heads whose weights are zero. They change the shape of its KV, and no result."""

from dataclasses import replace

import torch

from baton.models.config import ModelError
from baton.models.cuts import Cut
from baton.models.decoder import DecoderConfig
from baton.models.weights import Shapes, Weights


def with_kv_heads(config: DecoderConfig, kv_heads: int) -> DecoderConfig:
    return replace(config, heads=config.heads // config.kv_heads * kv_heads, kv_heads=kv_heads)


def padded(weights: Weights, shapes: Shapes) -> Weights:
    """Each tensor grows to its new shape by zeros at its ends. `weights` must not be used again."""
    if weights.fp8 or weights.narrow:
        raise ModelError("it is stored in FP8, so its KV heads cannot be padded to fill the model's pages")
    cuts = {name: Cut.all_of(shapes.get(name, cut.whole)) for name, cut in weights.cuts.items()}
    return Weights(_Padding(weights), cuts, weights.dtype, weights.device, lambda _: None, tied=weights.tied)


class _Padding:
    def __init__(self, weights: Weights) -> None:
        self._weights = weights

    def fill(self, name: str, target: torch.Tensor, cut: Cut) -> None:
        stored = self._weights.load(name)
        del self._weights.places[name]  # or it would keep every tensor
        target.zero_()[tuple(map(slice, stored.shape))] = stored

    def stored_fp8(self, name: str, cut: Cut) -> None:
        return None

    def stored_blocks(self, name: str, rows: range) -> None:
        return None

"""A decoder whose prompts may hold images or audio, and the encoder that turns those into embeddings.

Encoders are Transformers' own modules. That library takes seconds to import, so it is imported where they are made.
"""

import inspect
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from baton.models.config import Config, ModelError
from baton.models.decoder import Decoder, DecoderConfig
from baton.models.integers import quieten_torchao
from baton.models.weights import Shapes, Weights

# Transformers has moved both halves between its versions, and checkpoints, trainers and adapters use any spelling.
_ENCODER_NAME = re.compile(r"(?:model\.)?((?:visual|vision_model|connector|audio_tower|multi_modal_projector)\..*)")
_LANGUAGE_PREFIX = re.compile(r"^(?:model\.)?(?:language_model|text_model)\.(?:model\.)*")
_FOR_TRAINING = re.compile("dropout|layerdrop|initializer")
ENCODER_PREFIX = "media."


def _without_memory(_: nn.Module, __: str, parameter: Tensor) -> Any:
    return nn.Parameter(parameter.to("meta"))


class Encoder(ABC):
    """An architecture's subclass makes the modules and runs them. They hold no weights until `load`."""

    # What it takes: "image" or "audio".
    kind: str
    # Transformers' own, which `new_modules` makes.
    config: Any

    def __init__(self, *values: Any) -> None:
        """`values` are for `new_modules`."""
        quieten_torchao()  # Transformers imports it, if it is installed
        # Only parameters go to the meta device: buffers, such as rotary frequencies, are in no checkpoint.
        with register_module_parameter_registration_hook(_without_memory):
            try:
                self.modules: Any = nn.ModuleDict(self.new_modules(*deepcopy(values))).eval()
            except Exception as error:  # Transformers has no one type for a bad config
                raise ModelError(f"the config of the model's encoder is not supported: {one_line(error)}") from error

    @abstractmethod
    def new_modules(self, *values: Any) -> dict[str, nn.Module]:
        """By their names in a checkpoint."""

    @abstractmethod
    def encode(self, inputs: Mapping[str, Tensor], run: int) -> Tensor:
        """[tokens, width] for one run of an item, from its `Media.tensors`. As `Model.forward` takes in `given`."""

    @abstractmethod
    def activations(self, context_length: int) -> int:
        """About the most numbers that `encode` keeps alive."""

    def tensor_shapes(self) -> Shapes:
        return {ENCODER_PREFIX + name: tuple(tensor.shape) for name, tensor in self.modules.named_parameters()}

    def load(self, weights: Weights) -> None:
        self.device, self.dtype = weights.device, weights.dtype
        loaded = {name.removeprefix(ENCODER_PREFIX): weights.load(name) for name in self.tensor_shapes()}
        self.modules.requires_grad_(False).load_state_dict(loaded, assign=True)
        self.modules.to(self.device)
        # Where lending finds them.
        self._tensors = [*self.modules.parameters(), *self.modules.buffers()]

    def normalised(self, inputs: Mapping[str, Tensor], tile: int) -> Tensor:
        """[height, width, channels]"""
        channels = shaped(inputs, "mean", 3), shaped(inputs, "std", 3)
        pixels, mean, std = (part.to(self.device) for part in (inputs["pixels"][tile], *channels))
        return ((pixels - mean) / std).to(self.dtype)


class EncoderConfig:
    """Two are equal if they compute the same, whichever defaults their files spell out."""

    def __init__(self, encoder_class: type[Encoder], *values: Any) -> None:
        self.new = partial(encoder_class, *values)

    @cached_property
    def unloaded(self) -> Encoder:
        return self.new()

    def __eq__(self, other: object) -> bool:
        return repr(self) == repr(other)

    def __repr__(self) -> str:
        config = self.unloaded.config
        keys = [key for key in inspect.get_annotations(type(config)) if not _FOR_TRAINING.search(key)]
        return json.dumps({key: getattr(config, key) for key in keys}, sort_keys=True)


@dataclass(frozen=True, kw_only=True)
class MediaConfig(DecoderConfig):
    encoder: EncoderConfig
    # For M-RoPE: the axis on which each pair of a head turns.
    pair_axes: tuple[int, ...] = ()
    # The encoder's output has a further part to add after each of this many first layers.
    deep_layers: int = 0

    def tensor_shapes(self) -> Shapes:
        return {**super().tensor_shapes(), **self.encoder.unloaded.tensor_shapes()}

    def tensor_name(self, stored: str) -> str | None:
        if stored.startswith(ENCODER_PREFIX):
            return stored
        if match := _ENCODER_NAME.fullmatch(stored):
            return ENCODER_PREFIX + match[1]
        return super().tensor_name(_LANGUAGE_PREFIX.sub("model.", stored).replace("model.lm_head", "lm_head"))

    def activations_per_token(self) -> int:
        return super().activations_per_token() + (1 + self.deep_layers) * self.hidden_size

    def build(self, weights: Weights, context_length: int, exact: bool) -> "MediaDecoder":
        first_stage = replace(weights.shard, pp_rank=0).layers(self.layers)
        if self.deep_layers > len(first_stage):
            raise ModelError(
                f"--pp-size must leave {self.deep_layers} layers in the first stage for deepstack features"
            )
        return MediaDecoder(self, weights, context_length, exact)


class MediaDecoder(Decoder):
    def __init__(self, config: MediaConfig, weights: Weights, context_length: int, exact: bool) -> None:
        super().__init__(config, weights, context_length, exact)
        self.encoder = config.encoder.new() if weights.shard.leads else None
        if self.encoder:
            self.encoder.load(weights)
            self.weight_bytes -= sum(tensor.nbytes for tensor in self.encoder.modules.parameters())


def encoder_of(model: object) -> Encoder | None:
    return model.encoder if isinstance(model, MediaDecoder) else None


def encoder_activations(architecture: object, context_length: int) -> int:
    """About the most numbers that any encoder of media keeps alive, which it does beside a step."""
    return architecture.encoder.unloaded.activations(context_length) if isinstance(architecture, MediaConfig) else 0


def language_config(config: Config) -> Config:
    """The decoder's settings: under text_config, or at the top in Qwen2.5-VL's first spelling."""
    if config.get("text_config") is None:
        return config
    tied, quantisation = config.flag("tie_word_embeddings"), config.get("quantization_config")
    text = config.section("text_config")
    outer = {"quantization_config": quantisation, "tie_word_embeddings": tied or text.flag("tie_word_embeddings")}
    return Config({**text.values, **outer}, text.unread_overrides)


def encoder_values(config: Config, key: str) -> dict[str, Any]:
    """For a config class of Transformers. A file's own choice of attention could name code to download."""
    if not isinstance(values := config.get(key), dict):
        raise config.refusal(key, "it must be an object")
    kept = {name: value for name, value in values.items() if name != "model_type" and "attn_impl" not in name}
    return kept | {"attn_implementation": "sdpa"}


def shaped(inputs: Mapping[str, Tensor], name: str, *shape: int | None) -> Tensor:
    """None is any size. On a GPU, an index that a wrong shape puts out of range would end every request."""
    if (tensor := inputs.get(name)) is None:
        raise ValueError(f"it has no tensor {name!r}")
    fits = tensor.ndim == len(shape) and all(size in (own, None) for own, size in zip(tensor.shape, shape, strict=True))
    if not fits or not tensor.numel():
        wanted = ", ".join(str(size or "any") for size in shape)
        raise ValueError(f"its {name} are {list(tensor.shape)}, and the model takes [{wanted}]")
    return tensor


def one_line(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]

"""adapter_config.json, read as PEFT reads it. An option that changes the result is honoured, or refused by name."""

import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from baton.models.config import ModelError

HONOURED = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "bias", "init_lora_weights"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
}
# These describe the training or the file, or count only beside an option that is refused.
WITHOUT_EFFECT = {
    *("base_model_name_or_path", "revision", "task_type", "inference_mode", "auto_mapping", "peft_version"),
    *("lora_dropout", "fan_in_fan_out", "runtime_config", "megatron_core", "qalora_group_size", "merge_weights"),
    *("ensure_weight_tying", "eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
    *("velora_config", "unsloth_fixed"),
}
# The others, such as PiSSA, also change the base weights.
PLAIN_INITIALISATIONS = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


class LoraConfig:
    """A `module` is named as in the model that PEFT wrapped, such as model.layers.0.mlp.up_proj."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values
        if values.get("peft_type") != "LORA":
            raise self._refusal("peft_type", 'it must be "LORA"')
        for key in sorted(values.keys() - HONOURED - WITHOUT_EFFECT):
            if values[key]:
                raise self._refusal(key, "Baton serves plain LoRA and rsLoRA on the attention and MLP projections")
        self._get("bias", "none", lambda value: value == "none", '"none"')
        initialisation = values.get("init_lora_weights")
        if (initialisation.lower() if isinstance(initialisation, str) else initialisation) not in PLAIN_INITIALISATIONS:
            reason = "it changes the base weights; save it with path_initial_model_for_weight_conversion"
            raise self._refusal("init_lora_weights", reason)
        self._rank = self._get("r", 8, _is_rank, "a positive integer")
        self._alpha = self._get("lora_alpha", 8, _is_number, "a number")
        self._rslora = self._get("use_rslora", False, lambda value: isinstance(value, bool), "true or false")
        self._ranks = self._get("rank_pattern", {}, _maps_to(_is_count), "an object of ranks")
        self._alphas = self._get("alpha_pattern", {}, _maps_to(_is_number), "an object of numbers")
        self._targets, self._excluded, layer_names = (
            self._get(key, [], _one_or_list(lambda value: isinstance(value, str)), "a string or a list of them")
            for key in ("target_modules", "exclude_modules", "layers_pattern")
        )
        layers = self._get("layers_to_transform", [], _one_or_list(_is_count), "a layer's number or a list of them")
        self._layers = layers if isinstance(layers, list) else [layers]
        self._layer_names = layer_names if isinstance(layer_names, list) else [layer_names] if layer_names else []

    def targets(self, module: str) -> bool | None:
        """Whether PEFT would adapt the module, or None if that is left to its defaults."""
        if self._excluded and self._names("exclude_modules", self._excluded, module):
            return False
        if not self._targets:
            return None
        if isinstance(self._targets, str):
            return self._targets.lower() == "all-linear" or self._names("target_modules", self._targets, module)
        if module in self._targets:
            return True
        return self._names("target_modules", self._targets, module) and self._in_layers(module)

    def rank(self, module: str) -> int:
        return self._first_match("rank_pattern", self._ranks, module, self._rank)

    def scale(self, module: str) -> float:
        alpha, rank = self._first_match("alpha_pattern", self._alphas, module, self._alpha), self.rank(module)
        return alpha / (math.sqrt(rank) if self._rslora else rank)

    def _names(self, key: str, names: str | list[str], module: str) -> bool:
        """A string is a regular expression for the whole name, and a list holds endings."""
        if isinstance(names, str):
            return bool(self._compiled(key, names).fullmatch(module))
        return any(f".{module}".endswith(f".{name}") for name in names)

    def _in_layers(self, module: str) -> bool:
        if not self._layers:
            return True
        starts = [rf"(?:^|.*?\.){name}" for name in self._layer_names] or [r".*?\.[^.]*"]
        matches = (self._compiled("layers_pattern", rf"{start}\.(?P<layer>\d+)\.").match(module) for start in starts)
        match = next(filter(None, matches), None)
        return match is not None and match["layer"] is not None and int(match["layer"]) in self._layers

    def _first_match(self, key: str, patterns: Mapping[str, Any], module: str, default: Any) -> Any:
        """Each pattern is a regular expression for the name's end, from a dot on."""
        for pattern, value in patterns.items():
            if self._compiled(key, rf"(.*\.)?({pattern})$").match(module):
                return value
        return default

    def _compiled(self, key: str, pattern: str) -> re.Pattern[str]:
        try:
            return re.compile(pattern)
        except (re.error, RecursionError, OverflowError) as error:
            raise self._refusal(key, f"it is not a regular expression: {error}") from error

    def _get(self, key: str, default: Any, is_valid: Callable[[Any], bool], wanted: str) -> Any:
        value = self._values.get(key)
        if value is not None and not is_valid(value):
            raise self._refusal(key, f"it must be {wanted}")
        return default if value is None else value

    def _refusal(self, key: str, reason: str) -> ModelError:
        shown = f"{json.dumps(key)[1:-1]} = {json.dumps(self._values.get(key))}"
        shown = shown if len(shown) <= 160 else shown[:160] + "..."
        return ModelError(f"its config has {shown}, which is not supported: {reason}")


def _is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


def _is_rank(value: Any) -> bool:
    return type(value) is int and value > 0


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 2**127


def _maps_to(is_valid: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and all(map(is_valid, value.values()))


def _one_or_list(is_valid: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: all(map(is_valid, value if isinstance(value, list) else [value]))

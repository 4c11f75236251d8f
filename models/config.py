"""config.json, read as Transformers reads it, but without the seconds that importing Transformers takes."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

# Far above any model's width, depth or context, and low enough for 32-bit indices.
MAX_SIZE = 2**30


class ModelError(Exception):
    """A model cannot be served. The message is one line that names the cause."""


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(values, dict):
        raise ModelError(f"{path} must hold a JSON object")
    return values


class Config:
    """Checked access to a model's config. A key that is absent or null takes the caller's default."""

    def __init__(self, values: Mapping[str, Any], unread_overrides: set[str] | None = None) -> None:
        self.values = values
        self.unread_overrides = set() if unread_overrides is None else unread_overrides

    @classmethod
    def read(cls, folder: Path, overrides: Mapping[str, Any]) -> "Config":
        values, overrides = _split_rope(read_json_object(folder / "config.json")), _split_rope(overrides)
        return cls(values | overrides, {key for key, value in overrides.items() if value != values.get(key)})

    def with_defaults(self, **defaults: Any) -> "Config":
        """Fills absent keys only. A null stays, since it may mean something else, such as no window."""
        return Config(defaults | dict(self.values), self.unread_overrides)

    def section(self, key: str) -> "Config":
        """A nested config, such as that of a language model. Overrides that nothing has read yet go into it."""
        if not isinstance(values := self.get(key), dict):
            raise self.refusal(key, "it must be an object")
        overrides = {name: self.values[name] for name in self.unread_overrides}
        return Config(_split_rope(values) | overrides, self.unread_overrides)

    def get(self, key: str, default: Any = None) -> Any:
        self.unread_overrides.discard(key)
        value = self.values.get(key)
        return default if value is None else value

    def integer(self, key: str, default: int | None = None, least: int = 1, most: int = MAX_SIZE) -> int:
        value = self.get(key, default)
        if type(value) is not int or not least <= value <= most:
            raise self.refusal(key, f"it must be an integer from {least} to {most}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < 2**127:
            raise self.refusal(key, "it must be a positive number")
        return float(value)

    def flag(self, key: str) -> bool:
        value = self.get(key, False)
        if not isinstance(value, bool):
            raise self.refusal(key, "it must be true or false")
        return value

    def require(self, key: str, *supported: Any) -> None:
        """Refuses any value of `key` besides null and `supported`."""
        if self.get(key) not in (None, *supported):
            raise self.refusal(key, f"it must be {' or '.join(json.dumps(value) for value in supported or [None])}")

    def refusal(self, key: str, reason: str) -> ModelError:
        shown = json.dumps(self.values.get(key))
        shown = shown if len(shown) <= 120 else shown[:120] + "..."
        return ModelError(f"the model's config has {key} = {shown}, which is not supported: {reason}")

    def rope(self) -> tuple[dict[str, Any], int]:
        """The rotary parameters in Transformers 5's spelling, and the longest context that they allow."""
        scaling = self.get("rope_scaling") or {}
        if not isinstance(scaling, dict):
            raise self.refusal("rope_scaling", "it must be an object")
        rope = {key: value for key, value in scaling.items() if value is not None}
        rope.setdefault("rope_type", rope.pop("type", "default"))
        if not isinstance(rope["rope_type"], str):
            raise self.refusal("rope_scaling", "its rope_type must be a string")
        for key, value in rope.items():
            if key != "rope_type" and not (isinstance(value, int | float) and abs(value) < 2**127):
                raise self.refusal("rope_scaling", f"{key!r} of rope_type {rope['rope_type']!r} is not a number")
        rope["rope_theta"] = self.number("rope_theta", 10000.0)
        positions = self.integer("max_position_embeddings")
        if rope["rope_type"] in ("llama3", "yarn"):
            key = "original_max_position_embeddings"
            rope[key] = self.integer(key, Config(rope).integer(key, positions))
        if rope["rope_type"] == "yarn":
            # YaRN is often added to a config whose max_position_embeddings stays at the trained length.
            rope["factor"] = Config(rope).number("factor", positions / rope[key])
            positions = max(positions, min(math.floor(rope["factor"] * rope[key]), MAX_SIZE))
        return rope, positions


def _split_rope(values: Mapping[str, Any]) -> dict[str, Any]:
    """Spells the rotary settings as separate keys, so that an override of either spelling replaces a file's."""
    split = dict(values)
    if "rope_parameters" in split:
        parameters = split.pop("rope_parameters")
        split["rope_scaling"] = split.get("rope_scaling") or parameters
    if isinstance(split.get("rope_scaling"), dict):
        scaling = split["rope_scaling"] = dict(split["rope_scaling"])
        split |= {key: scaling.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in scaling}
    return split

"""The LoRA flags, read and checked without a model."""

import json
import os
import re
from typing import Any

from baton.cluster.errors import StartError
from baton.cluster.settings import Settings

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
_TARGETS = (*PROJECTIONS, "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa")  # with those of latent attention
_JOINED = {"all": _TARGETS, "qkv_proj": PROJECTIONS[:3], "gate_up_proj": PROJECTIONS[4:6]}
_LIMITS = ("max_lora_rank", "lora_target_modules", "max_loras_per_batch", "max_loaded_loras")


def lora_enabled(settings: Settings) -> bool:
    return settings.enable_lora or settings.lora_paths is not None


def starting_adapters(settings: Settings) -> list[tuple[str, str]]:
    """Each name and path of --lora-paths. A path with no name is its own."""
    adapters: dict[str, str] = {}
    for item in _items("--lora-paths", settings.lora_paths):
        name, equals, path = item.partition("=")
        if not name or (equals and not path) or item.startswith("{"):
            raise StartError(f"--lora-paths takes NAME=PATH or PATH, not {item!r}")
        if name in adapters:
            raise StartError(f"--lora-paths gives the name {name!r} twice")
        adapters[name] = path or name
    return list(adapters.items())


def target_modules(settings: Settings) -> set[str]:
    names = _items("--lora-target-modules", settings.lora_target_modules)
    if unknown := [name for name in names if name not in (*_TARGETS, *_JOINED)]:
        raise StartError(f"--lora-target-modules takes all, or some of {', '.join(_TARGETS)}; not {unknown[0]!r}")
    return {each for name in names for each in _JOINED.get(name, (name,))}


def check_lora_flags(settings: Settings) -> None:
    defaults = Settings()
    for name in () if lora_enabled(settings) else _LIMITS:
        if getattr(settings, name) != getattr(defaults, name):
            raise StartError(f"--{name.replace('_', '-')} does nothing without --enable-lora or --lora-paths")
    target_modules(settings)
    adapters = dict(starting_adapters(settings))
    if len(adapters) > settings.max_loaded_loras:
        raise StartError(f"--lora-paths names {len(adapters)}, above --max-loaded-loras {settings.max_loaded_loras}")
    if (served := settings.served_model_name or settings.model) in adapters:
        raise StartError(f"--lora-paths gives an adapter the model's own name, {served!r}")


def _items(flag: str, text: str | None) -> list[str]:
    """A JSON list, which is how the command line and a file pass several; or else words between spaces or commas."""
    if text is None:
        return []
    items: Any = [text]
    if text.startswith("["):
        try:
            items = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise StartError(f"{flag} starts like a JSON list, but is none: {error}") from error
        if not all(isinstance(item, str) for item in items):
            raise StartError(f"{flag} must be a list of strings")
    words = [word for item in items for word in ([item] if _is_folder(item) else re.findall(r"[^\s,]+", item))]
    if not words:
        raise StartError(f"{flag} is empty")
    return words


def _is_folder(item: str) -> bool:
    """Such an item may have spaces and commas in its path."""
    path = item.split("=", 1)[-1]
    return bool(path) and os.path.isdir(os.path.expanduser(path))

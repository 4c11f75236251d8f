"""Reads an adapter as PEFT saves it, from a folder or from Hugging Face."""

import os
import re
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from baton.models.config import ModelError, read_json_object
from baton.models.lora import AdapterLayout, Factors, HostAdapter
from baton.models.lora_config import LoraConfig
from baton.models.weights import Rename

CONFIG_FILE, WEIGHTS_FILE, PICKLE_FILE = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
MAX_CONFIG_BYTES = 1 << 20
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
# Trainers that save the state dict themselves leave the adapter's name in.
FACTOR = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+_proj(?:_with_mqa)?)\.lora_(?P<side>[AB])(?:\.default)?\.weight"
)
FLOAT_TYPES = ("F64", "F32", "F16", "BF16")


def read_adapter(path: str, layout: AdapterLayout, rename: Rename = str) -> HostAdapter:
    """`rename` gives the model's name for a module of the adapter."""
    try:
        folder = _folder(path)
        config = _read_config(folder)
        if not (folder / WEIGHTS_FILE).is_file():
            pickled = f"; {PICKLE_FILE} is a pickle, which is never read" if (folder / PICKLE_FILE).exists() else ""
            raise ModelError(f"it has no {WEIGHTS_FILE}{pickled}")
        with safe_open(folder / WEIGHTS_FILE, framework="pt") as file:
            return layout.pack(_factors(file, config, layout, rename))
    except SafetensorError as error:
        cause = f"{WEIGHTS_FILE} is truncated or is not a safetensors file: {error}"
        raise ModelError(f"cannot load the adapter {path!r}: {cause}") from error
    except (ModelError, OSError) as error:
        raise ModelError(f"cannot load the adapter {path!r}: {error}") from error


def _folder(path: str) -> Path:
    if os.path.isdir(folder := os.path.expanduser(path)):
        return Path(folder)
    if not HUB_NAME.fullmatch(path):
        raise ModelError("it is neither a folder nor a Hugging Face name")
    _download(path, CONFIG_FILE)
    return _download(path, WEIGHTS_FILE).parent


def _download(name: str, file: str) -> Path:
    """File by file, as a model is, since a mirror of the hub may not list a commit's files."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils import httpx  # the HTTP library that this version of it raises errors of

    try:
        return Path(hf_hub_download(name, file))
    except (httpx.HTTPError, OSError, RuntimeError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise ModelError(
            f"it is not a folder, and its {file} cannot be downloaded from Hugging Face: {cause}"
        ) from error


def _read_config(folder: Path) -> LoraConfig:
    if not (folder / CONFIG_FILE).is_file():
        raise ModelError(f"it has no {CONFIG_FILE}")
    if (folder / CONFIG_FILE).stat().st_size > MAX_CONFIG_BYTES:
        raise ModelError(f"its {CONFIG_FILE} is larger than {MAX_CONFIG_BYTES} bytes")
    return LoraConfig(read_json_object(folder / CONFIG_FILE))


def _factors(file: Any, config: LoraConfig, layout: AdapterLayout, rename: Rename) -> dict[str, Factors]:
    factors: dict[str, Factors] = {}
    keys = _keys_by_module(file)
    for module, sides in keys.items():
        name = rename(module) or module
        if len(sides) < 2 or name in factors:
            raise ModelError(f"{module} needs exactly one lora_A and one lora_B")
        a, b = (file.get_slice(sides[side]).get_shape() for side in "AB")
        layout.check(name, a, b)
        if config.targets(module) is False:
            raise ModelError(f"it has tensors for {module}, which its target_modules or layers_to_transform leave out")
        if a[0] != config.rank(module):
            raise ModelError(f"{module} has rank {a[0]}, but its r and rank_pattern say {config.rank(module)}")
        factors[name] = Factors(file.get_tensor(sides["A"]), file.get_tensor(sides["B"]), config.scale(module))
    bare_stack = not any(module.startswith("model.") for module in keys)
    for name in layout.shapes if factors else ():
        module = name.removeprefix("model.") if bare_stack else name
        if name not in factors and config.targets(module) and config.rank(module):
            raise ModelError(f"it is incomplete or for another model: it targets {module}, and has no tensors for it")
    return factors


def _keys_by_module(file: Any) -> dict[str, dict[str, str]]:
    keys: dict[str, dict[str, str]] = {}
    for key in file.keys():  # noqa: SIM118
        if not (match := FACTOR.fullmatch(key)):
            raise ModelError(
                f"it holds {key[:200]!r}; only lora_A and lora_B of attention and MLP projections are served"
            )
        if (dtype := file.get_slice(key).get_dtype()) not in FLOAT_TYPES:
            raise ModelError(f"tensor {key!r} is {dtype}, and must be one of {', '.join(FLOAT_TYPES)}")
        if keys.setdefault(match["module"], {}).setdefault(match["side"], key) != key:
            raise ModelError(f"it holds lora_{match['side']} of {match['module']} twice")
    return keys

"""What can be told about a model's folder without loading the model."""

import hashlib
import json
from pathlib import Path
from typing import Any

from baton.cluster.errors import StartError

# Each of these holds a vocabulary. tokenizer_config.json does not.
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json")


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise StartError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise StartError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise StartError(f"{path} must hold a JSON object")
    return content


def language_config(config: dict[str, Any]) -> dict[str, Any]:
    """With the language model's sizes at the top, where a model that also sees or hears has them nested."""
    nested = config.get("text_config")
    return config | nested if isinstance(nested, dict) else config


def model_digest(folder: str | Path) -> str:
    """A short name for what config.json says, whatever its spacing and key order."""
    config = read_json_object(Path(folder, "config.json"))
    return hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()[:16]


def has_tokenizer(folder: str | Path) -> bool:
    """Ask this before Transformers, which makes up a one-token tokenizer for some folders that have none."""
    return any(Path(folder, name).is_file() for name in VOCABULARY_FILES)


def read_overrides(text: str) -> dict[str, Any]:
    try:
        overrides = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise StartError(f"--json-model-override-args is not valid JSON: {error}") from error
    if not isinstance(overrides, dict):
        raise StartError("--json-model-override-args must be a JSON object")
    return overrides

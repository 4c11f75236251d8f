"""How a model's own files, as Sentence Transformers writes them, turn hidden states into an embedding."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from baton.cluster.errors import StartError
from baton.cluster.model_files import read_json_object
from baton.proto.node_pb2 import POOLING_FIRST, POOLING_LAST, POOLING_MEAN, Pooling

MODES = {"cls": POOLING_FIRST, "mean": POOLING_MEAN, "lasttoken": POOLING_LAST}
# Older files have a `pooling_mode_*` flag for each mode.
OLD_MODES = {"cls_token": "cls", "mean_tokens": "mean"}
STAGES = ("Transformer", "Pooling", "Normalize")


class Recipe(NamedTuple):
    pooling: Pooling
    normalise: bool


class Module(msgspec.Struct):
    type: str
    path: str = ""


def read_recipe(folder: Path) -> Recipe | None:
    """None if the folder has no modules.json."""
    path = folder / "modules.json"
    if not path.exists():
        return None
    try:
        modules = msgspec.json.decode(path.read_bytes(), type=list[Module])
    except (OSError, msgspec.DecodeError, RecursionError) as error:
        raise StartError(f"cannot read {path}: {error}") from error
    # The classes have moved between packages, and kept their names.
    stages = tuple(
        m.type.rpartition(".")[2] if m.type.startswith("sentence_transformers.") else m.type for m in modules
    )
    if stages not in (STAGES, STAGES[:2]):
        raise StartError(
            f"{path} lists the modules {json.dumps(stages)[:300]}; Baton serves only Transformer, Pooling and, "
            "optionally, Normalize"
        )
    if Path(modules[0].path).parts or Path(modules[1].path).name != modules[1].path:
        raise StartError(f"{path} must keep the Transformer in the model's folder, and Pooling in a folder inside it")
    _check_case(folder)
    return Recipe(_pooling(folder / modules[1].path / "config.json"), normalise=stages == STAGES)


def _pooling(path: Path) -> Pooling:
    config = read_json_object(path)
    flags = [key.removeprefix("pooling_mode_") for key, on in config.items() if key.startswith("pooling_mode_") and on]
    named = config.get("pooling_mode") or [OLD_MODES.get(flag, flag) for flag in flags] or "mean"
    mode = named[0] if isinstance(named, list) and len(named) == 1 else named
    if not isinstance(mode, str) or mode not in MODES:
        raise StartError(
            f"{path} has the pooling mode {json.dumps(mode)[:200]}; Baton serves one of {', '.join(MODES)}"
        )
    return MODES[mode]


def _check_case(folder: Path) -> None:
    def lowers_case(name: str) -> Any:
        return (folder / name).exists() and read_json_object(folder / name).get("do_lower_case")

    if lowers_case("sentence_bert_config.json") and not lowers_case("tokenizer_config.json"):
        raise StartError(
            "do_lower_case in sentence_bert_config.json is served only if tokenizer_config.json has it too"
        )

"""Stages a whole checkpoint. Its bytes are copied, so that its files may change afterwards."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from io import BufferedReader
from pathlib import Path
from typing import Any

from baton.engine.updates.layout import Layout, Spec
from baton.engine.updates.safetensors_format import LENGTH_BYTES, header_length, read_header
from baton.engine.updates.staging import Staged, Staging
from baton.kernels.fp8 import FP8
from baton.models.checkpoint import weight_files
from baton.models.config import Config, ModelError
from baton.models.registry import is_encoder, read_architecture, read_encoder
from baton.models.weights import listed

# The tensors say which of them are in FP8, and a node keeps the context length that it started with.
_MAY_DIFFER = ("fp8", "max_positions")


def check_config(folder: Path, architecture: Any, overrides: Mapping[str, Any], is_embedding: bool) -> None:
    """Refuses a config.json under which the same tensors would compute something else. A folder need not have one."""
    if not (folder / "config.json").exists():
        return
    config = Config(Config.read(folder, overrides).values)
    theirs: Any = read_encoder(config) if is_encoder(config) else read_architecture(config, is_embedding)
    if type(theirs) is not type(architecture):
        raise ModelError(f"{folder} holds another model: its model_type is {config.get('model_type')!r}")
    for key, ours in vars(architecture).items():
        if key not in _MAY_DIFFER and (value := getattr(theirs, key)) != ours:
            if key == "windows" and len(value) != len(ours):
                key, value, ours = "num_hidden_layers", len(value), len(ours)
            raise ModelError(f"{folder} holds another model: its config gives {key} = {value}, not {ours}")


def stage_files(folder: Path, layout: Layout, fp8: frozenset[str], begin: Callable[[list[Spec]], Staging]) -> Staged:
    """`fp8` names the tensors that the node quantised, or found quantised, at its start."""
    with ExitStack() as stack:
        files = [stack.enter_context(path.open("rb")) for path in weight_files(folder)]
        versions = [_version(file) for file in files]
        headers = [_read_header(file) for file in files]
        staging = begin([spec for specs in headers for spec in specs])
        _check_whole(folder, staging.matched, layout, fp8)
        for file, specs in zip(files, headers, strict=True):
            for spec in specs:
                if not staging.wants(spec):
                    file.seek(spec.size_bytes, os.SEEK_CUR)
                    continue
                data = staging.buffer(spec)
                if file.readinto(data.numpy().data) < spec.size_bytes:
                    raise ModelError(f"{file.name} is truncated: it ends in tensor {spec.name!r}")
                staging.add(spec, data)
        for file, version in zip(files, versions, strict=True):
            if _version(file) != version:
                raise ModelError(f"{file.name} was written to while it was read")
    return staging.finish()


def _version(file: BufferedReader) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


def _read_header(file: BufferedReader) -> list[Spec]:
    length, (size_bytes, _) = header_length(file.read(LENGTH_BYTES), file.name), _version(file)
    if size_bytes < LENGTH_BYTES + length:
        raise ModelError(f"{file.name} is truncated or is not a safetensors file: it ends in its header")
    specs = read_header(file.read(length), file.name)
    if size_bytes != (stated_bytes := file.tell() + sum(spec.size_bytes for spec in specs)):
        fault = "truncated" if size_bytes < stated_bytes else "damaged"
        raise ModelError(f"{file.name} is {fault}: it has {size_bytes} bytes, and its header says {stated_bytes}")
    return specs


def _check_whole(folder: Path, matched: Mapping[str, Spec], layout: Layout, fp8: frozenset[str]) -> None:
    given = {layout.tied.get(name, name) for name in matched}
    if missing := layout.places.keys() - layout.scaled.keys() - given:
        raise ModelError(f"the weights in {folder} lack {listed(missing)}")
    quantised = {name for name, spec in matched.items() if spec.dtype == FP8}
    if quantised and (spared := fp8 - quantised):
        raise ModelError(f"the FP8 weights in {folder} leave {listed(spared)} unquantised, unlike the nodes'")

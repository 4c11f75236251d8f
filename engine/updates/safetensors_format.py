"""The safetensors format: 8 bytes of length, a JSON header, then the tensors back to back.

The library wants a whole file in memory or maps it, and a mapped file that is truncated kills its reader.
"""

import json
from collections.abc import Iterable
from typing import Any

import torch

from baton.engine.updates.layout import Spec, read_spec
from baton.models.config import ModelError

LENGTH_BYTES = 8
MAX_HEADER_BYTES = 2**24
DTYPES = {
    "F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2",
    "I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8", "U8": "uint8", "BOOL": "bool",
}  # fmt: skip


def header_length(start: bytes, source: str) -> int:
    length = int.from_bytes(start, "little")
    if length > MAX_HEADER_BYTES:
        raise ModelError(f"{source} is not a safetensors file, or its header is over {MAX_HEADER_BYTES >> 20} MiB")
    return length


def read_header(text: bytes, source: str) -> list[Spec]:
    """The tensors in the order of their bytes."""
    try:
        entries = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{source} is not a safetensors file: its header is not JSON") from error
    if not isinstance(entries, dict):
        raise ModelError(f"{source} is not a safetensors file: its header is not a JSON object")
    entries.pop("__metadata__", None)
    placed = sorted((_entry(name, entry, source) for name, entry in entries.items()), key=lambda pair: pair[0])
    end = 0
    for offsets, spec in placed:
        if offsets != [end, end + spec.size_bytes]:
            raise ModelError(f"{source} is damaged: the offsets of tensor {spec.name!r} do not match its shape")
        end += spec.size_bytes
    return [spec for _, spec in placed]


def write_header(specs: Iterable[Spec]) -> bytes:
    """With its length in front."""
    codes = {getattr(torch, dtype): code for code, dtype in DTYPES.items()}
    entries, end = {}, 0
    for spec in specs:
        offsets = [end, end := end + spec.size_bytes]
        entries[spec.name] = {"dtype": codes[spec.dtype], "shape": spec.shape, "data_offsets": offsets}
    text = json.dumps(entries).encode()
    return len(text).to_bytes(LENGTH_BYTES, "little") + text


def _entry(name: str, entry: Any, source: str) -> tuple[list[int], Spec]:
    match entry:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [_, _] as offsets} if all(
            type(number) is int and 0 <= number < 2**63 for number in (*shape, *offsets)
        ):
            return offsets, read_spec(name, DTYPES.get(code, code), shape)
    raise ModelError(f"{source} is damaged: tensor {name[:80]!r} has no valid dtype, shape and data_offsets")

"""Transformers 5 keeps a layer's experts in two stacked tensors. Checkpoints, and Baton, name each expert's own."""

from typing import Any

from torch import Tensor

from baton.models.config import ModelError

MAX_EXPERTS = 1024
# What each expert has in a stack, one above the other.
_PARTS = {
    "gate_up_proj": ("gate_proj.weight", "up_proj.weight"),
    "down_proj": ("down_proj.weight",),
    "gate_up_proj_scale_inv": ("gate_proj.weight_scale_inv", "up_proj.weight_scale_inv"),
    "down_proj_scale_inv": ("down_proj.weight_scale_inv",),
}


def unstacked(name: str, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    """The tensors whose bytes, in this order and of equal size, make up this one. Any but a stack is just itself."""
    prefix, _, kind = name.rpartition(".")
    if not prefix.endswith(".experts") or kind not in _PARTS:
        return {name: shape}
    parts = _PARTS[kind]
    if len(shape) != 3 or not 0 < shape[0] <= MAX_EXPERTS or shape[1] % len(parts):
        raise ModelError(f"tensor {name!r} has shape {list(shape)}, but a stack is [experts, outputs, inputs]")
    experts, rows, inputs = shape
    names = (f"{prefix}.{expert}.{part}" for expert in range(experts) for part in parts)
    return dict.fromkeys(names, (rows // len(parts), inputs))


class _Matrix:
    """One of a stack's, with the methods of a safetensors slice."""

    def __init__(self, stack: Any, index: int, shape: tuple[int, ...]) -> None:
        self._stack = stack
        self._shape = shape
        self._expert, self._first_row = divmod(index * shape[0], max(stack.get_shape()[1], 1))

    def get_dtype(self) -> str:
        return self._stack.get_dtype()

    def get_shape(self) -> list[int]:
        return list(self._shape)

    def __getitem__(self, index: tuple[slice, ...]) -> Tensor:
        start, stop, _ = index[0].indices(self._shape[0])
        return self._stack[self._expert, self._first_row + start : self._first_row + stop, *index[1:]]


class UnstackedFile:
    """An open safetensors file, which seems to hold each expert's own tensors in place of any stack."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self._names: list[str] = []
        self._matrices: dict[str, _Matrix] = {}
        for name in file.keys():  # noqa: SIM118
            stored = file.get_slice(name)
            parts = unstacked(name, tuple(stored.get_shape()))
            self._names += parts
            if name not in parts:
                self._matrices |= {part: _Matrix(stored, index, parts[part]) for index, part in enumerate(parts)}

    def keys(self) -> list[str]:
        return self._names

    def get_slice(self, name: str) -> Any:
        return self._matrices.get(name) or self._file.get_slice(name)

    def get_tensor(self, name: str) -> Tensor:
        return self._matrices[name][slice(None),] if name in self._matrices else self._file.get_tensor(name)

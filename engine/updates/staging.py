"""An update that is being checked, or that waits to be applied. The model is not touched here."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from baton.cluster.machine import free_host_bytes
from baton.engine.memory import gibibytes
from baton.engine.updates.layout import Layout, Spec
from baton.engine.updates.marks import RowSums, digest, mark
from baton.kernels.fp8 import FP8, quantise
from baton.models.config import ModelError
from baton.models.places import scale_of

# Numbers that are converted or summed at once: few enough for a CPU's cache, and for a full GPU's spare memory.
PIECE_NUMBERS = {"cpu": 2**18, "cuda": 2**24}
SPARE_HOST_BYTES = 2**28


class Workbench:
    """Works on tensors a few rows at a time, on the model's device, beside its steps."""

    def __init__(self, layout: Layout, dtype: torch.dtype, device: torch.device) -> None:
        self.layout = layout
        self.device = device
        self._dtype = dtype
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    @contextmanager
    def aside(self) -> Iterator[None]:
        """What runs inside neither waits for a step nor holds one up, and is done at the end."""
        try:
            with torch.cuda.stream(self._stream):
                yield
        except torch.OutOfMemoryError as error:
            raise ModelError(f"{self.device} has too little free memory to check the tensors") from error
        finally:
            if self._stream:
                self._stream.synchronize()

    def cuts(self, shape: tuple[int, ...]) -> Iterator[tuple[int, int]]:
        rows = max(1, PIECE_NUMBERS[self.device.type] // math.prod(shape[1:]))
        return ((start, min(start + rows, shape[0])) for start in range(0, shape[0], rows))

    def served(self, name: str, tensor: Tensor) -> Iterator[tuple[str, int, Tensor]]:
        """Pieces of what a start would make of `tensor`, each with its place's name and its first row."""
        place = self.layout.places[name]
        for start, stop in self.cuts(tensor.shape):
            rows = tensor[start:stop].to(self.device)
            if place.dtype == FP8 != rows.dtype:
                values, scales = quantise(rows.to(self._dtype))
                yield name, start, values
                yield scale_of(name), start, scales
            else:
                yield name, start, rows.to(place.dtype)


@dataclass
class Staged:
    """Tensors by the names of their places: in host memory as they will be served, or on the GPU as they were sent."""

    # Of the whole model, once these are applied.
    digest: str
    # Whether they replace every tensor, so that the digest does not depend on what the model holds now.
    whole: bool
    tensors: dict[str, Tensor]
    marks: dict[str, bytes]
    # Held while the tensors are read.
    lock: AbstractContextManager[object]
    lent: ExitStack = field(default_factory=ExitStack)

    def close(self) -> None:
        """Frees the tensors, or gives them back to the trainer."""
        with self.lock:
            self.tensors = {}
        self.lent.close()


class Staging:
    """Takes the tensors of `specs` one by one. With `on_device` they are kept where they are."""

    def __init__(
        self,
        bench: Workbench,
        other_marks: Callable[[Iterable[str]], Mapping[str, bytes]],
        lock: AbstractContextManager[object],
        specs: Iterable[Spec],
        on_device: bool = False,
    ) -> None:
        self._bench = bench
        self._layout = bench.layout
        self._other_marks = other_marks
        self._lock = lock
        self._on_device = on_device
        self._row_sums = RowSums()
        specs = list(specs)
        self.matched = self._layout.match(part for spec in specs for part in spec.parts())
        self._own_names = {spec.name: name for name, spec in self.matched.items()}
        self._tensors: dict[str, Tensor] = {}
        self._marks: dict[str, bytes] = {}
        names = {self._layout.tied.get(name, name) for name in self.matched}
        self._needed_bytes = 0 if on_device else sum(self._layout.places[name].size_bytes for name in names)
        # On a CPU, a matrix that was packed into half the bytes may need them all afterwards.
        self._growth_bytes = self._needed_bytes // 2 if bench.device.type == "cpu" else 0
        self._check_room(max(spec.size_bytes for spec in specs if self.wants(spec)))

    def wants(self, spec: Spec) -> bool:
        return spec.parts()[0].name in self._own_names

    def buffer(self, spec: Spec) -> Tensor:
        """Bytes to receive a tensor into. Other nodes may be filling this host too, so its room is checked again."""
        self._check_room(spec.size_bytes)
        return _host_tensor((spec.size_bytes,), torch.uint8)

    def add(self, spec: Spec, data: Tensor) -> None:
        """Takes over a tensor's bytes."""
        parts = spec.parts()
        for part, own_data in zip(parts, data.view(len(parts), -1), strict=True):
            self._add(part, own_data)

    def _add(self, spec: Spec, data: Tensor) -> None:
        own_name = self._own_names[spec.name]
        name = self._layout.tied.get(own_name, own_name)
        tensor = data.view(spec.dtype).view(spec.shape)
        if name in self._layout.scaled:
            tensor = tensor.reshape(-1, 1).expand(self._layout.places[name].shape).contiguous()
        with self._bench.aside():
            tensors, marks = self._convert(spec, name, tensor)
        if name not in self._marks:
            self._needed_bytes -= 0 if self._on_device else self._layout.places[name].size_bytes
        elif self._marks[name] != marks[name]:
            twins = [other for other, original in self._layout.tied.items() if original == name]
            raise ModelError(f"tensors {twins[0]!r} and {name!r} differ, but the model ties them")
        self._tensors |= tensors
        self._marks |= marks

    def finish(self) -> Staged:
        kept = self._other_marks(self._layout.places.keys() - self._marks.keys())
        return Staged(digest({**kept, **self._marks}), not kept, self._tensors, self._marks, self._lock)

    def _convert(self, spec: Spec, name: str, tensor: Tensor) -> tuple[dict[str, Tensor], dict[str, bytes]]:
        as_it_is = self._on_device or tensor.dtype == self._layout.places[name].dtype
        tensors = {name: tensor} if as_it_is else {}
        sums: dict[str, list[Tensor]] = {}
        extremes: list[Tensor] = []
        for part, start, rows in self._bench.served(name, tensor):
            sums.setdefault(part, []).append(self._row_sums(rows))
            extremes += torch.aminmax(rows.bfloat16() if rows.dtype == FP8 else rows)
            if not as_it_is:
                if part not in tensors:
                    tensors[part] = _host_tensor(self._layout.places[part].shape, rows.dtype)
                tensors[part][start : start + len(rows)] = rows
        if not torch.stack(extremes).isfinite().all():
            raise ModelError(f"tensor {spec.name!r} holds NaN, infinity, or a value too large for the model's dtype")
        return tensors, {part: mark(pieces) for part, pieces in sums.items()}

    def _check_room(self, buffer_bytes: int) -> None:
        """A host would grant the memory and then kill the node as it filled."""
        needed_bytes = self._needed_bytes + self._growth_bytes + buffer_bytes + SPARE_HOST_BYTES
        if not self._on_device and needed_bytes > (free_bytes := free_host_bytes()):
            raise ModelError(
                f"staging the update needs {gibibytes(needed_bytes)} more of host memory, and "
                f"{gibibytes(free_bytes)} is free; send fewer tensors at a time"
            )


def _host_tensor(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    try:
        return torch.empty(shape, dtype=dtype)
    except RuntimeError as error:  # as torch's CPU allocator says it
        raise ModelError("the node ran out of host memory while staging the update") from error

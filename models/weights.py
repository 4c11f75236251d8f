"""Weights, from safetensors files or from a seed, each written once into its place on the device."""

import hashlib
import math
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open

from baton.kernels.fp8 import FP8, Quantised, quantise
from baton.models.config import ModelError, read_json_object
from baton.models.places import Place, Rows, scale_of

Shapes = Mapping[str, tuple[int, ...]]
# From a tensor's name in a file to the model's name for it, or to None if the model has no use for it.
Rename = Callable[[str], str | None]

_FILE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FLOAT_TYPES = ("F64", "F32", "F16", "BF16")


class Source(Protocol):
    def fill(self, name: str, target: torch.Tensor) -> None:
        """Writes the tensor `name` into `target`."""

    def stored_fp8(self, name: str) -> Quantised | None:
        """The tensor with a scale for each row, if it is stored in FP8."""


class Checkpoint:
    """The safetensors files of a model folder. Opening it reads their headers alone."""

    def __init__(self, folder: Path, rename: Rename = str) -> None:
        self.folder = folder
        self._files: dict[str, Any] = {}
        self._stored_names: dict[str, str] = {}
        for path in weight_files(folder):
            try:
                file = safe_open(path, framework="pt")
            except FileNotFoundError as error:
                raise ModelError(f"{path} is missing, though {_INDEX} lists it") from error
            except (OSError, SafetensorError) as error:
                raise ModelError(f"{path} is truncated or is not a safetensors file: {error}") from error
            # Old checkpoints hold the rotary frequencies, which follow from the config.
            stored = [name for name in file.keys() if not name.endswith("rotary_emb.inv_freq")]  # noqa: SIM118
            names = {ours: name for name in stored if (ours := rename(name))}
            if repeated := names.keys() & self._files.keys():
                raise ModelError(f"{path} repeats {listed(repeated)} of another file")
            self._stored_names |= names
            self._files |= dict.fromkeys(names, file)
        self.fp8 = frozenset(name for name in filter(is_projection, self._files) if self._dtype(name) == "F8_E4M3")

    def check(self, shapes: Shapes) -> None:
        """Refuses a checkpoint that does not hold exactly these tensors."""
        scales = {scale_of(name): name for name in self.fp8 & shapes.keys()}
        if missing := (shapes.keys() | scales.keys()) - self._files.keys():
            raise ModelError(f"the weights in {self.folder} lack {listed(missing)}")
        # Inputs always get a scale for each token, which replaces a calibrated one for all of them.
        input_scales = {name.removesuffix("weight") + "input_scale" for name in self.fp8}
        if unexpected := self._files.keys() - shapes.keys() - scales.keys() - input_scales:
            raise ModelError(f"the weights in {self.folder} hold {listed(unexpected)}, unexpected for this config")
        for name, shape in shapes.items():
            if name not in self.fp8 and self._dtype(name) not in _FLOAT_TYPES:
                raise ModelError(f"tensor {name!r} is {self._dtype(name)}; only F8_E4M3 projections may be quantised")
            if self._shape(name) != list(shape):
                raise ModelError(f"tensor {name!r} has shape {self._shape(name)}, but the config needs {list(shape)}")
        for scale, name in scales.items():
            rows = shapes[name][0]
            if self._dtype(scale) not in _FLOAT_TYPES or self._shape(scale) not in ([], [1], [1, 1], [rows], [rows, 1]):
                raise ModelError(f"tensor {scale!r} must hold one float, or one for each of {rows} rows")

    def differs(self, name: str, original: str) -> bool:
        """Whether `name`, which the config ties to `original`, has values of its own. A mere copy is forgotten."""
        if name not in self._files or original not in self._files:
            return False
        if not torch.equal(self._read(name), self._read(original)):
            return True
        del self._files[name]
        return False

    def fill(self, name: str, target: torch.Tensor) -> None:
        target.copy_(self._read(name))

    def stored_fp8(self, name: str) -> Quantised | None:
        if name not in self.fp8:
            return None
        return Quantised(self._read(name), self._read(scale_of(name)).view(-1, 1))

    def _dtype(self, name: str) -> str:
        return self._files[name].get_slice(self._stored_names[name]).get_dtype()

    def _shape(self, name: str) -> list[int]:
        return self._files[name].get_slice(self._stored_names[name]).get_shape()

    def _read(self, name: str) -> torch.Tensor:
        return self._files[name].get_tensor(self._stored_names[name])


class RandomWeights:
    """Seeded by each tensor's name, so nodes on the same kind of device make equal weights."""

    def fill(self, name: str, target: torch.Tensor) -> None:
        generator = torch.Generator(target.device).manual_seed(zlib.crc32(name.encode()))
        if target.ndim == 1:
            target.normal_(0.0 if name.endswith("bias") else 1.0, 0.02, generator=generator)
            return
        # Attention averages over positions. At full strength, a deep stack of it would give every row one token.
        gain = 0.25 if "o_proj" in name else 1.0
        target.normal_(0.0, gain / math.sqrt(target.shape[1]), generator=generator)

    def stored_fp8(self, name: str) -> None:
        return None


class Weights:
    """Hands a model its tensors, keeping their places and a digest of them, and reporting progress.

    `fp8` names the quantised ones. `tied` has the names that are not loaded, each with the one that stands in for it.
    """

    def __init__(
        self,
        source: Source,
        shapes: Shapes,
        dtype: torch.dtype,
        device: torch.device,
        progress: Callable[[str], None],
        fp8: frozenset[str] = frozenset(),
        tied: Mapping[str, str] | None = None,
    ) -> None:
        self.device = device
        self.dtype = dtype
        self.fp8 = fp8
        self.tied = dict(tied or {})
        self.places: dict[str, Place] = {}
        fp8_itemsize = FP8.itemsize if device.type == "cuda" else torch.float32.itemsize  # a CPU widens them
        self._bytes = {
            name: math.prod(shape) * (fp8_itemsize if name in fp8 else dtype.itemsize) for name, shape in shapes.items()
        }
        self.size_bytes = sum(self._bytes.values())
        # What products need not read, since their layers have packed the weights into fewer bytes.
        self.spared_bytes = 0
        self._source = source
        self._shapes = shapes
        self._progress = progress
        self._hash = hashlib.sha256()
        self._loaded_bytes = 0

    def __contains__(self, name: str) -> bool:
        return name in self._shapes

    def load(self, *names: str) -> torch.Tensor:
        """The named tensors, joined along their first dimension."""
        rows = [self._shapes[name][0] for name in names]
        joined = torch.empty(sum(rows), *self._shapes[names[0]][1:], dtype=self.dtype, device=self.device)
        for name, part in zip(names, joined.split(rows), strict=True):
            self._source.fill(name, part)
        self._place(names, rows, joined)
        self._record(names, joined)
        return joined

    def load_fp8(self, *names: str) -> Quantised:
        """The same in FP8: as they are stored, or else quantised now."""
        rows, width = [self._shapes[name][0] for name in names], self._shapes[names[0]][1]
        values = torch.empty(sum(rows), width, dtype=FP8, device=self.device)
        scales = torch.empty(sum(rows), 1, dtype=torch.float32, device=self.device)
        for name, own_values, own_scales in zip(names, values.split(rows), scales.split(rows), strict=True):
            part = self._source.stored_fp8(name)
            if part is None:
                wide = torch.empty_like(own_values, dtype=self.dtype)
                self._source.fill(name, wide)
                part = quantise(wide)
            own_values.copy_(part.values)
            own_scales.copy_(part.scales)
        self._place(names, rows, values)
        self._place(map(scale_of, names), rows, scales)
        self._record(names, values, scales)
        return Quantised(values, scales)

    def moved(self, loaded: torch.Tensor, home: Rows) -> None:
        """A layer keeps `home` in place of a tensor that it was handed. A tied tensor is still in use elsewhere."""
        for name, place in self.places.items():
            if place.homes[0] is loaded and home is not loaded:
                place.homes = [*place.homes, home] if name in self.tied.values() else [home]

    def _place(self, names: Iterable[str], rows: list[int], joined: torch.Tensor) -> None:
        for name, count, first_row in zip(names, rows, accumulate(rows, initial=0), strict=False):
            self.places[name] = Place((count, *joined.shape[1:]), joined.dtype, [joined], first_row)

    def _record(self, names: tuple[str, ...], *tensors: torch.Tensor) -> None:
        for tensor in tensors:
            self._hash.update(_row_sums(tensor))
        before = self._loaded_bytes * 10 // self.size_bytes
        self._loaded_bytes += sum(self._bytes[name] for name in names)
        if (tenths := self._loaded_bytes * 10 // self.size_bytes) > before:
            self._progress(f"loading weights: {tenths * 10}%")

    def digest(self) -> str:
        return self._hash.hexdigest()[:32]


def open_weights(
    folder: Path | None,
    shapes: Shapes,
    tied: Mapping[str, str],
    dtype: torch.dtype,
    device: torch.device,
    progress: Callable[[str], None],
    fp8: bool = False,
    rename: Rename = str,
) -> Weights:
    """The checked weights in `folder`, or random ones if there is none.

    `fp8` quantises every projection. A checkpoint in FP8 is served so anyway, and the layers that it spared stay wide.
    """
    projections = frozenset(filter(is_projection, shapes) if fp8 else ())
    if folder is None:
        return Weights(RandomWeights(), shapes, dtype, device, progress, projections, tied)
    checkpoint = Checkpoint(folder, rename)
    # Like Transformers, trust a tensor that was trained apart over a config that calls it tied.
    untied = {name: shapes[original] for name, original in tied.items() if checkpoint.differs(name, original)}
    shapes = {**shapes, **untied}
    checkpoint.check(shapes)
    tied = {name: original for name, original in tied.items() if name not in untied}
    return Weights(checkpoint, shapes, dtype, device, progress, checkpoint.fp8 or projections, tied)


def is_projection(name: str) -> bool:
    return name.endswith("_proj.weight")


def _row_sums(tensor: torch.Tensor) -> bytes:
    """Each row's bits, summed as wrapping integers: exact on any device, and it sees a fine-tune of a single row."""
    bits = tensor.view(len(tensor), -1).view({4: torch.int32, 2: torch.int16, 1: torch.int8}[tensor.itemsize])
    return bits.sum(dim=1, dtype=bits.dtype).cpu().numpy().tobytes()


def weight_files(folder: Path) -> list[Path]:
    """The files that Transformers would read. Others, such as Mistral's consolidated copy, are left alone."""
    if (folder / _FILE).is_file():
        return [folder / _FILE]
    if not (folder / _INDEX).is_file():
        raise ModelError(f"{folder} has neither {_FILE} nor {_INDEX}; only safetensors weights are supported")
    files = read_json_object(folder / _INDEX).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(f, str) and f == Path(f).name for f in files.values()):
        raise ModelError(f"weight_map in {folder / _INDEX} must map tensor names to files in that folder")
    return [folder / name for name in sorted(set(files.values()))]


def listed(names: Collection[str]) -> str:
    return f"tensor {min(names)!r}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")

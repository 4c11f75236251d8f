"""Where weights come from: a model folder's safetensors files, or a seed."""

import math
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from baton.kernels.fp8 import FP8, Quantised
from baton.kernels.narrow import Narrow
from baton.models import integers
from baton.models.config import ModelError, read_json_object
from baton.models.cuts import Cut
from baton.models.places import scale_of
from baton.models.quantisation import LEAST_BLOCK
from baton.models.shard import WHOLE, Shard
from baton.models.stacked import UnstackedFile
from baton.models.weights import FP8_BLOCKS, Rename, Shapes, Weights, is_projection, listed

_FILE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FLOAT_TYPES = ("F64", "F32", "F16", "BF16")
# The last holds only an exponent.
_BLOCK_SCALE_TYPES = (*_FLOAT_TYPES, "F8_E8M0")
# A calibrated scale for all of a layer's inputs. Here they get one for each token, or stay wide.
_INPUT_SCALES = ("input_scale", "activation_scale")


class Checkpoint:
    """The safetensors files of a model folder. Opening it reads their headers alone."""

    def __init__(self, folder: Path, rename: Rename = str) -> None:
        self.folder = folder
        self._files: dict[str, Any] = {}
        self._stored_names: dict[str, str] = {}
        for path in weight_files(folder):
            try:
                file = UnstackedFile(safe_open(path, framework="pt"))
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
        in_fp8 = frozenset(name for name in filter(is_projection, self._files) if self._dtype(name) == "F8_E4M3")
        self.blocks = frozenset(name for name in in_fp8 if _block_scales(name) in self._files)
        self.fp8 = in_fp8 - self.blocks

    def check(self, shapes: Shapes) -> None:
        """Refuses a checkpoint that does not hold exactly these tensors."""
        scales = {scale_of(name): name for name in self.fp8 & shapes.keys()}
        block_scales = {_block_scales(name): name for name in self.blocks & shapes.keys()}
        if self.fp8 and self.blocks:
            raise ModelError(f"the weights in {self.folder} lack {listed(set(map(_block_scales, self.fp8)))}")
        if missing := (shapes.keys() | scales.keys()) - self._files.keys():
            raise ModelError(f"the weights in {self.folder} lack {listed(missing)}")
        input_scales = {name.removesuffix("weight") + kind for name in self.fp8 | self.blocks for kind in _INPUT_SCALES}
        if unexpected := self._files.keys() - shapes.keys() - scales.keys() - block_scales.keys() - input_scales:
            raise ModelError(f"the weights in {self.folder} hold {listed(unexpected)}, unexpected for this config")
        for name, shape in shapes.items():
            if name not in self.fp8 and name not in self.blocks and self._dtype(name) not in _FLOAT_TYPES:
                raise ModelError(f"tensor {name!r} is {self._dtype(name)}; only F8_E4M3 projections may be quantised")
            if self._shape(name) != list(shape):
                raise ModelError(f"tensor {name!r} has shape {self._shape(name)}, but the config needs {list(shape)}")
        for scale, name in scales.items():
            rows = shapes[name][0]
            if self._dtype(scale) not in _FLOAT_TYPES or self._shape(scale) not in ([], [1], [1, 1], [rows], [rows, 1]):
                raise ModelError(f"tensor {scale!r} must hold one float, or one for each of {rows} rows")
        for name in block_scales.values():
            self._block_shape(name)

    def differs(self, name: str, original: str, compare: bool) -> bool:
        """Whether `name`, which the config ties to `original`, has values of its own. A mere copy is forgotten."""
        if name not in self._files or original not in self._files:
            return False
        if compare and not torch.equal(self._read(name), self._read(original)):
            return True
        del self._files[name]
        return False

    def fill(self, name: str, target: torch.Tensor, cut: Cut) -> None:
        blocks = self.stored_blocks(name, cut.rows)
        target.copy_(cut.columns_of(blocks[:]) if blocks else self._read_cut(name, cut))

    def stored_fp8(self, name: str, cut: Cut) -> Quantised | None:
        if name not in self.fp8:
            return None
        scales = self._read(scale_of(name)).view(-1, 1).expand(cut.whole[0], 1)
        return Quantised(self._read_cut(name, cut), cut.whole_rows().of(scales))

    def stored_blocks(self, name: str, rows: range) -> Narrow | None:
        if name not in self.blocks:
            return None
        height, width = self._block_shape(name)
        scales = torch.atleast_2d(self._read(_block_scales(name)).float())[torch.tensor(rows) // height]
        return Narrow(self._read_cut(name, Cut(tuple(self._shape(name)), rows)), scales, width)

    def _block_shape(self, name: str) -> list[int]:
        """Only one power of two cuts a side into as many blocks as it has scales. A lone number makes one block."""
        scale, sizes = _block_scales(name), self._shape(name)
        counts = [1, 1] if self._shape(scale) in ([], [1]) else self._shape(scale)
        if self._dtype(scale) in _BLOCK_SCALE_TYPES and len(counts) == 2 and all(counts):
            sides = [1 << (-(-size // count) - 1).bit_length() for size, count in zip(sizes, counts, strict=True)]
            blocks = [-(-size // side) for size, side in zip(sizes, sides, strict=True)]
            if blocks == counts and sides[1] >= LEAST_BLOCK:
                return sides
        raise ModelError(f"tensor {scale!r} of shape {counts} does not hold a float for each block of {sizes}")

    def _dtype(self, name: str) -> str:
        return self._files[name].get_slice(self._stored_names[name]).get_dtype()

    def _shape(self, name: str) -> list[int]:
        return self._files[name].get_slice(self._stored_names[name]).get_shape()

    def _read(self, name: str) -> torch.Tensor:
        return self._files[name].get_tensor(self._stored_names[name])

    def _read_cut(self, name: str, cut: Cut) -> torch.Tensor:
        return cut.of(self._files[name].get_slice(self._stored_names[name]))


class RandomWeights:
    """Seeded by each tensor's name, so nodes on the same kind of device make equal weights."""

    def fill(self, name: str, target: torch.Tensor, cut: Cut | None = None) -> None:
        if cut and cut.shape != cut.whole:  # a generator cannot skip ahead
            self.fill(name, whole := target.new_empty(cut.whole))
            target.copy_(cut.of(whole))
            return
        generator = torch.Generator(target.device).manual_seed(zlib.crc32(name.encode()))
        if target.ndim == 1:
            target.normal_(0.0 if name.endswith("bias") else 1.0, 0.02, generator=generator)
            return
        # Attention averages over positions. At full strength, a deep stack of it would give every row one token.
        gain = 0.25 if "o_proj" in name else 1.0
        target.normal_(0.0, gain / math.sqrt(target.shape[1]), generator=generator)

    def stored_fp8(self, name: str, cut: Cut) -> None:
        return None

    def stored_blocks(self, name: str, rows: range) -> Narrow | None:
        return None


class RandomBlocks(RandomWeights):
    """The same numbers in FP8, with a scale for every `group` inputs."""

    def __init__(self, shapes: Shapes, group: int, device: torch.device) -> None:
        self._shapes, self._group, self._device = shapes, group, device

    def stored_blocks(self, name: str, rows: range) -> Narrow:
        self.fill(name, whole := torch.empty(self._shapes[name], device=self._device))
        scale, inputs = whole.abs().max() / torch.finfo(FP8).max, whole.shape[1]
        values = (whole[rows.start : rows.stop] / scale).to(FP8)
        return Narrow(values, scale.repeat(len(rows), -(-inputs // self._group)), self._group)


def _block_scales(name: str) -> str:
    """Despite their name, they multiply."""
    return f"{name}_scale_inv"


def open_weights(
    folder: Path | None,
    shapes: Shapes,
    tied: Mapping[str, str],
    dtype: torch.dtype,
    device: torch.device,
    progress: Callable[[str], None],
    fp8: bool = False,
    rename: Rename = str,
    shard: Shard = WHOLE,
    cuts: Mapping[str, Cut] | None = None,
    integer_format: str = "",
    block_inputs: int = 0,
) -> Weights:
    """The checked weights in `folder`, or random ones if there is none. Without `cuts`, every tensor is held whole.

    `fp8` quantises every projection. A checkpoint in FP8 is served so anyway, and the layers that it spared stay wide.
    An `integer_format` rounds every projection. Random weights are in FP8 blocks if `block_inputs` gives their width.
    """
    if integer_format:
        if fp8:
            raise ModelError(f"cannot use --quantization {integer_format}: the checkpoint is in FP8 already")
        integers.require_torchao(integer_format)
    narrow = frozenset(filter(is_projection, shapes) if integer_format else ()), integer_format
    projections = frozenset(filter(is_projection, shapes) if fp8 else ())
    held = {name: Cut.all_of(shape) for name, shape in shapes.items()} if cuts is None else dict(cuts)
    if folder is None and block_inputs:
        source = RandomBlocks(shapes, block_inputs, device)
        return Weights(source, held, dtype, device, progress, frozenset(), tied, shard, projections, FP8_BLOCKS)
    if folder is None:
        return Weights(RandomWeights(), held, dtype, device, progress, projections, tied, shard, *narrow)
    checkpoint = Checkpoint(folder, rename)
    # Like Transformers, trust a tensor that was trained apart over a config that calls it tied.
    untied = {name: original for name, original in tied.items() if checkpoint.differs(name, original, shard.leads)}
    checkpoint.check({**shapes, **{name: shapes[original] for name, original in untied.items()}})
    for name, original in untied.items():
        held[name] = held[original] if shard.embeds else held.pop(original)
    tied = {name: original for name, original in tied.items() if name not in untied}
    if integer_format and (checkpoint.fp8 or checkpoint.blocks):
        raise ModelError(f"cannot use --quantization {integer_format}: the checkpoint is in FP8 already")
    if checkpoint.blocks:
        projections, narrow = frozenset(), (checkpoint.blocks, FP8_BLOCKS)
    return Weights(checkpoint, held, dtype, device, progress, checkpoint.fp8 or projections, tied, shard, *narrow)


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

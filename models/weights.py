"""A rank's weights, each written once into its place on the device."""

import math
from collections.abc import Callable, Collection, Mapping
from itertools import accumulate
from typing import Protocol

import torch

from baton.kernels.fp8 import FP8, Quantised, quantise
from baton.kernels.narrow import INT4_GROUP, Narrow
from baton.models.config import ModelError
from baton.models.cuts import Cut
from baton.models.integers import round_to_integers
from baton.models.places import Place, Rows, scale_of
from baton.models.row_sums import RowSums, whole_digest
from baton.models.shard import WHOLE, Shard

Shapes = Mapping[str, tuple[int, ...]]
# From a tensor's name in a file to the model's name for it, or to None if the model has no use for it.
Rename = Callable[[str], str | None]

FP8_BLOCKS = "fp8 blocks"
# With the scales, at their usual sizes.
NARROW_BYTES = {"int8": 1, "int4": 0.5 + 5 / INT4_GROUP, FP8_BLOCKS: 1 + 4 / 128}


class Source(Protocol):
    def fill(self, name: str, target: torch.Tensor, cut: Cut) -> None:
        """Writes that part of the tensor `name` into `target`."""

    def stored_fp8(self, name: str, cut: Cut) -> Quantised | None:
        """That part with a scale for each row, if the tensor is stored in FP8."""

    def stored_blocks(self, name: str, rows: range) -> Narrow | None:
        """Those rows, if the tensor is stored in FP8 with a scale for each block."""


class Weights:
    """Hands a model this rank's part of its tensors, keeping their places and a digest, and reporting progress.

    `fp8` names those whose products are in FP8, and `narrow` those that are only kept in `narrow_format`.
    `tied` has the names that are not loaded, each with the one that stands in for it.
    """

    def __init__(
        self,
        source: Source,
        cuts: Mapping[str, Cut],
        dtype: torch.dtype,
        device: torch.device,
        progress: Callable[[str], None],
        fp8: frozenset[str] = frozenset(),
        tied: Mapping[str, str] | None = None,
        shard: Shard = WHOLE,
        narrow: frozenset[str] = frozenset(),
        narrow_format: str = "",
    ) -> None:
        self.cuts = cuts
        self.device = device
        self.dtype = dtype
        self.fp8 = fp8
        self.narrow = narrow
        self.narrow_format = narrow_format
        self.tied = dict(tied or {})
        self.shard = shard
        self.places: dict[str, Place] = {}
        fp8_itemsize = FP8.itemsize if device.type == "cuda" else torch.float32.itemsize  # a CPU widens them
        self._bytes = {
            name: math.prod(cut.shape) * (fp8_itemsize if name in fp8 else dtype.itemsize) for name, cut in cuts.items()
        }
        self._bytes |= {
            name: int(math.prod(cuts[name].shape) * NARROW_BYTES[narrow_format]) for name in narrow & cuts.keys()
        }
        self.size_bytes = sum(self._bytes.values())
        # What products need not read, since their layers have packed the weights into fewer bytes.
        self.spared_bytes = 0
        self._source = source
        self._progress = progress
        self._row_sums = RowSums()
        self._loaded_bytes = 0

    def __contains__(self, name: str) -> bool:
        return name in self.cuts

    def shape(self, name: str) -> tuple[int, ...]:
        return self.cuts[name].shape

    def counted_bytes(self, prefix: str) -> int:
        """What `size_bytes` holds of the tensors whose names start so."""
        return sum(size_bytes for name, size_bytes in self._bytes.items() if name.startswith(prefix))

    def load(self, *names: str, dtype: torch.dtype | None = None) -> torch.Tensor:
        """The named tensors, joined along their first dimension."""
        cuts = {name: self.cuts[name] for name in names}
        joined, parts = self._empty(cuts, dtype or self.dtype)
        for (name, cut), part in zip(cuts.items(), parts, strict=True):
            self._source.fill(name, part, cut)
        self._place(cuts, joined)
        self._count(names)
        return joined

    def load_fp8(self, *names: str) -> Quantised:
        """The same in FP8: as they are stored, or else quantised now."""
        cuts = {name: self.cuts[name] for name in names}
        scale_cuts = {scale_of(name): Cut((cut.whole[0], 1), cut.rows) for name, cut in cuts.items()}
        (values, value_parts), (scales, scale_parts) = self._empty(cuts, FP8), self._empty(scale_cuts, torch.float32)
        for (name, cut), own_values, own_scales in zip(cuts.items(), value_parts, scale_parts, strict=True):
            part = self._source.stored_fp8(name, cut) or self._quantised(name, cut)
            own_values.copy_(part.values)
            own_scales.copy_(part.scales)
        self._place(cuts, values)
        self._place(scale_cuts, scales)
        self._count(names)
        return Quantised(values, scales)

    def load_narrow(self, *names: str) -> Narrow:
        """The same in `narrow_format`: as they are stored, or else rounded now."""
        cuts = {name: self.cuts[name] for name in names}
        parts = [self._narrowed(name, cut) for name, cut in cuts.items()]
        if len({part.group for part in parts}) > 1:
            raise ModelError(f"{listed(names)} make one product, so their scales must have blocks of one size")
        values = torch.cat([part.values.view(torch.uint8) for part in parts]).view(parts[0].values.dtype)
        scales, zeros = (
            torch.cat([part.scales for part in parts]),
            [part.zeros for part in parts if part.zeros is not None],
        )
        joined = Narrow(
            values.to(self.device),
            scales.to(self.device, torch.float32),
            parts[0].group,
            torch.cat(zeros) if zeros else None,
        )
        first_rows = accumulate((len(cut.rows) for cut in cuts.values()), initial=0)
        for (name, cut), first_row in zip(cuts.items(), first_rows, strict=False):
            self.places[name] = Place(cut, self.dtype, [joined], first_row)
        self._count(names)
        return joined

    def moved(self, loaded: Rows, home: Rows) -> None:
        """A layer keeps `home` in place of a tensor that it was handed. A tied tensor is still in use elsewhere."""
        for name, place in self.places.items():
            if place.homes[0] is loaded and home is not loaded:
                place.homes = [*place.homes, home] if name in self.tied.values() else [home]

    def digest(self) -> str:
        """Of the whole model. Every rank calls it, once all is loaded."""
        return whole_digest(self.shard.peers.all_gather(self._row_sums.to_bytes()))

    def _quantised(self, name: str, cut: Cut) -> Quantised:
        """A row's scale comes from all of it, so that the numbers are the same however the ranks share it."""
        wide = torch.empty(cut.whole_rows().shape, dtype=self.dtype, device=self.device)
        self._source.fill(name, wide, cut.whole_rows())
        values, scales = quantise(wide)
        return Quantised(cut.columns_of(values), scales)

    def _narrowed(self, name: str, cut: Cut) -> Narrow:
        """As in FP8, whole rows are rounded. The digest is of the wide numbers, so it sees the scales too."""
        rows = cut.whole_rows()
        if self.narrow_format == FP8_BLOCKS:
            if (narrow := self._source.stored_blocks(name, rows.rows)) is None:
                raise ModelError(f"tensor {name!r} must be in FP8, like those that share its product")
            wide = narrow[:]
        else:
            if self.narrow_format == "int4" and rows.shape[1] % INT4_GROUP:
                raise ModelError(f"int4 needs a multiple of {INT4_GROUP} inputs, and {name!r} has {rows.shape[1]}")
            self._source.fill(name, wide := torch.empty(rows.shape, dtype=self.dtype, device=self.device), rows)
            narrow = round_to_integers(wide, self.narrow_format)
        self._row_sums.add({name: cut}, cut.columns_of(wide).contiguous())
        try:
            return narrow.columns(cut.columns) if cut.columns else narrow
        except ValueError as error:
            raise ModelError(f"cannot share {name!r} among {self.shard.tp_size} ranks: {error}") from error

    def _empty(self, cuts: Mapping[str, Cut], dtype: torch.dtype) -> tuple[torch.Tensor, tuple[torch.Tensor, ...]]:
        """Room for these, one after another, and each one's part of it."""
        shapes = [cut.shape for cut in cuts.values()]
        rows = [shape[0] for shape in shapes]
        joined = torch.empty(sum(rows), *shapes[0][1:], dtype=dtype, device=self.device)
        return joined, joined.split(rows)

    def _place(self, cuts: dict[str, Cut], joined: torch.Tensor) -> None:
        first_rows = accumulate((len(cut.rows) for cut in cuts.values()), initial=0)
        for (name, cut), first_row in zip(cuts.items(), first_rows, strict=False):
            self.places[name] = Place(cut, joined.dtype, [joined], first_row)
        self._row_sums.add(cuts, joined)

    def _count(self, names: tuple[str, ...]) -> None:
        before = self._loaded_bytes * 10 // self.size_bytes
        self._loaded_bytes += sum(self._bytes[name] for name in names)
        if (tenths := self._loaded_bytes * 10 // self.size_bytes) > before:
            self._progress(f"loading weights: {tenths * 10}%")


def is_projection(name: str) -> bool:
    """Of the language model. An encoder of media is never quantised."""
    return name.endswith(("_proj.weight", "_proj_with_mqa.weight")) and not name.startswith("media.")


def listed(names: Collection[str]) -> str:
    return f"tensor {min(names)!r}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")

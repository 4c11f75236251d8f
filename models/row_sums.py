"""The digest of the weights that a node starts with, which does not depend on how its ranks share them.

It is a hash of each row's bits, summed as wrapping integers. That is exact on any device, it sees a fine-tune of a
single row, and the sums of a row's pieces add up to the row's. Experts have too many rows to pass their sums
among ranks, so each of their matrices adds those up further, into a few bins.
"""

import hashlib
import json
import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from baton.models.config import ModelError
from baton.models.cuts import EMBEDDING, EXPERT, LAYER, Cut

_INTEGERS = {4: torch.int32, 2: torch.int16, 1: torch.int8}
EXPERT_BINS = 64


class RowSums:
    """One rank's, in the order of loading."""

    def __init__(self) -> None:
        self._entries: list[tuple[str, int, int, int, int, int]] = []
        self._sums: list[bytes] = []

    def add(self, cuts: dict[str, Cut], joined: Tensor) -> None:
        bits = joined.view(len(joined), -1).view(_INTEGERS[joined.itemsize])
        sums = bits.sum(dim=1, dtype=bits.dtype).cpu().numpy()
        for name, (whole, rows, columns) in cuts.items():
            own, sums = sums[: len(rows)], sums[len(rows) :]
            self._sums.append((_binned(own, rows) if EXPERT.search(name) else own).tobytes())
            first_column = columns.start if columns else 0
            self._entries.append((name, joined.itemsize, whole[0], rows.start, rows.stop, first_column))

    def to_bytes(self) -> bytes:
        return b"".join([json.dumps(self._entries).encode(), b"\n", *self._sums])


def whole_digest(ranks: Iterable[bytes]) -> str:
    """Of every rank's `RowSums`, by rank. Raises ModelError if two of them disagree on a piece that both hold."""
    sums: dict[str, np.ndarray] = {}
    order: dict[str, tuple[float, str]] = {}
    seen: dict[tuple[str, int, int], tuple[int, np.ndarray]] = {}
    for rank, data in enumerate(ranks):
        offset = data.index(b"\n") + 1
        entries = json.loads(data[:offset])
        order |= _order(name for name, *_ in entries)
        for name, itemsize, rows, start, stop, first_column in entries:
            size, place = (EXPERT_BINS, range(EXPERT_BINS)) if EXPERT.search(name) else (rows, range(start, stop))
            part = np.frombuffer(data, f"<i{itemsize}", len(place), offset)
            offset += part.nbytes
            first_rank, first_part = seen.setdefault((name, start, first_column), (rank, part))
            if first_part is part:
                sums.setdefault(name, np.zeros(size, part.dtype))[place.start : place.stop] += part
            elif first_rank != rank and not np.array_equal(first_part, part):
                raise ModelError(f"ranks {first_rank} and {rank} differ in {name!r}; give each host the same weights")
    digest = hashlib.sha256()
    for name in sorted(order, key=order.__getitem__):
        digest.update(sums[name].tobytes())
    return digest.hexdigest()[:32]


def _binned(sums: np.ndarray, rows: range) -> np.ndarray:
    padded = np.pad(sums, (rows.start % EXPERT_BINS, -rows.stop % EXPERT_BINS))
    return padded.reshape(-1, EXPERT_BINS).sum(axis=0, dtype=sums.dtype)


def _order(names: Iterable[str]) -> dict[str, tuple[float, str]]:
    """Keys that sort all ranks' tensors as a single rank loads them, but that experts follow their layer by name."""
    keys: dict[str, tuple[float, str]] = {}
    outside = -1.0
    for name in names:
        if layer := LAYER.match(name):
            keys[name], outside = (int(layer[1]), name if EXPERT.search(name) else ""), math.inf
        else:
            keys[name] = (-math.inf if name == EMBEDDING else outside, "")
    return keys

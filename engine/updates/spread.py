"""A model that is spread over ranks, as places of whole tensors on rank 0. So an update need not know of ranks.

A call to another rank is a line of JSON, and then the bytes of any rows.
"""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from baton.models.cuts import Cut
from baton.models.places import Place
from baton.models.weights import Weights

CALL_BYTES = 2**24


class _Piece(NamedTuple):
    """What one rank holds of a tensor."""

    cut: Cut
    call: Callable[[bytes], bytes]


class _SpreadRows:
    def __init__(self, name: str, dtype: torch.dtype, shape: tuple[int, ...], device: torch.device) -> None:
        self.pieces: list[_Piece] = []
        self._name = name
        self._dtype = dtype
        self._shape = shape
        self._device = device

    def __getitem__(self, rows: slice, /) -> Tensor:
        values = torch.empty(rows.stop - rows.start, *self._shape[1:], dtype=self._dtype)
        for piece in {piece.cut: piece for piece in reversed(self.pieces)}.values():  # one of each set of replicas
            for request, part in self._parts(piece.cut, rows.start, values):
                part.copy_(_from_bytes(piece.call(request), self._dtype).view(part.shape))
        return values.to(self._device)

    def __setitem__(self, rows: slice, values: Tensor, /) -> None:
        for piece in self.pieces:
            for request, part in self._parts(piece.cut, rows.start, values):
                piece.call(request + _to_bytes(part))

    def _parts(self, cut: Cut, first_row: int, values: Tensor) -> Iterator[tuple[bytes, Tensor]]:
        """Views of what `cut` has of `values`, which are the rows from `first_row` on, each with the call for it."""
        end = min(cut.rows.stop, first_row + len(values))
        step = max(1, CALL_BYTES // (math.prod(cut.shape[1:]) * self._dtype.itemsize))
        for start in range(max(cut.rows.start, first_row), end, step):
            stop = min(start + step, end)
            request = json.dumps([self._name, start - cut.rows.start, stop - cut.rows.start]).encode() + b"\n"
            yield request, cut._replace(rows=range(start - first_row, stop - first_row)).of(values)


def whole_places(weights: Weights) -> Mapping[str, Place]:
    """Every rank calls it, once all is loaded. The result is for rank 0, and the others get their own places."""
    shard = weights.shard
    listings = shard.peers.all_gather(_list_places(weights)) if shard.ranks > 1 else []
    if not (listings and shard.leads):
        return weights.places
    places: dict[str, Place] = {}
    homes: dict[str, _SpreadRows] = {}
    for rank, listing in enumerate(listings):
        call = partial(shard.peers.call, rank) if rank else partial(answer, weights)
        for name, dtype_name, whole, rows, columns in json.loads(listing):
            dtype, cut = getattr(torch, dtype_name), Cut(tuple(whole), range(*rows), columns and range(*columns))
            if name not in homes:
                homes[name] = _SpreadRows(name, dtype, cut.whole, weights.device)
                places[name] = Place(Cut.all_of(cut.whole), dtype, [homes[name]], 0)
            homes[name].pieces.append(_Piece(cut, call))
    # What only this rank holds, such as the embedding, needs no detour.
    return places | {name: place for name, place in weights.places.items() if _is_all_here(place, homes[name])}


def _is_all_here(place: Place, home: _SpreadRows) -> bool:
    return len(home.pieces) == 1 and place.shape == place.cut.whole


def _list_places(weights: Weights) -> bytes:
    entries = []
    for name, place in weights.places.items():
        ends = [part and (part.start, part.stop) for part in (place.cut.rows, place.cut.columns)]
        entries.append([name, str(place.dtype).removeprefix("torch."), place.cut.whole, *ends])
    return json.dumps(entries).encode()


@torch.inference_mode()
def answer(weights: Weights, call: bytes) -> bytes:
    """Writes the rows that come with the call, and is done when it returns. If there are none, it reads them."""
    header, _, data = call.partition(b"\n")
    name, start, stop = json.loads(header)
    place = weights.places[name]
    if not data:
        return _to_bytes(place.read(start, stop))
    place.write(start, _from_bytes(data, place.dtype).view(stop - start, *place.shape[1:]))
    if weights.device.type == "cuda":
        torch.cuda.current_stream(weights.device).synchronize()
    return b""


def _to_bytes(rows: Tensor) -> bytes:
    return rows.cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()


def _from_bytes(data: bytes, dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy()).view(dtype)

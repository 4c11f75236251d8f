"""The pages of a pool that is spread over a node's ranks.

Outside the node a page is always whole, so any two layouts can pair or share a store. Rank 0 gathers a block from the
ranks that hold its pieces, and scatters one to them. A page has the same number in every rank's pool.

Each other rank answers on a socket and a thread of its own, beside its steps. No wait here has a deadline: a write that
was given up could still land, in a page that another request owns by then. A rank that hangs ends its node.
"""

import logging
import socket
import struct
import threading
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from baton.cluster.errors import StartError
from baton.engine.parallel.channel import receive, receive_into
from baton.kernels.pages import gather_pages, scatter_pages

# The ends of a rank's layers and of its KV heads, and its pool's pages.
_GREETING = struct.Struct("<5I")
# Whether to write, the ends of the layers in the rank's own pool, and how many page numbers follow.
_REQUEST = struct.Struct("<?3I")
_WRITTEN = b"\1"

log = logging.getLogger(__name__)


class Piece(NamedTuple):
    """What a rank holds of a whole page. A latent page has one head."""

    layers: range
    kv_heads: range


def serve_pages(sock: socket.socket, pool: Tensor, piece: Piece) -> None:
    """On a rank other than 0. Returns at once, and answers until rank 0 hangs up."""
    own = _OwnPool(pool, piece)
    layers, heads = piece
    sock.sendall(_GREETING.pack(layers.start, layers.stop, heads.start, heads.stop, pool.shape[1]))
    threading.Thread(target=_answer, args=(sock, own), name="baton-pages", daemon=True).start()


class RankPages:
    """Rank 0's `SpreadPool`. It waits until each of `socks` has `serve_pages` at its other end.

    Rank 0 alone may hold a second piece: a drafter's layers, which follow the model's and have all their heads.
    """

    def __init__(
        self, pool: Tensor, piece: Piece, socks: Sequence[socket.socket], draft_pool: Tensor | None = None
    ) -> None:
        self._ranks: list[_OwnPool | _OtherPool] = [_OwnPool(pool, piece), *(_OtherPool(sock, pool) for sock in socks)]
        if draft_pool is not None:
            draft_layers = range(piece.layers.stop, piece.layers.stop + len(draft_pool))
            self._ranks.append(_OwnPool(draft_pool, Piece(draft_layers, range(draft_pool.shape[3]))))
        # Of ranks that hold the same piece, the first is read.
        self._sources = list({rank.piece: rank for rank in reversed(self._ranks)}.values())
        layers = max(rank.piece.layers.stop for rank in self._ranks)
        heads = max(rank.piece.kv_heads.stop for rank in self._ranks)
        cells = [(layer, head) for rank in self._sources for layer in rank.piece.layers for head in rank.piece.kv_heads]
        if not len(cells) == len(set(cells)) == layers * heads:
            raise StartError(f"the ranks' pools do not make up whole pages: {[rank.piece for rank in self._ranks]}")
        self.layout = torch.empty((layers, *pool.shape[1:3], heads, *pool.shape[4:]), dtype=pool.dtype, device="meta")
        self.on_gpu = pool.is_cuda

    def gather(self, layers: slice, pages: Sequence[int], block: Tensor) -> None:
        for rank in self._sources:
            if own_layers := _overlap(rank.piece, layers):
                _part(block, rank.piece, layers, own_layers).copy_(rank.read(own_layers, pages))

    def scatter(self, layers: slice, pages: Sequence[int], block: Tensor) -> None:
        for rank in self._ranks:
            if own_layers := _overlap(rank.piece, layers):
                rank.write(own_layers, pages, _part(block, rank.piece, layers, own_layers).contiguous())


class _OwnPool:
    """Blocks are bytes in host memory, and layers count from this rank's first."""

    def __init__(self, pool: Tensor, piece: Piece) -> None:
        assert (pool.shape[0], pool.shape[3]) == (len(piece.layers), len(piece.kv_heads))
        self.piece = piece
        self.pool = pool.view(torch.uint8)
        self._stream = torch.cuda.Stream(pool.device, priority=-1) if pool.is_cuda else None
        # A link that waited for a kernel to compile would be taken for dead.
        self.write(range(1), [0], self.read(range(1), [0]))

    def read(self, layers: range, pages: Sequence[int]) -> Tensor:
        with self._beside_steps():
            return gather_pages(self.pool[layers.start : layers.stop], self._ids(pages)).cpu()

    def write(self, layers: range, pages: Sequence[int], block: Tensor) -> None:
        with self._beside_steps():
            scatter_pages(self.pool[layers.start : layers.stop], self._ids(pages), block.to(self.pool.device))

    def _ids(self, pages: Sequence[int]) -> Tensor:
        assert min(pages) >= 0 and max(pages) < self.pool.shape[1]
        return torch.tensor(list(pages), dtype=torch.int32, device=self.pool.device)

    @contextmanager
    def _beside_steps(self) -> Iterator[None]:
        with torch.inference_mode():
            if self._stream is None:
                yield
                return
            with torch.cuda.device(self.pool.device), torch.cuda.stream(self._stream):
                yield
            self._stream.synchronize()


class _OtherPool:
    """Another rank's `_OwnPool`. Threads take turns with it, and so work on different ranks at once."""

    def __init__(self, sock: socket.socket, like: Tensor) -> None:
        self._socket = sock
        self._turn = threading.Lock()
        first_layer, stop_layer, first_head, stop_head, pages = _GREETING.unpack(receive(sock, _GREETING.size))
        if pages != like.shape[1]:
            raise StartError(f"one rank's KV pool has {pages} pages, and another's {like.shape[1]}")
        self.piece = Piece(range(first_layer, stop_layer), range(first_head, stop_head))
        self._page_shape = (like.shape[2], stop_head - first_head, like.shape[4], like.shape[5] * like.dtype.itemsize)

    def read(self, layers: range, pages: Sequence[int]) -> Tensor:
        block = torch.empty((len(layers), len(pages), *self._page_shape), dtype=torch.uint8)
        with self._turn:
            self._ask(False, layers, pages)
            receive_into(self._socket, _bytes_of(block))
        return block

    def write(self, layers: range, pages: Sequence[int], block: Tensor) -> None:
        with self._turn:
            self._ask(True, layers, pages)
            self._socket.sendall(_bytes_of(block))
            receive(self._socket, len(_WRITTEN))

    def _ask(self, writes: bool, layers: range, pages: Sequence[int]) -> None:
        self._socket.sendall(_REQUEST.pack(writes, layers.start, layers.stop, len(pages)) + array("i", pages).tobytes())


def _answer(sock: socket.socket, own: _OwnPool) -> None:
    try:
        with sock:
            while True:
                writes, first_layer, stop_layer, count = _REQUEST.unpack(receive(sock, _REQUEST.size))
                layers, pages = range(first_layer, stop_layer), array("i", receive(sock, 4 * count))
                if writes:
                    block = torch.empty((len(layers), count, *own.pool.shape[2:]), dtype=torch.uint8)
                    receive_into(sock, _bytes_of(block))
                    own.write(layers, pages, block)
                    sock.sendall(_WRITTEN)
                else:
                    sock.sendall(_bytes_of(own.read(layers, pages)))
    except ConnectionError as error:
        log.debug("no more pages are asked for: %s", error)


def _overlap(piece: Piece, layers: slice) -> range:
    """Those of `layers` that the piece has, counted from its first."""
    first = piece.layers.start
    return range(max(layers.start, first) - first, min(layers.stop, piece.layers.stop) - first)


def _part(block: Tensor, piece: Piece, layers: slice, own_layers: range) -> Tensor:
    """The piece's bytes in a block of whole pages."""
    first = piece.layers.start + own_layers.start - layers.start
    return block.view(torch.uint8)[first : first + len(own_layers), :, :, piece.kv_heads.start : piece.kv_heads.stop]


def _bytes_of(block: Tensor) -> memoryview:
    return block.view(-1).numpy().data

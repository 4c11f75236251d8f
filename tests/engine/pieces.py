"""A pool cut into its ranks' pieces, each served over a real socket."""

import socket

import torch

from baton.engine.parallel.pages import Piece, RankPages, serve_pages


class Ranks:
    """Rank 0 is in the last stage."""

    def __init__(self, whole, tp_size, pp_size):
        layers, heads = whole.shape[0], whole.shape[3]
        self.pieces = [
            Piece(
                range(layers * stage // pp_size, layers * (stage + 1) // pp_size),
                range(first := heads * rank // tp_size, first + max(1, heads // tp_size)),
            )
            for stage in reversed(range(pp_size))
            for rank in range(tp_size)
        ]
        self.pools = [cut(whole, piece).clone(memory_format=torch.contiguous_format) for piece in self.pieces]
        self.sockets = [socket.socketpair() for _ in self.pieces[1:]]
        for (_, theirs), pool, piece in zip(self.sockets, self.pools[1:], self.pieces[1:], strict=True):
            serve_pages(theirs, pool, piece)
        self.spread = RankPages(self.pools[0], self.pieces[0], [ours for ours, _ in self.sockets])

    def hold(self, whole):
        """Whether every rank has exactly its piece of `whole`."""
        return all(
            torch.equal(pool.view(torch.uint8).cpu(), cut(whole.view(torch.uint8), piece).cpu())
            for pool, piece in zip(self.pools, self.pieces, strict=True)
        )


def cut(whole, piece):
    return whole[piece.layers.start : piece.layers.stop, :, :, piece.kv_heads.start : piece.kv_heads.stop]

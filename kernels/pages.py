"""Moves whole KV pages, for all layers of a pool at once.

A pool is [layers, pages, ...] or a slice of its layers, and a block is a pool that holds just the pages being moved.
Page ids are int32 tensors on the pool's device. The caller keeps them inside the pool, and names no target page twice.
"""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor


class SpreadPool(Protocol):
    """A pool of which each of a node's ranks holds a piece. Any thread may move its pages, whole, through host memory.

    A move has finished when it returns. It raises `ConnectionError` if a rank is gone.
    """

    # The shape and dtype that the pool would have on one rank. It has no memory.
    layout: Tensor
    on_gpu: bool

    def gather(self, layers: slice, pages: Sequence[int], block: Tensor) -> None:
        """`block[:] = pool[layers, pages]`"""

    def scatter(self, layers: slice, pages: Sequence[int], block: Tensor) -> None:
        """`pool[layers, pages] = block`"""


def gather_pages(pool: Tensor, page_ids: Tensor) -> Tensor:
    """Returns `pool[:, page_ids]`."""
    block = pool.new_empty((pool.shape[0], page_ids.numel(), *pool.shape[2:]))
    _move(pool, page_ids, block, None)
    return block


def scatter_pages(pool: Tensor, page_ids: Tensor, block: Tensor) -> None:
    """`pool[:, page_ids] = block`"""
    _move(block, None, pool, page_ids)


def copy_pages(source_pool: Tensor, source_ids: Tensor, pool: Tensor, page_ids: Tensor) -> None:
    """`pool[:, page_ids] = source_pool[:, source_ids]`. The source may be another process's memory."""
    _move(source_pool, source_ids, pool, page_ids)


def _move(source: Tensor, source_ids: Tensor | None, target: Tensor, target_ids: Tensor | None) -> None:
    """No ids means every page, in order."""
    if _layout(source) != _layout(target):
        raise ValueError(f"pages of {_layout(source)} do not fit a pool of {_layout(target)}")
    count, target_count = _count(source, source_ids), _count(target, target_ids)
    if count != target_count:
        raise ValueError(f"{count} source pages for {target_count} target pages")
    if target.dtype.itemsize == 1:  # few operations take FP8
        source, target = source.view(torch.uint8), target.view(torch.uint8)
    if target.is_cuda:
        from baton.kernels import pages_triton

        pages_triton.move_pages(source, source_ids, target, target_ids, count)
    elif target_ids is None:
        assert source_ids is not None
        torch.index_select(source, 1, source_ids, out=target)
    elif source_ids is None:
        target.index_copy_(1, target_ids.long(), source)
    else:
        # Page by page, so that the bytes move once and need no block in between.
        for source_id, target_id in zip(source_ids.tolist(), target_ids.tolist(), strict=True):
            target[:, target_id] = source[:, source_id]


def _layout(pool: Tensor) -> tuple[str, torch.dtype, int, tuple[int, ...]]:
    return pool.device.type, pool.dtype, pool.shape[0], tuple(pool.shape[2:])


def _count(pool: Tensor, page_ids: Tensor | None) -> int:
    if not pool[:1].is_contiguous():
        raise ValueError("each layer of a pool or block must be contiguous")
    if page_ids is None:
        return pool.shape[1]
    if page_ids.ndim != 1 or page_ids.dtype != torch.int32 or page_ids.is_cuda != pool.is_cuda:
        raise ValueError("page ids must be a vector of int32 on the pool's device")
    if not page_ids.is_contiguous():
        raise ValueError("page ids must be contiguous")
    return page_ids.shape[0]

"""Page moves on a GPU. One layer's page is contiguous, and each program copies one block of one such run."""

import math

import triton
import triton.language as tl
from torch import Tensor

BLOCK = 4096


@triton.jit(
    do_not_specialize=["source_layer_pages", "target_layer_pages"],
    do_not_specialize_on_alignment=["source_ids", "target_ids"],
)
def _move_pages(
    source: tl.tensor,
    source_ids: tl.tensor | None,
    source_layer_pages: int,
    target: tl.tensor,
    target_ids: tl.tensor | None,
    target_layer_pages: int,
    PAGE_ELEMENTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    blocks: tl.constexpr = (PAGE_ELEMENTS + BLOCK - 1) // BLOCK
    index, layer = tl.program_id(0) // blocks, tl.program_id(1).to(tl.int64)
    source_page = layer * source_layer_pages + (index if source_ids is None else tl.load(source_ids + index))
    target_page = layer * target_layer_pages + (index if target_ids is None else tl.load(target_ids + index))
    offsets = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < PAGE_ELEMENTS
    values = tl.load(source + source_page * PAGE_ELEMENTS + offsets, inside)
    tl.store(target + target_page * PAGE_ELEMENTS + offsets, values, inside)


def move_pages(source: Tensor, source_ids: Tensor | None, target: Tensor, target_ids: Tensor | None, n: int) -> None:
    """Copies `n` pages of every layer. No ids means the first `n`."""
    elements = math.prod(target.shape[2:])
    _move_pages[n * triton.cdiv(elements, BLOCK), target.shape[0]](
        source,
        source_ids,
        source.stride(0) // elements,
        target,
        target_ids,
        target.stride(0) // elements,
        elements,
        BLOCK,
    )

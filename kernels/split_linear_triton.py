"""A matrix product for a few rows, in which each warp sums its own steps of the inputs. So it is not for exact layers.

Weights and inputs go from memory straight into the tensor cores' registers. A warp loads a *part*, which is 64 bytes,
from each of eight rows at once. The order of a product's terms is free, so the loaded tiles are only relabelled:
`_operand` numbers the terms as the tensor cores find them in the threads. If Triton laid either out in another way, it
would convert through shared memory, and be slower but still right.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from baton.kernels.linear_triton import launches_early
from baton.kernels.narrow_triton import Packed, widened

STRIP = tl.constexpr(16)
LOAD_BYTES = 16
# The tensor cores take this many terms from each thread in turn.
RUN = tl.constexpr(4)
# In int4, each nibble of a step's words is one group.
INT4_PARTS = tl.constexpr(2)


class Tile(NamedTuple):
    rows: int
    warps: int
    parts: int
    # Left to itself, the assembler saves registers by putting each load just before its use.
    registers: int


@triton.jit
def _loads(PARTS: tl.constexpr, ROWS: tl.constexpr, WARPS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The part, row, warp and thread of the row, each [loads, 1]. Triton deals loads out to the threads in turn."""
    load = tl.arange(0, PARTS * ROWS * WARPS * 4)[:, None]
    row = load // (WARPS * 32) % (ROWS // 8) * 8 + load // 4 % 8
    return load // (ROWS * WARPS * 4), row, load // 32 % WARPS, load % 4


@triton.jit
def _operand(tile: tl.tensor, ROWS: tl.constexpr, WARPS: tl.constexpr) -> tl.tensor:
    """From [loads, values] to [warp, row, term]."""
    PARTS: tl.constexpr = tile.shape[0] // (ROWS * WARPS * 4)
    runs = tile.reshape(PARTS, ROWS // 8, WARPS, 8, 4, tile.shape[1] // RUN, RUN).permute(2, 1, 3, 0, 5, 4, 6)
    return runs.reshape(WARPS, ROWS, PARTS * 4 * tile.shape[1])


@triton.jit
def _load_weights(
    values: tl.tensor, scales: tl.tensor | None, first: tl.tensor, OUT: tl.constexpr, WIDTH: tl.constexpr,
    GROUP: tl.constexpr, PLANES: tl.constexpr, WARPS: tl.constexpr, PARTS: tl.constexpr, VALUES: tl.constexpr,
) -> list[tl.tensor]:  # fmt: skip
    """As words, since a loop would carry each smaller value in a register of its own. Then their scales, if any."""
    part, row, warp, thread = _loads(PARTS, STRIP, WARPS)
    own = tl.minimum(tl.program_id(0) * STRIP + row, OUT - 1)
    start = first + ((warp * PARTS + part) * 4 + thread) * VALUES
    words = (values + own.to(tl.int64) * WIDTH + start).to(tl.pointer_type(tl.int32)) + tl.arange(0, 4)[None, :]
    loaded = [tl.load(words, start < WIDTH, 0, eviction_policy="evict_first")]
    if scales is not None:
        if PLANES > 1:  # a step's parts share theirs
            _, row, warp, _ = _loads(1, STRIP, WARPS)
            own, start = tl.minimum(tl.program_id(0) * STRIP + row, OUT - 1), first + warp * GROUP
        at = (start // GROUP * OUT + own) * PLANES + tl.arange(0, PLANES)[None, :]
        loaded += [tl.load(scales + at, start < WIDTH, 0)]
    return loaded


@triton.jit
def _plane(loaded: list[tl.tensor], PLANE: tl.constexpr, stored: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """[loads, values], as wide weights."""
    tile = tl.interleave(loaded[0].to(tl.int16), (loaded[0] >> 16).to(tl.int16))
    if stored.primitive_bitwidth == 8:
        tile = tl.interleave(tile.to(tl.int8), (tile >> 8).to(tl.int8))
    tile = tile.to(stored, bitcast=True)
    if stored != dtype:
        scale = loaded[1]
        if scale.shape[1] > 1:
            scale = scale.reshape(1, scale.shape[0], 2, 2).split()[PLANE % 2].split()[PLANE // 2]
            scale = scale.broadcast_to(INT4_PARTS, scale.shape[1]).reshape(tile.shape[0], 1)
        tile = widened(tile, scale, PLANE, dtype)
    return tile


@triton.jit
def _load_inputs(
    x: tl.tensor, rows: tl.tensor, first: tl.tensor, IN: tl.constexpr, PLANES: tl.constexpr, ROWS: tl.constexpr,
    WARPS: tl.constexpr, PARTS: tl.constexpr, VALUES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Those that the thread's weights multiply, which takes two loads where a weight is a byte."""
    LOADS: tl.constexpr = VALUES // 8
    load, row, warp, thread = _loads(PARTS * LOADS, ROWS, WARPS)
    start = first + ((warp * PLANES * PARTS + load // LOADS) * 4 + thread) * VALUES + load % LOADS * 8
    at = start + tl.arange(0, 8)[None, :]
    return tl.load(x + row * IN + at, (row < rows) & (at < IN), 0.0)


@triton.jit(do_not_specialize=["rows"])
def _split_linear(
    x: tl.tensor, values: tl.tensor, scales: tl.tensor | None, bias: tl.tensor | None, out: tl.tensor, rows: tl.tensor,
    OUT: tl.constexpr, IN: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr, PLANES: tl.constexpr,
    VALUES: tl.constexpr, ROWS: tl.constexpr, WARPS: tl.constexpr, PARTS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Computes the transpose, so that a few rows take the narrow side of the tensor cores' tile."""
    STEP: tl.constexpr = PARTS * 4 * VALUES
    loaded = _load_weights(values, scales, 0, OUT, WIDTH, GROUP, PLANES, WARPS, PARTS, VALUES)
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
    acc = tl.zeros([WARPS, STRIP, ROWS], tl.float32)
    for first in range(0, WIDTH, WARPS * STEP):
        # Loads return in order, so the inputs go before the next step's weights.
        inputs = []
        for plane in tl.static_range(PLANES):
            inputs += [_load_inputs(x, rows, first * PLANES + plane * STEP, IN, PLANES, ROWS, WARPS, PARTS, VALUES)]
        ahead = _load_weights(values, scales, first + WARPS * STEP, OUT, WIDTH, GROUP, PLANES, WARPS, PARTS, VALUES)
        for plane in tl.static_range(PLANES):
            weights = _plane(loaded, plane, values.dtype.element_ty, x.dtype.element_ty)
            acc = tl.dot(_operand(weights, STRIP, WARPS), _operand(inputs[plane], ROWS, WARPS).permute(0, 2, 1), acc)
        loaded = ahead
    outputs, row = tl.program_id(0) * STRIP + tl.arange(0, STRIP)[:, None], tl.arange(0, ROWS)[None, :]
    total = tl.sum(acc, 0)
    if bias is not None:
        total += tl.load(bias + outputs, outputs < OUT).to(tl.float32)
    tl.store(out + row * OUT + outputs, total, (row < rows) & (outputs < OUT))


def is_faster(rows: int, values: Tensor) -> bool:
    """Than a product that sums in order. With wide weights, that is where such a one has too few programs."""
    outputs, width = values.shape
    if width * values.itemsize % LOAD_BYTES:
        return False
    is_wide = values.itemsize == 2 and values.is_floating_point()
    return 0 < rows <= 8 and outputs <= 2048 if is_wide else 0 < rows <= 16


def choose_tile(rows: int, outputs: int, planes: int) -> Tile:
    parts = INT4_PARTS.value if planes > 1 else 4
    if rows > 8:
        return Tile(16, 4, parts, 168)
    return Tile(8, 8 if outputs <= 4096 else 4, parts, 128)


def linear(x: Tensor, weight: Packed | Tensor, bias: Tensor | None) -> Tensor:
    """All are contiguous, and `is_faster` holds."""
    if isinstance(weight, Packed):
        values, scales, group, planes = weight.values, weight.scales, weight.group, weight.planes
    else:
        values, scales, group, planes = weight, None, 0, 1
    (rows, inputs), (outputs, width) = x.shape, values.shape
    out, tile, early = x.new_empty(rows, outputs), choose_tile(rows, outputs, planes), launches_early(x)
    _split_linear[(triton.cdiv(outputs, STRIP.value),)](
        x, values, scales, bias, out, rows, outputs, inputs, width, group, planes, LOAD_BYTES // values.itemsize,
        tile.rows, tile.warps, tile.parts, early,
        launch_pdl=early, num_warps=tile.warps, num_stages=1, maxnreg=tile.registers,
    )  # fmt: skip
    return out

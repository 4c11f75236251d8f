"""What the CPU's numba kernels are written in: a vector of 16 floats that stays in registers, and exp.

LLVM maps a vector onto whatever registers the processor has. Each operation rounds the same in every lane, so a
kernel's order of summation is the one in its source. Indexes are flat and unchecked.

numba's cache watches only a kernel's own file: after changing what it imports, delete `__pycache__/*.nbi`.
"""

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core.cgutils import get_or_insert_function
from numba.extending import intrinsic, models, register_model
from numpy.typing import NDArray

LANES = 16

_INT = ir.IntType(32)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_PAIRS = ir.VectorType(_INT, LANES // 2)
_BYTES = ir.VectorType(ir.IntType(8), LANES)

Array = NDArray[Any]
Typed = tuple[Any, Callable[..., Any]]  # an intrinsic's signature, and the function that emits its code


def kernel(*signatures: str, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Compiled once for a machine, and only for `signatures`, so that no step meets a variant to compile."""
    return numba.njit(list(signatures), cache=True, nogil=True, error_model="numpy", **options)


def inlined(function: Callable[..., Any]) -> Any:
    return numba.njit(forceinline=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)(function)


class Vector(types.Type):
    def __init__(self) -> None:
        super().__init__("baton.Vector")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, _FLOATS)


def _address(context: Any, builder: Any, signature: Any, arguments: Any, pointee: Any) -> Any:
    """Of element `arguments[1]` of the array `arguments[0]`."""
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(data, [arguments[1]]), pointee.as_pointer())


def call(builder: Any, name: str, result: Any, arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(get_or_insert_function(builder.module, kind, name), arguments)


def _shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_INT, len(lanes))(lanes))


def _spread(builder: Any, value: Any) -> Any:
    first = builder.insert_element(_FLOATS(None), value, _INT(0))
    return _shuffle(builder, first, first, [0] * LANES)


@intrinsic
def load(_: Any, array: Any, index: Any) -> Typed:
    """16 float32s, or 16 bfloat16s from 8 uint32s: the low halves are the first 8 lanes."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if array.dtype == types.float32:
            return builder.load(_address(context, builder, signature, arguments, _FLOATS), align=4)
        pairs = builder.load(_address(context, builder, signature, arguments, _PAIRS), align=4)
        low, high = builder.shl(pairs, _PAIRS([16] * 8)), builder.and_(pairs, _PAIRS([-(1 << 16)] * 8))
        return builder.bitcast(_shuffle(builder, low, high, list(range(LANES))), _FLOATS)

    return Vector()(array, types.intp), emit


@intrinsic
def signed_bytes(_: Any, array: Any, index: Any) -> Typed:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.sitofp(builder.load(_address(context, builder, signature, arguments, _BYTES), align=1), _FLOATS)

    return Vector()(array, types.intp), emit


@intrinsic
def nibbles(_: Any, array: Any, index: Any) -> Typed:
    """16 numbers from 8 bytes: the low halves are the first 8 lanes."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, signature, arguments, ir.VectorType(ir.IntType(8), LANES // 2))
        pairs = builder.zext(builder.load(address, align=1), _PAIRS)
        low, high = builder.and_(pairs, _PAIRS([15] * 8)), builder.lshr(pairs, _PAIRS([4] * 8))
        return builder.sitofp(_shuffle(builder, low, high, list(range(LANES))), _FLOATS)

    return Vector()(array, types.intp), emit


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Typed:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, signature, arguments, _FLOATS), align=4)

    return types.void(array, types.intp, vector), emit


@intrinsic
def fill(_: Any, value: Any) -> Typed:
    return Vector()(types.float32), lambda context, builder, signature, arguments: _spread(builder, *arguments)


@intrinsic
def repeat(_: Any, array: Any, index: Any) -> Typed:
    """One element in every lane."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _spread(builder, builder.load(_address(context, builder, signature, arguments, ir.FloatType())))

    return Vector()(array, types.intp), emit


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Typed:
    """A hint, so the index may lie past the end."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _address(context, builder, signature, arguments, ir.IntType(8))
        call(builder, "llvm.prefetch.p0", ir.VoidType(), [address, _INT(0), _INT(2), _INT(1)])  # read, L2, data

    return types.void(array, types.intp), emit


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Typed:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *arguments), *arguments)

    return Vector()(a, b), emit


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Typed:
    """Of three vectors or three floats."""
    kind, suffix = (a, f"v{LANES}f32") if isinstance(a, Vector) else (types.float32, "f32")

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return call(builder, f"llvm.fmuladd.{suffix}", arguments[0].type, arguments)

    return kind(kind, kind, kind), emit


@intrinsic
def store_totals(_: Any, array: Any, index: Any, a: Any, b: Any, c: Any, d: Any) -> Typed:
    """Stores four floats: the sums of four vectors' lanes."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def fold(first: Any, second: Any, lanes: list[int], distance: int) -> Any:
            partners = [lane + distance for lane in lanes]
            return builder.fadd(_shuffle(builder, first, second, lanes), _shuffle(builder, first, second, partners))

        a, b, c, d = (fold(vector, vector, list(range(8)), 8) for vector in arguments[2:])
        neighbours = [0, 2, 8, 10, 4, 6, 12, 14]  # within 128 bits, where shuffles are cheap
        halves = fold(fold(a, b, neighbours, 1), fold(c, d, neighbours, 1), neighbours, 1)
        totals = fold(halves, halves, list(range(4)), 4)
        builder.store(totals, _address(context, builder, signature, arguments, totals.type), align=4)

    return types.void(array, types.intp, a, b, c, d), emit


@inlined
def exp(x: np.float32) -> np.float32:
    """Within 2 ulps from -87 to 88, 0 well below and infinite above. Unlike libm's, it lets a loop be vectorised."""
    f = np.float32
    x = f(-88) if x < f(-88) else x
    x = f(89) if x > f(89) else x
    # Adding 1.5 * 2**23 rounds to an integer, and leaves it in the low bits.
    shifted = f(multiply_add(x, 1 / math.log(2), 3 << 22))
    power = shifted - f(3 << 22)
    r = multiply_add(power, 355 / 512 - math.log(2), multiply_add(power, -355 / 512, x))  # the inner product is exact
    # Taylor's series, in pairs of terms that need not wait for each other.
    square = r * r
    low = multiply_add(square, multiply_add(r, 1 / 6, 1 / 2), r)
    high = multiply_add(square, multiply_add(r, 1 / 5040, 1 / 720), multiply_add(r, 1 / 120, 1 / 24))
    series = multiply_add(square * square, high, low) + f(1)
    return series * np.int32((shifted.view(np.int32) + 127) << 23).view(np.float32)

"""Views of float32 memory that kernels read and write a vector at a time. Nothing here checks bounds."""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from himamba_cli.kernels.cpu.simd import (
    AVX512,
    F32,
    FLOATS,
    I32,
    INTEGERS,
    LANES,
    VECTOR,
    broadcast,
    call,
    intrinsic,
    step,
)


class Rows(NamedTuple):
    """Pixels by channels, or a matrix. Addresses and strides count floats, not bytes."""

    address: int
    stride: int
    height: int
    width: int


class Grid(NamedTuple):
    """A batch of feature maps as lines of pixels, turned so that a scan runs forwards along each line."""

    address: int
    image_stride: int
    line_stride: int
    pixel_stride: int
    lines: int
    length: int
    channels: int


NO_ROWS, NO_GRID = Rows(0, 0, 0, 0), Grid(0, 0, 0, 0, 0, 0, 0)


@step
def part(x: Rows, first: int, height: int) -> Rows:
    return Rows(x.address + first * x.stride, x.stride, height, x.width)


@step
def columns(x: Rows, first: int, width: int) -> Rows:
    return Rows(x.address + first, x.stride, x.height, width)


@step
def line_of(x: Grid, image: int, line: int) -> Rows:
    return Rows(x.address + image * x.image_stride + line * x.line_stride, x.pixel_stride, x.length, x.channels)


@step
def strip(x: Grid, first: int, length: int) -> Grid:
    address = x.address + first * x.pixel_stride
    return Grid(address, x.image_stride, x.line_stride, x.pixel_stride, x.lines, length, x.channels)


@step
def slot(ring: Rows, line: int) -> Rows:
    """A ring holds the last three lines."""
    return part(ring, (line + 3) % 3 * (ring.height // 3), ring.height // 3)


def pointer(builder: ir.IRBuilder, x: ir.Value, row: ir.Value, column: ir.Value, to: ir.Type = FLOATS) -> ir.Value:
    builder.function.attributes.add("optsize")  # or LLVM unrolls these loops, which only makes them slow to compile
    address, stride = builder.extract_value(x, 0), builder.extract_value(x, 1)
    start = builder.inttoptr(builder.shl(address, address.type(2)), F32.as_pointer())
    return builder.bitcast(builder.gep(start, [builder.add(builder.mul(row, stride), column)]), to.as_pointer())


def _inside(builder: ir.IRBuilder, x: ir.Value, column: ir.Value) -> ir.Value:
    left = builder.trunc(builder.sub(builder.extract_value(x, 3), column), I32)
    return builder.icmp_signed("<", INTEGERS(list(range(LANES))), broadcast(builder, left))


def _reader(result: types.Type, build: Any) -> Any:
    def typed(_: Any, x: types.Type, row: types.Type, column: types.Type) -> Any:
        return result(x, types.int64, types.int64), lambda context, builder, signature, args: build(builder, *args)

    return intrinsic(typed)


def _writer(kind: types.Type, build: Any) -> Any:
    def typed(_: Any, x: types.Type, row: types.Type, column: types.Type, value: types.Type) -> Any:
        def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: list[ir.Value]) -> None:
            build(builder, *args)

        return types.void(x, types.int64, types.int64, kind), lower

    return intrinsic(typed)


def _whole(builder: ir.IRBuilder, x: ir.Value, column: ir.Value) -> ir.Value:
    """Whether to go without a mask. Masks cost nothing with AVX-512, much with AVX2, and on Arm a branch a lane."""
    fits = builder.icmp_signed("<=", builder.add(column, column.type(LANES)), builder.extract_value(x, 3))
    return cgutils.false_bit if AVX512 else fits


def _load_edge(builder: ir.IRBuilder, x: ir.Value, row: ir.Value, column: ir.Value) -> ir.Value:
    at, result = pointer(builder, x, row, column), cgutils.alloca_once(builder, FLOATS)
    with builder.if_else(_whole(builder, x, column), likely=True) as (whole, cut):
        with whole:
            builder.store(builder.load(at, align=4), result)
        with cut:
            args = at, I32(4), _inside(builder, x, column), FLOATS(None)
            builder.store(call(builder, f"llvm.masked.load.v{LANES}f32.p0", FLOATS, *args), result)
    return builder.load(result)


def _store_edge(builder: ir.IRBuilder, x: ir.Value, row: ir.Value, column: ir.Value, value: ir.Value) -> None:
    at = pointer(builder, x, row, column)
    with builder.if_else(_whole(builder, x, column), likely=True) as (whole, cut):
        with whole:
            builder.store(value, at, align=4)
        with cut:
            args = value, at, I32(4), _inside(builder, x, column)
            call(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), *args)


# `load` and `store` take whole vectors, so they are for padded rows; the `_edge` forms stop at the width.
load = _reader(VECTOR, lambda b, *at: b.load(pointer(b, *at), align=4))
load_edge = _reader(VECTOR, _load_edge)
load_one = _reader(types.float32, lambda b, x, row, column: b.load(pointer(b, x, row, column, F32)))
store = _writer(VECTOR, lambda b, x, row, column, value: b.store(value, pointer(b, x, row, column), align=4))
store_edge = _writer(VECTOR, _store_edge)
store_one = _writer(types.float32, lambda b, x, row, column, value: b.store(value, pointer(b, x, row, column, F32)))


def _touch(builder: ir.IRBuilder, *at: ir.Value) -> ir.Value:
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer(builder, *at), I32(0), I32(2), I32(1))
    return F32(0)


touch = _reader(types.float32, _touch)  # asks for a cache line ahead of its use; any address is safe


def _totals(builder: ir.IRBuilder, x: ir.Value, row: ir.Value, column: ir.Value) -> ir.Value:
    vectors = [builder.load(pointer(builder, x, builder.add(row, row.type(i)), column), align=4) for i in range(LANES)]
    evens, odds = (INTEGERS(list(range(first, 2 * LANES, 2))) for first in (0, 1))
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [builder.fadd(builder.shuffle_vector(*p, evens), builder.shuffle_vector(*p, odds)) for p in pairs]
    return vectors[0]


# Lane i is the sum of the vector in row `row + i`: a third of the work of summing each on its own.
totals = _reader(VECTOR, _totals)


@intrinsic
def on_stack(_: Any) -> Any:
    """Two squares of vectors, not cleared, that last until the calling function returns."""
    rows = types.NamedUniTuple(types.int64, 4, Rows)

    def build(context: Any, builder: ir.IRBuilder, signature: Any, args: list[ir.Value]) -> ir.Value:
        integer = ir.IntType(64)
        address = builder.lshr(builder.ptrtoint(cgutils.alloca_once(builder, FLOATS, 2 * LANES), integer), integer(2))
        return context.make_tuple(builder, rows, [address, *map(integer, (LANES, 2 * LANES, LANES))])

    return rows(), build

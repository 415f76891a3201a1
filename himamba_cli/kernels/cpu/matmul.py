"""Matrix products on rows that are already in cache, in float32 or with 16-bit factors: bfloat16 or int16.

A 16-bit matrix holds two of its rows in each 32-bit row, so it has half as many as its left factor has columns.
For int16, each row on the left and each column on the right is scaled to the length `FULL`, so that no sum can
overflow, and the value of its unit is stored just past its end.
Results are written `TILE` rows at a time: buffers have that many to spare.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from himamba_cli.kernels.cpu.rows import (
    NO_ROWS,
    Rows,
    columns,
    load,
    load_edge,
    load_one,
    on_stack,
    part,
    pointer,
    store,
    store_one,
    totals,
    touch,
)
from himamba_cli.kernels.cpu.simd import (
    AVX512,
    BFLOAT16,
    F32,
    FLOATS,
    I32,
    INT16,
    INTEGERS,
    LANES,
    VECTOR,
    VNNI,
    Vector,
    broadcast,
    call,
    intrinsic,
    kernel,
    splat,
    square_root,
    step,
)

TILE = 6
PANEL = 4 if AVX512 else 2  # vectors across a tile: as many as leave the tile in registers
FULL = 32000.0
I64 = ir.IntType(64)
SHORTS = ir.VectorType(ir.IntType(16), 2 * LANES)


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


PAIRS = ir.VectorType(_BFloat(), 2 * LANES)


def _multiply_add(builder: ir.IRBuilder, sums: ir.Value, a: ir.Value, b: ir.Value, half: bool) -> ir.Value:
    if not half:
        return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, a, b, sums)
    if BFLOAT16:
        pairs = (builder.bitcast(factor, PAIRS) for factor in (a, b))
        return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, *pairs)
    if VNNI:  # the saturating form, because LLVM splits the plain one in two
        pairs = (builder.bitcast(factor, INTEGERS) for factor in (a, b))
        return call(builder, f"llvm.x86.avx512.vpdpwssds.{32 * LANES}", INTEGERS, sums, *pairs)
    pairs = (builder.bitcast(factor, SHORTS) for factor in (a, b))
    return builder.add(sums, call(builder, "llvm.x86.avx2.pmadd.wd", INTEGERS, *pairs))


def _build_tile(builder: ir.IRBuilder, args: list[ir.Value], vectors: int, half: bool) -> None:
    a, a_step, b, start, out = args[:5]
    depth, scaled = builder.extract_value(b, 2), half and INT16
    cells = [(I64(row), I64(vector * LANES)) for row in range(TILE) for vector in range(vectors)]

    def read(x: ir.Value, row: ir.Value, column: ir.Value) -> ir.Value:
        return builder.load(pointer(builder, x, row, column), align=4)

    def factors(k: ir.Value) -> Iterator[tuple[ir.Value, ir.Value]]:
        rights = [read(b, k, column) for _, column in cells[:vectors]]
        for row in range(TILE):
            left = broadcast(builder, builder.load(pointer(builder, a, I64(row), builder.mul(k, a_step), F32)))
            yield from ((left, right) for right in rights)

    sums = [cgutils.alloca_once_value(builder, INTEGERS(None) if scaled else read(start, *at)) for at in cells]
    with cgutils.for_range(builder, depth) as loop:
        for cell, pair in zip(sums, factors(loop.index), strict=True):
            builder.store(_multiply_add(builder, builder.load(cell), *pair, half), cell)
    units = factors(depth)
    for cell, at in zip(sums, cells, strict=True):
        result = builder.load(cell)
        if scaled:
            result, unit = builder.sitofp(result, FLOATS), builder.fmul(*next(units))
            result = _multiply_add(builder, read(start, *at), result, unit, False)
        builder.store(result, pointer(builder, out, *at), align=4)


@intrinsic
def _tile(_: Any, a: Any, a_step: Any, b: Any, start: Any, out: Any, vectors: Any, half: Any) -> Any:
    def build(context: Any, builder: ir.IRBuilder, signature: Any, args: list[ir.Value]) -> None:
        for in_pairs in range(1 + (BFLOAT16 or INT16)):
            for count in range(1, PANEL + 1):
                wanted = builder.icmp_signed("==", args[5], I64(count))
                with builder.if_then(builder.and_(wanted, builder.icmp_signed("==", args[6], I64(in_pairs)))):
                    _build_tile(builder, args, count, bool(in_pairs))

    return types.void(a, types.int64, b, start, out, types.int64, types.int64), build


def _rounding(order: list[int]) -> Any:
    """Two vectors as one of 16-bit numbers, with their values in `order`."""

    def build(context: Any, builder: ir.IRBuilder, signature: Any, args: list[ir.Value]) -> ir.Value:
        if BFLOAT16:
            halves = [call(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", PAIRS, args[1], args[0])] * 2
        else:  # adding this leaves the nearest whole number in the low half of a float
            halves = [builder.fadd(x, FLOATS(1.5 * 2**23), flags=("contract",)) for x in args]
        picks = ir.VectorType(I32, 2 * LANES)([index if BFLOAT16 else 2 * index for index in order])
        return builder.bitcast(builder.shuffle_vector(*(builder.bitcast(x, SHORTS) for x in halves), picks), FLOATS)

    return intrinsic(lambda _, a, b: (VECTOR(VECTOR, VECTOR), build))


_side_by_side = _rounding(list(range(2 * LANES)))
_interleaved = _rounding([lane + second for lane in range(LANES) for second in (0, LANES)])


@step
def _prefetch(x: Rows) -> None:
    for i in range(x.height):
        for c in range(0, x.width, 16):
            touch(x, i, c)
        touch(x, i, x.width - 1)  # a pixel seldom starts where a cache line does


@step
def _product(a: Rows, a_step: int, b: Rows, start: Rows, out: Rows, half: bool, ahead: Rows) -> None:
    left, column = (b.width + LANES - 1) // LANES, 0
    while left:
        vectors = min(left, PANEL) if left != PANEL + 1 else (left + 1) // 2  # a lone vector would be slow
        panel, begin, target = columns(b, column, 0), columns(start, column, 0), columns(out, column, 0)
        for row in range(0, a.height, TILE):
            if not column:
                _prefetch(part(ahead, row, min(TILE, ahead.height - row)))
            _tile(part(a, row, 0), a_step, panel, part(begin, row, 0), part(target, row, 0), vectors, half)
        left, column = left - vectors, column + vectors * LANES


@step
def _unit(squares: Vector) -> Vector:
    return square_root(squares + 1e-30) * (1 / FULL)


@step
def _pair_rows(x: Rows, address: int) -> Rows:
    pairs = Rows(address, (x.width + LANES - 1) // LANES * LANES, (x.height + 1) // 2, x.width)
    for i in range(pairs.height):
        for c in range(0, x.width, LANES):
            second = load(x, 2 * i + 1, c) if 2 * i + 1 < x.height else splat(0)
            store(pairs, i, c, _interleaved(load(x, 2 * i, c), second))
    return pairs


@step
def _pair_columns(x: Rows, address: int) -> Rows:
    width, last, lengths = (x.width + 1) // 2, (x.width - 1) // LANES * LANES, on_stack()
    pairs = Rows(address, (width + INT16 + LANES - 1) // LANES * LANES, x.height, width)
    for first in range(0, x.height, LANES):
        run, out = part(x, first, min(LANES, x.height - first)), part(pairs, first, 0)
        if INT16:
            for i in range(run.height):
                squares = load_edge(run, i, last) * load_edge(run, i, last)
                for c in range(0, last, LANES):
                    squares += load(run, i, c) * load(run, i, c)
                store(lengths, i, 0, squares)
            unit = _unit(totals(lengths, 0, 0))
            store(lengths, 0, 0, unit)
            store(lengths, 1, 0, 1.0 / unit)
        for i in range(run.height):
            scale = splat(load_one(lengths, 1, i) if INT16 else 1)
            for c in range(0, width, LANES):
                store(out, i, c, _side_by_side(load(run, i, 2 * c) * scale, load(run, i, 2 * c + LANES) * scale))
            if INT16:
                store_one(out, i, width, load_one(lengths, 0, i))
    return pairs


@step
def matmul_and_fetch(a: Rows, matrix: Rows, start: Rows, out: Rows, spare: Rows, ahead: Rows) -> None:
    """Also brings `ahead` into cache, a little with each tile: the processor drops requests that come all at once."""
    half = matrix.height < a.width
    _product(_pair_columns(a, spare.address) if half else a, np.int64(1), matrix, start, out, half, ahead)


@step
def matmul(a: Rows, matrix: Rows, start: Rows, out: Rows, spare: Rows) -> None:
    """out = start + a @ matrix. A `start` with stride 0 is a bias, and `out` itself accumulates."""
    matmul_and_fetch(a, matrix, start, out, spare, NO_ROWS)


@step
def add_outer_products(a: Rows, b: Rows, out: Rows, spare: Rows, half: bool) -> None:
    """out += a.T @ b: the gradient of a matrix."""
    half = half and BFLOAT16
    if half:
        a = _pair_rows(a, spare.address)
        b = _pair_rows(b, a.address + a.height * a.stride)
    _product(Rows(a.address, 1, a.width, a.height), a.stride, b, out, out, half, NO_ROWS)


@kernel
def round_matrix(matrix: Rows) -> None:
    """To 16 bits, in place. The row after the last must be there to spare."""
    if INT16:
        for c in range(0, matrix.width, LANES):
            squares = splat(0)
            for i in range(matrix.height):
                squares += load(matrix, i, c) * load(matrix, i, c)
            store(matrix, matrix.height, c, _unit(squares))
            for i in range(matrix.height):
                store(matrix, i, c, load(matrix, i, c) / _unit(squares))
    pairs = _pair_rows(columns(matrix, 0, matrix.stride), matrix.address)
    for c in range(0, matrix.width, LANES):
        store(pairs, pairs.height, c, load(matrix, matrix.height, c))

"""Matrix products on rows that are already in cache, in float32 or with bfloat16 factors.

A bfloat16 matrix holds two of its rows in each 32-bit row, so it has half as many as its left factor has columns.
Results are written `TILE` rows at a time: buffers have that many to spare.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from himamba_cli.kernels.cpu.rows import Rows, columns, load, part, pointer, store
from himamba_cli.kernels.cpu.simd import (
    AVX512,
    BFLOAT16,
    F32,
    FLOATS,
    I32,
    LANES,
    VECTOR,
    broadcast,
    call,
    intrinsic,
    kernel,
    splat,
    step,
)

TILE = 6
PANEL = 4 if AVX512 else 2  # vectors across a tile: as many as leave the tile in registers
I64 = ir.IntType(64)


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
    pairs = (builder.bitcast(factor, PAIRS) for factor in (a, b))
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, *pairs)


def _build_tile(builder: ir.IRBuilder, args: list[ir.Value], vectors: int, half: bool) -> None:
    a, a_step, b, start, out = args[:5]
    cells = [(I64(row), I64(vector * LANES)) for row in range(TILE) for vector in range(vectors)]
    sums = [cgutils.alloca_once_value(builder, builder.load(pointer(builder, start, *at), align=4)) for at in cells]
    with cgutils.for_range(builder, builder.extract_value(b, 2)) as loop:
        right = [builder.load(pointer(builder, b, loop.index, column), align=4) for _, column in cells[:vectors]]
        for row in range(TILE):
            left = broadcast(builder, builder.load(pointer(builder, a, I64(row), builder.mul(loop.index, a_step), F32)))
            for cell, factor in zip(sums[row * vectors :], right, strict=False):
                builder.store(_multiply_add(builder, builder.load(cell), left, factor, half), cell)
    for cell, at in zip(sums, cells, strict=True):
        builder.store(builder.load(cell), pointer(builder, out, *at), align=4)


@intrinsic
def _tile(_: Any, a: Any, a_step: Any, b: Any, start: Any, out: Any, vectors: Any, half: Any) -> Any:
    def build(context: Any, builder: ir.IRBuilder, signature: Any, args: list[ir.Value]) -> None:
        for in_pairs in range(1 + BFLOAT16):
            for count in range(1, PANEL + 1):
                wanted = builder.icmp_signed("==", args[5], I64(count))
                with builder.if_then(builder.and_(wanted, builder.icmp_signed("==", args[6], I64(in_pairs)))):
                    _build_tile(builder, args, count, bool(in_pairs))

    return types.void(a, types.int64, b, start, out, types.int64, types.int64), build


def _rounding(order: list[int]) -> Any:
    """Two vectors as one of bfloat16, with their 32 values in `order`."""

    def build(context: Any, builder: ir.IRBuilder, signature: Any, args: list[ir.Value]) -> ir.Value:
        if not BFLOAT16:
            return args[0]
        both = call(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", PAIRS, args[1], args[0])
        halves = builder.bitcast(both, ir.VectorType(ir.IntType(16), 2 * LANES))
        return builder.bitcast(builder.shuffle_vector(halves, halves, ir.VectorType(I32, 2 * LANES)(order)), FLOATS)

    return intrinsic(lambda _, a, b: (VECTOR(VECTOR, VECTOR), build))


_side_by_side = _rounding(list(range(2 * LANES)))
_interleaved = _rounding([lane + second for lane in range(LANES) for second in (0, LANES)])


@step
def _product(a: Rows, a_step: int, b: Rows, start: Rows, out: Rows, half: bool) -> None:
    left, column = (b.width + LANES - 1) // LANES, 0
    while left:
        vectors = min(left, PANEL) if left != PANEL + 1 else (left + 1) // 2  # a lone vector would be slow
        panel, begin, target = columns(b, column, 0), columns(start, column, 0), columns(out, column, 0)
        for row in range(0, a.height, TILE):
            _tile(part(a, row, 0), a_step, panel, part(begin, row, 0), part(target, row, 0), vectors, half)
        left, column = left - vectors, column + vectors * LANES


@step
def _pair_rows(x: Rows, address: int) -> Rows:
    pairs = Rows(address, (x.width + LANES - 1) // LANES * LANES, (x.height + 1) // 2, x.width)
    for i in range(pairs.height):
        for c in range(0, x.width, LANES):
            second = load(x, 2 * i + 1, c) if 2 * i + 1 < x.height else splat(0)
            store(pairs, i, c, _interleaved(load(x, 2 * i, c), second))
    return pairs


@step
def matmul(a: Rows, matrix: Rows, start: Rows, out: Rows, spare: Rows) -> None:
    """out = start + a @ matrix. A `start` with stride 0 is a bias, and `out` itself accumulates."""
    half = matrix.height < a.width
    if half:
        rounded = Rows(spare.address, (matrix.height + LANES - 1) // LANES * LANES, a.height, matrix.height)
        for i in range(a.height):
            for c in range(0, matrix.height, LANES):
                store(rounded, i, c, _side_by_side(load(a, i, 2 * c), load(a, i, 2 * c + LANES)))
        a = rounded
    _product(a, np.int64(1), matrix, start, out, half)


@step
def add_outer_products(a: Rows, b: Rows, out: Rows, spare: Rows, half: bool) -> None:
    """out += a.T @ b: the gradient of a matrix."""
    if half:
        a = _pair_rows(a, spare.address)
        b = _pair_rows(b, a.address + a.height * a.stride)
    _product(Rows(a.address, 1, a.width, a.height), a.stride, b, out, out, half)


@kernel
def round_matrix(matrix: Rows) -> None:
    """To bfloat16, in place."""
    _pair_rows(columns(matrix, 0, matrix.stride), matrix.address)

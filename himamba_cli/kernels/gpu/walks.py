"""How the scan's kernels walk along chunks of a sequence, and what they read and write on the way.

One warp takes ROWS chunks and BLOCK channels. A direction is index arithmetic, never a copy.
"""

# Triton builds tuples only by adding them.
# ruff: noqa: RUF005
# mypy: allow-untyped-defs, disable-error-code=assignment
import triton
import triton.language as tl

from himamba_cli.kernels.gpu.tiles import COMPILED

scan_kernel = triton.jit(do_not_specialize=["slots", "chunks", "steps", "length", "line", "stride", "mirrored"])


@triton.jit
def start(slots, chunks, steps, length, line, stride, mirrored, ROWS: tl.constexpr, FROM_END: tl.constexpr):
    """Each row's slot (a chunk of one sequence), its steps, and a walk along it.

    A walk is a place, where its sequence begins in memory, its move, and the move that follows at the end of a line.
    It runs on past the end of its sequence into the start, so that it reads only what exists.
    """
    slot = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    real = tl.minimum(slot, slots - 1)
    step = real % chunks * steps
    count = tl.minimum(steps, length - step)
    sign = 1 - 2 * mirrored
    if FROM_END:
        step += count - 1
        sign = -sign
    place = step % line * stride + step // line
    place = tl.where(mirrored != 0, length - 1 - place, place)
    base = (real // chunks * length).to(tl.int64)
    return slot, tl.where(slot < slots, count, 0), place, base, sign * stride, sign * (1 - length)


@triton.jit
def advance(place, move, turn, length):
    moved = place + move
    return tl.where(moved.to(tl.uint32) < length.to(tl.uint32), moved, moved + turn)


@triton.jit
def soon(place, move, length):
    """A place that exists, and but for the ends of lines the one that is `move` further on."""
    return tl.minimum((place + move).to(tl.uint32), (length - 1).to(tl.uint32))


@triton.jit
def _inside(live, d, D: tl.constexpr):
    return d < D if live is None else live & (d < D)


@triton.jit
def read(X, pixel, live, d, D: tl.constexpr):
    return tl.load(X + d + pixel.to(tl.int64) * D, _inside(live, d, D), 0.0)


@triton.jit
def write(X, pixel, live, d, D: tl.constexpr, tile):
    tl.store(X + d + pixel.to(tl.int64) * D, tile, live & (d < D))


@triton.jit
def scalars(BC, pixel, PITCH: tl.constexpr):
    """A row of bc, read in pairs. The compiler drops the loads that nothing uses."""
    row, values = BC.to(tl.pointer_type(tl.int64)) + pixel.to(tl.int64) * (PITCH // 2), ()
    for n in tl.static_range(PITCH // 2):
        pair = tl.load(row + n)
        values = values + (_float(pair), _float(pair >> 32))
    return values


@triton.jit
def _float(bits):
    return bits.to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def prefetch(X, pixel, first, COUNT: tl.constexpr, WIDTH: tl.constexpr):
    """Asks the cache for COUNT values of a row, 64 bytes at a time."""
    if COMPILED:
        row = X + first + pixel.to(tl.int64) * WIDTH
        for at in tl.static_range(0, COUNT, 512 // X.dtype.element_ty.primitive_bitwidth):
            tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [row + at], tl.int32, False, 1)


@triton.jit
def states(States, slot, live, d, N: tl.constexpr, D: tl.constexpr):
    first, inside, values = States + slot.to(tl.int64) * (N * D) + d, _inside(live, d, D), ()
    for n in tl.static_range(N):
        values = values + (tl.load(first + n * D, inside, 0.0),)
    return values


@triton.jit
def zeros(N: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    zero, values = tl.full([ROWS, BLOCK], 0.0, tl.float32), ()
    for _ in tl.static_range(N):
        values = values + (zero,)
    return values

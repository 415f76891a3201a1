"""A norm, a linear layer and a depthwise 3x3 in one sweep, with nothing written in between.

A program takes SEGMENTS short pieces of rows and slides each down `lines` rows. The linear layer is computed
transposed, as (channels, pixels), with the pixels in an order that leaves a segment's 8 positions in one thread's
registers. A pixel's neighbours then cost nothing to reach: those beside it are other registers, and those above it
were added to a window of two rows of sums. The two ends of a segment only serve their neighbours.
"""

# Triton builds tuples only by adding them.
# ruff: noqa: RUF005
# mypy: allow-untyped-defs, disable-error-code=assignment
import triton
import triton.language as tl
from torch import Tensor

from himamba_cli.kernels.gpu.launch import ceil_div, launch, machine
from himamba_cli.kernels.gpu.tiles import fma, lifted, load, store

SEGMENTS, KEPT = tl.constexpr(8), tl.constexpr(6)
PIXELS = tl.constexpr(64)  # of a tile
BLOCK = tl.constexpr(64)  # channels of a tile
TAPS = tl.constexpr(10)  # the last is the bias
RESIDENT = {1: 4, 2: 2, 3: 2}  # programs on a multiprocessor, by their blocks, whose windows fill the registers
STAGES = 3

sliding_kernel = triton.jit(do_not_specialize=["height", "width", "lines", "pixels"])


def over_segments(kernel, x: Tensor, *arguments, resident: int, split: int = 1, **constants) -> None:
    """Launches `kernel(x, *arguments, height, width, lines, pixels)` with about as many programs as run at once."""
    batch, height, width, _ = x.shape
    gpu, across = machine(x.device), batch * ceil_div(width, KEPT.value)
    at_once = max(gpu.multiprocessors * resident // split, 1) * SEGMENTS.value
    bands = min(
        (max(waves * at_once // across, 1) for waves in range(1, 5)),
        key=lambda bands: ceil_div(bands * across, at_once) * (ceil_div(height, bands) + 4),
    )
    lines = ceil_div(height, bands)
    grid = ceil_div(across * ceil_div(height, lines), SEGMENTS.value), split
    launch(
        kernel, grid, x, *arguments, height, width, lines, batch * height * width, WHOLE=gpu.generation == 9,
        STAGES=STAGES, **constants,
    )  # fmt: skip


@triton.jit
def own_segments(height, width, lines, pixels):
    """The tile's first pixels, their row for reading, and their row for writing; a row is too low if there is none."""
    n = tl.arange(0, PIXELS)
    segment, position = tl.program_id(0) * SEGMENTS + n % SEGMENTS, n // SEGMENTS
    across, bands = tl.cdiv(width, KEPT), tl.cdiv(height, lines)
    column, band = segment % across * KEPT + position - 1, segment // across
    line = band % bands * lines
    pixel = (band // bands * height + line) * width + column
    line = tl.where((column >= 0) & (column < width) & (pixel < pixels), line, height + 2)
    return pixel, line, tl.where((position > 0) & (position <= KEPT), line, height + 2)


@triton.jit
def finished(segments, step, height, width, lines, pixels):
    """The pixels that this program writes `step` rows down, and `pixels` in place of the others."""
    pixel, _, line = segments
    return tl.where((step >= 0) & (step < lines) & (line + step < height), pixel + step * width, pixels)


@triton.jit
def needed(segments, step, height, width, pixels):
    """The pixels that this program reads `step` rows down, and `pixels` in place of those outside the picture."""
    pixel, line, _ = segments
    return tl.where((line + step >= 0) & (line + step < height), pixel + step * width, pixels)


@triton.jit
def read_line(X, Normal, segments, step, height, width, lines, pixels, C: tl.constexpr, WIDTH: tl.constexpr, c):
    """The lifted norm `step` rows down, as (channels, pixels). `Normal` keeps it for the backward pass."""
    rows = needed(segments, step, height, width, pixels)
    normal = lifted(load(X, rows, pixels, c, WIDTH), C, rows[:, None] < pixels)
    if Normal is not None:
        store(Normal, finished(segments, step, height, width, lines, pixels), pixels, c, WIDTH, normal)
    return tl.trans(normal)


@triton.jit
def load_block(Linear, Taps, rows, height, WIDTH: tl.constexpr, c):
    """These rows of the linear layer, their taps, and an empty window. Taps come in pairs, to share registers."""
    pairs, taps = Taps.to(tl.pointer_type(tl.int32)) + rows * (TAPS // 2), ()
    for k in tl.static_range(TAPS // 2):
        pair = tl.load(pairs + k, rows < height, 0)[:, None]
        taps = taps + (_half(pair), _half(pair >> 16))
    zero = tl.full([BLOCK, SEGMENTS], 0.0, tl.float16)
    sums = zero, zero, zero, zero, zero, zero
    return (load(Linear, rows, height, c, WIDTH), taps), (sums, sums)


@triton.jit
def _half(bits):
    return bits.to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def _halves(tile):
    return tl.split(tl.permute(tl.reshape(tile, [tile.shape[0], 2, tile.shape[1] // 2]), [0, 2, 1]))


@triton.jit
def _quarters(tile):
    left, right = _halves(tile)
    a, b = _halves(left)
    c, d = _halves(right)
    return a, b, c, d


@triton.jit
def _beside(left, right):
    return tl.reshape(tl.permute(tl.join(left, right), [0, 2, 1]), [left.shape[0], 2 * left.shape[1]])


@triton.jit
def by_position(matrix, tile, WHOLE: tl.constexpr):
    """matrix @ tile, as a (BLOCK, SEGMENTS) tile for each position.

    Before Hopper, Triton would share a WHOLE tile's positions among warps, so its halves are multiplied in turn.
    """
    if WHOLE:
        left, right = _halves(tl.dot(matrix, tile, out_dtype=tl.float16))
    else:
        left, right = _halves(tile)
        left, right = tl.dot(matrix, left, out_dtype=tl.float16), tl.dot(matrix, right, out_dtype=tl.float16)
    return _quarters(left) + _quarters(right)


@triton.jit
def slide(t, window, v):
    """Takes in a row of positions, through taps `t`. Returns the row above it, finished, and the next window."""
    done, level, below = (), (), ()
    for j in tl.static_range(KEPT):
        done = done + (fma(t[8], v[j + 2], fma(t[7], v[j + 1], fma(t[6], v[j], window[0][j]))),)
        level = level + (fma(t[5], v[j + 2], fma(t[4], v[j + 1], fma(t[3], v[j], window[1][j]))),)
        below = below + (fma(t[2], v[j + 2], fma(t[1], v[j + 1], fma(t[0], v[j], t[9]))),)
    return done, (level, below)


@triton.jit
def as_tile(kept):
    """From a tile for each kept position to one of (channels, PIXELS)."""
    end = tl.zeros_like(kept[0])
    left = _beside(_beside(end, kept[0]), _beside(kept[1], kept[2]))
    return _beside(left, _beside(_beside(kept[3], kept[4]), _beside(kept[5], end)))

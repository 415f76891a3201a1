"""The mixer's step after its scan: the norm, the gate, the projection, the regions, the skip and the next norm.

INNER channels are stored D wide.
"""

# mypy: allow-untyped-defs
import triton
import triton.language as tl

from himamba_cli.kernels.gpu.features import pixel_kernel, store_features
from himamba_cli.kernels.gpu.tiles import (
    add_column_sums,
    load,
    load_row,
    multiply,
    normalise,
    normalise_backward,
    own_rows,
    sigmoid,
    store,
    with_one,
)


@triton.jit
def _moments(Y, rows, pixels, INNER: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr):
    """The mean and 1 / deviation of rows that may be wider than a tile."""
    mean = tl.full(rows.shape, 0.0, tl.float32)
    squares = mean
    for start in range(0, D, BLOCK):
        mean += tl.sum(load(Y, rows, pixels, start + tl.arange(0, BLOCK), D), 1) * (1 / INNER)
    for start in range(0, D, BLOCK):
        d = start + tl.arange(0, BLOCK)
        centred = tl.where(d[None, :] < INNER, load(Y, rows, pixels, d, D) - mean[:, None], 0.0)
        squares += tl.sum(centred * centred, 1)
    return mean[:, None], tl.rsqrt(squares * (1 / INNER) + 1e-5)[:, None]


@triton.jit(do_not_specialize=["height", "width", "down", "across", "pixels"])
def merge(
    X, Y, Gate, Out, Gain, Shift, Skip, Spread, Values, Normal, height, width, down, across, pixels,
    REGION: tl.constexpr, INNER: tl.constexpr, D: tl.constexpr, C: tl.constexpr, WIDTH: tl.constexpr,
    SPAN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Spread has `down` by `across` regions for each picture of `height` by `width`."""
    rows, c = own_rows(ROWS), tl.arange(0, SPAN)
    x = load(X, rows, pixels, c, WIDTH)
    mean, scale = _moments(Y, rows, pixels, INNER, D, BLOCK)
    normal = with_one(normalise(x, C)[0], C).to(x.dtype)
    result = tl.full([ROWS, SPAN], 0.0, tl.float32)
    for start in range(0, D, BLOCK):
        d = start + tl.arange(0, BLOCK)
        value = (load(Y, rows, pixels, d, D) - mean) * scale * load_row(Gain, d, INNER) + load_row(Shift, d, INNER)
        z = multiply(normal, tl.trans(load(Gate, d, D, c, WIDTH)), None)
        result = multiply(value * z * sigmoid(z), tl.trans(load(Out, c, WIDTH, d, D)), result)
    if Skip is not None:
        result += load_row(Skip, c, C) * x
    if Spread is not None:
        line = rows // width
        region = (line // height * down + line % height // REGION) * across + rows % width // REGION
        result += load(Spread, region, pixels // (height * width) * down * across, c, WIDTH)
    store_features(Values, Normal, rows, pixels, result, C, WIDTH)


@pixel_kernel
def merge_backward(
    X, Y, Gate, Out, Gain, Shift, Skip, DResult, DX, DY, DZ, Gated, DGain, DShift, DSkip, pixels,
    INNER: tl.constexpr, D: tl.constexpr, C: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """DZ and Gated are for the gradients of the two matrices, which would not fit in registers here."""
    rows, c = own_rows(ROWS), tl.arange(0, SPAN)
    dresult = load(DResult, rows, pixels, c, WIDTH)
    mean, scale = _moments(Y, rows, pixels, INNER, D, BLOCK)
    normal = with_one(normalise(load(X, rows, pixels, c, WIDTH), C)[0], C).to(dresult.dtype)
    dnormal, level = tl.full([ROWS, SPAN], 0.0, tl.float32), tl.full([ROWS], 0.0, tl.float32)
    slope = level
    for start in range(0, D, BLOCK):
        d = start + tl.arange(0, BLOCK)
        y, gain = (load(Y, rows, pixels, d, D) - mean) * scale, load_row(Gain, d, INNER)
        value, gate = y * gain + load_row(Shift, d, INNER), load(Gate, d, D, c, WIDTH)
        z, dgated = multiply(normal, tl.trans(gate), None), multiply(dresult, load(Out, c, WIDTH, d, D), None)
        share = sigmoid(z)
        dz, dvalue = dgated * value * share * (1 + z * (1 - share)), dgated * z * share
        store(Gated, rows, pixels, d, D, value * z * share)
        store(DZ, rows, pixels, d, D, dz)
        dnormal = multiply(dz, gate, dnormal)
        add_column_sums(DGain, d, INNER, dvalue * y)
        add_column_sums(DShift, d, INNER, dvalue)
        store(DY, rows, pixels, d, D, dvalue * gain)
        level += tl.sum(dvalue * gain, 1)
        slope += tl.sum(dvalue * gain * y, 1)
    tl.debug_barrier()
    for start in range(0, D, BLOCK):  # back through y's norm, now that whole rows are summed
        d = start + tl.arange(0, BLOCK)
        y = (load(Y, rows, pixels, d, D) - mean) * scale
        dy = scale * (load(DY, rows, pixels, d, D) - (level[:, None] + y * slope[:, None]) * (1 / INNER))
        tl.debug_barrier()
        store(DY, rows, pixels, d, D, tl.where(d[None, :] < INNER, dy, 0.0))
    x = load(X, rows, pixels, c, WIDTH).to(tl.float32)
    exact, spread = normalise(x, C)
    dx = normalise_backward(dnormal, exact, spread, C)
    if Skip is not None:
        dx += load_row(Skip, c, C) * dresult
        add_column_sums(DSkip, c, C, x * dresult)
    store(DX, rows, pixels, c, WIDTH, dx)

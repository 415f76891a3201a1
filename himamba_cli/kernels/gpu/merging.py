"""The mixer's step after its scan: the norm, the gate, the projection, the regions and the skip.

INNER channels are stored D wide.
"""

# mypy: allow-untyped-defs
import triton
import triton.language as tl

from himamba_cli.kernels.gpu.features import pixel_kernel
from himamba_cli.kernels.gpu.tiles import (
    add_column_sums,
    lifted,
    load,
    load_row,
    moments,
    multiply,
    normalise,
    normalise_backward,
    own_rows,
    sigmoid,
    silu,
    store,
)


@triton.jit
def _moments(Y, rows, pixels, INNER: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr):
    """The mean and 1 / deviation of rows that may be wider than a tile."""
    if D <= BLOCK:
        mean, scale = moments(load(Y, rows, pixels, tl.arange(0, BLOCK), D), INNER)
    else:
        mean = tl.full([rows.shape[0], 1], 0.0, tl.float32)
        squares = mean
        for start in range(0, D, BLOCK):
            y = load(Y, rows, pixels, start + tl.arange(0, BLOCK), D).to(tl.float32)
            mean += tl.sum(y, 1)[:, None] * (1 / INNER)
        for start in range(0, D, BLOCK):
            d = start + tl.arange(0, BLOCK)
            centred = tl.where(d[None, :] < INNER, load(Y, rows, pixels, d, D) - mean, 0.0)
            squares += tl.sum(centred * centred, 1)[:, None]
        scale = tl.rsqrt(squares * (1 / INNER) + 1e-5)
    return mean, scale


@triton.jit
def _weights(Gate, Out, Gain, Shift, d, c, INNER: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr):
    gate, out = tl.trans(load(Gate, d, D, c, WIDTH)), tl.trans(load(Out, c, WIDTH, d, D))
    return gate, out, load_row(Gain, d, INNER).to(out.dtype), load_row(Shift, d, INNER).to(out.dtype)


@triton.jit
def _add_gated(result, y, mean, scale, normal, weights):
    gate, out, gain, shift = weights
    value = (y * scale - mean * scale).to(out.dtype) * gain + shift
    return multiply(value * silu(multiply(normal, gate, None), out.dtype), out, result)


@triton.jit(do_not_specialize=["height", "width", "down", "across", "pixels"])
def merge(
    X, Y, Gate, Out, Gain, Shift, Skip, Regions, Up, Result, height, width, down, across, pixels,
    REGION: tl.constexpr, COARSE_WIDTH: tl.constexpr, COARSE_SPAN: tl.constexpr, INNER: tl.constexpr, D: tl.constexpr,
    C: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    """There are `down` by `across` regions for each picture of `height` by `width`."""
    c, d, r = tl.arange(0, SPAN), tl.arange(0, BLOCK), tl.arange(0, COARSE_SPAN)
    if D <= BLOCK:
        weights = _weights(Gate, Out, Gain, Shift, d, c, INNER, D, WIDTH)
    if Regions is not None:
        up = tl.trans(load(Up, c, WIDTH, r, COARSE_WIDTH))
    if Skip is not None:
        skip = load_row(Skip, c, C).to(X.dtype.element_ty)
    for first in tl.range(tl.program_id(0) * ROWS, pixels, tl.num_programs(0) * ROWS, num_stages=STAGES):
        rows = first + tl.arange(0, ROWS)
        x = load(X, rows, pixels, c, WIDTH)
        mean, scale = _moments(Y, rows, pixels, INNER, D, BLOCK)
        normal = lifted(x, C, True)
        result = tl.full([ROWS, SPAN], 0.0, tl.float32)
        if D <= BLOCK:
            result = _add_gated(result, load(Y, rows, pixels, d, D), mean, scale, normal, weights)
        else:
            for start in range(0, D, BLOCK):
                some = _weights(Gate, Out, Gain, Shift, start + d, c, INNER, D, WIDTH)
                result = _add_gated(result, load(Y, rows, pixels, start + d, D), mean, scale, normal, some)
        if Regions is not None:
            line = rows // width
            region = (line // height * down + line % height // REGION) * across + rows % width // REGION
            result = multiply(load(Regions, region, pixels // (height * width) * down * across, r, COARSE_WIDTH), up, result)
        if Skip is not None:
            result = result.to(x.dtype) + skip * x
        store(Result, rows, pixels, c, WIDTH, result)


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
    normal = lifted(load(X, rows, pixels, c, WIDTH), C, True)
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
    x = load(X, rows, pixels, c, WIDTH)
    exact, spread = normalise(x, C)
    dx = normalise_backward(dnormal, exact, spread, C)
    if Skip is not None:
        dx += load_row(Skip, c, C) * dresult
        add_column_sums(DSkip, c, C, x.to(tl.float32) * dresult)
    store(DX, rows, pixels, c, WIDTH, dx)

"""The mixer's step after its scan: the norm, the gate, the projection, the regions and the skip.

INNER channels are stored D wide.
"""

# mypy: allow-untyped-defs
import triton
import triton.language as tl

from himamba_cli.kernels.gpu.features import pixel_kernel
from himamba_cli.kernels.gpu.tiles import (
    add,
    add_row,
    fma,
    lifted,
    load,
    load_row,
    moments,
    multiply,
    normalise_backward,
    silu,
    silu_slope,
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
    return multiply(value * silu(multiply(normal, gate, None).to(out.dtype)), out, result)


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
    if Regions is not None and COARSE_WIDTH <= COARSE_SPAN:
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
            regions = pixels // (height * width) * down * across
            if COARSE_WIDTH <= COARSE_SPAN:
                result = multiply(load(Regions, region, regions, r, COARSE_WIDTH), up, result)
            else:
                for start in range(0, COARSE_WIDTH, COARSE_SPAN):
                    part = tl.trans(load(Up, c, WIDTH, start + r, COARSE_WIDTH))
                    result = multiply(load(Regions, region, regions, start + r, COARSE_WIDTH), part, result)
        if Skip is not None:
            result = result.to(x.dtype) + skip * x
        store(Result, rows, pixels, c, WIDTH, result)


@pixel_kernel
def merge_backward(
    Normal, Y, Gate, Out, Gain, Shift, DResult, DY, DNormal, DGate, DOut, DZ, Gated, DGain, DShift, pixels,
    INNER: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Tiles are (channels, pixels), which leaves sums over pixels to one thread.

    With several blocks, it leaves DZ and Gated in place of DNormal, DGate and DOut, and DY is the gradient of y's norm.
    """
    c, d = tl.arange(0, SPAN), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate, out = load(Gate, d, D, c, WIDTH), tl.trans(load(Out, c, WIDTH, d, D))
    dtype: tl.constexpr = Gate.dtype.element_ty
    gain, shift = (
        tl.load(Gain + d, d < INNER, 0.0)[:, None].to(dtype),
        tl.load(Shift + d, d < INNER, 0.0)[:, None].to(dtype),
    )
    dgate, dgain = tl.full([BLOCK, SPAN], 0.0, tl.float32), tl.full([BLOCK], 0.0, tl.float32)
    dout, dshift = dgate, dgain
    for start in tl.range(tl.program_id(0) * ROWS, pixels, tl.num_programs(0) * ROWS, num_stages=STAGES):
        rows = start + tl.arange(0, ROWS)
        normal, dresult = load(Normal, rows, pixels, c, WIDTH), load(DResult, rows, pixels, c, WIDTH)
        mean, scale = _moments(Y, rows, pixels, INNER, D, BLOCK)
        y = (load(Y, rows, pixels, tl.arange(0, BLOCK) if D <= BLOCK else d, D) * scale - mean * scale).to(dtype)
        z, dgated = multiply(gate, tl.trans(normal), None).to(dtype), multiply(out, tl.trans(dresult), None).to(dtype)
        turned, opened = tl.trans(y), silu(z)
        value, dvalue = fma(turned, gain, shift), dgated * opened
        dz = dgated * value * silu_slope(z)
        dgain, dshift = dgain + tl.sum((dvalue * turned).to(tl.float32), 1), dshift + tl.sum(dvalue.to(tl.float32), 1)
        dy = tl.trans(dvalue * gain)
        if D <= BLOCK:
            dgate, dout = multiply(dz, normal, dgate), multiply(value * opened, dresult, dout)
            store(DNormal, rows, pixels, c, WIDTH, tl.trans(multiply(tl.trans(gate), dz, None)))
            dy = normalise_backward(dy, y, scale, INNER)
        else:
            store(DZ, rows, pixels, d, D, tl.trans(dz))
            store(Gated, rows, pixels, d, D, tl.trans(value * opened))
        store(DY, rows, pixels, d, D, dy)
    if D <= BLOCK:
        add(DGate, d, D, c, WIDTH, dgate)
        add(DOut, c, WIDTH, d, D, tl.trans(dout))
    add_row(DGain, d, INNER, dgain)
    add_row(DShift, d, INNER, dshift)

"""What kernels do to a run of pixels, each step beside its gradient. Gradients of weights accumulate."""

from himamba_cli.kernels.cpu.rows import (
    Rows,
    load,
    load_edge,
    load_one,
    on_stack,
    part,
    slot,
    store,
    store_edge,
    totals,
)
from himamba_cli.kernels.cpu.simd import LANES, Vector, sigmoid, softplus, splat, square_root, step, swish

SEGMENT = 48  # pixels that go through all of a kernel's steps together, so that they stay in cache
EPSILON = 1e-5


@step
def add(x: Rows, row: int, column: int, value: Vector) -> None:
    store(x, row, column, load(x, row, column) + value)


@step
def clear(x: Rows) -> None:
    for i in range(x.height):
        for c in range(0, x.width, LANES):
            store_edge(x, i, c, splat(0))


@step
def copy(x: Rows, out: Rows) -> None:
    for i in range(x.height):
        for c in range(0, x.width, LANES):
            store_edge(out, i, c, load_edge(x, i, c))


@step
def add_scaled(y: Rows, x: Rows, scale: Rows, out: Rows) -> None:
    """out = y + scale * x"""
    for i in range(x.height):
        for c in range(0, x.width, LANES):
            store_edge(out, i, c, load(y, i, c) + load(scale, 0, c) * load_edge(x, i, c))


@step
def add_sums(x: Rows, out: Rows) -> None:
    for c in range(0, x.width, LANES):
        sums = load(out, 0, c)
        for i in range(x.height):
            sums += load(x, i, c)
        store(out, 0, c, sums)


@step
def add_product_sums(x: Rows, y: Rows, out: Rows) -> None:
    for c in range(0, x.width, LANES):
        sums = load(out, 0, c)
        for i in range(x.height):
            sums += load_edge(x, i, c) * load_edge(y, i, c)
        store(out, 0, c, sums)


@step
def _moments(x: Rows, out: Rows) -> None:
    """For up to `LANES` pixels, the scale and shift that standardise each, in the first two rows of `out`."""
    for i in range(x.height):
        sums, squares = splat(0), splat(0)
        for c in range(0, x.width, LANES):
            value = load_edge(x, i, c)
            sums += value
            squares += value * value
        store(out, i, 0, sums)
        store(out, LANES + i, 0, squares)
    mean = totals(out, 0, 0) / x.width
    scale = 1.0 / square_root(abs(totals(out, LANES, 0) / x.width - mean * mean) + EPSILON)
    store(out, 0, 0, scale)
    store(out, 1, 0, mean * scale)


@step
def normalise(x: Rows, norm: Rows, out: Rows) -> None:
    """`norm` has the gain and the bias."""
    moments = on_stack()
    for first in range(0, x.height, LANES):
        run = part(x, first, min(LANES, x.height - first))
        _moments(run, moments)
        for c in range(0, x.width, LANES):
            gain, bias = load(norm, 0, c), load(norm, 1, c)
            for i in range(run.height):
                standard = load_edge(run, i, c) * load_one(moments, 0, i) - load_one(moments, 1, i)
                store(out, first + i, c, standard * gain + bias)


@step
def normalise_backward(x: Rows, norm: Rows, d: Rows, d_norm: Rows) -> None:
    """Turns `d` from the gradient of the result into that of `x`."""
    moments, sums = on_stack(), on_stack()
    for first in range(0, x.height, LANES):
        run, d_run = part(x, first, min(LANES, x.height - first)), part(d, first, 0)
        _moments(run, moments)
        clear(sums)
        for c in range(0, x.width, LANES):
            gain, d_gain, d_bias = load(norm, 0, c), load(d_norm, 0, c), load(d_norm, 1, c)
            for i in range(run.height):
                standard = load_edge(run, i, c) * load_one(moments, 0, i) - load_one(moments, 1, i)
                gradient = load(d_run, i, c)
                d_gain, d_bias = d_gain + gradient * standard, d_bias + gradient
                add(sums, i, 0, gradient * gain)
                add(sums, LANES + i, 0, gradient * gain * standard)
            store(d_norm, 0, c, d_gain)
            store(d_norm, 1, c, d_bias)
        store(moments, 2, 0, totals(sums, 0, 0) / x.width)
        store(moments, 3, 0, totals(sums, LANES, 0) / x.width)
        for c in range(0, x.width, LANES):
            for i in range(run.height):
                standard = load_edge(run, i, c) * load_one(moments, 0, i) - load_one(moments, 1, i)
                centred = load(d_run, i, c) * load(norm, 0, c) - load_one(moments, 2, i)
                store_edge(d_run, i, c, (centred - standard * load_one(moments, 3, i)) * load_one(moments, 0, i))


@step
def depthwise(ring: Rows, line: int, first: int, taps: Rows, bias: Rows, out: Rows) -> None:
    """A 3x3 round `line` of a ring whose lines have a zero pixel at each end, from pixel `first` on."""
    above, here, below = slot(ring, line - 1), slot(ring, line), slot(ring, line + 1)
    for c in range(0, out.width, LANES):
        w0, w1, w2 = load(taps, 0, c), load(taps, 1, c), load(taps, 2, c)
        w3, w4, w5 = load(taps, 3, c), load(taps, 4, c), load(taps, 5, c)
        w6, w7, w8 = load(taps, 6, c), load(taps, 7, c), load(taps, 8, c)
        one_column = two_columns = start = load(bias, 0, c)
        for i in range(out.height + 2):
            top, middle, bottom = load(above, first + i, c), load(here, first + i, c), load(below, first + i, c)
            if i >= 2:
                store(out, i - 2, c, two_columns + w2 * top + w5 * middle + w8 * bottom)
            two_columns = one_column + w1 * top + w4 * middle + w7 * bottom
            one_column = start + w0 * top + w3 * middle + w6 * bottom


@step
def depthwise_taps_backward(ring: Rows, line: int, d: Rows, d_taps: Rows) -> None:
    for c in range(0, d.width, LANES):
        for row in range(3):
            x = slot(ring, line + row - 1)
            left, centre, right = splat(0), splat(0), splat(0)
            for i in range(d.height):
                gradient = load(d, i, c)
                left += gradient * load(x, i, c)
                centre += gradient * load(x, i + 1, c)
                right += gradient * load(x, i + 2, c)
            add(d_taps, 3 * row, c, left)
            add(d_taps, 3 * row + 1, c, centre)
            add(d_taps, 3 * row + 2, c, right)


@step
def multiply(x: Rows, y: Rows, out: Rows) -> None:
    for i in range(x.height):
        for c in range(0, x.width, LANES):
            store_edge(out, i, c, load(x, i, c) * load(y, i, c))


@step
def silu(x: Rows, out: Rows) -> None:
    for i in range(x.height):
        for c in range(0, x.width, LANES):
            store(out, i, c, swish(load(x, i, c)))


@step
def silu_backward(x: Rows, d: Rows, out: Rows) -> None:
    for i in range(x.height):
        for c in range(0, x.width, LANES):
            value = load(x, i, c)
            gate = sigmoid(value)
            store(out, i, c, load(d, i, c) * gate * (1.0 + value * (1.0 - gate)))


@step
def soften(x: Rows, out: Rows) -> None:
    for i in range(x.height):
        for c in range(0, x.width, LANES):
            store(out, i, c, softplus(load(x, i, c)))


@step
def soften_backward(x: Rows, d: Rows) -> None:
    for i in range(x.height):
        for c in range(0, x.width, LANES):
            store(d, i, c, load(d, i, c) * sigmoid(load(x, i, c)))

"""What both layers start with: a norm, a linear layer and a depthwise 3x3. Its folded forms and its backward pass.

A narrow layer in half precision slides (`sliding.py`). Any other goes through cuDNN as one dense 3x3.
"""

# Triton builds tuples only by adding them.
# ruff: noqa: RUF005
# mypy: allow-untyped-defs, disable-error-code="assignment,misc"
from typing import Any

import triton.language as tl
from torch import Tensor

from himamba_cli.kernels.gpu import sliding
from himamba_cli.kernels.gpu.convolution import convolve_backward
from himamba_cli.kernels.gpu.launch import ceil_div, is_narrow, padded, span
from himamba_cli.kernels.gpu.sliding import BLOCK, KEPT, TAPS
from himamba_cli.kernels.gpu.tiles import add, fma, load, multiply, store

RESIDENT = 2


def blocks_of(rows: int) -> int:
    return ceil_div(rows, BLOCK.value)


def empty_folds(like: Tensor, rows: int, channels: int, most_blocks: int) -> tuple[Any, Any, Any]:
    """Linear and taps, or else dense."""
    new, width = like.new_empty, padded(channels)
    if is_narrow(like, channels) and blocks_of(rows) <= most_blocks:
        return new(rows, width), new(rows, TAPS.value), None
    return None, None, new(rows, 3, 3, width)


@sliding.sliding_kernel
def _slide_backward(
    Normal, DHidden, Linear, Taps, DNormal, DLinear, DTaps, height, width, lines, pixels, D: tl.constexpr,
    WIDTH: tl.constexpr, SPAN: tl.constexpr, WHOLE: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """A program takes one block. The gradient slides through the mirrored taps, and meets three rows of their input."""
    c, m = tl.arange(0, SPAN), tl.arange(0, BLOCK)
    d, segments = m + tl.program_id(1) * BLOCK, sliding.own_segments(height, width, lines, pixels)
    DNormal += tl.program_id(1) * pixels.to(tl.int64) * WIDTH
    block, window = sliding.load_block(Linear, Taps, d, D, WIDTH, c)
    linear, t = block
    zero = window[0][0]
    one = zero + 1
    mirrored = t[8], t[7], t[6], t[5], t[4], t[3], t[2], t[1], t[0], zero
    identity = tl.where(m[:, None] == m[None, :], 1.0, 0.0).to(tl.float16)  # a product is how a tile gets its layout
    inputs, dlinear, dtaps = window, tl.full([BLOCK, SPAN], 0.0, tl.float32), ()
    for _ in tl.static_range(TAPS):
        dtaps = dtaps + (zero.to(tl.float32),)
    for step in tl.range(-2, lines + 1, num_stages=STAGES):
        dhidden = load(DHidden, sliding.needed(segments, step, height, width, pixels), pixels, d, D)
        below = load(Normal, sliding.finished(segments, step + 1, height, width, lines, pixels), pixels, c, WIDTH)
        g, h = (
            sliding.by_position(identity, tl.trans(dhidden), WHOLE),
            sliding.by_position(linear, tl.trans(below), WHOLE),
        )
        inputs, sums = (inputs[0], inputs[1], (h[1], h[2], h[3], h[4], h[5], h[6])), ()
        for k in tl.static_range(9):
            total = zero
            for j in tl.static_range(KEPT):
                total = fma(g[j + 2 - k % 3], inputs[k // 3][j], total)
            sums = sums + (dtaps[k] + total,)
        total, own, level, lower = zero, ((step >= 0) & (step < lines)).to(tl.float16), (), ()
        for j in tl.static_range(KEPT):
            total = fma(g[j + 1], own, total)
            # Triton loads ahead only if every value that the loop passes on is computed in it.
            level, lower = level + (fma(inputs[1][j], one, zero),), lower + (fma(inputs[2][j], one, zero),)
        dtaps, inputs = sums + (dtaps[9] + total,), (level, lower)
        done, window = sliding.slide(mirrored, window, g)
        dinput, rows = sliding.as_tile(done), sliding.finished(segments, step - 1, height, width, lines, pixels)
        dlinear = multiply(dinput, load(Normal, rows, pixels, c, WIDTH), dlinear)
        store(DNormal, rows, pixels, c, WIDTH, tl.dot(tl.trans(dinput), linear, out_dtype=tl.float16))
    add(DLinear, d, D, c, WIDTH, dlinear)
    for k in tl.static_range(TAPS):
        tl.atomic_add(DTaps + d * TAPS + k, tl.sum(dtaps[k], 1), d < D, sem="relaxed")


def depthwise_backward(dhidden: Tensor, normal: Tensor, folded: Any, dfolded: Any) -> tuple[list[Tensor], Any]:
    """The parts of the norm's gradient, and `dfolded` with the gradients of this step's folds."""
    if folded.dense is not None:
        dnormal, ddense = convolve_backward(dhidden, normal, folded.dense)
        return [dnormal], dfolded._replace(dense=ddense)
    rows, width = folded.linear.shape
    parts = normal.new_empty(blocks_of(rows), *normal.shape)
    sliding.over_segments(
        _slide_backward, normal, dhidden, folded.linear, folded.taps, parts, dfolded.linear, dfolded.taps,
        resident=RESIDENT, split=len(parts), D=rows, WIDTH=width, SPAN=span(width),
    )  # fmt: skip
    return list(parts), dfolded

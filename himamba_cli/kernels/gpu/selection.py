"""The mixer's step before its scan: the convolution, SiLU, and the projection to B, C and the inputs of delta.

Inner channels are stored D wide. The projection is P wide: B, C, RANK inputs of delta, a 1 for delta's bias, and
zeros. The scan reads the first PITCH of them from `BC`; only the backward pass needs `Selected`, which has them all.
"""

# Triton builds tuples only by adding them.
# ruff: noqa: RUF005
# mypy: allow-untyped-defs, disable-error-code=assignment
import triton
import triton.language as tl

from himamba_cli.kernels.gpu.features import pixel_kernel
from himamba_cli.kernels.gpu.sliding import (
    BLOCK as SLID,
)
from himamba_cli.kernels.gpu.sliding import (
    KEPT,
    PIXELS,
    as_tile,
    finished,
    load_block,
    own_segments,
    read_line,
    slide,
    sliding_kernel,
)
from himamba_cli.kernels.gpu.tiles import load, multiply, own_rows, sigmoid, silu, store


@triton.jit
def _store_selected(BC, Selected, rows, pixels, selected, ONE: tl.constexpr, PITCH: tl.constexpr):
    p = tl.arange(0, selected.shape[1])
    store(BC, rows, pixels, p, PITCH, selected)
    if Selected is not None:
        store(Selected, rows, pixels, p, selected.shape[1], tl.where(p[None, :] == ONE, 1.0, selected))


@pixel_kernel
def select(
    Pre, XProj, U, BC, Selected, pixels, D: tl.constexpr, ONE: tl.constexpr, P: tl.constexpr, PITCH: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """From the convolution's result."""
    rows, p = own_rows(ROWS), tl.arange(0, P)
    selected = tl.full([ROWS, P], 0.0, tl.float32)
    for start in range(0, D, BLOCK):
        d = start + tl.arange(0, BLOCK)
        pre = load(Pre, rows, pixels, d, D)
        u = silu(pre, pre.dtype)
        store(U, rows, pixels, d, D, u)
        selected = multiply(u, tl.trans(load(XProj, p, P, d, D)), selected)
    _store_selected(BC, Selected, rows, pixels, selected, ONE, PITCH)


@sliding_kernel
def slide_select(
    X, Linear, Taps, XProj, U, BC, Normal, Pre, Selected, height, width, lines, pixels, D: tl.constexpr,
    ONE: tl.constexpr, P: tl.constexpr, PITCH: tl.constexpr, C: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr,
    BLOCKS: tl.constexpr, WHOLE: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """From the features."""
    c, p, segments = tl.arange(0, SPAN), tl.arange(0, P), own_segments(height, width, lines, pixels)
    blocks, windows, projections = (), (), ()
    for b in tl.static_range(BLOCKS):
        block, window = load_block(Linear, Taps, tl.arange(0, SLID) + b * SLID, D, WIDTH, c)
        blocks, windows = blocks + (block,), windows + (window,)
        projections = projections + (tl.trans(load(XProj, p, P, tl.arange(0, SLID) + b * SLID, D)),)
    for step in tl.range(-1, lines + 1, num_stages=STAGES):
        normal = read_line(X, Normal, segments, step, height, width, lines, pixels, C, WIDTH, c)
        rows = finished(segments, step - 1, height, width, lines, pixels)
        selected, moved = tl.full([PIXELS, P], 0.0, tl.float32), ()
        for b in tl.static_range(BLOCKS):
            d = tl.arange(0, SLID) + b * SLID
            pre, next_window = slide(blocks[b], windows[b], normal, WHOLE)
            if Pre is not None:
                store(Pre, rows, pixels, d, D, tl.trans(as_tile(pre)))
            kept, moved = (), moved + (next_window,)
            for j in tl.static_range(KEPT):
                kept = kept + (silu(pre[j], tl.float16),)
            u = tl.trans(as_tile(kept))
            store(U, rows, pixels, d, D, u)
            selected = multiply(u, projections[b], selected)
        windows = moved
        _store_selected(BC, Selected, rows, pixels, selected, ONE, PITCH)


@pixel_kernel
def select_backward(
    Pre, XProj, DtProj, DU, DLogit, DBC, DSelected, DPre, pixels, D: tl.constexpr, N: tl.constexpr,
    P: tl.constexpr, PARTS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    rows, p = own_rows(ROWS), tl.arange(0, P)
    dselected = tl.full([ROWS, P], 0.0, tl.float32)
    for start in range(0, D, BLOCK):
        d = start + tl.arange(0, BLOCK)
        dselected = multiply(load(DLogit, rows, pixels, d, D), load(DtProj, d, D, p, P), dselected)
    for part in tl.static_range(PARTS):
        dselected += load(DBC, rows.to(tl.int64) * PARTS + part, pixels.to(tl.int64) * PARTS, p, 2 * N)
    store(DSelected, rows, pixels, p, P, dselected)
    for start in range(0, D, BLOCK):
        d = start + tl.arange(0, BLOCK)
        du = multiply(dselected, load(XProj, p, P, d, D), None) + load(DU, rows, pixels, d, D)
        pre = load(Pre, rows, pixels, d, D).to(tl.float32)
        share = sigmoid(pre)
        store(DPre, rows, pixels, d, D, du * share * (1 + pre * (1 - share)))

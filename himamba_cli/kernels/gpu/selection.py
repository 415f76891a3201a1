"""The mixer's step before its scan: the convolution, SiLU, and the projection to B, C and the inputs of delta.

Inner channels are stored D wide. A tile of the projection is P wide, and its first PITCH columns are stored, in `BC`.
"""

# Triton builds tuples only by adding them.
# ruff: noqa: RUF005
# mypy: allow-untyped-defs, disable-error-code=assignment
import triton.language as tl

from himamba_cli.kernels.gpu import sliding
from himamba_cli.kernels.gpu.features import pixel_kernel
from himamba_cli.kernels.gpu.tiles import add, load, multiply, silu, silu_slope, store


@pixel_kernel
def select(
    Pre, XProj, U, BC, pixels, D: tl.constexpr, P: tl.constexpr, PITCH: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """From the convolution's result."""
    p = tl.arange(0, P)
    for start in tl.range(tl.program_id(0) * ROWS, pixels, tl.num_programs(0) * ROWS, num_stages=STAGES):
        rows, selected = start + tl.arange(0, ROWS), tl.full([ROWS, P], 0.0, tl.float32)
        for block in range(0, D, BLOCK):
            d = block + tl.arange(0, BLOCK)
            pre = load(Pre, rows, pixels, d, D)
            u = silu(pre)
            store(U, rows, pixels, d, D, u)
            selected = multiply(u, tl.trans(load(XProj, p, P, d, D)), selected)
        store(BC, rows, pixels, p, PITCH, selected)


@sliding.sliding_kernel
def slide_select(
    X, Linear, Taps, XProj, U, BC, Normal, Pre, height, width, lines, pixels, D: tl.constexpr, P: tl.constexpr,
    PITCH: tl.constexpr, C: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr, BLOCKS: tl.constexpr,
    WHOLE: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """From the features."""
    c, m, p = tl.arange(0, SPAN), tl.arange(0, sliding.BLOCK), tl.arange(0, P)
    segments, blocks, windows, projections = sliding.own_segments(height, width, lines, pixels), (), (), ()
    for b in tl.static_range(BLOCKS):
        block, window = sliding.load_block(Linear, Taps, m + b * sliding.BLOCK, D, WIDTH, c)
        blocks, windows = blocks + (block,), windows + (window,)
        projections = projections + (tl.trans(load(XProj, p, P, m + b * sliding.BLOCK, D)),)
    for step in tl.range(-1, lines + 1, num_stages=STAGES):
        normal = sliding.read_line(X, Normal, segments, step, height, width, lines, pixels, C, WIDTH, c)
        rows = sliding.finished(segments, step - 1, height, width, lines, pixels)
        selected, moved = tl.full([sliding.PIXELS, P], 0.0, tl.float32), ()
        for b in tl.static_range(BLOCKS):
            pre, next_window = sliding.slide(blocks[b][1], windows[b], sliding.by_position(blocks[b][0], normal, WHOLE))
            if Pre is not None:
                store(Pre, rows, pixels, m + b * sliding.BLOCK, D, tl.trans(sliding.as_tile(pre)))
            kept, moved = (), moved + (next_window,)
            for j in tl.static_range(sliding.KEPT):
                kept = kept + (silu(pre[j]),)
            u = tl.trans(sliding.as_tile(kept))
            store(U, rows, pixels, m + b * sliding.BLOCK, D, u)
            selected = multiply(u, projections[b], selected)
        windows = moved
        store(BC, rows, pixels, p, PITCH, selected)


@pixel_kernel
def select_backward(
    Pre, BC, XProj, DtProj, DU, DLogit, DBC, DPre, DXProj, DDtProj, pixels, D: tl.constexpr, N: tl.constexpr,
    RANK: tl.constexpr, P: tl.constexpr, PITCH: tl.constexpr, PARTS: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """The gradient of delta's bias is the column of DDtProj after delta's inputs."""
    p, d = tl.arange(0, P), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x_proj, dt_proj = load(XProj, p, P, d, D), load(DtProj, d, D, p, P)
    dx_proj, ddt_proj = tl.full([BLOCK, P], 0.0, tl.float32), tl.full([BLOCK, P], 0.0, tl.float32)
    for start in tl.range(tl.program_id(0) * ROWS, pixels, tl.num_programs(0) * ROWS, num_stages=STAGES):
        rows = start + tl.arange(0, ROWS)
        dlogit = load(DLogit, rows, pixels, d, D)
        dselected = multiply(dlogit, dt_proj, None)
        for other in range(1, tl.cdiv(D, BLOCK)):
            e = (tl.program_id(1) + other) % tl.cdiv(D, BLOCK) * BLOCK + tl.arange(0, BLOCK)
            dselected = multiply(load(DLogit, rows, pixels, e, D), load(DtProj, e, D, p, P), dselected)
        for part in tl.static_range(PARTS):
            dselected += load(DBC, rows.to(tl.int64) * PARTS + part, pixels.to(tl.int64) * PARTS, p, 2 * N)
        dselected = dselected.to(dlogit.dtype)
        selected = tl.where(p[None, :] == 2 * N + RANK, 1.0, load(BC, rows, pixels, p, PITCH)).to(dlogit.dtype)
        ddt_proj = multiply(tl.trans(dlogit), selected, ddt_proj)
        du = multiply(dselected, x_proj, None).to(dlogit.dtype) + load(DU, rows, pixels, d, D)
        pre = load(Pre, rows, pixels, d, D)
        store(DPre, rows, pixels, d, D, du * silu_slope(pre))
        dx_proj = multiply(tl.trans(silu(pre)), dselected, dx_proj)
    add(DXProj, p, P, d, D, tl.trans(dx_proj))
    add(DDtProj, d, D, p, P, ddt_proj)

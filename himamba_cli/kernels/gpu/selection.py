"""The mixer's step before its scan: SiLU, and the projections to delta, B and C.

INNER channels are stored D wide. `Selected` is P wide: B, C, a 1, zeros, and last the inputs of delta.
Only the backward pass needs it.
"""

# mypy: allow-untyped-defs
import triton.language as tl

from himamba_cli.kernels.gpu.features import pixel_kernel
from himamba_cli.kernels.gpu.tiles import load, load_row, multiply, own_rows, sigmoid, softplus, store, with_one


@pixel_kernel
def select(
    Pre, XProj, DtProj, DtBias, U, Delta, BC, Selected, pixels, INNER: tl.constexpr, D: tl.constexpr,
    N: tl.constexpr, P: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    rows, p = own_rows(ROWS), tl.arange(0, P)
    selected = tl.full([ROWS, P], 0.0, tl.float32)
    for start in range(0, D, BLOCK):
        d = start + tl.arange(0, BLOCK)
        pre = load(Pre, rows, pixels, d, D).to(tl.float32)
        u = (pre * sigmoid(pre)).to(U.dtype.element_ty)
        store(U, rows, pixels, d, D, u)
        selected = multiply(u, tl.trans(load(XProj, p, P, d, D)), selected)
    store(BC, rows, pixels, p, 2 * N, selected)
    if Selected is not None:
        store(Selected, rows, pixels, p, P, with_one(selected, 2 * N))
    for start in range(0, D, BLOCK):
        d = start + tl.arange(0, BLOCK)
        logit = multiply(selected, tl.trans(load(DtProj, d, D, p, P)), None) + load_row(DtBias, d, INNER)
        store(Delta, rows, pixels, d, D, softplus(logit))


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

"""The mixer: `selection.py`, `scan.py` and `merging.py`, forward and backward."""

# mypy: allow-untyped-defs
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from himamba_cli.kernels.gpu import sliding
from himamba_cli.kernels.gpu.convolution import convolve
from himamba_cli.kernels.gpu.depthwise import blocks_of, depthwise_backward, empty_folds
from himamba_cli.kernels.gpu.features import feature_sizes, new_features, norm, norm_backward, packed
from himamba_cli.kernels.gpu.folding import STRIP, FoldCache, fold_input, fold_matrix, zeros_like_each
from himamba_cli.kernels.gpu.launch import Tiling, ceil_div, launch, on_tensor_cores, over_tiles, padded, span, tiling
from himamba_cli.kernels.gpu.merging import merge, merge_backward
from himamba_cli.kernels.gpu.pooling import pool
from himamba_cli.kernels.gpu.products import add_outer
from himamba_cli.kernels.gpu.scan import Scan
from himamba_cli.kernels.gpu.selection import select, select_backward, slide_select
from himamba_cli.kernels.gpu.tiles import LOG2E, load, own_rows, store
from himamba_cli.kernels.layers import Direction, Fusion, Mixer

MOST_BLOCKS = 2  # of a sliding kernel
MERGE = Tiling(rows=64, block=128, warps=4, stages=3, resident=2)
MERGE_BACKWARD = Tiling(rows=32, block=128, warps=8, stages=3, resident=1)
SELECT_BACKWARD = Tiling(rows=32, block=128, warps=4, stages=3, resident=2)


class Parameters(NamedTuple):
    gain: Tensor
    shift: Tensor
    in_proj: Tensor
    taps: Tensor
    taps_bias: Tensor
    x_proj: Tensor
    dt_proj: Tensor
    dt_bias: Tensor
    A_log: Tensor
    straight: Tensor
    out_gain: Tensor
    out_shift: Tensor
    out_proj: Tensor

    def sizes(self) -> dict[str, int]:
        (inner, rank), states = self.dt_proj.shape, self.A_log.shape[1]
        return {"INNER": inner, "D": padded(inner), "RANK": rank, "N": states, "P": span(2 * states + rank + 1)}


class Folded(NamedTuple):
    linear: Any  # (D, WIDTH)
    taps: Any  # (D, 10)
    dense: Any  # (D, 3, 3, WIDTH), in place of those two
    gate: Tensor  # (D, WIDTH)
    x_proj: Tensor  # (P, D)
    dt_proj: Tensor  # (D, P)
    rates: Tensor  # (N + 2 + RANK, D)
    out: Tensor  # (WIDTH, D), times the mixer's share of a fusion


@triton.jit
def _fold_mixer(
    raw, draw, folded, Share, DShare, Up, DUp, FoldedUp, INNER: tl.constexpr, D: tl.constexpr, RANK: tl.constexpr,
    N: tl.constexpr, P: tl.constexpr, C: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr,
    COARSE: tl.constexpr, COARSE_WIDTH: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    d, c, p = own_rows(STRIP), tl.arange(0, SPAN), tl.arange(0, P)
    fold_input(raw, draw, folded.linear, folded.taps, folded.dense, 0, 0, INNER, D, C, WIDTH, SPAN, False, BACKWARD)
    fold_input(raw, draw, folded.gate, None, None, 1, 0, INNER, D, C, WIDTH, SPAN, False, BACKWARD)
    moved = tl.where(p < RANK, p + 2 * N, tl.where(p < RANK + 2 * N, p - RANK, p))  # B and C first
    fold_matrix(raw.x_proj, draw.x_proj, p, d, RANK + 2 * N, INNER, 1.0, folded.x_proj, moved, d, P, D, BACKWARD)
    fold_matrix(raw.dt_proj, draw.dt_proj, d, p, INNER, RANK, 1.0, folded.dt_proj, d, moved, D, P, BACKWARD)
    rates = tl.exp2(load(raw.A_log, d, INNER, p, N).to(tl.float32) * LOG2E) * -LOG2E
    if BACKWARD:
        store(draw.A_log, d, INNER, p, N, rates * tl.trans(load(folded.rates, p, N, d, D)))
        tl.store(draw.straight + d, tl.load(folded.rates + N * D + d), d < INNER)
        tl.store(draw.dt_bias + d, tl.load(folded.dt_proj + d * P + 2 * N + RANK), d < INNER)  # the column of ones
    else:
        store(folded.rates, p, N, d, D, tl.trans(rates))
        tl.store(folded.rates + N * D + d, tl.load(raw.straight + d, d < INNER, 0.0))
        tl.store(folded.rates + (N + 1) * D + d, tl.load(raw.dt_bias + d, d < INNER, 0.0))
        store(folded.rates + (N + 2) * D, p, RANK, d, D, tl.trans(load(raw.dt_proj, d, INNER, p, RANK)))
    if Share is None:
        fold_matrix(raw.out_proj, draw.out_proj, c, d, C, INNER, 1.0, folded.out, c, d, WIDTH, D, BACKWARD)
    else:
        share = tl.load(Share + c, c < C, 0.0)[:, None]
        dshare = fold_matrix(raw.out_proj, draw.out_proj, c, d, C, INNER, share, folded.out, c, d, WIDTH, D, BACKWARD)
        for start in range(tl.program_id(0) * STRIP, COARSE_WIDTH, D):
            r = start + tl.arange(0, STRIP)
            dshare -= fold_matrix(Up, DUp, c, r, C, COARSE, 1 - share, FoldedUp, c, r, WIDTH, COARSE_WIDTH, BACKWARD)
        if BACKWARD:
            tl.atomic_add(DShare + c, tl.sum(dshare, 1), c < C, sem="relaxed")


def _launch_fold(
    raw: Parameters, share: Tensor | None, up: Tensor | None, folded: Folded, folded_up: Tensor | None,
    draw: Parameters | None = None, dshare: Tensor | None = None, dup: Tensor | None = None,
) -> None:  # fmt: skip
    sizes, coarse = raw.sizes(), 0 if up is None else up.shape[1]
    launch(
        _fold_mixer, (sizes["D"] // STRIP.value,), raw, draw or raw, folded, share, dshare, up, dup, folded_up, **sizes,
        **feature_sizes(len(raw.gain)), COARSE=coarse, COARSE_WIDTH=padded(coarse), BACKWARD=bool(draw),
    )  # fmt: skip


def _fold(raw: Parameters, share: Tensor | None, up: Tensor | None, like: Tensor) -> tuple[Folded, Tensor | None]:
    sizes, width, new = raw.sizes(), padded(len(raw.gain)), like.new_empty
    inner, selected = sizes["D"], sizes["P"]
    folded = Folded(
        *empty_folds(like, inner, width, MOST_BLOCKS), new(inner, width), new(selected, inner),
        new(inner, selected), new(sizes["N"] + 2 + sizes["RANK"], inner, dtype=torch.float32), new(width, inner),
    )  # fmt: skip
    folded_up = None if up is None else new(width, padded(up.shape[1]))
    _launch_fold(raw, share, up, folded, folded_up)
    return folded, folded_up


def _select(x: Tensor, raw: Parameters, folded: Folded, training: bool) -> tuple[Tensor, Tensor, list[Any]]:
    """u and bc, and for the backward pass the norm and the convolution's result."""
    sizes, channels, grid = raw.sizes(), len(raw.gain), x.shape[:3]
    constants = {"D": sizes["D"], "P": sizes["P"], "PITCH": ceil_div(2 * sizes["N"] + sizes["RANK"], 4) * 4}
    u, bc = x.new_empty(*grid, sizes["D"]), folded.rates.new_empty(*grid, constants["PITCH"])
    if folded.dense is None:
        normal, pre = (torch.empty_like(x), torch.empty_like(u)) if training else (None, None)
        blocks = blocks_of(sizes["D"])
        sliding.over_segments(
            slide_select, x, folded.linear, folded.taps, folded.x_proj, u, bc, normal, pre,
            resident=sliding.RESIDENT[blocks], BLOCKS=blocks, **constants, **feature_sizes(channels),
        )  # fmt: skip
    else:
        normal = norm(x, channels)
        pre = convolve(normal, folded.dense)
        over_tiles(select, tiling(x, sizes["D"]), pre, folded.x_proj, u, bc, **constants)
    return u, bc, [normal, pre] if training else []


def _scan_type(x: Tensor, training: bool) -> torch.dtype:
    """The scan's output grows as the cube of its input. In training it can outgrow float16, and no one would retry."""
    if not training:
        return x.dtype
    return torch.bfloat16 if on_tensor_cores(x) else torch.float32


def _merge_backward(
    normal: Tensor, y: Tensor, dresult: Tensor, raw: Parameters, folded: Folded, draw: Parameters, dfolded: Folded
) -> tuple[Tensor, Tensor]:
    """The gradient of y, and the gate's part of the norm's."""
    (inner, width), used, dy = folded.gate.shape, len(raw.out_gain), torch.empty_like(y)
    tiles = tiling(normal, inner, MERGE_BACKWARD)
    run = partial(
        over_tiles, merge_backward, tiles, normal, y, folded.gate, folded.out, raw.out_gain, raw.out_shift, dresult, dy,
        split=ceil_div(inner, tiles.block), INNER=used, D=inner, WIDTH=width, SPAN=span(width),
    )  # fmt: skip
    if inner <= tiles.block:
        run(dnormal := torch.empty_like(normal), dfolded.gate, dfolded.out, None, None, draw.out_gain, draw.out_shift)
        return dy, dnormal
    dz, gated = normal.new_empty(2, *y.shape)
    run(None, None, None, dz, gated, draw.out_gain, draw.out_shift)
    add_outer(dfolded.gate, dz, normal)
    add_outer(dfolded.out, dresult, gated)
    return norm_backward(y, [dy], used), dz @ folded.gate


class _Mixer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, folds: tuple[Folded, Tensor | None], direction: Direction, region: int, training: bool, x: Tensor,
        regions: Tensor | None, skip: Tensor | None, share: Tensor | None, up: Tensor | None, *parameters: Tensor,
    ) -> Tensor:  # fmt: skip
        (folded, folded_up), raw = folds, Parameters(*parameters)
        sizes, channels = raw.sizes(), len(raw.gain)
        u, bc, kept = _select(x, raw, folded, training)

        ctx.folds, ctx.scan, ctx.region = folds, Scan(u, sizes["N"], direction, sizes["RANK"]), region
        delta = torch.empty_like(u) if training else None
        y, entering = ctx.scan.forward(u, delta, bc, folded.rates, _scan_type(x, training))
        ctx.save_for_backward(*kept, u, delta, bc, x, y, entering, regions, skip, share, up, *raw)

        result, coarse = new_features(x, x.shape[:3], channels), x if regions is None else regions
        tiles = tiling(x, sizes["D"], MERGE)
        over_tiles(
            merge, tiles, x, y, folded.gate, folded.out, raw.out_gain, raw.out_shift, skip, regions, folded_up, result,
            *x.shape[1:3], *coarse.shape[1:3], REGION=region, COARSE_WIDTH=coarse.shape[3],
            COARSE_SPAN=min(span(coarse.shape[3]), tiles.block), INNER=sizes["INNER"], D=sizes["D"],
            **feature_sizes(channels),
        )  # fmt: skip
        return result

    @staticmethod
    def backward(ctx: Any, dresult: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        normal, pre, u, delta, bc, x, y, entering, regions, skip, share, up, *weights = ctx.saved_tensors
        (folded, folded_up), raw, dresult = ctx.folds, Parameters(*weights), dresult.contiguous()
        wanted = [skip, share, up, folded_up, *folded._replace(dense=None), *raw]
        dskip, dshare, dup, dfolded_up, *zeros = zeros_like_each(wanted)
        dfolded, draw = Folded(*zeros[: len(folded)]), Parameters(*zeros[len(folded) :])
        sizes, dregions = raw.sizes(), None
        del sizes["INNER"]

        if regions is not None:
            down = folded_up.T.contiguous()
            dregions, dspread = pool(dresult, down, ctx.region, regions.shape[:3], mean=False, keep=True)
            add_outer(dfolded_up, dspread, regions)

        dy, dgated = _merge_backward(normal, y, dresult, raw, folded, draw, dfolded)
        du, dlogit, dbc = ctx.scan.backward(dy, u, delta, bc, folded.rates, entering, dfolded.rates)

        dpre, tiles = torch.empty_like(pre), tiling(x, sizes["D"], SELECT_BACKWARD)
        over_tiles(
            select_backward, tiles, pre, bc, folded.x_proj, folded.dt_proj, du, dlogit, dbc, dpre,
            dfolded.x_proj, dfolded.dt_proj, split=ceil_div(sizes["D"], tiles.block), PITCH=bc.shape[3],
            PARTS=dbc.shape[3], **sizes,
        )  # fmt: skip

        dnormals, dfolded = depthwise_backward(dpre, normal, folded, dfolded)
        _launch_fold(raw, share, up, dfolded, dfolded_up, draw, dshare, dup)
        dx = norm_backward(x, [*dnormals, dgated], len(raw.gain), dresult, skip, dskip)
        return None, None, None, None, dx, dregions, dskip, dshare, dup, *draw


def run_mixer(
    x: Tensor, layer: Mixer, direction: Direction, skip: Tensor | None, fusion: Fusion | None, cache: FoldCache
) -> Tensor:
    tensors = (
        layer.norm.weight, layer.norm.bias, layer.in_proj.weight, layer.conv.weight, layer.conv.bias,
        layer.x_proj.weight, layer.dt_proj.weight, layer.dt_proj.bias, layer.A_log, layer.D,
        layer.out_norm.weight, layer.out_norm.bias, layer.out_proj.weight,
    )  # fmt: skip
    raw = Parameters(*(tensor.contiguous() for tensor in tensors if tensor is not None))
    regions, share, up, region = None, None, None, 1
    if fusion is not None:
        assert fusion.up.bias is None
        regions, region = packed(fusion.regions, x.dtype), fusion.size
        share, up = fusion.share.contiguous(), fusion.up.weight.contiguous()
    folds = cache.get(layer, (*raw, share, up), lambda: _fold(raw, share, up, x))
    skip = None if skip is None else skip.contiguous()
    return _Mixer.apply(folds, direction, region, torch.is_grad_enabled(), x, regions, skip, share, up, *raw)

"""The mixer: one convolution, then `selection.py`, `scan.py` and `merging.py`, forward and backward."""

# mypy: allow-untyped-defs
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from himamba_cli.kernels.gpu.features import Features, feature_sizes, feature_width, join_gradients, padded_values
from himamba_cli.kernels.gpu.folding import STRIP, FoldCache, fold_input, fold_matrix, zeros_like_each
from himamba_cli.kernels.gpu.launch import launch, over_pixels, padded, span, tiling
from himamba_cli.kernels.gpu.merging import merge, merge_backward
from himamba_cli.kernels.gpu.products import add_outer, convolve, convolve_backward
from himamba_cli.kernels.gpu.scan import Scan
from himamba_cli.kernels.gpu.selection import select, select_backward
from himamba_cli.kernels.gpu.tiles import LOG2E, load, own_rows, store
from himamba_cli.kernels.layers import Direction, Fusion, Mixer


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
        return {"INNER": inner, "D": padded(inner), "N": states, "P": span(rank + 2 * states + 1)}


class Folded(NamedTuple):
    dense: Tensor  # (D, 3, 3, WIDTH)
    gate: Tensor  # (D, WIDTH)
    x_proj: Tensor  # (P, D)
    dt_proj: Tensor  # (D, P)
    rates: Tensor  # (N + 1, D)
    out: Tensor  # (WIDTH, D), times the mixer's share of a fusion


@triton.jit
def _fold_mixer(
    raw, draw, folded, Share, DShare, Up, DUp, FoldedUp, INNER: tl.constexpr, D: tl.constexpr, RANK: tl.constexpr,
    N: tl.constexpr, P: tl.constexpr, C: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr,
    COARSE: tl.constexpr, COARSE_WIDTH: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    d, c, p = own_rows(STRIP), tl.arange(0, SPAN), tl.arange(0, P)
    fold_input(raw, draw, folded.dense, 0, INNER, D, C, WIDTH, SPAN, 9, False, BACKWARD)
    fold_input(raw, draw, folded.gate, 1, INNER, D, C, WIDTH, SPAN, 1, False, BACKWARD)
    moved = (p + P - RANK) % P  # B and C first
    fold_matrix(raw.x_proj, draw.x_proj, p, d, RANK + 2 * N, INNER, 1.0, folded.x_proj, moved, d, P, D, BACKWARD)
    fold_matrix(raw.dt_proj, draw.dt_proj, d, p, INNER, RANK, 1.0, folded.dt_proj, d, moved, D, P, BACKWARD)
    rates = tl.exp2(load(raw.A_log, d, INNER, p, N).to(tl.float32) * LOG2E) * -LOG2E
    if BACKWARD:
        store(draw.A_log, d, INNER, p, N, rates * tl.trans(load(folded.rates, p, N, d, D)))
        tl.store(draw.straight + d, tl.load(folded.rates + N * D + d), d < INNER)
        tl.store(draw.dt_bias + d, tl.load(folded.dt_proj + d * P + 2 * N), d < INNER)  # the column of ones
    else:
        store(folded.rates, p, N, d, D, tl.trans(rates))
        tl.store(folded.rates + N * D + d, tl.load(raw.straight + d, d < INNER, 0.0))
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
        **feature_sizes(len(raw.gain)), RANK=raw.dt_proj.shape[1], COARSE=coarse, COARSE_WIDTH=feature_width(coarse),
        BACKWARD=bool(draw),
    )  # fmt: skip


def _fold(raw: Parameters, share: Tensor | None, up: Tensor | None, like: Tensor) -> tuple[Folded, Tensor | None]:
    sizes, width, new = raw.sizes(), feature_width(len(raw.gain)), like.new_empty
    inner, selected = sizes["D"], sizes["P"]
    rates = new(sizes["N"] + 1, inner, dtype=torch.float32)
    folded = Folded(
        new(inner, 3, 3, width), new(inner, width), new(selected, inner), new(inner, selected), rates, new(width, inner)
    )
    folded_up = None if up is None else new(width, feature_width(up.shape[1]))
    _launch_fold(raw, share, up, folded, folded_up)
    return folded, folded_up


def _sum_regions(x: Tensor, size: int, grid: torch.Size) -> Tensor:
    sums = F.avg_pool2d(x.permute(0, 3, 1, 2), size, ceil_mode=True, divisor_override=1).permute(0, 2, 3, 1)
    if sums.shape[1:3] != grid:
        sums = F.pad(sums, (0, 0, 0, grid[1] - sums.shape[2], 0, grid[0] - sums.shape[1]))
    return sums.contiguous()


class _Mixer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, folds: tuple[Folded, Tensor | None], direction: Direction, region: int, training: bool, x: Tensor,
        normal: Tensor, regions: Tensor | None, skip: Tensor | None, share: Tensor | None, up: Tensor | None,
        *parameters: Tensor,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        (folded, folded_up), raw = folds, Parameters(*parameters)
        sizes, channels, grid = raw.sizes(), len(raw.gain), x.shape[:3]
        tiles = tiling(x, sizes["D"])

        pre = convolve(normal, folded.dense)
        u, delta, bc = torch.empty_like(pre), torch.empty_like(pre), folded.rates.new_empty(*grid, 2 * sizes["N"])
        selected = x.new_empty(*grid, sizes["P"]) if training else None
        over_pixels(select, pre, folded.x_proj, folded.dt_proj, raw.dt_bias, u, delta, bc, selected, **sizes, **tiles)
        kept = [pre, u, delta, bc, selected] if training else []
        del pre

        ctx.scan, ctx.region = Scan(u, sizes["N"], direction), region
        y, entering = ctx.scan.forward(u, delta, bc, folded.rates)
        del u, delta

        spread = None if regions is None or folded_up is None else F.linear(regions, folded_up)
        result = Features.empty(grid, channels, x.dtype, x.device)
        over_pixels(
            merge, x, y, folded.gate, folded.out, raw.out_gain, raw.out_shift, skip, spread, *result, *x.shape[1:3],
            *(x if spread is None else spread).shape[1:3], REGION=region, INNER=sizes["INNER"], D=sizes["D"],
            **feature_sizes(channels), **tiles,
        )  # fmt: skip
        ctx.save_for_backward(
            *kept, x, normal, y, entering, result.values, regions, skip, share, up, folded_up, *folded, *raw
        )
        return result.values, result.normal

    @staticmethod
    def backward(ctx: Any, dvalues: Tensor, dnormal: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        pre, u, delta, bc, selected, x, normal, y, entering, values, regions, *weights = ctx.saved_tensors
        skip, share, up, folded_up, *weights = weights
        count = len(Folded._fields)
        folded, raw = Folded(*weights[:count]), Parameters(*weights[count:])
        # the None stands for the gradient of `dense`, which the convolution makes
        dskip, dshare, dup, dfolded_up, *zeros = zeros_like_each([skip, share, up, folded_up, None, *weights[1:]])
        dfolded, draw = Folded(*zeros[:count]), Parameters(*zeros[count:])
        sizes, channels = raw.sizes(), len(raw.gain)
        inner, tiles = sizes.pop("INNER"), tiling(x, sizes["D"], backward=True)

        dresult, dregions = join_gradients(values, dvalues, dnormal, channels), None
        if regions is not None:
            dspread = _sum_regions(dresult, ctx.region, regions.shape[1:3])
            dregions = dspread @ folded_up
            add_outer(dfolded_up, dspread, regions)

        dx, dy, dz, gated = (torch.empty_like(like) for like in (x, y, u, u))
        over_pixels(
            merge_backward, x, y, folded.gate, folded.out, raw.out_gain, raw.out_shift, skip, dresult, dx, dy, dz,
            gated, draw.out_gain, draw.out_shift, dskip, INNER=inner, D=sizes["D"], **feature_sizes(channels), **tiles,
        )  # fmt: skip
        add_outer(dfolded.gate, dz, normal)
        add_outer(dfolded.out, dresult, gated)

        du, dlogit, dbc = ctx.scan.backward(dy, u, delta, bc, folded.rates, entering, dfolded.rates, softplus=True)

        dselected, dpre = torch.empty_like(selected), torch.empty_like(pre)
        over_pixels(
            select_backward, pre, folded.x_proj, folded.dt_proj, du, dlogit, dbc, dselected, dpre, PARTS=dbc.shape[3],
            **sizes, **tiles,
        )  # fmt: skip
        add_outer(dfolded.x_proj, dselected, u)
        add_outer(dfolded.dt_proj, dlogit, selected)

        dnormal, ddense = convolve_backward(dpre, normal, folded.dense)
        _launch_fold(raw, share, up, dfolded._replace(dense=ddense), dfolded_up, draw, dshare, dup)
        return None, None, None, None, dx, dnormal, dregions, dskip, dshare, dup, *draw


def run_mixer(
    x: Features, layer: Mixer, direction: Direction, skip: Tensor | None, fusion: Fusion | None, cache: FoldCache
) -> Features:
    tensors = (
        layer.norm.weight, layer.norm.bias, layer.in_proj.weight, layer.conv.weight, layer.conv.bias,
        layer.x_proj.weight, layer.dt_proj.weight, layer.dt_proj.bias, layer.A_log, layer.D,
        layer.out_norm.weight, layer.out_norm.bias, layer.out_proj.weight,
    )  # fmt: skip
    raw = Parameters(*(tensor.contiguous() for tensor in tensors if tensor is not None))
    regions, share, up, region = None, None, None, 1
    if fusion is not None:
        assert fusion.up.bias is None
        regions, region = padded_values(fusion.regions, x.values.dtype), fusion.size
        share, up = fusion.share.contiguous(), fusion.up.weight.contiguous()
    folds = cache.get(layer, (*raw, share, up), lambda: _fold(raw, share, up, x.values))
    skip = None if skip is None else skip.contiguous()
    training = torch.is_grad_enabled()
    return Features(*_Mixer.apply(folds, direction, region, training, *x, regions, skip, share, up, *raw))

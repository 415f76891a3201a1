"""The gated FFN: one convolution, and one kernel for the gate, the projection, the skip and the next norm.

INNER hidden channels are stored D wide. The convolution's two halves are rows 2p and 2p + 1 for pixel p.
"""

# mypy: allow-untyped-defs
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from himamba_cli.kernels.gpu.features import (
    Features,
    feature_sizes,
    feature_width,
    join_gradients,
    pixel_kernel,
    store_features,
)
from himamba_cli.kernels.gpu.folding import STRIP, FoldCache, fold_input, fold_matrix, zeros_like_each
from himamba_cli.kernels.gpu.launch import launch, over_pixels, padded, tiling
from himamba_cli.kernels.gpu.products import add_outer, convolve, convolve_backward
from himamba_cli.kernels.gpu.tiles import add_column_sums, load, load_row, multiply, own_rows, store
from himamba_cli.kernels.layers import GatedFFN


class Parameters(NamedTuple):
    gain: Tensor
    shift: Tensor
    in_proj: Tensor
    in_bias: Tensor
    taps: Tensor
    taps_bias: Tensor
    out_proj: Tensor


@triton.jit
def _fold_ffn(
    raw, draw, Dense, Out, INNER: tl.constexpr, D: tl.constexpr, C: tl.constexpr, WIDTH: tl.constexpr,
    SPAN: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    half = tl.program_id(1)
    fold_input(raw, draw, Dense + half * (D * 9 * WIDTH), half, INNER, D, C, WIDTH, SPAN, 9, True, BACKWARD)
    if half == 0:
        c, d = tl.arange(0, SPAN), own_rows(STRIP)
        fold_matrix(raw.out_proj, draw.out_proj, c, d, C, INNER, 1.0, Out, c, d, WIDTH, D, BACKWARD)


def _launch_fold(raw: Parameters, dense: Tensor, out: Tensor, gradients: Parameters | None = None) -> None:
    channels, inner = raw.out_proj.shape
    sizes = {"INNER": inner, "D": padded(inner), **feature_sizes(channels)}
    grid = sizes["D"] // STRIP.value, 2
    launch(_fold_ffn, grid, raw, gradients or raw, dense, out, **sizes, BACKWARD=bool(gradients))


def _fold(raw: Parameters, like: Tensor) -> tuple[Tensor, Tensor]:
    width, inner = feature_width(raw.out_proj.shape[0]), padded(raw.out_proj.shape[1])
    folded = like.new_empty(2 * inner, 3, 3, width), like.new_empty(width, inner)
    _launch_fold(raw, *folded)
    return folded


@pixel_kernel
def _gate(
    X, Hidden, Out, Skip, Values, Normal, pixels,
    D: tl.constexpr, C: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    rows, c = own_rows(ROWS), tl.arange(0, SPAN)
    result = tl.full([ROWS, SPAN], 0.0, tl.float32)
    for start in range(0, D, BLOCK):
        d = start + tl.arange(0, BLOCK)
        product = load(Hidden, 2 * rows, 2 * pixels, d, D) * load(Hidden, 2 * rows + 1, 2 * pixels, d, D)
        result = multiply(product, tl.trans(load(Out, c, WIDTH, d, D)), result)
    if Skip is not None:
        result += load_row(Skip, c, C) * load(X, rows, pixels, c, WIDTH)
    store_features(Values, Normal, rows, pixels, result, C, WIDTH)


@pixel_kernel
def _gate_backward(
    X, Hidden, Out, Skip, DResult, DX, DHidden, Product, DSkip, pixels,
    D: tl.constexpr, C: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    rows, c = own_rows(ROWS), tl.arange(0, SPAN)
    dresult = load(DResult, rows, pixels, c, WIDTH)
    if Skip is not None:
        store(DX, rows, pixels, c, WIDTH, load_row(Skip, c, C) * dresult)
        add_column_sums(DSkip, c, C, dresult.to(tl.float32) * load(X, rows, pixels, c, WIDTH))
    for start in range(0, D, BLOCK):
        d = start + tl.arange(0, BLOCK)
        first, second = load(Hidden, 2 * rows, 2 * pixels, d, D), load(Hidden, 2 * rows + 1, 2 * pixels, d, D)
        dproduct = multiply(dresult, load(Out, c, WIDTH, d, D), None)
        store(DHidden, 2 * rows, 2 * pixels, d, D, dproduct * second)
        store(DHidden, 2 * rows + 1, 2 * pixels, d, D, dproduct * first)
        store(Product, rows, pixels, d, D, first * second)


class _GatedFFN(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, folded: tuple[Tensor, Tensor], x: Tensor, normal: Tensor, skip: Tensor | None, *raw: Tensor
    ) -> tuple[Tensor, Tensor]:
        (dense, out), channels = folded, len(raw[0])
        hidden, result = convolve(normal, dense), Features.empty(x.shape[:3], channels, x.dtype, x.device)
        inner = out.shape[1]
        over_pixels(_gate, x, hidden, out, skip, *result, D=inner, **feature_sizes(channels), **tiling(x, inner))
        ctx.save_for_backward(x, normal, skip, hidden, result.values, dense, out, *raw)
        return result.values, result.normal

    @staticmethod
    def backward(ctx: Any, dvalues: Tensor, dnormal: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, normal, skip, hidden, values, dense, out, *raw = ctx.saved_tensors
        channels, inner = len(raw[0]), out.shape[1]
        dout, dskip, *draw = zeros_like_each([out, skip, *raw])
        dresult = join_gradients(values, dvalues, dnormal, channels)
        dx = None if skip is None else torch.empty_like(x)
        dhidden, product = torch.empty_like(hidden), x.new_empty(*x.shape[:3], inner)
        sizes = {"D": inner, **feature_sizes(channels), **tiling(x, inner, backward=True)}
        over_pixels(_gate_backward, x, hidden, out, skip, dresult, dx, dhidden, product, dskip, **sizes)
        add_outer(dout, dresult, product)
        dnormal, ddense = convolve_backward(dhidden, normal, dense)
        _launch_fold(Parameters(*raw), ddense, dout, Parameters(*draw))
        return None, dx, dnormal, dskip, *draw


def run_ffn(x: Features, layer: GatedFFN, skip: Tensor | None, cache: FoldCache) -> Features:
    parts = (layer.norm, layer.in_proj, layer.conv)
    tensors = [*(tensor for part in parts for tensor in (part.weight, part.bias)), layer.out_proj.weight]
    raw = Parameters(*(tensor.contiguous() for tensor in tensors if tensor is not None))
    folded = cache.get(layer, raw, lambda: _fold(raw, x.values))
    return Features(*_GatedFFN.apply(folded, *x, None if skip is None else skip.contiguous(), *raw))

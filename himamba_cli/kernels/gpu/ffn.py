"""The gated FFN: one sliding kernel if it is narrow, or else a convolution and a kernel for the rest.

INNER hidden channels are stored D wide. The convolution's two halves are rows 2p and 2p + 1 for pixel p.
"""

# Triton builds tuples only by adding them.
# ruff: noqa: RUF005
# mypy: allow-untyped-defs, disable-error-code=assignment
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from himamba_cli.kernels.gpu import sliding
from himamba_cli.kernels.gpu.convolution import convolve, convolve_backward
from himamba_cli.kernels.gpu.features import feature_sizes, new_features, norm, norm_backward, pixel_kernel
from himamba_cli.kernels.gpu.folding import STRIP, FoldCache, fold_input, fold_matrix, zeros_like_each
from himamba_cli.kernels.gpu.launch import ceil_div, is_narrow, launch, over_pixels, padded, tiling
from himamba_cli.kernels.gpu.products import add_outer
from himamba_cli.kernels.gpu.tiles import add_column_sums, load, load_row, multiply, own_rows, store
from himamba_cli.kernels.layers import GatedFFN

PAIRS = tl.constexpr(sliding.BLOCK.value // 2)  # of hidden channels, in a sliding block
MOST_BLOCKS = 3


class Parameters(NamedTuple):
    gain: Tensor
    shift: Tensor
    in_proj: Tensor
    in_bias: Tensor
    taps: Tensor
    taps_bias: Tensor
    out_proj: Tensor


class Folded(NamedTuple):
    linear: Tensor  # (2 * D, WIDTH)
    taps: Tensor  # (2 * D, 10)
    dense: Tensor  # (2 * D, 3, 3, WIDTH)
    out: Tensor  # (WIDTH, D)


@triton.jit
def _fold_ffn(
    raw, draw, folded, INNER: tl.constexpr, D: tl.constexpr, C: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr,
    BACKWARD: tl.constexpr,
):  # fmt: skip
    half = tl.program_id(1)
    fold_input(
        raw, draw, folded.linear + half * (D * WIDTH), folded.taps + half * (D * 10),
        folded.dense + half * (D * 9 * WIDTH), half, INNER, D, C, WIDTH, SPAN, True, BACKWARD,
    )  # fmt: skip
    if half == 0:
        c, d = tl.arange(0, SPAN), own_rows(STRIP)
        fold_matrix(raw.out_proj, draw.out_proj, c, d, C, INNER, 1.0, folded.out, c, d, WIDTH, D, BACKWARD)


def _launch_fold(raw: Parameters, folded: Folded, gradients: Parameters | None = None) -> None:
    channels, inner = raw.out_proj.shape
    sizes = {"INNER": inner, "D": padded(inner), **feature_sizes(channels)}
    grid = sizes["D"] // STRIP.value, 2
    launch(_fold_ffn, grid, raw, gradients or raw, folded, **sizes, BACKWARD=bool(gradients))


def _fold(raw: Parameters, like: Tensor) -> Folded:
    (width, inner), new = map(padded, raw.out_proj.shape), like.new_empty
    folded = Folded(new(2 * inner, width), new(2 * inner, 10), new(2 * inner, 3, 3, width), new(width, inner))
    _launch_fold(raw, folded)
    return folded


@sliding.sliding_kernel
def _slide_gate(
    X, Linear, Taps, Out, Skip, Y, Normal, Hidden, height, width, lines, pixels, D: tl.constexpr, C: tl.constexpr,
    WIDTH: tl.constexpr, SPAN: tl.constexpr, BLOCKS: tl.constexpr, WHOLE: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """A block's rows take 8 channels from each half in turn, which puts both factors of a product in one thread."""
    c, m = tl.arange(0, SPAN), tl.arange(0, sliding.BLOCK)
    segments, blocks, windows, outs = sliding.own_segments(height, width, lines, pixels), (), (), ()
    for b in tl.static_range(BLOCKS):
        channel = m // 16 * 8 + m % 8 + b * PAIRS
        source = tl.where(channel < D, m // 8 % 2 * D + channel, 2 * D)
        block, window = sliding.load_block(Linear, Taps, source, 2 * D, WIDTH, c)
        blocks, windows = blocks + (block,), windows + (window,)
        outs = outs + (tl.trans(load(Out, c, WIDTH, tl.arange(0, PAIRS) + b * PAIRS, D)),)
    if Skip is not None:
        skip = load_row(Skip, c, C).to(tl.float16)
    for step in tl.range(-1, lines + 1, num_stages=STAGES):
        normal = sliding.read_line(X, Normal, segments, step, height, width, lines, pixels, C, WIDTH, c)
        rows, moved, products = sliding.finished(segments, step - 1, height, width, lines, pixels), (), ()
        for b in tl.static_range(BLOCKS):
            hidden, next_window = sliding.slide(blocks[b], windows[b], normal, WHOLE)
            eights = tl.reshape(sliding.as_tile(hidden), [PAIRS // 8, 2, 8, sliding.PIXELS])
            first, second = tl.split(tl.reshape(tl.permute(eights, [3, 0, 2, 1]), [sliding.PIXELS, PAIRS, 2]))
            if Hidden is not None:
                store(Hidden, 2 * rows, 2 * pixels, tl.arange(0, PAIRS) + b * PAIRS, D, first)
                store(Hidden, 2 * rows + 1, 2 * pixels, tl.arange(0, PAIRS) + b * PAIRS, D, second)
            moved, products = moved + (next_window,), products + (first * second,)
        windows, result = moved, tl.full([sliding.PIXELS, SPAN], 0.0, tl.float16)
        for b in tl.static_range(BLOCKS):
            result = tl.dot(products[b], outs[b], result, out_dtype=tl.float16)
        if Skip is not None:
            result += skip * load(X, rows, pixels, c, WIDTH)
        store(Y, rows, pixels, c, WIDTH, result)


@pixel_kernel
def _gate(
    X, Hidden, Out, Skip, Y, pixels,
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
    store(Y, rows, pixels, c, WIDTH, result)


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
    def forward(ctx: Any, folded: Folded, training: bool, x: Tensor, skip: Tensor | None, *raw: Tensor) -> Tensor:
        channels, inner = len(raw[0]), folded.out.shape[1]
        y, sizes = new_features(x, x.shape[:3], channels), {"D": inner, **feature_sizes(channels)}
        if is_narrow(x, channels) and (blocks := ceil_div(inner, PAIRS.value)) <= MOST_BLOCKS:
            normal, hidden = (torch.empty_like(x), x.new_empty(*x.shape[:3], 2 * inner)) if training else (None, None)
            sliding.over_segments(
                _slide_gate, x, folded.linear, folded.taps, folded.out, skip, y, normal, hidden, BLOCKS=blocks, **sizes
            )
        else:
            normal = norm(x, channels)
            hidden = convolve(normal, folded.dense)
            over_pixels(_gate, x, hidden, folded.out, skip, y, **sizes, **tiling(x, inner))
        ctx.folded = folded
        ctx.save_for_backward(x, normal, skip, hidden, *raw)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (x, normal, skip, hidden, *raw), folded, dy = ctx.saved_tensors, ctx.folded, dy.contiguous()
        channels, inner = len(raw[0]), folded.out.shape[1]
        dout, dskip, *draw = zeros_like_each([folded.out, skip, *raw])
        dx = None if skip is None else torch.empty_like(x)
        dhidden, product = torch.empty_like(hidden), x.new_empty(*x.shape[:3], inner)
        sizes = {"D": inner, **feature_sizes(channels), **tiling(x, inner, backward=True)}
        over_pixels(_gate_backward, x, hidden, folded.out, skip, dy, dx, dhidden, product, dskip, **sizes)
        add_outer(dout, dy, product)
        dnormal, ddense = convolve_backward(dhidden, normal, folded.dense)
        _launch_fold(Parameters(*raw), folded._replace(dense=ddense, out=dout), Parameters(*draw))
        return None, None, norm_backward(x, dnormal, dx, channels), dskip, *draw


def run_ffn(x: Tensor, layer: GatedFFN, skip: Tensor | None, cache: FoldCache) -> Tensor:
    parts = (layer.norm, layer.in_proj, layer.conv)
    tensors = [*(tensor for part in parts for tensor in (part.weight, part.bias)), layer.out_proj.weight]
    raw = Parameters(*(tensor.contiguous() for tensor in tensors if tensor is not None))
    folded = cache.get(layer, raw, lambda: _fold(raw, x))
    return _GatedFFN.apply(folded, torch.is_grad_enabled(), x, None if skip is None else skip.contiguous(), *raw)

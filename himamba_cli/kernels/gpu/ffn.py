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
from himamba_cli.kernels.gpu.convolution import convolve
from himamba_cli.kernels.gpu.depthwise import blocks_of, depthwise_backward, empty_folds
from himamba_cli.kernels.gpu.features import feature_sizes, new_features, norm, norm_backward, pixel_kernel
from himamba_cli.kernels.gpu.folding import STRIP, FoldCache, fold_input, fold_matrix, zeros_like_each
from himamba_cli.kernels.gpu.launch import Tiling, ceil_div, launch, over_tiles, padded, span, tiling
from himamba_cli.kernels.gpu.tiles import add, load, load_row, multiply, own_rows, store
from himamba_cli.kernels.layers import GatedFFN

PAIRS = tl.constexpr(sliding.BLOCK.value // 2)  # of hidden channels, in a sliding block
MOST_BLOCKS = 3
GATE_BACKWARD = Tiling(rows=64, block=32, warps=4, stages=3, resident=3)


class Parameters(NamedTuple):
    gain: Tensor
    shift: Tensor
    in_proj: Tensor
    in_bias: Tensor
    taps: Tensor
    taps_bias: Tensor
    out_proj: Tensor


class Folded(NamedTuple):
    linear: Any  # (2 * D, WIDTH)
    taps: Any  # (2 * D, 10)
    dense: Any  # (2 * D, 3, 3, WIDTH), in place of those two
    out: Tensor  # (WIDTH, D)


@triton.jit
def _fold_ffn(
    raw, draw, folded, INNER: tl.constexpr, D: tl.constexpr, C: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr,
    BACKWARD: tl.constexpr,
):  # fmt: skip
    half = tl.program_id(1)
    fold_input(
        raw, draw, folded.linear, folded.taps, folded.dense, half, half * D, INNER, D, C, WIDTH, SPAN, True, BACKWARD
    )
    if half == 0:
        c, d = tl.arange(0, SPAN), own_rows(STRIP)
        fold_matrix(raw.out_proj, draw.out_proj, c, d, C, INNER, 1.0, folded.out, c, d, WIDTH, D, BACKWARD)


def _launch_fold(raw: Parameters, folded: Folded, gradients: Parameters | None = None) -> None:
    channels, inner = raw.out_proj.shape
    sizes = {"INNER": inner, "D": padded(inner), **feature_sizes(channels)}
    grid = sizes["D"] // STRIP.value, 2
    launch(_fold_ffn, grid, raw, gradients or raw, folded, **sizes, BACKWARD=bool(gradients))


def _fold(raw: Parameters, like: Tensor) -> Folded:
    width, inner = map(padded, raw.out_proj.shape)
    folded = Folded(*empty_folds(like, 2 * inner, width, MOST_BLOCKS), like.new_empty(width, inner))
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
            hidden, next_window = sliding.slide(
                blocks[b][1], windows[b], sliding.by_position(blocks[b][0], normal, WHOLE)
            )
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
    X, Hidden, Out, Skip, Y, pixels, D: tl.constexpr, C: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    c = tl.arange(0, SPAN)
    for start in tl.range(tl.program_id(0) * ROWS, pixels, tl.num_programs(0) * ROWS, num_stages=STAGES):
        rows, result = start + tl.arange(0, ROWS), tl.full([ROWS, SPAN], 0.0, tl.float32)
        for block in range(0, D, BLOCK):
            d = block + tl.arange(0, BLOCK)
            product = load(Hidden, 2 * rows, 2 * pixels, d, D) * load(Hidden, 2 * rows + 1, 2 * pixels, d, D)
            result = multiply(product, tl.trans(load(Out, c, WIDTH, d, D)), result)
        if Skip is not None:
            result += load_row(Skip, c, C) * load(X, rows, pixels, c, WIDTH)
        store(Y, rows, pixels, c, WIDTH, result)


@pixel_kernel
def _gate_backward(
    DY, Hidden, Out, DHidden, DOut, pixels, D: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    c, d = tl.arange(0, SPAN), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    out, dout = load(Out, c, WIDTH, d, D), tl.full([SPAN, BLOCK], 0.0, tl.float32)
    for start in tl.range(tl.program_id(0) * ROWS, pixels, tl.num_programs(0) * ROWS, num_stages=STAGES):
        rows = start + tl.arange(0, ROWS)
        dy = load(DY, rows, pixels, c, WIDTH)
        first, second = load(Hidden, 2 * rows, 2 * pixels, d, D), load(Hidden, 2 * rows + 1, 2 * pixels, d, D)
        dproduct = multiply(dy, out, None).to(dy.dtype)
        store(DHidden, 2 * rows, 2 * pixels, d, D, dproduct * second)
        store(DHidden, 2 * rows + 1, 2 * pixels, d, D, dproduct * first)
        dout = multiply(tl.trans(dy), first * second, dout)
    add(DOut, c, WIDTH, d, D, dout)


class _GatedFFN(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, folded: Folded, training: bool, x: Tensor, skip: Tensor | None, *raw: Tensor) -> Tensor:
        channels, inner = len(raw[0]), folded.out.shape[1]
        y, sizes = new_features(x, x.shape[:3], channels), {"D": inner, **feature_sizes(channels)}
        if folded.dense is None:
            normal, hidden = (torch.empty_like(x), x.new_empty(*x.shape[:3], 2 * inner)) if training else (None, None)
            blocks = blocks_of(2 * inner)
            sliding.over_segments(
                _slide_gate, x, folded.linear, folded.taps, folded.out, skip, y, normal, hidden,
                resident=sliding.RESIDENT[blocks], BLOCKS=blocks, **sizes,
            )  # fmt: skip
        else:
            normal = norm(x, channels)
            hidden = convolve(normal, folded.dense)
            over_tiles(_gate, tiling(x, inner), x, hidden, folded.out, skip, y, **sizes)
        ctx.folded = folded
        ctx.save_for_backward(x, normal, skip, hidden, *raw)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (x, normal, skip, hidden, *raw), folded, dy = ctx.saved_tensors, ctx.folded, dy.contiguous()
        dskip, *zeros = zeros_like_each([skip, *folded._replace(dense=None), *raw])
        dfolded, draw = Folded(*zeros[: len(folded)]), Parameters(*zeros[len(folded) :])
        dhidden, (width, inner) = torch.empty_like(hidden), folded.out.shape
        tiles = tiling(x, inner, GATE_BACKWARD)
        over_tiles(
            _gate_backward, tiles, dy, hidden, folded.out, dhidden, dfolded.out, split=ceil_div(inner, tiles.block),
            D=inner, WIDTH=width, SPAN=span(width),
        )  # fmt: skip
        dnormals, dfolded = depthwise_backward(dhidden, normal, folded, dfolded)
        _launch_fold(Parameters(*raw), dfolded, draw)
        return None, None, norm_backward(x, dnormals, len(raw[0]), dy, skip, dskip), dskip, *draw


def run_ffn(x: Tensor, layer: GatedFFN, skip: Tensor | None, cache: FoldCache) -> Tensor:
    parts = (layer.norm, layer.in_proj, layer.conv)
    tensors = [*(tensor for part in parts for tensor in (part.weight, part.bias)), layer.out_proj.weight]
    raw = Parameters(*(tensor.contiguous() for tensor in tensors if tensor is not None))
    folded = cache.get(layer, raw, lambda: _fold(raw, x))
    return _GatedFFN.apply(folded, torch.is_grad_enabled(), x, None if skip is None else skip.contiguous(), *raw)

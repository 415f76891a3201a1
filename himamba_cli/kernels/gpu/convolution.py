"""Dense 3x3 convolutions. Narrow ones in half precision are a kernel of ours, which also adds the bias and residual."""

# mypy: allow-untyped-defs
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor, nn

from himamba_cli.kernels.gpu.features import dense, new_features
from himamba_cli.kernels.gpu.folding import FoldCache
from himamba_cli.kernels.gpu.launch import is_narrow, over_pixels, padded, span
from himamba_cli.kernels.gpu.tiles import load, load_row, multiply, own_rows, store

TILING = {"ROWS": 128, "num_warps": 4, "num_stages": 3}


def _channels_first(*tensors: Tensor) -> list[Tensor]:
    return [x.permute(0, 3, 1, 2) for x in tensors]


def _channels_last(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).contiguous()


def convolve(x: Tensor, weight: Tensor) -> Tensor:
    """By cuDNN. weight: (out, 3, 3, in)."""
    x, weight = _channels_first(x, weight)
    return _channels_last(F.conv2d(x, weight, padding=1))


def convolve_backward(dy: Tensor, x: Tensor, weight: Tensor, of_x: bool = True) -> tuple[Any, Tensor]:
    dx, dweight, _ = torch.ops.aten.convolution_backward(
        *_channels_first(dy, x, weight), None, [1, 1], [1, 1], [1, 1], False, [0, 0], 1, [of_x, True, False]
    )
    return _channels_last(dx) if of_x else None, _channels_last(dweight)


@triton.jit(do_not_specialize=["height", "width", "pixels"])
def _convolve(
    X, Weight, Bias, Residual, Y, height, width, pixels, IN: tl.constexpr, IN_SPAN: tl.constexpr, OUT: tl.constexpr,
    OUT_SPAN: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    rows, i, o = own_rows(ROWS), tl.arange(0, IN_SPAN), tl.arange(0, OUT_SPAN)
    line, column = rows // width % height, rows % width
    y = tl.full([ROWS, OUT_SPAN], 0.0, tl.float32)
    for tap in range(9):
        down, across = tap // 3 - 1, tap % 3 - 1
        inside = (line + down >= 0) & (line + down < height) & (column + across >= 0) & (column + across < width)
        x = load(X, tl.where(inside, rows + (down * width + across), pixels), pixels, i, IN)
        y = multiply(x, tl.trans(load(Weight, o * 9 + tap, OUT * 9, i, IN)), y)
    y += load_row(Bias, o, OUT)
    if Residual is not None:
        y += load(Residual, rows, pixels, o, OUT)
    store(Y, rows, pixels, o, OUT, y)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None, like: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        inputs, outputs = x.shape[3], len(weight)
        y = new_features(like, x.shape[:3], outputs)
        if is_narrow(x, max(inputs, outputs)):
            sizes = {"IN": inputs, "IN_SPAN": span(inputs), "OUT": outputs, "OUT_SPAN": span(outputs)}
            over_pixels(_convolve, x, weight, bias, residual, y, *x.shape[1:3], **sizes, **TILING)
            return y
        torch.add(convolve(x, weight), bias, out=y)
        return y if residual is None else y.add_(residual)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight = ctx.saved_tensors
        dx, dweight = convolve_backward(dy.to(x.dtype).contiguous(), x, weight, ctx.needs_input_grad[0])
        return dx, dweight, dy.sum((0, 1, 2), dtype=torch.float32), dy if ctx.needs_input_grad[3] else None, None


def run_convolution(
    x: Tensor, layer: nn.Conv2d, residual: Tensor | None, cache: FoldCache, exact: bool = False, offset: float = 0
) -> Tensor:
    """Padded features to padded features, plus `offset`. They are float32 if `exact`."""

    def fold() -> tuple[Tensor, Tensor]:
        outputs = padded(layer.out_channels)
        weight = F.pad(layer.weight.permute(0, 2, 3, 1), (0, 0, 0, 0, 0, 0, 0, outputs - layer.out_channels))
        bias = layer.weight.new_zeros(layer.out_channels) if layer.bias is None else layer.bias
        return dense(weight, x.shape[3], x.dtype), dense(bias + offset if offset else bias, outputs, torch.float32)

    weight, bias = cache.get(layer, (layer.weight, layer.bias), fold)
    return _Convolution.apply(x, weight, bias, residual, bias if exact else x)

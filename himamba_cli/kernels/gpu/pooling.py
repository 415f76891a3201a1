"""Regions: the mean of each square of pixels, projected."""

# mypy: allow-untyped-defs
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor, nn

from himamba_cli.kernels.gpu.features import dense, new_features
from himamba_cli.kernels.gpu.folding import FoldCache
from himamba_cli.kernels.gpu.launch import ceil_div, launch, on_tensor_cores, padded, span
from himamba_cli.kernels.gpu.products import add_outer
from himamba_cli.kernels.gpu.tiles import load, multiply, own_rows, store

ROWS = tl.constexpr(32)


@triton.jit(do_not_specialize=["height", "width", "down", "across", "regions", "pixels"])
def _pool(
    X, Weight, Pooled, Regions, height, width, down, across, regions, pixels, SIZE: tl.constexpr, MEAN: tl.constexpr,
    IN: tl.constexpr, OUT: tl.constexpr, OUT_SPAN: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    rows, o = own_rows(ROWS), tl.arange(0, OUT_SPAN)
    line, column = rows // across % down * SIZE, rows % across * SIZE
    corner = (rows // (across * down) * height + line) * width + column
    result = tl.full([ROWS, OUT_SPAN], 0.0, tl.float32)
    for start in range(0, IN, BLOCK):
        i, pooled = start + tl.arange(0, BLOCK), tl.full([ROWS, BLOCK], 0.0, tl.float32)
        for y in range(SIZE):
            for x in tl.static_range(SIZE):
                inside = (line + y < height) & (column + x < width)
                pooled += load(X, tl.where(inside, corner + y * width + x, pixels), pixels, i, IN)
        if MEAN:
            pooled /= (tl.minimum(height - line, SIZE) * tl.minimum(width - column, SIZE))[:, None]
        if Pooled is not None:
            store(Pooled, rows, regions, i, IN, pooled)
        result = multiply(pooled, tl.trans(load(Weight, o, OUT, i, IN)), result)
    store(Regions, rows, regions, o, OUT, result)


def pool(x: Tensor, weight: Tensor, size: int, grid: tuple[int, ...], mean: bool, keep: bool) -> tuple[Tensor, Any]:
    """The mean or sum of each square of a `grid`, times `weight.T`; and, to `keep`, those means or sums."""
    regions, outputs = new_features(x, grid, len(weight)), len(weight)
    pooled = x.new_empty(*grid, x.shape[3]) if keep else None
    count = regions.numel() // outputs
    launch(
        _pool, (ceil_div(count, ROWS.value),), x, weight, pooled, regions, *x.shape[1:3], *grid[1:], count,
        x.numel() // x.shape[3], size, mean, x.shape[3], outputs, span(outputs),
        min(span(x.shape[3]), 64 if on_tensor_cores(x) else 16),
    )  # fmt: skip
    return regions, pooled


class _Regions(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, size: int, training: bool) -> Tensor:
        grid = len(x), ceil_div(x.shape[1], size), ceil_div(x.shape[2], size)
        regions, means = pool(x, weight, size, grid, mean=True, keep=training)
        ctx.size = [size, size]
        ctx.save_for_backward(x, weight, means)
        return regions

    @staticmethod
    def backward(ctx: Any, dregions: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight, means = ctx.saved_tensors
        dregions, dweight = dregions.contiguous(), torch.zeros_like(weight, dtype=torch.float32)
        add_outer(dweight, dregions, means)
        dx = torch.ops.aten.avg_pool2d_backward(
            (dregions @ weight).permute(0, 3, 1, 2), x.permute(0, 3, 1, 2), ctx.size, ctx.size, [0, 0], True, True, None
        )
        return dx.permute(0, 2, 3, 1), dweight, None, None


def run_regions(x: Tensor, layer: nn.Linear, size: int, cache: FoldCache) -> Tensor:
    def fold() -> Tensor:
        return dense(F.pad(layer.weight, (0, 0, 0, padded(len(layer.weight)) - len(layer.weight))), x.shape[3], x.dtype)

    assert layer.bias is None
    return _Regions.apply(x, cache.get(layer, (layer.weight,), fold), size, torch.is_grad_enabled())

"""The large products that stand between fused kernels: 3x3 convolutions, and the gradients of matrices."""

# mypy: allow-untyped-defs
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from himamba_cli.kernels.gpu.launch import ceil_div, launch, machine, on_tensor_cores, span
from himamba_cli.kernels.gpu.tiles import load, locate, multiply


def _channels_first(*tensors: Tensor) -> list[Tensor]:
    return [x.permute(0, 3, 1, 2) for x in tensors]


def _channels_last(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).contiguous()


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """weight: (out, 3, 3, in)."""
    x, weight = _channels_first(x, weight)
    return _channels_last(F.conv2d(x, weight, bias, padding=1))


def convolve_backward(dy: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    dx, dweight, _ = torch.ops.aten.convolution_backward(
        *_channels_first(dy, x, weight), None, [1, 1], [1, 1], [1, 1], False, [0, 0], 1, [True, True, False]
    )
    return _channels_last(dx), _channels_last(dweight)


@triton.jit(do_not_specialize=["pixels"])
def _add_outer(
    Left, Right, Sum, pixels,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DOWN: tl.constexpr, ACROSS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    i, j = tl.program_id(0) * DOWN + tl.arange(0, DOWN), tl.program_id(1) * ACROSS + tl.arange(0, ACROSS)
    total = tl.full([DOWN, ACROSS], 0.0, tl.float32)
    for start in range(tl.program_id(2) * ROWS, pixels, tl.num_programs(2) * ROWS):
        rows = start + tl.arange(0, ROWS)
        total = multiply(tl.trans(load(Left, rows, pixels, i, HEIGHT)), load(Right, rows, pixels, j, WIDTH), total)
    at, inside = locate(i, HEIGHT, j, WIDTH)
    tl.atomic_add(Sum + at, total, inside, sem="relaxed")


def add_outer(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Adds left.T @ right, over all pixels, to `total`. Unlike torch's product it never rounds to half precision."""
    height, width = total.shape
    pixels = left.numel() // height
    side, rows, stages = (128, 64, 3) if on_tensor_cores(left) else (64, 16, 1)
    down = min(span(height), side)
    across = min(span(width), side * 64 // max(down, 64))
    grid = ceil_div(height, down), ceil_div(width, across)
    shares = min(ceil_div(pixels, 4 * rows), ceil_div(2 * machine(left.device).multiprocessors, grid[0] * grid[1]))
    launch(
        _add_outer, (*grid, shares), left, right, total, pixels, height, width, down, across, rows, num_stages=stages
    )

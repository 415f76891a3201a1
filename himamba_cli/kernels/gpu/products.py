"""The gradients of matrices."""

# mypy: allow-untyped-defs
import triton
import triton.language as tl
from torch import Tensor

from himamba_cli.kernels.gpu.launch import ceil_div, launch, machine, on_tensor_cores, span
from himamba_cli.kernels.gpu.tiles import add, load, multiply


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
    add(Sum, i, HEIGHT, j, WIDTH, total)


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

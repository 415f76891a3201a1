"""A linear layer on the means of squares of pixels. In torch it would wake a second pool of threads to spin."""

from collections.abc import Sequence

from torch import Tensor

from himamba_cli.kernels.cpu.matmul import matmul
from himamba_cli.kernels.cpu.memory import Memory, bands, grid, in_parallel, new_tensor
from himamba_cli.kernels.cpu.rows import Grid, Rows, line_of, load_edge, store
from himamba_cli.kernels.cpu.simd import LANES, kernel, splat
from himamba_cli.kernels.cpu.steps import copy


@kernel
def _forward(
    x: Grid, y: Grid, size: int, w: tuple[Rows, ...], scratch: tuple[Rows, ...], start: int, stop: int
) -> None:
    means, result = scratch
    for index in range(start, stop):
        image, line = divmod(index, y.lines)
        lines = range(line * size, min(line * size + size, x.lines))
        for square in range(y.length):
            pixels = range(square * size, min(square * size + size, x.length))
            for c in range(0, x.channels, LANES):
                sums = splat(0)
                for source in lines:
                    for pixel in pixels:
                        sums += load_edge(line_of(x, image, source), pixel, c)
                store(means, square, c, sums * (1 / (len(lines) * len(pixels))))
        matmul(means, w[0], w[1], result, means)
        copy(result, line_of(y, image, line))


class Projection:
    """Takes the features. Its weights are an (in, out) matrix and the bias."""

    def __init__(self, size: int):
        self.size = size

    def pack(self, memory: Memory, weights: Sequence[Tensor]) -> tuple[Rows, ...]:
        return tuple(map(memory.holding, weights))

    def forward(self, w: tuple[Rows, ...], x: Tensor) -> Tensor:
        memory, down, across = Memory(), -(-x.shape[1] // self.size), -(-x.shape[2] // self.size)
        y = new_tensor(len(x), down, across, w[0].width)
        calls = [
            (grid(x), grid(y), self.size, w, (memory.rows(across, w[0].height), memory.rows(across, w[0].width)), *band)
            for band in bands(len(x) * down, x.shape[:3].numel() // 16)
        ]
        in_parallel(_forward, calls)
        return y

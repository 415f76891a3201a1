"""The dense 3x3 convolution: three products a line, each over three neighbouring pixels that lie side by side."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from himamba_cli.kernels.cpu.matmul import add_outer_products, matmul_and_fetch
from himamba_cli.kernels.cpu.memory import Memory, bands, grid, in_parallel, new_tensor
from himamba_cli.kernels.cpu.operation import run
from himamba_cli.kernels.cpu.rows import NO_GRID, Grid, Rows, columns, line_of, part, slot
from himamba_cli.kernels.cpu.simd import INT16, kernel, step
from himamba_cli.kernels.cpu.steps import SEGMENT, add_scaled, add_sums, clear, copy


class Scratch(NamedTuple):
    ring: Rows  # with no padding between pixels
    result: Rows
    spare: Rows


@step
def _advance(x: Grid, index: int, start: int, ring: Rows) -> None:
    """Brings the lines round line `index` of the batch into the ring."""
    image, line = divmod(index, x.lines)
    for needed in range(line - 1 if index == start or line == 0 else line + 1, line + 2):
        if 0 <= needed < x.lines:
            copy(line_of(x, image, needed), part(slot(ring, needed), 1, x.length))
        else:
            clear(slot(ring, needed))


@step
def _triples(ring: Rows, line: int, first: int, count: int) -> Rows:
    return columns(part(slot(ring, line), first, count), 0, 3 * ring.width)


@kernel
def _forward(x: Grid, residual: Grid, y: Grid, w: tuple[Rows, ...], s: Scratch, start: int, stop: int) -> None:
    """`w`: a matrix for each row of the kernel, the bias, and ones. `residual` may have no lines."""
    split = y.lines // x.lines
    for index in range(start, stop):
        image, line = divmod(index, x.lines)
        _advance(x, index, start, s.ring)
        for first in range(0, x.length, SEGMENT):
            count = min(SEGMENT, x.length - first)
            result = part(s.result, 0, count)
            ahead = line_of(x, image, line + 2), line_of(residual, image, line), line_of(y, image, line * split)
            for row in range(3):
                triples = _triples(s.ring, line + row - 1, first, count)
                matmul_and_fetch(
                    triples, w[row], result if row else w[3], result, s.spare, part(ahead[row], first, count)
                )
            if residual.lines:
                add_scaled(result, part(line_of(residual, image, line), first, count), w[4], result)
            for row in range(split):
                copy(
                    columns(result, row * y.channels, y.channels),
                    part(line_of(y, image, line * split + row), first, count),
                )


@kernel
def _weights_backward(x: Grid, dy: Grid, d: tuple[Rows, ...], s: Scratch, half: bool, start: int, stop: int) -> None:
    for index in range(start, stop):
        image, line = divmod(index, x.lines)
        _advance(x, index, start, s.ring)
        copy(line_of(dy, image, line), s.result)
        add_sums(s.result, d[3])
        for row in range(3):
            add_outer_products(_triples(s.ring, line + row - 1, 0, x.length), s.result, d[row], s.spare, half)


def _scratch(memory: Memory, x: Tensor, outputs: int, pixels: int) -> Scratch:
    channels = x.shape[3]
    ring = memory.ring(x.shape[2], channels)._replace(stride=channels)
    return Scratch(ring, memory.rows(pixels, outputs), memory.rows(pixels, 3 * channels + outputs + 64))


class Convolution:
    """Takes the features and a residual or None. Its weights are a (3, 3, in, out) kernel and the bias.

    With `split`, each pixel's outputs are dealt to that many lines, which is most of a pixel shuffle.
    """

    def __init__(self, half: bool, split: int = 1, exact: bool = False, input_gradient: bool = True):
        """`exact` keeps bfloat16, with its 8 bits, out of the forward pass."""
        self.half, self.split, self.exact, self.input_gradient = half, split, exact, input_gradient

    def pack(self, memory: Memory, weights: Sequence[Tensor]) -> tuple[Rows, ...]:
        taps, bias = weights
        matrices = (memory.holding(row, self.half and (INT16 or not self.exact)) for row in taps.flatten(1, 2))
        return *matrices, memory.holding(bias), memory.holding(torch.ones_like(bias))

    def forward(self, w: tuple[Rows, ...], recording: bool, x: Tensor, residual: Tensor | None) -> Tensor:
        memory, (batch, height, width, _), outputs = Memory(), x.shape, w[3].width
        y = new_tensor(batch, height * self.split, width, outputs // self.split)
        grids = grid(x), NO_GRID if residual is None else grid(residual), grid(y)
        shares = bands(batch * height, batch * height * width)
        in_parallel(_forward, [(*grids, w, _scratch(memory, x, outputs, SEGMENT), *band) for band in shares])
        return y

    def backward(
        self, w: tuple[Rows, ...], weights: Sequence[Tensor], dy: Tensor, x: Tensor, residual: Tensor | None
    ) -> list[Tensor | None]:
        memory, (batch, height, width, channels), dx, (taps, bias) = Memory(), x.shape, None, weights
        dy = dy.unflatten(1, (height, self.split)).transpose(2, 3).flatten(3).contiguous()
        if self.input_gradient:
            dx = run(Convolution(self.half), (dy, None), (taps.flip(0, 1).mT, bias.new_zeros(channels)))
        weights = (*taps.flatten(1, 2), bias)
        calls = [
            (
                grid(x),
                grid(dy),
                tuple(memory.gradients(weights)),
                _scratch(memory, x, len(bias), width),
                self.half,
                *band,
            )
            for band in bands(batch * height, batch * height * width)
        ]
        in_parallel(_weights_backward, calls)
        *d_taps, d_bias = memory.summed([call[2] for call in calls], weights)
        return [dx, None if residual is None else dy, torch.stack(d_taps).view(taps.shape), d_bias]

"""The gated FFN as one kernel each way."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from himamba_cli.kernels.cpu.front import (
    Front,
    FrontBackward,
    FrontScratch,
    front_backward_scratch,
    front_scratch,
    front_weights,
    taps_backward,
    widen,
    widen_backward,
)
from himamba_cli.kernels.cpu.matmul import add_outer_products, matmul, matmul_and_fetch
from himamba_cli.kernels.cpu.memory import Memory, bands, grid, in_parallel, new_tensor
from himamba_cli.kernels.cpu.rows import Grid, Rows, columns, line_of, part, slot, strip
from himamba_cli.kernels.cpu.simd import kernel, step
from himamba_cli.kernels.cpu.steps import SEGMENT, add_scaled, clear, copy, depthwise, multiply

STRIP = 3 * SEGMENT - 2  # with a pixel on each side, three projected lines of this length stay in cache


class Scratch(NamedTuple):
    convolved: Rows
    product: Rows
    result: Rows


@step
def _gate(line: int, first: int, count: int, w: Front, f: FrontScratch, s: Scratch) -> Rows:
    convolved, hidden = part(s.convolved, 0, count), s.product.width
    depthwise(f.wide, line, first, w.taps, w.taps_bias, convolved)
    multiply(columns(convolved, 0, hidden), columns(convolved, hidden, hidden), s.product)
    return part(s.product, 0, count)


@kernel
def _forward(x: Grid, y: Grid, w: Front, out: Rows, f: FrontScratch, s: Scratch, start: int, stop: int) -> None:
    for left in range(0, x.length, STRIP):
        right, margin = min(left + STRIP, x.length), min(left, 1)
        seen = strip(x, left - margin, min(right + 1, x.length) - left + margin)
        for index in range(start, stop):
            image, line = divmod(index, x.lines)
            for needed in range(line - 1 if index == start or line == 0 else line + 1, line + 2):
                widen(seen, image, needed, w, f)
            for first in range(left, right, SEGMENT):
                count = min(SEGMENT, right - first)
                before, after = part(line_of(x, image, line), first, count), part(line_of(y, image, line), first, count)
                gated = _gate(line, first - left + margin, count, w, f, s)
                matmul_and_fetch(gated, out, f.zero, s.result, f.spare, after)
                add_scaled(s.result, before, w.skip, after)


@kernel
def _backward(
    grids: tuple[Grid, ...],
    w: Front,
    out_back: Rows,
    f: FrontScratch,
    s: Scratch,
    b: FrontBackward,
    d: Front,
    d_out: Rows,
    start: int,
    stop: int,
) -> None:
    x, hidden = grids[0], s.product.width
    for image in range(start, stop):
        for line in range(x.lines + 1, -2, -1):
            widen(x, image, line - 1, w, f)
            if 0 <= line < x.lines:
                d_convolved = part(slot(b.d_convolved, line), 1, x.length)
                copy(line_of(grids[1], image, line), s.result)
                add_outer_products(
                    _gate(line, 0, x.length, w, f, s), s.result, d_out, f.spare, w.into.height < x.channels
                )
                matmul(s.result, out_back, f.zero, s.product, f.spare)
                multiply(s.product, columns(s.convolved, hidden, hidden), columns(d_convolved, 0, hidden))
                multiply(s.product, s.convolved, columns(d_convolved, hidden, hidden))
                taps_backward(line, x.length, f, b, d)
                clear(slot(b.d_normal, line))
            else:
                clear(slot(b.d_convolved, line))
            if 0 <= line + 1 < x.lines:
                widen_backward(grids, image, line + 1, w, f, b, d)


class FusedFFN:
    """Takes the features. Its weights are the fields of `Front` and the output matrix. Matrices are (in, out)."""

    def __init__(self, half: bool):
        self.half = half

    def _scratch(self, memory: Memory, w: Front, length: int, run: int) -> tuple[FrontScratch, Scratch]:
        widths = w.into.width, w.into.width // 2, w.norm.width
        return front_scratch(memory, w, length, run), Scratch(*(memory.rows(run, width) for width in widths))

    def pack(self, memory: Memory, weights: Sequence[Tensor]) -> tuple[Front, Rows]:
        return front_weights(memory, weights, self.half), memory.holding(weights[-1], self.half)

    def forward(self, packed: tuple[Front, Rows], recording: bool, x: Tensor) -> Tensor:
        memory, y, length = Memory(), new_tensor(*x.shape), min(x.shape[2], STRIP + 2)
        common, shares = (grid(x), grid(y), *packed), bands(x.shape[:2].numel(), x.shape[:3].numel())
        in_parallel(_forward, [(*common, *self._scratch(memory, packed[0], length, SEGMENT), *band) for band in shares])
        return y

    def backward(self, packed: tuple[Front, Rows], weights: Sequence[Tensor], dy: Tensor, x: Tensor) -> list[Tensor]:
        memory, dx, length = Memory(), new_tensor(*x.shape), x.shape[2]
        w, out_back = packed[0], memory.holding(weights[-1].T, self.half)
        grids, calls, gradients = (grid(x), grid(dy), grid(dx)), [], []
        for band in bands(len(x), x.shape[:3].numel()):
            d, b = memory.gradients(weights), front_backward_scratch(memory, weights, length, self.half)
            calls.append(
                (grids, w, out_back, *self._scratch(memory, w, length, length), b, Front(*d[:-1]), d[-1], *band)
            )
            gradients.append(d)
        in_parallel(_backward, calls)
        return [dx, *memory.summed(gradients, weights)]

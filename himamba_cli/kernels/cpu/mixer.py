"""The mixer, with its fusion and skip, as one kernel each way.

Threads share out lines. A thread that starts inside a picture needs the state that enters its first line, so a first
pass sums up the lines before it, each from a zero state, going back until even the slowest state has faded. Lines
beyond those are taken to repeat them.
The backward pass keeps nothing but the state that enters each line, and computes the rest again.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch.nn.functional as F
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
from himamba_cli.kernels.cpu.rows import (
    NO_GRID,
    NO_ROWS,
    Grid,
    Rows,
    columns,
    line_of,
    load,
    load_edge,
    load_one,
    part,
    slot,
    store,
)
from himamba_cli.kernels.cpu.scan import ScanGradients, recur, recur_backward
from himamba_cli.kernels.cpu.simd import LANES, decayed, kernel, step
from himamba_cli.kernels.cpu.steps import (
    SEGMENT,
    add,
    add_product_sums,
    add_scaled,
    add_sums,
    clear,
    copy,
    depthwise,
    multiply,
    normalise,
    normalise_backward,
    silu,
    silu_backward,
    soften,
    soften_backward,
)
from himamba_cli.kernels.layers import Direction

FRONT = len(Front._fields)
FORGOTTEN = {True: 2.0, False: 6.0}  # halvings of the slowest state that hide a wrong guess, with 16 bits and without
MATRICES = ("select", "gate", "out")  # those worth 16 bits


class Core(NamedTuple):
    """The weights after the front, their transposes or their gradients."""

    select: Rows  # to delta's low-rank form, B and C
    time: Rows
    gate: Rows
    out: Rows
    time_bias: Rows
    rates: Rows
    through: Rows  # D in Eq. 3
    norm: Rows


class Scratch(NamedTuple):
    """A run of pixels at each stage, or their gradients. Going forward, stages that are over share memory."""

    convolved: Rows
    u: Rows
    raw_delta: Rows
    delta: Rows
    y: Rows
    normal_y: Rows
    raw_gate: Rows
    gate: Rows
    gated: Rows
    selected: Rows
    result: Rows
    states: Rows


class Spread(NamedTuple):
    """What each square of `size` adds to the result. Turned round, the first squares may be cut by the edge."""

    grid: Grid
    size: int
    missing_lines: int
    missing_pixels: int


@step
def _bc(s: Scratch, w: Core) -> Rows:
    return columns(s.selected, w.time.height, 2 * w.rates.height)


@step
def _scan(line: int, first: int, count: int, v: Front, w: Core, f: FrontScratch, s: Scratch, keep: bool) -> None:
    convolved, u = part(s.convolved, 0, count), part(s.u, 0, count)
    depthwise(f.wide, line, first, v.taps, v.taps_bias, convolved)
    silu(convolved, u)
    matmul(u, w.select, f.zero, s.selected, f.spare)
    matmul(columns(part(s.selected, 0, count), 0, w.time.height), w.time, w.time_bias, s.raw_delta, f.spare)
    soften(part(s.raw_delta, 0, count), s.delta)
    recur(u, s.delta, _bc(s, w), w.rates, w.through, s.states, keep, s.y)


@step
def _gate(line: int, first: int, count: int, w: Core, f: FrontScratch, s: Scratch, ahead: Rows) -> Rows:
    normalise(part(s.y, 0, count), w.norm, s.normal_y)
    matmul_and_fetch(part(slot(f.normal, line), first, count), w.gate, f.zero, s.raw_gate, f.spare, ahead)
    silu(part(s.raw_gate, 0, count), s.gate)
    multiply(part(s.gate, 0, count), s.normal_y, s.gated)
    return part(s.gated, 0, count)


@step
def _add_spread(spread: Spread, image: int, line: int, first: int, result: Rows) -> None:
    squares = line_of(spread.grid, image, (line + spread.missing_lines) // spread.size)
    square, within = divmod(first + spread.missing_pixels, spread.size)
    for i in range(result.height):
        for c in range(0, result.width, LANES):
            add(result, i, c, load_edge(squares, square, c))
        square, within = (square, within + 1) if within + 1 < spread.size else (square + 1, 0)


@kernel
def _forward(
    x: Grid,
    y: Grid,
    spread: Spread,
    v: Front,
    w: Core,
    f: FrontScratch,
    s: Scratch,
    summaries: Rows,
    entering: Rows,
    start: int,
    stop: int,
    forgotten: float,
) -> None:
    """Mixes lines `start` to `stop`, counted through the batch. With `forgotten`, sums them up instead, last first,
    until every state has decayed by that many halvings: a summary is the line's final state and its sum of delta.
    """
    count = w.rates.height
    for turn in range(stop - start):
        index = stop - 1 - turn if forgotten else start + turn
        image, line = divmod(index, x.lines)
        fresh = turn == 0 or (line == 0 and not forgotten)
        for needed in range(line - 1, line + 2):
            if fresh or needed == (line - 1 if forgotten else line + 1):
                widen(x, image, needed, v, f)
        if fresh or forgotten:
            clear(s.states)
        if fresh and not forgotten:
            for earlier in range(index - line, index):
                _follow(_summary(summaries, earlier, count), w.rates, s.states)
        if entering.height:
            copy(s.states, part(entering, index * count, count))
        summary = _summary(summaries, index, count)
        for first in range(0, x.length, SEGMENT):
            pixels = min(SEGMENT, x.length - first)
            _scan(line, first, pixels, v, w, f, s, False)
            if forgotten:
                add_sums(part(s.delta, 0, pixels), part(summary, count, 1))
                continue
            before, after = part(line_of(x, image, line), first, pixels), part(line_of(y, image, line), first, pixels)
            matmul_and_fetch(_gate(line, first, pixels, w, f, s, after), w.out, f.zero, s.result, f.spare, before)
            if spread.size:
                _add_spread(spread, image, line, first, part(s.result, 0, pixels))
            add_scaled(s.result, before, v.skip, after)
        if forgotten:
            copy(s.states, summary)
            add_sums(part(summary, count, 1), s.normal_y)
            if _slowest(s.normal_y, w.rates) > forgotten:
                for earlier in range(index - 1, start - 1, -1):
                    copy(_summary(summaries, earlier + turn + 1, count), _summary(summaries, earlier, count))
                break


@step
def _summary(summaries: Rows, line: int, states: int) -> Rows:
    return part(summaries, line * (states + 1), states + 1)


@step
def _follow(summary: Rows, rates: Rows, state: Rows) -> None:
    """Carries a state through a line. A summary of zeros leaves it as it is."""
    for n in range(rates.height):
        for c in range(0, rates.width, LANES):
            exponent = load(summary, rates.height, c) * load(rates, n, c)
            store(state, n, c, decayed(load(state, n, c), exponent) + load(summary, n, c))


@step
def _slowest(elapsed: Rows, rates: Rows) -> float:
    halvings = 1e30
    for n in range(rates.height):
        for c in range(rates.width):
            halvings = min(halvings, -load_one(elapsed, 0, c) * load_one(rates, n, c))
    return halvings


@step
def _line_backward(
    line: int, v: Front, w: Core, back: Core, f: FrontScratch, s: Scratch, b: FrontBackward, g: Scratch, d: Core
) -> None:
    """From `g.result` to this line of `b.d_normal` and `b.d_convolved`."""
    length, half = s.u.height, v.into.height < v.norm.width
    _scan(line, 0, length, v, w, f, s, True)
    add_outer_products(_gate(line, 0, length, w, f, s, NO_ROWS), g.result, d.out, f.spare, half)
    matmul(g.result, back.out, f.zero, g.gated, f.spare)

    multiply(g.gated, s.normal_y, g.gate)
    silu_backward(s.raw_gate, g.gate, g.gate)
    add_outer_products(part(slot(f.normal, line), 0, length), g.gate, d.gate, f.spare, half)
    matmul(g.gate, back.gate, f.zero, slot(b.d_normal, line), f.spare)

    multiply(g.gated, s.gate, g.y)
    normalise_backward(s.y, w.norm, g.y, d.norm)
    add_product_sums(g.y, s.u, d.through)
    gradients = ScanGradients(g.u, g.delta, _bc(g, w), d.rates, part(g.states, 2, w.rates.height), g.states)
    recur_backward(s.u, s.delta, _bc(s, w), w.rates, w.through, s.states, g.y, gradients)

    soften_backward(s.raw_delta, g.delta)
    add_sums(g.delta, d.time_bias)
    add_outer_products(columns(s.selected, 0, w.time.height), g.delta, d.time, f.spare, False)
    matmul(g.delta, back.time, f.zero, s.selected, f.spare)
    copy(columns(s.selected, 0, w.time.height), columns(g.selected, 0, w.time.height))
    add_outer_products(s.u, g.selected, d.select, f.spare, half)
    matmul(g.selected, back.select, g.u, g.u, f.spare)
    silu_backward(s.convolved, g.u, part(slot(b.d_convolved, line), 1, length))


@kernel
def _backward(
    grids: tuple[Grid, ...],
    entering: Rows,
    v: Front,
    w: Core,
    back: Core,
    f: FrontScratch,
    s: Scratch,
    b: FrontBackward,
    g: Scratch,
    d_front: Front,
    d: Core,
    start: int,
    stop: int,
) -> None:
    x, count = grids[0], w.rates.height
    for image in range(start, stop):
        clear(g.states)
        for line in range(x.lines + 1, -2, -1):
            widen(x, image, line - 1, v, f)
            if 0 <= line < x.lines:
                copy(part(entering, (image * x.lines + line) * count, count), s.states)
                copy(line_of(grids[1], image, line), g.result)
                _line_backward(line, v, w, back, f, s, b, g, d)
                taps_backward(line, x.length, f, b, d_front)
            else:
                clear(slot(b.d_convolved, line))
            if 0 <= line + 1 < x.lines:
                widen_backward(grids, image, line + 1, v, f, b, d_front)


def _scratch(memory: Memory, w: Core, run: int, sharing: tuple[int, ...], states: int) -> Scratch:
    """`sharing` numbers the buffer of each stage that has the inner width."""
    inner = [memory.rows(run, w.rates.width) for _ in range(max(sharing) + 1)]
    rest = memory.rows(run, w.select.width), memory.rows(run, w.out.width), memory.rows(states, w.rates.width)
    return Scratch._make([*(inner[index] for index in sharing), *rest])


class FusedMixer:
    """Takes the features, and what each square of `size` adds or None. Its weights: those of `Front`, then `Core`."""

    def __init__(self, direction: Direction, size: int, half: bool):
        self.direction, self.size, self.half = direction, size, half
        self._recorded = Memory()

    def _spread(self, spread: Tensor | None, x: Grid) -> Spread:
        if spread is None:
            return Spread(NO_GRID, 0, 0, 0)
        missing = (-side % self.size * self.direction.backwards for side in (x.lines, x.length))
        return Spread(grid(spread, self.direction), self.size, *missing)

    def pack(self, memory: Memory, weights: Sequence[Tensor]) -> tuple[Front, Core]:
        named = zip(Core._fields, weights[FRONT:], strict=True)
        core = Core(*(memory.holding(weight, self.half and name in MATRICES) for name, weight in named))
        return front_weights(memory, weights, self.half), core

    def forward(self, packed: tuple[Front, Core], recording: bool, features: Tensor, spread: Tensor | None) -> Tensor:
        memory, result, x, (v, w) = Memory(), new_tensor(*features.shape), grid(features, self.direction), packed
        lines, (_, _, count, inner) = len(features) * x.lines, w.rates
        shares = bands(lines, lines * x.length)
        tails = [(max(start, stop - stop % x.lines), stop) for start, stop in shares if stop % x.lines]
        summaries = memory.rows(lines * (count + 1) if tails else 0, inner)
        self._entering = self._recorded.rows(lines * count if recording else 0, inner)
        common = x, grid(result, self.direction), self._spread(spread, x), v, w
        buffers = [
            (
                front_scratch(memory, v, x.length, SEGMENT, w.select.width),
                _scratch(memory, w, SEGMENT, (0, 0, 1, 1, 0, 2, 1, 1, 1), count),
                summaries,
                self._entering,
            )
            for _ in shares
        ]
        for parts, forgotten in (tails, FORGOTTEN[self.half]), (shares, 0.0):
            in_parallel(
                _forward, [(*common, *own, *band, forgotten) for own, band in zip(buffers, parts, strict=False)]
            )
        return result

    def backward(
        self, packed: tuple[Front, Core], weights: Sequence[Tensor], dy: Tensor, features: Tensor, spread: Tensor | None
    ) -> list[Tensor | None]:
        memory, dx, (v, w) = Memory(), new_tensor(*features.shape), packed
        grids = tuple(grid(x, self.direction) for x in (features, dy, dx))
        back = Core._make([*(memory.holding(matrix.T, self.half) for matrix in weights[FRONT : FRONT + 4]), *w[4:]])
        length, count, calls, gradients = grids[0].length, w.rates.height, [], []
        for band in bands(len(features), features.shape[:3].numel()):
            s = _scratch(memory, w, length, tuple(range(9)), (length + 1) * count)
            g = _scratch(memory, w, length, (0, 0, 1, 1, 2, 2, 1, 1, 0), count + 2)
            f, b = (
                front_scratch(memory, v, length, length, w.select.width),
                front_backward_scratch(memory, weights, length, self.half),
            )
            d = memory.gradients(weights)
            calls.append((grids, self._entering, v, w, back, f, s, b, g, Front(*d[:FRONT]), Core(*d[FRONT:]), *band))
            gradients.append(d)
        in_parallel(_backward, calls)
        d_spread = None
        if spread is not None:
            d_spread = F.avg_pool2d(dy.permute(0, 3, 1, 2), self.size, ceil_mode=True, divisor_override=1).permute(
                0, 2, 3, 1
            )
        return [dx, d_spread, *memory.summed(gradients, weights)]

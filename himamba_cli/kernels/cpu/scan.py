"""The selective scan. `rates` is A times log2(e), as (N, D); a state has that shape too."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from himamba_cli.kernels.cpu.memory import Memory, bands, grid, in_parallel, new_tensor
from himamba_cli.kernels.cpu.rows import (
    Grid,
    Rows,
    line_of,
    load,
    load_edge,
    load_one,
    part,
    store,
    store_edge,
    store_one,
)
from himamba_cli.kernels.cpu.simd import LANES, decayed, exp2, kernel, splat, step, total
from himamba_cli.kernels.cpu.steps import SEGMENT, add, clear, copy

LN2 = math.log(2)


@step
def recur(u: Rows, delta: Rows, bc: Rows, rates: Rows, skip: Rows, states: Rows, keep: bool, y: Rows) -> None:
    """y = scan + skip * u, with B and C side by side in `bc`.

    The state at the top of `states` advances in place or, with `keep`, each pixel's is written under the last.
    """
    count = rates.height
    for i in range(0, u.height, 2):  # two pixels share each load of a state; a missing second one takes no time
        j, present = min(i + 1, u.height - 1), np.float32(i + 1 < u.height)
        before = part(states, i * count * keep, count)
        between, after = part(before, count * keep, count), part(states, (j + 1) * count * keep, count)
        for c in range(0, u.width, LANES):
            first, second = load_edge(u, i, c), load_edge(u, j, c)
            time, next_time = load_edge(delta, i, c), load_edge(delta, j, c) * present
            drive, next_drive = time * first, next_time * second
            out, next_out = load(skip, 0, c) * first, load(skip, 0, c) * second
            for n in range(count):
                rate = load(rates, n, c)
                state = decayed(load(before, n, c), time * rate) + drive * load_one(bc, i, n)
                out += state * load_one(bc, i, count + n)
                if keep:
                    store(between, n, c, state)
                state = decayed(state, next_time * rate) + next_drive * load_one(bc, j, n)
                next_out += state * load_one(bc, j, count + n)
                store(after, n, c, state)
            store_edge(y, i, c, out)
            store_edge(y, j, c, next_out)


class ScanGradients(NamedTuple):
    u: Rows
    delta: Rows
    bc: Rows
    rates: Rows
    state: Rows  # of the state after the last pixel on entry, and of that before the first on return
    sums: Rows  # two rows of scratch


@step
def recur_backward(
    u: Rows, delta: Rows, bc: Rows, rates: Rows, skip: Rows, states: Rows, dy: Rows, d: ScanGradients
) -> None:
    count = rates.height
    for i in range(u.height - 1, -1, -1):
        for n in range(count):
            b, c_, d_b, d_c = load_one(bc, i, n), load_one(bc, i, count + n), splat(0), splat(0)
            for c in range(0, u.width, LANES):
                time, rate, gradient = load_edge(delta, i, c), load(rates, n, c), load_edge(dy, i, c)
                d_state = load(d.state, n, c) + gradient * c_
                d_c += gradient * load(states, (i + 1) * count + n, c)
                d_b += d_state * (time * load_edge(u, i, c))
                d_before = exp2(time * rate) * d_state  # gradients need even a small decay right for its size
                d_exponent = d_before * load(states, i * count + n, c) * LN2
                store(d.state, n, c, d_before)
                add(d.rates, n, c, d_exponent * time)
                add(d.sums, 0, c, d_state * b)
                add(d.sums, 1, c, d_exponent * rate)
            store_one(d.bc, i, n, total(d_b))
            store_one(d.bc, i, count + n, total(d_c))
        for c in range(0, u.width, LANES):
            d_drive = load(d.sums, 0, c)
            store_edge(d.u, i, c, d_drive * load_edge(delta, i, c) + load(skip, 0, c) * load_edge(dy, i, c))
            store_edge(d.delta, i, c, d_drive * load_edge(u, i, c) + load(d.sums, 1, c))
            store(d.sums, 0, c, splat(0))
            store(d.sums, 1, c, splat(0))


@step
def _segment(x: Grid, image: int, first: int) -> Rows:
    return part(line_of(x, image, 0), first, min(SEGMENT, x.length - first))


@kernel
def _forward(
    u: Grid, delta: Grid, bc: Grid, y: Grid, rates: Rows, zero: Rows, state: Rows, start: int, stop: int
) -> None:
    for image in range(start, stop):
        clear(state)
        for first in range(0, u.length, SEGMENT):
            inputs = _segment(u, image, first), _segment(delta, image, first), _segment(bc, image, first)
            recur(*inputs, rates, zero, state, False, _segment(y, image, first))


@kernel
def _backward(
    inputs: tuple[Grid, ...], gradients: tuple[Grid, ...], rates: Rows, scratch: tuple[Rows, ...], start: int, stop: int
) -> None:
    (u, delta, bc), (d_u, d_delta, d_bc, dy) = inputs, gradients
    d_rates, d_state, sums, zero, entering, states, y = scratch
    count, segments = rates.height, (u.length + SEGMENT - 1) // SEGMENT
    for image in range(start, stop):
        clear(d_state)
        for index in range(segments - 1):
            first, state = index * SEGMENT, part(entering, (index + 1) * count, count)
            here = _segment(u, image, first), _segment(delta, image, first), _segment(bc, image, first)
            copy(part(entering, index * count, count), state)
            recur(*here, rates, zero, state, False, y)
        for index in range(segments - 1, -1, -1):
            first = index * SEGMENT
            here = _segment(u, image, first), _segment(delta, image, first), _segment(bc, image, first)
            d = _segment(d_u, image, first), _segment(d_delta, image, first), _segment(d_bc, image, first)
            copy(part(entering, index * count, count), states)
            recur(*here, rates, zero, states, True, y)
            recur_backward(
                *here, rates, zero, states, _segment(dy, image, first), ScanGradients(*d, d_rates, d_state, sums)
            )


class Scan:
    """Along (batch, 1, length, ...).

    Threads share out the batch or, going forward through one sequence, the channels.
    """

    def pack(self, memory: Memory, weights: Sequence[Tensor]) -> Rows:
        return memory.holding(weights[0])

    def forward(self, rates: Rows, recording: bool, u: Tensor, delta: Tensor, bc: Tensor) -> Tensor:
        memory, y, calls = Memory(), new_tensor(*u.shape), []
        images = bands(len(u), u.shape[:3].numel())
        for first, last in bands(-(-u.shape[3] // LANES), u.shape[2]) if len(images) == 1 else [(0, u.shape[3])]:
            own = (..., slice(first * LANES, last * LANES))
            grids = grid(u[own]), grid(delta[own]), grid(bc), grid(y[own])
            width = grids[0].channels
            own_rates = rates._replace(address=rates.address + first * LANES, width=width)
            calls += [(*grids, own_rates, memory.bias(width), memory.rows(rates.height, width), *b) for b in images]
        in_parallel(_forward, calls)
        return y

    def backward(
        self, rates: Rows, weights: Sequence[Tensor], dy: Tensor, u: Tensor, delta: Tensor, bc: Tensor
    ) -> list[Tensor]:
        memory, count, width = Memory(), rates.height, rates.width
        gradients = [torch.empty_like(x) for x in (u, delta, bc)]
        grids = tuple(map(grid, (u, delta, bc))), tuple(map(grid, (*gradients, dy)))
        heights = count, count, 2, 1, count * -(-u.shape[2] // SEGMENT), count * (SEGMENT + 1), SEGMENT
        calls = [
            (*grids, rates, tuple(memory.rows(height, width) for height in heights), *band)
            for band in bands(len(u), u.shape[:3].numel())
        ]
        in_parallel(_backward, calls)
        return [*gradients, *memory.summed([call[3][:1] for call in calls], weights)]

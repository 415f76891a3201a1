"""From the state that each chunk of a scan leaves, started at zero, to the state that enters it.

It is the scan's own method again: about sqrt(chunks) groups are summed, and then each replays after those before it.
"""

# Triton builds tuples only by adding them.
# ruff: noqa: RUF005
# mypy: allow-untyped-defs, disable-error-code=assignment
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from himamba_cli.kernels.gpu.launch import ceil_div, launch

IN_FLIGHT = tl.constexpr(8)  # loads, since the steps wait on memory alone
BLOCK = tl.constexpr(512)


@triton.jit
def _walk(Own, Elapsed, Entering, state, a, at, first, count, way, N: tl.constexpr, D: tl.constexpr):
    """Takes `state` through `count` slots from `first`. Returns it with their elapsed time."""
    total = tl.full([BLOCK], 0.0, tl.float32)
    for start in range(0, count, IN_FLIGHT):
        own, elapsed = (), ()
        for i in tl.static_range(IN_FLIGHT):
            slot, live = (first + way * (start + i)).to(tl.int64), at < tl.where(start + i < count, N * D, 0)
            own = own + (tl.load(Own + slot * (N * D) + at, live, 0.0),)
            elapsed = elapsed + (tl.load(Elapsed + slot * D + at % D, live, 0.0),)
        for i in tl.static_range(IN_FLIGHT):
            if Entering is not None:
                slot = (first + way * (start + i)).to(tl.int64)
                tl.store(Entering + slot * (N * D) + at, state, at < tl.where(start + i < count, N * D, 0))
            state = tl.exp2(elapsed[i] * a) * state + own[i]
            total += elapsed[i]
    return state, total


@triton.jit(do_not_specialize=["chunks", "groups", "size", "way"])
def _carry(
    Own, Elapsed, Rates, GroupOwn, GroupElapsed, Entering, chunks, groups, size, way, N: tl.constexpr, D: tl.constexpr
):
    """Sums each group if there is no `Entering`, and replays it if there is."""
    slot, at = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    group = slot % groups
    first = slot // groups * chunks + tl.where(way > 0, group * size, chunks - 1 - group * size)
    count = tl.minimum(size, chunks - group * size)
    a, state = tl.load(Rates + at, at < N * D, 0.0), tl.full([BLOCK], 0.0, tl.float32)
    if Entering is not None:
        state = _walk(GroupOwn, GroupElapsed, None, state, a, at, slot - group, group, 1, N, D)[0]
    state, elapsed = _walk(Own, Elapsed, Entering, state, a, at, first, count, way, N, D)
    if Entering is None:
        tl.store(GroupOwn + slot.to(tl.int64) * (N * D) + at, state, at < N * D)
        tl.store(GroupElapsed + slot.to(tl.int64) * D + at, elapsed, at < D)


def carry(own: Tensor, elapsed: Tensor, rates: Tensor, from_end: bool) -> Tensor:
    """own: (batch, chunks, N, D); elapsed: each chunk's sum of delta, (batch, chunks, D)."""
    batch, chunks, states, channels = own.shape
    size = ceil_div(math.isqrt(chunks), IN_FLIGHT.value) * IN_FLIGHT.value
    groups = ceil_div(chunks, size)
    sums = own.new_empty(batch, groups, states, channels), own.new_empty(batch, groups, channels)
    entering = torch.empty_like(own)
    grid, way = (batch * groups, ceil_div(states * channels, BLOCK.value)), -1 if from_end else 1
    for target in (None, entering):
        launch(_carry, grid, own, elapsed, rates, *sums, target, chunks, groups, size, way, N=states, D=channels)
    return entering

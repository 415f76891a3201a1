"""From the state that each chunk of a scan leaves, started at zero, to the state that enters it.

It is the scan's own method again, in one launch: a program takes a few channels of one state through every chunk of
every sequence. Its threads each sum a group of chunks, exchange their sums, and replay their groups.
"""

# Triton builds tuples only by adding them.
# ruff: noqa: RUF005
# mypy: allow-untyped-defs, disable-error-code=assignment
import torch
import triton
import triton.language as tl
from torch import Tensor

from himamba_cli.kernels.gpu.launch import launch, machine

TILE = 2048
IN_FLIGHT = 9  # loads, since the steps wait on memory alone


@triton.jit
def _compose(decay, state, later_decay, later_state):
    return decay * later_decay, state * later_decay + later_state


@triton.jit
def _walk(
    Own, Elapsed, Entering, state, a, at, first, size, slots, chunks, from_end, N: tl.constexpr, D: tl.constexpr,
    IN_FLIGHT: tl.constexpr,
):  # fmt: skip
    """Takes `state` through `size` slots from `first`. Returns their decay too. No state outlives its sequence."""
    total = tl.full(state.shape, 1.0, tl.float32)
    count, chunk = tl.where(first < 0, 0, tl.minimum(size, slots - first)), first % chunks
    for start in range(0, size, IN_FLIGHT):
        loaded = ()
        for i in tl.static_range(IN_FLIGHT):
            index, live = first + start + i, start + i < count
            slot = tl.where(from_end != 0, slots - 1 - index, index).to(tl.int64)
            own, elapsed = (
                tl.load(Own + slot * (N * D) + at, live, 0.0),
                tl.load(Elapsed + slot * D + at % D, live, 0.0),
            )
            loaded = loaded + ((slot, live, own, elapsed),)
        for i in tl.static_range(IN_FLIGHT):
            slot, live, own, elapsed = loaded[i]
            if Entering is not None:
                tl.store(Entering + slot * (N * D) + at, state, live)
            chunk += 1
            last = live & (chunk == chunks)
            chunk = tl.where(chunk == chunks, 0, chunk)
            decay = tl.where(last, 0.0, tl.exp2(elapsed * a))
            state, total = tl.where(last, 0.0, decay * state + own), total * decay
    return total, state


@triton.jit(do_not_specialize=["slots", "chunks", "from_end"])
def _carry(
    Own, Elapsed, Rates, Entering, slots, chunks, from_end, N: tl.constexpr, D: tl.constexpr, GROUPS: tl.constexpr,
    BLOCK: tl.constexpr, IN_FLIGHT: tl.constexpr,
):  # fmt: skip
    at, size = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :], tl.cdiv(slots, GROUPS)
    first, a = tl.arange(0, GROUPS)[:, None] * size, tl.load(Rates + at)
    zero = tl.full([GROUPS, BLOCK], 0.0, tl.float32)
    decay, state = _walk(Own, Elapsed, None, zero, a, at, first - size, size, slots, chunks, from_end, N, D, IN_FLIGHT)
    state = tl.associative_scan((decay, state), 0, _compose)[1]
    _walk(Own, Elapsed, Entering, state, a, at, first, size, slots, chunks, from_end, N, D, IN_FLIGHT)


def carry(own: Tensor, elapsed: Tensor, rates: Tensor, from_end: bool) -> Tensor:
    """own: (batch, chunks, N, D); elapsed: each chunk's sum of delta, (batch, chunks, D)."""
    batch, chunks, states, channels = own.shape
    values, entering = states * channels, torch.empty_like(own)
    share = triton.next_power_of_2(max(values // machine(own.device).multiprocessors, 8))
    block = min(share, values & -values, TILE // 4)
    launch(
        _carry, (values // block,), own, elapsed, rates, entering, batch * chunks, chunks, int(from_end), states,
        channels, TILE // block, block, IN_FLIGHT, num_warps=TILE // 128,
    )  # fmt: skip
    return entering

"""The selective scan.

A sequence is cut into chunks. Each chunk is summed from a zero state, `carry.py` carries states across chunks, and
each chunk is replayed from its true state. The states are in registers, as a tuple of N tiles. Every loop asks for
the next step's inputs before it works on this step's.

u, delta: (batch, height, width, D), D padded. bc: (batch, height, width, PITCH), B and then C, in float32.
rates: (N + 1, D), which is A * log2(e) and then the weight of the path from u straight to y.
With a RANK, delta is worked out here: its inputs follow C in `bc`, and its bias and weights follow in `rates`.
"""

# Triton builds tuples only by adding them.
# ruff: noqa: RUF005
# mypy: allow-untyped-defs, disable-error-code=assignment
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from himamba_cli.kernels.gpu.carry import carry
from himamba_cli.kernels.gpu.launch import ceil_div, launch, machine, span
from himamba_cli.kernels.gpu.scan_backward import replay_backward
from himamba_cli.kernels.gpu.tiles import softplus
from himamba_cli.kernels.gpu.walks import (
    advance,
    prefetch,
    read,
    scalars,
    scan_kernel,
    soon,
    start,
    states,
    write,
    zeros,
)
from himamba_cli.kernels.layers import Direction

LANES = 32
WARPS_PER_MULTIPROCESSOR, REGISTERS = 12, 168  # which fill its 65,536
FEWEST_STEPS, MOST_STEPS = 8, 256
AHEAD = tl.constexpr(4)  # steps, by which the cache is asked


@triton.jit
def _delta(bc, rates, DTYPE: tl.constexpr, N: tl.constexpr, RANK: tl.constexpr):
    logit = rates[N + 1]
    for r in tl.static_range(RANK):
        logit += rates[N + 2 + r] * bc[2 * N + r]
    return softplus(logit, DTYPE)


@triton.jit
def _ask_cache(
    X, Delta, BC, base, place, D: tl.constexpr, PITCH: tl.constexpr, BLOCK: tl.constexpr, RANK: tl.constexpr
):
    prefetch(X, place, tl.program_id(1) * BLOCK, BLOCK, D)
    prefetch(BC, place, 0, PITCH, PITCH)
    if not RANK:
        prefetch(Delta + base * D, place, tl.program_id(1) * BLOCK, BLOCK, D)


@scan_kernel
def _sum_chunks(
    X, Delta, BC, Rates, Own, Elapsed, slots, chunks, steps, length, line, stride, mirrored,
    N: tl.constexpr, D: tl.constexpr, PITCH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    RANK: tl.constexpr, ADJOINT: tl.constexpr,
):  # fmt: skip
    """The state that each chunk leaves, from X = u; or, from X = dy, the gradient of the state that enters it.

    What a sequence's last chunk leaves is wrong, and never used.
    """
    d = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    slot, count, place, base, move, turn = start(slots, chunks, steps, length, line, stride, mirrored, ROWS, ADJOINT)
    a, h = states(Rates, slot * 0, None, d, N + 2 + RANK if RANK else N, D), zeros(N, ROWS, BLOCK)
    elapsed = tl.full([ROWS, BLOCK], 0.0, tl.float32)
    X, BC = X + base * D, BC + base * PITCH
    ahead, early = read(X, place, None, d, D), scalars(BC, place, PITCH)
    for step in tl.range(steps, loop_unroll_factor=2):
        x, bc = ahead.to(tl.float32), early
        if RANK:
            delta = _delta(bc, a, ahead.dtype, N, RANK)
        else:
            delta = read(Delta + base * D, place, step < count, d, D).to(tl.float32)
        place = advance(place, move, turn, length)
        ahead, early = read(X, place, step + 1 < count if ADJOINT else None, d, D), scalars(BC, place, PITCH)
        _ask_cache(X, Delta, BC, base, soon(place, move * AHEAD, length), D, PITCH, BLOCK, RANK)
        elapsed += delta
        drive, new = delta * x, ()
        for n in tl.static_range(N):
            if ADJOINT:
                new = new + (tl.exp2(delta * a[n]) * (h[n] + x * bc[N + n]),)
            else:
                new = new + (tl.exp2(delta * a[n]) * h[n] + drive * bc[n],)
        h = new
    write(Elapsed, slot, count > 0, d, D, elapsed)
    for n in tl.static_range(N):
        write(Own, slot.to(tl.int64) * N + n, count > 0, d, D, h[n])


@scan_kernel
def _replay(
    U, Delta, BC, Rates, Entering, Y, slots, chunks, steps, length, line, stride, mirrored,
    N: tl.constexpr, D: tl.constexpr, PITCH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    RANK: tl.constexpr,
):  # fmt: skip
    """With a RANK, Delta is written, if there is one."""
    d = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    slot, count, place, base, move, turn = start(slots, chunks, steps, length, line, stride, mirrored, ROWS, False)
    a = states(Rates, slot * 0, None, d, N + 2 + RANK if RANK else N + 1, D)
    h = states(Entering, slot, (count > 0) & (count < length), d, N, D)
    U, BC, Y = U + base * D, BC + base * PITCH, Y + base * D
    ahead, early = read(U, place, None, d, D), scalars(BC, place, PITCH)
    for step in tl.range(steps, loop_unroll_factor=2):
        u, bc, here = ahead.to(tl.float32), early, place
        if RANK:
            delta = _delta(bc, a, ahead.dtype, N, RANK)
        else:
            delta = read(Delta + base * D, place, None, d, D).to(tl.float32)
        place = advance(place, move, turn, length)
        ahead, early = read(U, place, None, d, D), scalars(BC, place, PITCH)
        _ask_cache(U, Delta, BC, base, soon(place, move * AHEAD, length), D, PITCH, BLOCK, RANK)
        drive, y, new = delta * u, a[N] * u, ()
        for n in tl.static_range(N):
            state = tl.exp2(delta * a[n]) * h[n] + drive * bc[n]
            y += state * bc[N + n]
            new = new + (state,)
        h = new
        write(Y, here, step < count, d, D, y)
        if RANK and Delta is not None:
            write(Delta + base * D, here, step < count, d, D, delta)


class Scan:
    """How one scan is cut into chunks and programs. It holds no tensor."""

    def __init__(self, u: Tensor, states: int, direction: Direction, rank: int = 0):
        batch, height, width, channels = u.shape
        length = height * width
        # of each state, in one warp's registers
        held = LANES * (4 if states <= 8 and rank <= 4 else 2 if states <= 16 else 1)
        block = min(span(channels), held)
        rows, blocks = held // block, ceil_div(channels, block)
        at_once = machine(u.device).multiprocessors * WARPS_PER_MULTIPROCESSOR * rows
        waves = ceil_div(batch * blocks * length, at_once * MOST_STEPS)  # filled, but never overfilled
        steps = max(ceil_div(length, max(waves * at_once // (batch * blocks), 1)), FEWEST_STEPS)
        chunks = ceil_div(length, steps)
        line, stride = (height, width) if direction.columns and height > 1 else (length, int(length > 1))
        self.rank, self.shape = rank, (batch, chunks, states, channels)
        self.grid = (ceil_div(batch * chunks, rows), blocks)
        self.sizes = (batch * chunks, chunks, ceil_div(length, chunks), length, line, stride, int(direction.backwards))
        self.constants = {
            "N": states,
            "D": channels,
            "ROWS": rows,
            "BLOCK": block,
            "num_warps": 1,
            "maxnreg": REGISTERS,
        }

    def _launch(self, kernel, x: Tensor, delta: Tensor | None, bc: Tensor, *tensors: Tensor, **flags: int) -> None:
        launch(kernel, self.grid, x, delta, bc, *tensors, *self.sizes, PITCH=bc.shape[3], **self.constants, **flags)

    def _carried(self, x: Tensor, delta: Tensor | None, bc: Tensor, rates: Tensor, adjoint: bool) -> Tensor:
        batch, chunks, _, channels = self.shape
        if chunks == 1:
            return rates  # never read
        own, elapsed = rates.new_empty(self.shape), rates.new_empty(batch, chunks, channels)
        rank = 0 if adjoint else self.rank
        self._launch(_sum_chunks, x, None if rank else delta, bc, rates, own, elapsed, RANK=rank, ADJOINT=adjoint)
        return carry(own, elapsed, rates, adjoint)

    def forward(
        self, u: Tensor, delta: Tensor | None, bc: Tensor, rates: Tensor, dtype: torch.dtype = torch.float32
    ) -> tuple[Tensor, Tensor]:
        """y, and the state that enters each chunk."""
        entering, y = self._carried(u, delta, bc, rates, False), torch.empty_like(u, dtype=dtype)
        self._launch(_replay, u, delta, bc, rates, entering, y, RANK=self.rank)
        return y, entering

    def backward(
        self, dy: Tensor, u: Tensor, delta: Tensor, bc: Tensor, rates: Tensor, entering: Tensor, drates: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of u, of delta (with a rank, before its softplus), and of B and C; adds to `drates`.

        The last is (batch, height, width, parts, 2 * N), to be summed over parts.
        """
        leaving = self._carried(dy, delta, bc, rates, True)
        gradients = (
            torch.empty_like(u),
            torch.empty_like(u),
            rates.new_empty(*u.shape[:3], self.grid[1], 2 * self.shape[2]),
        )
        tensors = (u, delta, bc, rates, entering, leaving, dy, rates.new_empty(u.shape), *gradients, drates)
        self._launch(replay_backward, *tensors, SOFTPLUS=self.rank > 0)
        return gradients


class ScanFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, u: Tensor, delta: Tensor, bc: Tensor, rates: Tensor, direction: Direction) -> Tensor:
        ctx.scan = Scan(u, len(rates) - 1, direction)
        y, entering = ctx.scan.forward(u, delta, bc, rates)
        ctx.save_for_backward(u, delta, bc, rates, entering)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        u, delta, bc, rates, entering = ctx.saved_tensors
        drates = torch.zeros_like(rates)
        du, ddelta, dbc = ctx.scan.backward(dy.contiguous(), u, delta, bc, rates, entering, drates)
        return du, ddelta, dbc.sum(3), drates, None

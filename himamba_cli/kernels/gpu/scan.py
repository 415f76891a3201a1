"""The selective scan, forward and backward.

A sequence is cut into chunks. Each chunk is summed from a zero state, `carry.py` carries states across chunks, and
each chunk is replayed from its true state. One warp takes ROWS chunks and BLOCK channels, with the states in
registers as a tuple of N tiles. A direction is index arithmetic, never a copy. Every loop asks for the next step's
inputs before it works on this step's.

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
from himamba_cli.kernels.gpu.tiles import COMPILED, LN2, softplus, softplus_slope
from himamba_cli.kernels.layers import Direction

LANES = 32
SOFT = tl.constexpr(0)
WIDE, LINE = tl.constexpr(False), tl.constexpr(512)
WARPS_PER_MULTIPROCESSOR = 16
FEWEST_STEPS, MOST_STEPS = 8, 256
AHEAD, EARLY, UNROLL = 4, False, 1
REGISTERS, BACK_REGISTERS = 128, None

scan_kernel = triton.jit(do_not_specialize=["slots", "chunks", "steps", "length", "line", "stride", "mirrored"])


@triton.jit
def _start(slots, chunks, steps, length, line, stride, mirrored, ROWS: tl.constexpr, FROM_END: tl.constexpr):
    """Each row's slot (a chunk of one sequence), its steps, and a walk along it.

    A walk is a place, where its sequence begins in memory, its move, and the move that follows at the end of a line.
    It runs on past the end of its sequence into the start, so that it reads only what exists.
    """
    slot = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    real = tl.minimum(slot, slots - 1)
    step = real % chunks * steps
    count = tl.minimum(steps, length - step)
    sign = 1 - 2 * mirrored
    if FROM_END:
        step += count - 1
        sign = -sign
    place = step % line * stride + step // line
    place = tl.where(mirrored != 0, length - 1 - place, place)
    return (
        slot,
        tl.where(slot < slots, count, 0),
        place,
        (real // chunks * length).to(tl.int64),
        sign * stride,
        sign * (1 - length),
    )


@triton.jit
def _advance(place, move, turn, length):
    moved = place + move
    return tl.where(moved.to(tl.uint32) < length.to(tl.uint32), moved, moved + turn)


@triton.jit
def _inside(live, d, D: tl.constexpr):
    return d < D if live is None else live & (d < D)


@triton.jit
def _read(X, pixel, live, d, D: tl.constexpr):
    return tl.load(X + d + pixel.to(tl.int64) * D, _inside(live, d, D), 0.0)


@triton.jit
def _write(X, pixel, live, d, D: tl.constexpr, tile):
    tl.store(X + d + pixel.to(tl.int64) * D, tile, live & (d < D))


@triton.jit
def _scalars(BC, pixel, PITCH: tl.constexpr):
    """A row of bc, read in pairs. The compiler drops the loads that nothing uses."""
    row, values = BC.to(tl.pointer_type(tl.int64)) + pixel.to(tl.int64) * (PITCH // 2), ()
    if COMPILED and PITCH % 4 == 0 and WIDE:
        for n in tl.static_range(PITCH // 4):
            values = values + tl.inline_asm_elementwise(
                "ld.global.nc.v4.f32 {$0, $1, $2, $3}, [$4];",
                "=f,=f,=f,=f,l",
                [row + 2 * n],
                (tl.float32, tl.float32, tl.float32, tl.float32),
                True,
                1,
            )
    else:
        for n in tl.static_range(PITCH // 2):
            pair = tl.load(row + n)
            values = values + (_float(pair), _float(pair >> 32))
    return values


@triton.jit
def _float(bits):
    return bits.to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _prefetch(X, pixel, first, COUNT: tl.constexpr, WIDTH: tl.constexpr):
    if COMPILED:
        row = X + first + pixel.to(tl.int64) * WIDTH
        for at in tl.static_range(0, COUNT, LINE // X.dtype.element_ty.primitive_bitwidth):
            tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [row + at], tl.int32, False, 1)


@triton.jit
def _delta(bc, rates, DTYPE: tl.constexpr, N: tl.constexpr, RANK: tl.constexpr):
    logit = rates[N + 1]
    for r in tl.static_range(RANK):
        logit += rates[N + 2 + r] * bc[2 * N + r]
    return softplus(logit, DTYPE)


@triton.jit
def _states(States, slot, live, d, N: tl.constexpr, D: tl.constexpr):
    first, inside, values = States + slot.to(tl.int64) * (N * D) + d, _inside(live, d, D), ()
    for n in tl.static_range(N):
        values = values + (tl.load(first + n * D, inside, 0.0),)
    return values


@triton.jit
def _zeros(N: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    zero, values = tl.full([ROWS, BLOCK], 0.0, tl.float32), ()
    for _ in tl.static_range(N):
        values = values + (zero,)
    return values


@triton.jit
def _power(x):
    x = tl.maximum(x, -120.0)
    shifted = x + 12582912.0
    f = x - (shifted - 12582912.0)
    p = 1.0 + f * (0.69328299 + f * (0.24221139 + f * 0.05500876))
    return (p.to(tl.int32, bitcast=True) + (shifted.to(tl.int32, bitcast=True) << 23)).to(tl.float32, bitcast=True)


@triton.jit
def _soon(place, move, length, AHEAD: tl.constexpr):
    return tl.minimum((place + AHEAD * move).to(tl.uint32), (length - 1).to(tl.uint32))


@scan_kernel
def _sum_chunks(
    X, Delta, BC, Rates, Own, Elapsed, slots, chunks, steps, length, line, stride, mirrored,
    N: tl.constexpr, D: tl.constexpr, PITCH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    AHEAD: tl.constexpr, EARLY: tl.constexpr, UNROLL: tl.constexpr, RANK: tl.constexpr, ADJOINT: tl.constexpr,
):  # fmt: skip
    """The state that each chunk leaves, from X = u; or, from X = dy, the gradient of the state that enters it.

    What a sequence's last chunk leaves is wrong, and never used.
    """
    d = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    slot, count, place, base, move, turn = _start(slots, chunks, steps, length, line, stride, mirrored, ROWS, ADJOINT)
    a, h = _states(Rates, slot * 0, None, d, N + 2 + RANK if RANK else N, D), _zeros(N, ROWS, BLOCK)
    elapsed = tl.full([ROWS, BLOCK], 0.0, tl.float32)
    X, BC = X + base * D, BC + base * PITCH
    ahead, early = _read(X, place, None, d, D), _scalars(BC, place, PITCH)
    for step in tl.range(steps, loop_unroll_factor=UNROLL):
        x, bc = ahead.to(tl.float32), early if EARLY else _scalars(BC, place, PITCH)
        if RANK:
            delta = _delta(bc, a, ahead.dtype, N, RANK)
        else:
            delta = _read(Delta + base * D, place, step < count, d, D).to(tl.float32)
        place = _advance(place, move, turn, length)
        ahead, early = _read(X, place, step + 1 < count if ADJOINT else None, d, D), _scalars(BC, place, PITCH)
        if AHEAD:
            soon = _soon(place, move, length, AHEAD)
            _prefetch(X, soon, tl.program_id(1) * BLOCK, BLOCK, D)
            _prefetch(BC, soon, 0, PITCH, PITCH)
            if not RANK:
                _prefetch(Delta + base * D, soon, tl.program_id(1) * BLOCK, BLOCK, D)
        elapsed += delta
        drive, new = delta * x, ()
        for n in tl.static_range(N):
            if ADJOINT:
                new = new + (tl.exp2(delta * a[n]) * (h[n] + x * bc[N + n]),)
            elif n >= N - SOFT and X.dtype.element_ty == tl.float16:
                new = new + (_power(delta * a[n]) * h[n] + drive * bc[n],)
            else:
                new = new + (tl.exp2(delta * a[n]) * h[n] + drive * bc[n],)
        h = new
    _write(Elapsed, slot, count > 0, d, D, elapsed)
    for n in tl.static_range(N):
        _write(Own, slot.to(tl.int64) * N + n, count > 0, d, D, h[n])


@scan_kernel
def _replay(
    U, Delta, BC, Rates, Entering, Y, slots, chunks, steps, length, line, stride, mirrored,
    N: tl.constexpr, D: tl.constexpr, PITCH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    AHEAD: tl.constexpr, EARLY: tl.constexpr, UNROLL: tl.constexpr, RANK: tl.constexpr,
):  # fmt: skip
    """With a RANK, Delta is written, if there is one."""
    d = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    slot, count, place, base, move, turn = _start(slots, chunks, steps, length, line, stride, mirrored, ROWS, False)
    a = _states(Rates, slot * 0, None, d, N + 2 + RANK if RANK else N + 1, D)
    h = _states(Entering, slot, (count > 0) & (count < length), d, N, D)
    U, BC, Y = U + base * D, BC + base * PITCH, Y + base * D
    ahead, early = _read(U, place, None, d, D), _scalars(BC, place, PITCH)
    for step in tl.range(steps, loop_unroll_factor=UNROLL):
        u, bc, here = ahead.to(tl.float32), early if EARLY else _scalars(BC, place, PITCH), place
        if RANK:
            delta = _delta(bc, a, ahead.dtype, N, RANK)
        else:
            delta = _read(Delta + base * D, place, None, d, D).to(tl.float32)
        place = _advance(place, move, turn, length)
        ahead, early = _read(U, place, None, d, D), _scalars(BC, place, PITCH)
        if AHEAD:
            soon = _soon(place, move, length, AHEAD)
            _prefetch(U, soon, tl.program_id(1) * BLOCK, BLOCK, D)
            _prefetch(BC, soon, 0, PITCH, PITCH)
            if not RANK:
                _prefetch(Delta + base * D, soon, tl.program_id(1) * BLOCK, BLOCK, D)
        drive, y, new = delta * u, a[N] * u, ()
        for n in tl.static_range(N):
            state = tl.exp2(delta * a[n]) * h[n] + drive * bc[n]
            y += state * bc[N + n]
            new = new + (state,)
        h = new
        _write(Y, here, step < count, d, D, y)
        if RANK and Delta is not None:
            _write(Delta + base * D, here, step < count, d, D, delta)


@triton.jit
def _write_sums(Sums, live, tiles, N: tl.constexpr):
    """Writes the sum of each row of N tiles. Lanes swap half of their partial sums for the half that they keep."""
    ROWS: tl.constexpr = tiles[0].shape[0]
    ACROSS: tl.constexpr = min(32 // ROWS, tiles[0].shape[1]) if ROWS < 32 else 1
    lane, sums = tl.broadcast_to(tl.arange(0, ACROSS)[None, :], [ROWS, ACROSS]), ()
    for n in tl.static_range(N):
        sums = sums + (tl.sum(tl.reshape(tiles[n], [ROWS, ACROSS, tiles[n].shape[1] // ACROSS]), 2),)
    for bit in tl.static_range(5):
        if 1 << bit < ACROSS:
            upper, kept = (lane & (1 << bit)) != 0, ()
            for n in tl.static_range(0, len(sums), 2):
                if n + 1 < len(sums):
                    mine, theirs = tl.where(upper, sums[n + 1], sums[n]), tl.where(upper, sums[n], sums[n + 1])
                else:
                    mine, theirs = sums[n], sums[n]
                kept = kept + (mine + tl.gather(theirs, lane ^ (1 << bit), 1),)
            sums = kept
    for n in tl.static_range(len(sums)):
        tl.store(Sums + (lane + n * ACROSS), sums[n], live & (lane + n * ACROSS < N))


@scan_kernel
def _replay_backward(
    U, Delta, BC, Rates, Entering, Leaving, DY, Gained, DU, DDelta, DBC, DRates,
    slots, chunks, steps, length, line, stride, mirrored,
    N: tl.constexpr, D: tl.constexpr, PITCH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    AHEAD: tl.constexpr, EARLY: tl.constexpr, UNROLL: tl.constexpr, SOFTPLUS: tl.constexpr,
):  # fmt: skip
    """Every gradient, from one sweep forward over the states h and one back over their gradients g.

    No state is stored. Only the gradient q of a step's log decay needs both, q[t] = g[t] * decay[t] * h[t - 1], and
    q[t] = q[t + 1] + dy[t] * C[t] * h[t] - g[t] * drive[t] * B[t], where each term is known to one of the sweeps.
    Delta's gradient has the sum of A * q over states, and A's the sum of delta * q over steps.
    """
    d = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    slot, count, place, base, move, turn = _start(slots, chunks, steps, length, line, stride, mirrored, ROWS, False)
    pitch = tl.num_programs(1) * 2 * N
    DBC += tl.program_id(1) * 2 * N + base * pitch
    U, Delta, DY, BC = U + base * D, Delta + base * D, DY + base * D, BC + base * PITCH
    Gained, DU, DDelta = Gained + base * D, DU + base * D, DDelta + base * D
    a = _states(Rates, slot * 0, None, d, N + 1, D)
    h, da = _states(Entering, slot, (count > 0) & (count < length), d, N, D), _zeros(N, ROWS, BLOCK)
    elapsed = tl.full([ROWS, BLOCK], 0.0, tl.float32)
    dstraight, q = elapsed, elapsed
    live = count > 0
    ahead = _read(U, place, live, d, D), _read(Delta, place, live, d, D), _read(DY, place, live, d, D)
    for step in range(steps):
        u, delta, dy, here = ahead[0].to(tl.float32), ahead[1].to(tl.float32), ahead[2].to(tl.float32), place
        bc, live = _scalars(BC, here, PITCH), step + 1 < count
        place = tl.where(live, _advance(place, move, turn, length), place)
        ahead = _read(U, place, live, d, D), _read(Delta, place, live, d, D), _read(DY, place, live, d, D)
        if AHEAD:
            _prefetch(BC, _soon(place, move, length, 1), 0, PITCH, PITCH)
        elapsed += delta
        dstraight += dy * u
        drive, aged, gained, new, new_da, dc = (
            delta * u,
            elapsed * dy,
            tl.full([ROWS, BLOCK], 0.0, tl.float32),
            (),
            (),
            (),
        )
        for n in tl.static_range(N):
            state = tl.exp2(delta * a[n]) * h[n] + drive * bc[n]
            seen = state * bc[N + n]
            gained += a[n] * seen
            new, new_da, dc = new + (state,), new_da + (da[n] + aged * seen,), dc + (dy * state,)
        h, da = new, new_da
        _write_sums(DBC + here.to(tl.int64) * pitch + N, step < count, dc, N)
        _write(Gained, here, step < count, d, D, gained * dy)
    tl.debug_barrier()

    g, new_da = _states(Leaving, slot, (count > 0) & (count < length), d, N, D), ()
    for n in tl.static_range(N):
        q += a[n] * g[n] * h[n]
        new_da = new_da + (da[n] + elapsed * g[n] * h[n],)
    da, live = new_da, count > 0
    ahead = _read(U, place, live, d, D), _read(Delta, place, live, d, D), _read(DY, place, live, d, D)
    for step in range(steps):
        u, delta, dy, here = ahead[0].to(tl.float32), ahead[1].to(tl.float32), ahead[2].to(tl.float32), place
        bc, gained, live = _scalars(BC, here, PITCH), _read(Gained, here, step < count, d, D), step + 1 < count
        place = tl.where(live, _advance(place, -move, -turn, length), place)
        ahead = _read(U, place, live, d, D), _read(Delta, place, live, d, D), _read(DY, place, live, d, D)
        if AHEAD:
            _prefetch(BC, _soon(place, -move, length, 1), 0, PITCH, PITCH)
            _prefetch(Gained, place, tl.program_id(1) * BLOCK, BLOCK, D)
        drive, ddrive, new, new_da, db = delta * u, tl.full([ROWS, BLOCK], 0.0, tl.float32), (), (), ()
        aged, lost = elapsed * drive, ddrive
        for n in tl.static_range(N):
            dstate = g[n] + dy * bc[N + n]
            driven = dstate * bc[n]
            ddrive, lost = ddrive + driven, lost + a[n] * driven
            new, new_da = new + (tl.exp2(delta * a[n]) * dstate,), new_da + (da[n] - aged * driven,)
            db = db + (dstate * drive,)
        g, da = new, new_da
        _write_sums(DBC + here.to(tl.int64) * pitch, step < count, db, N)
        q += gained - lost * drive
        elapsed -= delta
        ddelta = q * LN2 + ddrive * u
        if SOFTPLUS:
            ddelta *= softplus_slope(delta)
        _write(DDelta, here, step < count, d, D, ddelta)
        _write(DU, here, step < count, d, D, ddrive * delta + a[N] * dy)
    for n in tl.static_range(N):
        tl.atomic_add(DRates + n * D + d, tl.sum(da[n], 0)[None, :] * LN2, d < D, sem="relaxed")
    tl.atomic_add(DRates + N * D + d, tl.sum(dstraight, 0)[None, :], d < D, sem="relaxed")


class Scan:
    """How one scan is cut into chunks and programs. It holds no tensor."""

    def __init__(self, u: Tensor, states: int, direction: Direction, rank: int = 0):
        batch, height, width, channels = u.shape
        length = height * width
        held = LANES * (4 if states <= 8 else 2 if states <= 16 else 1)  # of each state, in one warp's registers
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
        self.constants = {"N": states, "D": channels, "ROWS": rows, "BLOCK": block, "num_warps": 1}

    def _launch(self, kernel, x: Tensor, delta: Tensor | None, bc: Tensor, *tensors: Tensor, **flags: int) -> None:
        launch(
            kernel,
            self.grid,
            x,
            delta,
            bc,
            *tensors,
            *self.sizes,
            PITCH=bc.shape[3],
            AHEAD=AHEAD,
            EARLY=EARLY,
            UNROLL=UNROLL,
            **self.constants,
            **flags,
            maxnreg=BACK_REGISTERS if "SOFTPLUS" in flags else REGISTERS,
        )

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
        self._launch(_replay_backward, *tensors, SOFTPLUS=self.rank > 0)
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

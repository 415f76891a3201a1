"""The gradients of the scan within a chunk. `scan.py` has the shapes."""

# Triton builds tuples only by adding them.
# ruff: noqa: RUF005
# mypy: allow-untyped-defs, disable-error-code=assignment
import triton
import triton.language as tl

from himamba_cli.kernels.gpu.tiles import LN2, softplus_slope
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
def replay_backward(
    U, Delta, BC, Rates, Entering, Leaving, DY, Gained, DU, DDelta, DBC, DRates,
    slots, chunks, steps, length, line, stride, mirrored,
    N: tl.constexpr, D: tl.constexpr, PITCH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    SOFTPLUS: tl.constexpr,
):  # fmt: skip
    """Every gradient, from one sweep forward over the states h and one back over their gradients g.

    No state is stored. Only the gradient q of a step's log decay needs both, q[t] = g[t] * decay[t] * h[t - 1], and
    q[t] = q[t + 1] + dy[t] * C[t] * h[t] - g[t] * drive[t] * B[t], where each term is known to one of the sweeps.
    Delta's gradient has the sum of A * q over states, and A's the sum of delta * q over steps.
    """
    d = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    slot, count, place, base, move, turn = start(slots, chunks, steps, length, line, stride, mirrored, ROWS, False)
    pitch = tl.num_programs(1) * 2 * N
    DBC += tl.program_id(1) * 2 * N + base * pitch
    U, Delta, DY, BC = U + base * D, Delta + base * D, DY + base * D, BC + base * PITCH
    Gained, DU, DDelta = Gained + base * D, DU + base * D, DDelta + base * D
    a = states(Rates, slot * 0, None, d, N + 1, D)
    h, da = states(Entering, slot, (count > 0) & (count < length), d, N, D), zeros(N, ROWS, BLOCK)
    elapsed = tl.full([ROWS, BLOCK], 0.0, tl.float32)
    dstraight, q = elapsed, elapsed
    live = count > 0
    ahead = read(U, place, live, d, D), read(Delta, place, live, d, D), read(DY, place, live, d, D)
    for step in range(steps):
        u, delta, dy, here = ahead[0].to(tl.float32), ahead[1].to(tl.float32), ahead[2].to(tl.float32), place
        bc, live = scalars(BC, here, PITCH), step + 1 < count
        place = tl.where(live, advance(place, move, turn, length), place)
        ahead = read(U, place, live, d, D), read(Delta, place, live, d, D), read(DY, place, live, d, D)
        prefetch(BC, soon(place, move, length), 0, PITCH, PITCH)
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
        write(Gained, here, step < count, d, D, gained * dy)
    tl.debug_barrier()

    g, new_da = states(Leaving, slot, (count > 0) & (count < length), d, N, D), ()
    for n in tl.static_range(N):
        q += a[n] * g[n] * h[n]
        new_da = new_da + (da[n] + elapsed * g[n] * h[n],)
    da, live = new_da, count > 0
    ahead = read(U, place, live, d, D), read(Delta, place, live, d, D), read(DY, place, live, d, D)
    for step in range(steps):
        u, delta, dy, here = ahead[0].to(tl.float32), ahead[1].to(tl.float32), ahead[2].to(tl.float32), place
        bc, gained, live = scalars(BC, here, PITCH), read(Gained, here, step < count, d, D), step + 1 < count
        place = tl.where(live, advance(place, -move, -turn, length), place)
        ahead = read(U, place, live, d, D), read(Delta, place, live, d, D), read(DY, place, live, d, D)
        prefetch(BC, soon(place, -move, length), 0, PITCH, PITCH)
        prefetch(Gained, place, tl.program_id(1) * BLOCK, BLOCK, D)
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
        write(DDelta, here, step < count, d, D, ddelta)
        write(DU, here, step < count, d, D, ddrive * delta + a[N] * dy)
    for n in tl.static_range(N):
        tl.atomic_add(DRates + n * D + d, tl.sum(da[n], 0)[None, :] * LN2, d < D, sem="relaxed")
    tl.atomic_add(DRates + N * D + d, tl.sum(dstraight, 0)[None, :], d < D, sem="relaxed")

"""How both the mixer and the FFN begin: a norm, a projection and a depthwise 3x3, streamed line by line."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from himamba_cli.kernels.cpu.matmul import add_outer_products, matmul, matmul_and_fetch
from himamba_cli.kernels.cpu.memory import Memory
from himamba_cli.kernels.cpu.rows import Grid, Rows, line_of, part, slot
from himamba_cli.kernels.cpu.simd import step
from himamba_cli.kernels.cpu.steps import (
    SEGMENT,
    add_product_sums,
    add_scaled,
    add_sums,
    clear,
    depthwise,
    depthwise_taps_backward,
    normalise,
    normalise_backward,
)


class Front(NamedTuple):
    """Weights, or their gradients."""

    norm: Rows
    into: Rows
    into_bias: Rows
    taps: Rows
    taps_bias: Rows
    skip: Rows


class FrontScratch(NamedTuple):
    normal: Rows  # a ring
    wide: Rows  # a ring
    zero: Rows
    spare: Rows


class FrontBackward(NamedTuple):
    """What the backward pass needs besides: the weights turned round, and rings of gradients."""

    into: Rows
    taps: Rows
    d_normal: Rows
    d_convolved: Rows
    d_wide: Rows


def front_weights(memory: Memory, weights: Sequence[Tensor], half: bool) -> Front:
    return Front(
        *(memory.holding(weight, half and name == "into") for name, weight in zip(Front._fields, weights, strict=False))
    )


def front_scratch(memory: Memory, front: Front, length: int, run: int, later: int = 0) -> FrontScratch:
    """For lines of `length`, taken `run` pixels at a time. `later` is the width of any wider product that follows."""
    channels, wide = front.norm.width, front.into.width
    widest = channels + wide + later + 64
    return FrontScratch(
        memory.ring(length, channels),
        memory.ring(length, wide),
        memory.bias(widest),
        memory.rows(max(run, SEGMENT), 2 * widest),
    )


def front_backward_scratch(memory: Memory, weights: Sequence[Tensor], length: int, half: bool) -> FrontBackward:
    into, taps = weights[1], weights[3]
    channels, wide = into.shape
    turned = memory.holding(into.T, half), memory.holding(taps.flip(0))
    return FrontBackward(*turned, memory.ring(length, channels), memory.ring(length, wide), memory.rows(length, wide))


@step
def widen(x: Grid, image: int, line: int, w: Front, s: FrontScratch) -> None:
    """Normalises and projects a line into the rings. Lines outside the picture are zero."""
    wide = slot(s.wide, line)
    if not 0 <= line < x.lines:
        clear(wide)
        return
    for first in range(0, x.length, SEGMENT):
        count = min(SEGMENT, x.length - first)
        normal = part(slot(s.normal, line), first, count)
        normalise(part(line_of(x, image, line), first, count), w.norm, normal)
        following = first + count < x.length
        ahead = part(line_of(x, image, line + 1 - following), (first + count) * following, SEGMENT)
        matmul_and_fetch(normal, w.into, w.into_bias, part(wide, first + 1, count), s.spare, ahead)
    clear(part(wide, x.length + 1, 1))


@step
def taps_backward(line: int, length: int, s: FrontScratch, b: FrontBackward, d: Front) -> None:
    """Once `b.d_convolved` has this line."""
    d_convolved = part(slot(b.d_convolved, line), 1, length)
    depthwise_taps_backward(s.wide, line, d_convolved, d.taps)
    add_sums(d_convolved, d.taps_bias)


@step
def widen_backward(
    grids: tuple[Grid, ...], image: int, line: int, w: Front, s: FrontScratch, b: FrontBackward, d: Front
) -> None:
    """Finishes the input's gradient on a line, once `b.d_convolved` has its neighbours. Adds to `b.d_normal`."""
    x, dy, dx = line_of(grids[0], image, line), line_of(grids[1], image, line), line_of(grids[2], image, line)
    normal, d_normal = part(slot(s.normal, line), 0, x.height), part(slot(b.d_normal, line), 0, x.height)
    depthwise(b.d_convolved, line, 0, b.taps, s.zero, b.d_wide)
    add_sums(b.d_wide, d.into_bias)
    add_outer_products(normal, b.d_wide, d.into, s.spare, w.into.height < x.width)
    matmul(b.d_wide, b.into, d_normal, d_normal, s.spare)
    normalise_backward(x, w.norm, d_normal, d.norm)
    add_scaled(d_normal, dy, w.skip, dx)
    add_product_sums(x, dy, d.skip)

"""Pictures that pass through a few rows at a time.

A picture is either a `Read`, which gives the rows asked for, or an iterator of strips from top to bottom. Both hold
(batch, channels, rows, width).
"""

from collections.abc import Callable, Iterator
from typing import Literal

import numpy as np
import torch
from torch import Tensor

Size = tuple[int, int]  # height, width
Read = Callable[[int, int], Tensor]  # (top, bottom) -> those rows


def joined(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def rows_of(images: Tensor) -> Read:
    return lambda top, bottom: images[:, :, top:bottom]


def remembered(read: Read) -> Read:
    """Serves overlapping requests, whose tops never go back, from a source that gives each row once and in order.

    The source may give more or fewer rows than it is asked for.
    """
    held: list[tuple[int, Tensor]] = []  # strips, each with the number of its first row
    end = 0

    def read_again(top: int, bottom: int) -> Tensor:
        nonlocal held, end
        held = [(start, strip) for start, strip in held if start + strip.shape[2] > top]
        while end < bottom:
            held.append((end, read(end, bottom)))
            end += held[-1][1].shape[2]
        return joined([strip[:, :, max(top - at, 0) : max(bottom - at, 0)] for at, strip in held], 2)

    return read_again


def readable(strips: Iterator[Tensor]) -> Read:
    return remembered(lambda _top, _bottom: next(strips))


def extended(read: Read, size: Size, margin: int, canvas: Size, mode: Literal["symmetric", "wrap"]) -> Read:
    """The picture, `margin` from the top left of a canvas that it fills by mirroring or by repeating itself."""
    rows, columns = (
        np.pad(np.arange(length), (margin, full - margin - length), mode)
        for length, full in zip(size, canvas, strict=True)
    )

    def read_extended(top: int, bottom: int) -> Tensor:
        needed, order = np.unique(rows[top:bottom], return_inverse=True)
        runs = np.split(needed, np.flatnonzero(np.diff(needed) > 1) + 1)
        block = joined([read(int(run[0]), int(run[-1]) + 1) for run in runs], 2)
        return block[:, :, torch.from_numpy(order[:, None]), torch.from_numpy(columns)]

    return read_extended


def cropped(strips: Iterator[Tensor], margin: int, size: Size) -> Iterator[Tensor]:
    """The `size` pixels that start `margin` from the top left."""
    top = -margin
    for strip in strips:
        inside = strip[:, :, max(-top, 0) : max(size[0] - top, 0), margin : margin + size[1]]
        top += strip.shape[2]
        if inside.shape[2]:
            yield inside


def collected(strips: Iterator[Tensor], height: int) -> Tensor:
    """The whole picture, without ever holding it twice."""
    whole, top = None, 0
    for strip in strips:
        batch, channels, rows, width = strip.shape
        if rows == height:
            whole = strip
            continue
        if whole is None:
            layout = torch.channels_last if strip.stride(1) == 1 else torch.contiguous_format
            shape = (batch, channels, height, width)
            whole = torch.empty(shape, dtype=strip.dtype, device=strip.device, memory_format=layout)
        whole[:, :, top : top + rows] = strip
        top += rows
    assert whole is not None
    return whole

"""Pictures that pass through a few rows at a time.

A picture is either a `Read`, which gives the rows asked for, or an iterator of strips from top to bottom. Both hold
(batch, channels, rows, width).
"""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from himamba_cli.sizing import Size

Read = Callable[[int, int], Tensor]  # (top, bottom) -> those rows
Mode = Literal["symmetric", "wrap"]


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


def extended(read: Read, size: Size, margin: int, canvas: Size, mode: Mode) -> Read:
    """The picture, `margin` from the top left of a canvas that it fills by mirroring or by repeating itself."""
    rows, columns = (Line(length, margin, full, mode) for length, full in zip(size, canvas, strict=True))

    def read_extended(top: int, bottom: int) -> Tensor:
        block = joined([read(*run) for run in rows.runs(top, bottom)], 2)
        return block[:, :, rows.order(top, bottom, block.device)[:, None], columns.order(0, canvas[1], block.device)]

    return read_extended


class Line(NamedTuple):
    """One side of an extended picture. Its answers are kept, since sending an index to a GPU waits for the GPU."""

    length: int
    margin: int
    full: int
    mode: Mode

    def sources(self, start: int, end: int) -> np.ndarray:
        return np.pad(np.arange(self.length), (self.margin, self.full - self.margin - self.length), self.mode)[
            start:end
        ]

    @lru_cache(256)  # noqa: B019
    def runs(self, start: int, end: int) -> list[tuple[int, int]]:
        """The stretches of the picture that this one of the canvas shows."""
        needed = np.unique(self.sources(start, end))
        return [(int(run[0]), int(run[-1]) + 1) for run in np.split(needed, np.flatnonzero(np.diff(needed) > 1) + 1)]

    @lru_cache(256)  # noqa: B019
    def order(self, start: int, end: int, device: torch.device) -> Tensor:
        """Where each pixel is in those stretches, put end to end."""
        return torch.from_numpy(np.unique(self.sources(start, end), return_inverse=True)[1]).to(device)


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

"""What a format's writer is given: pages to describe, and their rows as the model finishes them."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import pyvips

from himamba_cli.pictures.picture import Page

BAND_BYTES = 2**20
THREADS = min(pyvips.concurrency_get(), 16)
COMPRESSORS = ThreadPoolExecutor(THREADS, "compress")

Item = TypeVar("Item")
Result = TypeVar("Result")


class Rows:
    """Strips (rows, width, channels) of any heights, frame after frame and page after page, to be cut anew."""

    def __init__(self, strips: Iterable[np.ndarray]):
        self.strips = iter(strips)
        self.rest = np.empty((0, 0, 0))

    def peek(self) -> np.ndarray:
        while not len(self.rest):
            self.rest = next(self.strips)
        return self.rest

    @property
    def channels(self) -> int:
        return self.peek().shape[2]

    def take(self, count: int) -> np.ndarray:
        strip = self.peek()
        if len(strip) >= count:
            self.rest = strip[count:]
            return strip[:count]
        rows, filled = np.empty((count, *strip.shape[1:]), strip.dtype), 0
        while filled < count:
            part = self.take(min(count - filled, len(self.peek())))
            rows[filled : filled + len(part)] = part
            filled += len(part)
        return rows

    def band_height(self, multiple: int = 1) -> int:
        return max(1, BAND_BYTES // self.peek()[0].nbytes // multiple) * multiple

    def bands(self, height: int, multiple: int = 1) -> Iterator[np.ndarray]:
        step = self.band_height(multiple)
        return (self.take(min(step, height - top)) for top in range(0, height, step))


@dataclass
class Output:
    pages: list[Page]
    rows: Rows  # samples run from 0 to 2 ** depth - 1, or are floats
    quality: int | None  # None is lossless
    stamp: bytes


def in_parallel(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """A `map` on all cores that holds only a few items at a time."""
    pending: deque[Future[Result]] = deque()
    last: list[Item] = []
    for item in items:
        pending.extend(COMPRESSORS.submit(function, earlier) for earlier in last)
        last = [item]
        if len(pending) > THREADS:
            yield pending.popleft().result()
    final = [function(item) for item in last]  # here, so that a small picture waits on no other thread
    yield from (future.result() for future in pending)
    yield from final


def changes(rows: Rows, page: Page) -> Iterator[tuple[int, int, np.ndarray]]:
    """Each frame as the top, left and pixels of a box round what differs from the one before. Corners are even."""
    previous = None
    for _ in range(page.frames - page.poster):
        frame = rows.take(page.size[0])
        if previous is None:
            yield 0, 0, frame
        else:
            differs = frame != previous
            down, across = np.flatnonzero(differs.any((1, 2))), np.flatnonzero(differs.any(0).any(1))
            if len(down):
                top, left = int(down[0]) & ~1, int(across[0]) & ~1
                yield top, left, frame[top : down[-1] + 1, left : across[-1] + 1]
            else:
                yield 0, 0, frame[:1, :1]
        previous = frame

"""From tensors to the views that kernels take, and the threads and autograd function that run kernels."""

import math
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from himamba_cli.kernels.cpu.matmul import TILE, round_matrix
from himamba_cli.kernels.cpu.rows import Grid, Rows
from himamba_cli.kernels.cpu.simd import LANES
from himamba_cli.kernels.layers import Direction

BLOCK = 2**14  # floats taken ahead of need, which serve the small buffers that follow
RECYCLED = range(2**15, 2**24)  # sizes of tensors, in floats
MOST_IDLE = 2**25  # floats in freed blocks beside which a new one may be made
_freed: deque[np.ndarray] = deque(maxlen=12)


def dense(x: Tensor) -> Tensor:
    return x.float().contiguous()


def _block(size: int) -> np.ndarray:
    with suppress(IndexError):  # another thread took the last
        for _ in range(len(_freed)):
            if (block := _freed.popleft()).size == size:
                return block
            _freed.append(block)
        while sum(block.size for block in _freed.copy()) > MOST_IDLE:
            _freed.popleft()
    return np.empty(size, np.float32)


def new_tensor(*shape: int) -> Tensor:
    """Page faults can take as long as a kernel. So NumPy asks for huge pages, and freed blocks are used again."""
    if math.prod(shape) not in RECYCLED:
        return torch.from_numpy(np.empty(shape, np.float32))
    block = _block(math.prod(shape))
    array = block.reshape(shape)
    weakref.finalize(array, _freed.append, block).atexit = False
    return torch.from_numpy(array)


def grid(x: Tensor, direction: Direction = Direction()) -> Grid:  # noqa: B008
    """A view of (batch, height, width, channels), which the caller keeps alive."""
    shape, strides = x.shape, x.stride()
    assert x.dtype == torch.float32 and x.is_cpu and (strides[3] == 1 or shape[3] == 1)
    across, along = (2, 1) if direction.columns else (1, 2)
    address, line_stride, pixel_stride = x.data_ptr() // 4, strides[across], strides[along]
    if direction.backwards:
        address += (shape[across] - 1) * line_stride + (shape[along] - 1) * pixel_stride
        line_stride, pixel_stride = -line_stride, -pixel_stride
    return Grid(address, strides[0], line_stride, pixel_stride, shape[across], shape[along], shape[3])


class Memory:
    """Owns the buffers behind the `Rows` that it hands out: zeroed, aligned, and padded to whole vectors and tiles."""

    def __init__(self) -> None:
        self._blocks: dict[int, np.ndarray] = {}  # by address
        self._next = self._end = 0

    def rows(self, height: int, width: int) -> Rows:
        vectors = -(-width // LANES)
        stride = (vectors + (vectors % 4 == 0)) * LANES  # a stride of 2**n would crowd a column into few cache sets
        size = (height + TILE) * stride + 2 * LANES
        if self._next + size > self._end:
            block = np.zeros(size + BLOCK, np.float32)
            address = block.ctypes.data // 4
            self._blocks[address], self._next, self._end = block, address + -address % 16, address + block.size
        self._next += size
        return Rows(self._next - size, stride, height, width)

    def ring(self, length: int, width: int) -> Rows:
        return self.rows(3 * (length + 2 + TILE), width)

    def bias(self, width: int) -> Rows:
        """One row of zeros, repeated."""
        return Rows(self.rows(1, width).address, 0, 1, width)

    def array(self, rows: Rows) -> np.ndarray:
        start = max(address for address in self._blocks if address <= rows.address)
        shape, strides = (rows.height, rows.width), (4 * rows.stride, 4)
        return np.ndarray(shape, np.float32, self._blocks[start].data, 4 * (rows.address - start), strides)

    def holding(self, values: Tensor, half: bool = False) -> Rows:
        """A copy of a matrix, in 16 bits if `half`, or of a vector, which repeats as rows."""
        array = values.detach().numpy()
        rows = self.bias(len(array)) if array.ndim == 1 else self.rows(*array.shape)
        self.array(rows)[:] = array
        if half and rows.height > 1:
            round_matrix(rows)
            return rows._replace(height=(rows.height + 1) // 2)
        return rows

    def gradients(self, weights: Iterable[Tensor]) -> list[Rows]:
        return [self.rows(*(weight.shape if weight.ndim == 2 else (1, len(weight)))) for weight in weights]

    def summed(self, shares: Sequence[Sequence[Rows]], weights: Iterable[Tensor]) -> list[Tensor]:
        """Each weight's gradient from every thread's share of it."""
        sums = (np.add.reduce([self.array(rows) for rows in parts]) for parts in zip(*shares, strict=True))
        return [torch.from_numpy(sum_).view(weight.shape) for sum_, weight in zip(sums, weights, strict=True)]


def bands(count: int, pixels: int) -> list[tuple[int, int]]:
    """`count` lines or images shared evenly among threads, as far as `pixels` are worth waking them for."""
    threads = max(1, min(torch.get_num_threads(), count, pixels // 512))
    return list(pairwise(count * thread // threads for thread in range(threads + 1)))


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, because threads do not survive a fork."""
    return ThreadPoolExecutor(os.cpu_count(), "himamba-kernel")


def in_parallel(kernel: Callable[..., None], calls: Sequence[tuple[Any, ...]]) -> None:
    """These threads sleep when idle, so they never spin against torch's or an encoder's."""
    others = []
    try:
        for args in calls[1:]:
            others.append(_pool(os.getpid()).submit(kernel, *args))
        if calls:
            kernel(*calls[0])
        for other in others:
            other.result()
    except BaseException:
        wait(others)  # even after Ctrl-C: they write to memory that the caller is about to free
        raise

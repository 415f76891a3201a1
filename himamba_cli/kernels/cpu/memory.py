"""From tensors to the views that kernels take, and the threads and autograd function that run kernels."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from himamba_cli.kernels.cpu.matmul import TILE, round_matrix
from himamba_cli.kernels.cpu.rows import Grid, Rows
from himamba_cli.kernels.cpu.simd import LANES
from himamba_cli.kernels.layers import Direction


def dense(x: Tensor) -> Tensor:
    return x.float().contiguous()


def new_tensor(*shape: int) -> Tensor:
    """NumPy asks for huge pages; with torch's small ones, page faults take as long as a kernel."""
    return torch.from_numpy(np.empty(shape, np.float32))


def grid(x: Tensor, direction: Direction = Direction()) -> Grid:  # noqa: B008
    """A view of (batch, height, width, channels), which the caller keeps alive."""
    assert x.dtype == torch.float32 and x.is_cpu and (x.stride(3) == 1 or x.shape[3] == 1)
    across, along = (2, 1) if direction.columns else (1, 2)
    address, line_stride, pixel_stride = x.data_ptr() // 4, x.stride(across), x.stride(along)
    if direction.backwards:
        address += (x.shape[across] - 1) * line_stride + (x.shape[along] - 1) * pixel_stride
        line_stride, pixel_stride = -line_stride, -pixel_stride
    return Grid(address, x.stride(0), line_stride, pixel_stride, x.shape[across], x.shape[along], x.shape[3])


class Memory:
    """Owns the buffers behind the `Rows` that it hands out: zeroed, aligned, and padded to whole vectors and tiles."""

    def __init__(self) -> None:
        self._arrays: dict[int, np.ndarray] = {}

    def rows(self, height: int, width: int) -> Rows:
        vectors = -(-width // LANES)
        stride = (vectors + (vectors % 4 == 0)) * LANES  # a stride of 2**n would crowd a column into few cache sets
        block = np.zeros((height + TILE) * stride + 3 * LANES, np.float32)
        address = block.ctypes.data // 4
        gap = -address % LANES
        self._arrays[address + gap] = block[gap : gap + height * stride].reshape(height, stride)[:, :width]
        return Rows(address + gap, stride, height, width)

    def ring(self, length: int, width: int) -> Rows:
        return self.rows(3 * (length + 2 + TILE), width)

    def bias(self, width: int) -> Rows:
        """One row of zeros, repeated."""
        return self.rows(1, width)._replace(stride=0)

    def array(self, rows: Rows) -> np.ndarray:
        return self._arrays[rows.address]

    def holding(self, values: Tensor, half: bool = False) -> Rows:
        """A copy of a matrix, in bfloat16 if `half`, or of a vector, which repeats as rows."""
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


class Operation(Protocol):
    def forward(self, recording: bool, /, *inputs: Any) -> Tensor: ...

    def backward(self, d_out: Tensor, /, *inputs: Any) -> Sequence[Tensor | None]: ...


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operation: Operation, *inputs: Tensor) -> Tensor:
        ctx.operation = operation
        ctx.save_for_backward(*inputs)
        return operation.forward(True, *inputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.operation.backward(dense(d_out), *ctx.saved_tensors)


def run(operation: Operation, *inputs: Tensor | None) -> Tensor:
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs):
        return _Differentiated.apply(operation, *inputs)
    return operation.forward(False, *inputs)

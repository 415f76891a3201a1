"""Copies between host and device. CUDA makes them at full speed, and in the background, only with pinned memory."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def uploaded(array: np.ndarray, device: torch.device) -> Tensor:
    """On a CPU it shares the array's memory."""
    tensor = torch.from_numpy(array)
    if device.type != "cuda":
        return tensor.to(device)
    staged = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    np.copyto(staged.numpy(), array)
    return staged.to(device, non_blocking=True)


class Download:
    """Tensors of one device on their way to the host. Any thread may wait for them."""

    def __init__(self, tensors: Sequence[Tensor]):
        stream = torch.cuda.current_stream(tensors[0].device) if tensors[0].is_cuda else None
        self._copies = [tensor.to("cpu", non_blocking=stream is not None) for tensor in tensors]
        self._arrival = None if stream is None else stream.record_event()

    def arrays(self) -> list[np.ndarray]:
        if self._arrival is not None:
            self._arrival.synchronize()
        return [copy.numpy() for copy in self._copies]

"""The processes of a run: one, or those that `torchrun` started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class Processes:
    def __init__(self) -> None:
        launched = "TORCHELASTIC_RUN_ID" in os.environ  # clusters set RANK for other reasons too
        self.rank, self.count, self._local_rank = (
            (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")) if launched else (0, 1, 0)
        )
        self.leads = self.rank == 0

    def own_device(self, asked: str | None) -> str | None:
        on_gpus = self.count > 1 and asked in (None, "cuda") and torch.cuda.is_available()
        return f"cuda:{self._local_rank}" if on_gpus else asked

    @contextmanager
    def joined(self, device: torch.device) -> Iterator[None]:
        if device.type == "cuda":
            torch.cuda.set_device(device.index or 0)
        if self.count > 1:  # one machine may still be downloading when another is ready
            backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, timeout=timedelta(hours=12))
        try:
            yield
        finally:
            if self.count > 1:
                dist.destroy_process_group()

    def average(self, tensor: Tensor) -> None:
        if self.count > 1:
            dist.all_reduce(tensor)
            tensor /= self.count

    def greatest(self, *values: float) -> list[float]:
        if self.count == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def from_leader(self, value: Any) -> Any:
        """So that other machines need not see the leader's disk."""
        box = [value]
        if self.count > 1:
            dist.broadcast_object_list(box, device=torch.device("cpu"))
        return box[0]

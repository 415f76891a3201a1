"""Where the network runs, and how much memory it may use there."""

import math

import psutil
import torch

from himamba_cli.errors import HimambaError, UsageError

MOST_MAIN_MEMORY = 3 << 30


def choose_device(name: str | torch.device | None, backend: str = "auto") -> torch.device:
    """The named device if it works, or else the fastest that suits the backend."""
    if name is None or name == "auto":
        accelerator = None if backend == "cpu" else torch.accelerator.current_accelerator(check_available=True)
        name = accelerator or "cpu"
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise UsageError(f"{name}: not a device; use cpu, cuda, cuda:1 or mps") from error
    if device.type == "cpu":
        return torch.device("cpu")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if not accelerator or accelerator.type != device.type or (device.index or 0) >= torch.accelerator.device_count():
        raise HimambaError(f"{name}: torch {torch.__version__} finds no such device here; use --device cpu")
    return torch.empty(0, device=device).device


def working_memory(device: torch.device) -> int:
    """Bytes for the network's features. The rest of what is free is left for pictures, and for other programs."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return (torch.cuda.mem_get_info(device)[0] + cached) * 2 // 5
    return min(psutil.virtual_memory().available // 3, MOST_MAIN_MEMORY)


def fatal_memory(device: torch.device) -> float:
    """Bytes that must not even be tried: where a GPU raises an error, main memory may get the process killed."""
    return math.inf if device.type == "cuda" else psutil.virtual_memory().available


def is_out_of_memory(error: Exception) -> bool:
    """Torch's CPU and Apple allocators raise a plain RuntimeError."""
    signs = ("out of memory", "DefaultCPUAllocator", "bad_alloc")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)

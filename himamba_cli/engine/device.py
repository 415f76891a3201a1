"""Where the network runs, and how much memory it may use there."""

import logging
import math
import re
from functools import cache

import torch

from himamba_cli.engine.main_memory import free_main_memory
from himamba_cli.errors import HimambaError, UsageError
from himamba_cli.kernels import obstacle, usable_backends

MOST_MAIN_MEMORY = 3 << 30
# Torch's CPU and Apple allocators, cuBLAS and cuDNN raise a plain RuntimeError.
SIGNS_OF_NO_MEMORY = re.compile("out of memory|DefaultCPUAllocator|bad_alloc|ALLOC(ATION)?_FAILED|Invalid buffer size")


def choose_device(name: str | torch.device | None, backend: str = "auto") -> torch.device:
    """The named device if it works, or else the fastest that suits the backend. It says so if a GPU is wasted."""
    device = fastest_device(backend) if name is None or name == "auto" else named_device(name)
    if backend == "auto" and device.type == "cuda" and not torch.version.hip and (why := obstacle("triton", device)):
        why = re.sub("(, or|;) use --backend auto$", "", why)
        warn_once(f"{device} runs the much slower {usable_backends(device)[0]} backend, because triton {why}")
    return device


def fastest_device(backend: str) -> torch.device:
    accelerator = None if backend == "cpu" else torch.accelerator.current_accelerator(check_available=True)
    try:
        return named_device(accelerator or "cpu")
    except HimambaError as error:
        warn_once(f"using the CPU, not {error}")
        return torch.device("cpu")


def named_device(name: str | torch.device) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise UsageError(f"{name}: not a device; use cpu, cuda, cuda:1 or mps") from error
    if device.type == "cpu":
        return torch.device("cpu")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if not accelerator or accelerator.type != device.type or (device.index or 0) >= torch.accelerator.device_count():
        raise HimambaError(f"{name}: torch {torch.__version__} finds no such device here; use --device cpu")
    try:
        return torch.ones(1, device=device).device  # torch also lists GPUs that are full, or that it has no code for
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        cure = "close other programs" if is_out_of_memory(error) else "install a build of torch for this GPU"
        raise HimambaError(f"{name}: torch {torch.__version__} cannot run there ({cause}); {cure}") from error


@cache
def warn_once(message: str) -> None:
    """One line on standard error, unless the program has set up logging."""
    logging.getLogger("himamba_cli").warning("warning: %s", message)


def working_memory(device: torch.device) -> int:
    """Bytes for the network's features. The rest of what is free is left for pictures, and for other programs."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return (torch.cuda.mem_get_info(device)[0] + cached) * 2 // 5
    return min(free_main_memory() // 3, MOST_MAIN_MEMORY)


def fatal_memory(device: torch.device) -> float:
    """Bytes that must not even be tried: where a GPU raises an error, main memory may get the process killed."""
    return math.inf if device.type == "cuda" else free_main_memory()


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(SIGNS_OF_NO_MEMORY.search(str(error)))

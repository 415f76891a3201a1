"""The few operations that models call, once for each backend."""

from importlib.util import find_spec

import torch

from himamba_cli.errors import HimambaError
from himamba_cli.kernels.reference import Backend

BACKENDS = ("triton", "cpu", "mamba-ssm", "reference")  # fastest first


def obstacle(name: str, device: torch.device) -> str | None:
    """Why a backend cannot run on a device, or None if it can."""
    if name not in BACKENDS:
        return f"does not exist; choose from auto, {', '.join(BACKENDS)}"
    if name == "triton" and not find_spec("triton"):
        return "is not installed; install the triton package (triton-windows on Windows), or use --backend auto"
    if name == "mamba-ssm" and not find_spec("mamba_ssm"):
        return "is not installed; install himamba with its mamba-ssm extra, or use --backend auto"
    if name == "mamba-ssm" and not find_spec("selective_scan_cuda"):
        return "has no CUDA scan; install it again with MAMBA_KEEP_CUDA_BUILD=TRUE set, or use --backend auto"
    if name == "cpu" and device.type != "cpu":
        return f"does not run on {device}; use --device cpu, or --backend auto"
    if name in ("triton", "mamba-ssm") and (device.type != "cuda" or torch.version.hip):
        return f"needs an NVIDIA GPU, and the device is {device}; use --backend auto"
    if name == "triton" and torch.cuda.get_device_capability(device) < (7, 5):
        return "needs a Turing or newer GPU; use --backend auto"
    if name == "triton":
        from himamba_cli.kernels.gpu.launch import launch_obstacle

        return launch_obstacle(device)
    return None


def usable_backends(device: torch.device) -> list[str]:
    return [name for name in BACKENDS if not obstacle(name, device)]


def load_backend(name: str, device: torch.device, precise: bool = False) -> Backend:
    """The backend of that name, or the fastest that runs on the device for "auto"."""
    name = usable_backends(device)[0] if name == "auto" else name
    if reason := obstacle(name, device):
        raise HimambaError(f"backend {name} {reason}")
    if name == "triton":
        from himamba_cli.kernels.gpu import TritonBackend

        return TritonBackend(precise)
    if name == "cpu":
        from himamba_cli.kernels.cpu import CpuBackend

        return CpuBackend(precise)
    if name == "mamba-ssm":
        from himamba_cli.kernels.mamba_ssm import MambaSsmBackend

        return MambaSsmBackend(precise)
    return Backend(precise)

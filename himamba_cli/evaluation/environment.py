"""The machine and the libraries that a measurement was made on."""

import platform
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import psutil
import torch


def environment(device: torch.device) -> dict[str, Any]:
    cpu = torch.cpu.get_capabilities()
    facts = {
        "device": str(device),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "cpu": cpu.get("cpu_name") or platform.machine(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "bfloat16": any(has for name, has in cpu.items() if name.endswith("bf16")),
        "threads": torch.get_num_threads(),
        "memory_mb": psutil.virtual_memory().total // 10**6,
        "system": platform.system(),
        "python": platform.python_version(),
    }
    for package in ("himamba", "torch", "numba", "triton", "mamba-ssm"):
        with suppress(PackageNotFoundError):
            facts[package] = version(package)
    return facts


def hardware(facts: dict[str, Any]) -> str:
    if facts["device"] != "cpu":
        return facts["gpu"] or facts["device"]
    features = facts["instructions"] + (", bfloat16" if facts["bfloat16"] else "")
    return f"{facts['cpu']}, {facts['threads']} thread{'s' * (facts['threads'] > 1)}, {features}"

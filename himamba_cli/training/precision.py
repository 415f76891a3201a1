"""Half precision for the networks that judge the output. The trained one gets its own from the backend."""

from contextlib import AbstractContextManager, nullcontext

import torch


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cpu":
        return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def autocast(device: torch.device) -> AbstractContextManager:
    if not has_bfloat16(device):
        return nullcontext()
    # A CUDA graph cannot hold autocast's cache of weights.
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)

"""Half precision for the networks that judge the output. The trained one gets its own from the backend."""

import torch


def has_bfloat16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def autocast(device: torch.device) -> torch.autocast:
    # A CUDA graph cannot hold autocast's cache of weights.
    return torch.autocast(device.type, torch.bfloat16, enabled=has_bfloat16(device), cache_enabled=False)

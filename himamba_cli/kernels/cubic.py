"""The bicubic filter, which resizing, chroma, the papers' reduction and VSRM-S's camera model all use."""

import torch
from torch import Tensor


def cubic(distance: Tensor) -> Tensor:
    """Keys' kernel with a = -0.5. Its one negative lobe is all the ringing there is, and clamping removes that."""
    x = distance.abs()
    return torch.where(x <= 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2) * (x < 2)

"""Whiter than white and blacker than black: cameras record it and graders use it, but a model clips it."""

import torch
from torch import Tensor
from torch.nn.functional import interpolate

# Compression leaves a few such pixels at any sharp edge, and those are better gone.
MARGIN, LEAST_SHARE = 0.01, 0.005
NEARLY_CLIPPED = 0.03


def take_excess(image: Tensor) -> Tensor | None:
    """Clamp `image` in place, and give what was cut off if that is part of the picture."""
    grey = image[:3, ::4, ::4].mean(0)
    matters = ((grey - 0.5).abs() > 0.5 + MARGIN).sum() > LEAST_SHARE * grey.numel()
    excess = image - image.clamp(0, 1) if matters else None
    image.clamp_(0, 1)
    return excess


def with_excess(image: Tensor, excess: Tensor) -> Tensor:
    """It is put back only where the upscaled image is clipped too, so that it leaves no halo."""
    excess = interpolate(excess[None], image.shape[1:], mode="bilinear")[0]
    return torch.where((image - 0.5) * excess.sign() > 0.5 - NEARLY_CLIPPED, image + excess, image)

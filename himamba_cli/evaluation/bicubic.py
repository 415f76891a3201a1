"""MATLAB's bicubic `imresize`, which made the inputs of every published test set.

Pictures are float tensors in [0, 1] on any device, with any leading dimensions before height and width.
"""

import math

import torch
from torch import Tensor

from himamba_cli.kernels.cubic import cubic


def resize(images: Tensor, size: tuple[int, int]) -> Tensor:
    """To any (height, width), antialiased where it shrinks, and neither rounded nor clamped."""
    for length in size:
        images = _resample_rows(images, length).mT
    return images.contiguous()


def reduce(images: Tensor, scale: int) -> Tensor:
    """Bit for bit the published inputs: rounded to 8 bits after each pass. Rows past a multiple of `scale` go."""
    levels = crop_to_multiple(images, scale) * 255
    for _ in range(2):
        levels = (_resample_rows(levels, levels.shape[-2] // scale) + 0.5).floor_().clamp_(0, 255).mT
    return levels.contiguous() / 255


def enlarge(images: Tensor, scale: int) -> Tensor:
    """The papers' "bicubic" baseline."""
    return resize(images, (images.shape[-2] * scale, images.shape[-1] * scale)).clamp(0, 1)


def crop_to_multiple(images: Tensor, scale: int) -> Tensor:
    height, width = images.shape[-2:]
    return images[..., : height - height % scale, : width - width % scale]


def mirrored(places: Tensor, length: int) -> Tensor:
    """Places beyond either end of a line, reflected back into it."""
    return torch.minimum(places % (2 * length), (-1 - places) % (2 * length))


def _resample_rows(images: Tensor, length: int) -> Tensor:
    """A sum of gathered rows, since a GPU's convolutions and matrix products drop bits that rounding would show."""
    rows, device = images.shape[-2], images.device
    # Positions are whole numbers of 1 / (2 * length) of a row, so that a long picture loses no precision.
    centres = (2 * torch.arange(length, device=device) + 1) * rows - length
    support = 2 * max(rows, length)
    first = (centres - 2 * support) // (2 * length) + 1
    taps = first + torch.arange(math.ceil(2 * support / length), device=device)[:, None]
    weights = cubic((taps * 2 * length - centres).to(images.dtype) / support)
    images = images.contiguous()
    total = images.new_zeros(*images.shape[:-2], length, images.shape[-1])
    for tap, weight in zip(mirrored(taps, rows), weights / weights.sum(0), strict=True):
        total.addcmul_(images.index_select(-2, tap), weight[:, None])
    return total

"""Scores by the papers' protocol: on 8-bit levels, on BT.601 luma, less a border.

Pictures are (..., 3, height, width), uint8 or float in [0, 1], on any device. Each picture gets its own score.
"""

import torch
from torch import Tensor

SSIM_WINDOW = 11
PERFECT = 100.0  # dB, so that one flat picture does not make a mean infinite


def to_levels(images: Tensor) -> Tensor:
    """What an 8-bit file would hold."""
    return images if images.dtype == torch.uint8 else (images.float() * 255).round().clamp(0, 255).byte()


def psnr(result: Tensor, truth: Tensor, border: int = 0, luma: bool = True) -> Tensor:
    """In dB, and infinite for a perfect result. `border` is the scale; deblurring is scored with `luma=False`."""
    error = _planes(result, border, luma) - _planes(truth, border, luma)
    return 10 * torch.log10(255**2 / error.square().mean((-3, -2, -1)))


def ssim(result: Tensor, truth: Tensor, border: int = 0, luma: bool = True) -> Tensor:
    """Wang et al. 2004: Gaussian windows of sigma 1.5 that lie wholly inside the picture."""
    # Centred, so that float32 keeps the small variances of bright, flat areas.
    x, y = _planes(result, border, luma) - 128, _planes(truth, border, luma) - 128
    mean_x, mean_y = _window_means(x), _window_means(y)
    covariance = _window_means(x * y) - mean_x * mean_y
    variances = _window_means(x * x + y * y) - mean_x.square() - mean_y.square()
    mean_x, mean_y, c1, c2 = mean_x + 128, mean_y + 128, (0.01 * 255) ** 2, (0.03 * 255) ** 2
    brightness = (2 * mean_x * mean_y + c1) / (mean_x.square() + mean_y.square() + c1)
    return (brightness * (2 * covariance + c2) / (variances + c2)).mean((-3, -2, -1))


def flicker(results: Tensor, truths: Tensor, border: int = 0) -> Tensor:
    """For each step of a clip (frames, 3, height, width): the mean change of luma that the truth does not have.

    It is in 8-bit levels. An error that stays put scores 0, and so does real motion that the result follows.
    """
    error = _planes(results, border, True) - _planes(truths, border, True)
    return error.diff(dim=0).abs().mean((-3, -2, -1))


def _planes(images: Tensor, border: int, luma: bool) -> Tensor:
    height, width = images.shape[-2:]
    levels = to_levels(images[..., border : height - border, border : width - border]).float()
    if not luma:
        return levels
    red, green, blue = levels.split(1, -3)
    return 16 + (65.481 * red + 128.553 * green + 24.966 * blue) / 255


def _window_means(planes: Tensor) -> Tensor:
    weights = torch.softmax(-((torch.arange(SSIM_WINDOW) - SSIM_WINDOW // 2) ** 2) / (2 * 1.5**2), 0).tolist()
    for dim in (-2, -1):
        shifts = planes.unfold(dim, SSIM_WINDOW, 1).unbind(-1)
        planes = torch.zeros_like(shifts[0])
        for shift, weight in zip(shifts, weights, strict=True):
            planes.add_(shift, alpha=weight)
    return planes

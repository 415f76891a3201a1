"""The losses, each weighted as the recipe says."""

import torch
import torch.nn.functional as F
from torch import Tensor

from himamba_cli.training.perceptual import Perceptual
from himamba_cli.training.recipe import LossSettings
from himamba_cli.training.task import Prediction

EPSILON = 1e-3  # Charbonnier's
GRID_WINDOW = 6  # input pixels, over which texture averages out and a weave does not


class Loss:
    """All that compares outputs with their targets. The adversarial loss is in `adversarial.py`."""

    def __init__(self, weights: LossSettings, device: torch.device):
        self._weights = weights
        self._perceptual = (
            Perceptual(weights.perceptual_model, device) if weights.perceptual or weights.texture else None
        )

    def __call__(self, prediction: Prediction) -> Tensor:
        pairs = zip(prediction.outputs, prediction.targets, prediction.scales, strict=True)
        return per_picture([self._between(*pair) for pair in pairs], prediction.outputs) + prediction.own_loss

    def _between(self, output: Tensor, target: Tensor, scale: int) -> Tensor:
        weights, error, terms = self._weights, output - target, []
        if weights.l1 or weights.frequency:
            terms.append(absolute(error, weights.l1, weights.frequency))
        if weights.charbonnier:
            terms.append(weights.charbonnier * charbonnier(error))
        if weights.frequency_charbonnier:  # the real part's, plus the imaginary part's
            terms.append(weights.frequency_charbonnier * 2 * charbonnier(spectrum(error)))
        if self._perceptual:
            terms.append(self._perceptual(output, target, weights.perceptual, weights.texture))
        if weights.grid:
            terms.append(weights.grid * grid(error, scale))
        return torch.stack(terms).sum()


def spectrum(error: Tensor) -> Tensor:
    return torch.view_as_real(torch.fft.rfft2(error, norm="ortho"))


def absolute(error: Tensor, in_pixels: float, in_frequencies: float) -> Tensor:
    """`in_pixels * error.abs().mean() + in_frequencies * spectrum(error).abs().mean()`, at a third of autograd's cost.

    An L1 norm equals the dot product of its argument and its gradient, so the gradient is all that is worked out.
    """
    with torch.no_grad():
        slope = error.sign().mul_(in_pixels / error.numel())
        if in_frequencies:
            signs = spectrum(error).sign_()
            signs[..., 1 : (error.shape[-1] + 1) // 2, :] *= 0.5  # the columns that the inverse counts twice
            waves = torch.fft.irfft2(torch.view_as_complex(signs), error.shape[-2:], norm="ortho")
            slope.add_(waves, alpha=in_frequencies / signs.numel())
    return (error * slope).sum()


def charbonnier(error: Tensor) -> Tensor:
    return (error.square() + EPSILON**2).sqrt().mean()


def grid(error: Tensor, scale: int) -> Tensor:
    """How much of the error repeats from one input pixel to the next.

    Such a weave is the cheapest way for a pixel-shuffle head to satisfy a perceptual loss, and people see it at once.
    """
    phases = F.avg_pool2d(F.pixel_unshuffle(error, scale), GRID_WINDOW, GRID_WINDOW // 2).unflatten(1, (3, -1))
    return (phases - phases.mean(2, keepdim=True)).abs().mean()


def per_picture(losses: list[Tensor], groups: list[Tensor]) -> Tensor:
    """The mean of the losses of groups of pictures, in which each picture counts once, whatever its size."""
    weighted = [loss * len(group) for loss, group in zip(losses, groups, strict=True)]
    return torch.stack(weighted).sum() / sum(map(len, groups))

"""The losses, each weighted as the recipe says."""

import torch
from torch import Tensor

from himamba_cli.training.perceptual import Perceptual
from himamba_cli.training.recipe import LossSettings
from himamba_cli.training.task import Prediction

EPSILON = 1e-3  # Charbonnier's


class Loss:
    """All that compares outputs with their targets. The adversarial loss is in `adversarial.py`."""

    def __init__(self, weights: LossSettings, device: torch.device):
        self._weights = weights
        self._perceptual = Perceptual(weights.perceptual_model, device) if weights.perceptual else None

    def __call__(self, prediction: Prediction) -> Tensor:
        pairs = zip(prediction.outputs, prediction.targets, strict=True)
        return per_picture([self._between(*pair) for pair in pairs], prediction.outputs) + prediction.own_loss

    def _between(self, output: Tensor, target: Tensor) -> Tensor:
        weights, error, terms = self._weights, output - target, []
        if weights.l1:
            terms.append(weights.l1 * error.abs().mean())
        if weights.charbonnier:
            terms.append(weights.charbonnier * charbonnier(error))
        if weights.frequency or weights.frequency_charbonnier:
            spectrum = torch.view_as_real(torch.fft.rfft2(error, norm="ortho"))
            if weights.frequency:
                terms.append(weights.frequency * spectrum.abs().mean())
            if weights.frequency_charbonnier:  # the real part's, plus the imaginary part's
                terms.append(weights.frequency_charbonnier * 2 * charbonnier(spectrum))
        if self._perceptual:
            terms.append(weights.perceptual * self._perceptual(output, target))
        return torch.stack(terms).sum()


def charbonnier(error: Tensor) -> Tensor:
    return (error.square() + EPSILON**2).sqrt().mean()


def per_picture(losses: list[Tensor], groups: list[Tensor]) -> Tensor:
    """The mean of the losses of groups of pictures, in which each picture counts once, whatever its size."""
    weighted = [loss * len(group) for loss, group in zip(losses, groups, strict=True)]
    return torch.stack(weighted).sum() / sum(map(len, groups))

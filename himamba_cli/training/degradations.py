"""From a sharp picture to what a user would bring: blur, reduction, noise and compression, on the training device.

Every picture of a batch draws its own settings, with no branch on a value, so that a CUDA graph can record it all.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from himamba_cli.evaluation.bicubic import mirrored, resize
from himamba_cli.training.codecs import Codecs
from himamba_cli.training.recipe import DegradeSettings


class Degrader:
    """Pictures are (n, channels, height, width) in levels of 0 to 255. A clip's frames lie along the channels."""

    def __init__(self, settings: DegradeSettings, device: torch.device | str = "cpu"):
        self.settings = settings
        bicubic_only = set(settings.filters) == {"bicubic"} and not settings.blur_chance
        # Low-resolution pixels that the filters reach on each side.
        self.margin = 2 if bicubic_only else 3 + math.ceil(settings.blur * bool(settings.blur_chance))
        self._codecs = Codecs(device)
        self._taps = {
            scale: torch.stack([filter_taps(name, scale, self.margin) for name in settings.filters]).to(device)
            for scale in range(1, 9)
        }

    def __call__(self, high: Tensor, scale: int) -> Tensor:
        """The input, in [0, 1], for the part of `high` that lies `margin * scale` inside its edges."""
        return self.spoil(self.reduce(high, scale))

    def whole(self, high: Tensor, scale: int) -> Tensor:
        """The input for all of `high`, mirrored at its edges as MATLAB does."""
        for dim in (-2, -1):
            length = high.shape[dim]
            places = torch.arange(-self.margin * scale, length + self.margin * scale, device=high.device)
            high = high.index_select(dim, mirrored(places, length))
        return self(high, scale)

    def reduce(self, high: Tensor, scale: int) -> Tensor:
        settings, taps, n = self.settings, self._taps[scale], len(high)
        if len(taps) > 1:
            taps = taps[torch.randint(len(taps), (n,), device=high.device)]
        down = across = taps
        if settings.blur_chance:
            sigma = settings.blur * scale * _uniform(high) * (_uniform(high) < settings.blur_chance)
            down, across = (_blurred(taps, sigma * (0.7 + 0.3 * _uniform(high))) for _ in range(2))
        rows = _whole_levels(_banded(down, high.shape[-2], scale) @ high.float())
        return rows @ _banded(across, high.shape[-1], scale).mT

    def spoil(self, low: Tensor) -> Tensor:
        """Noise and compression, then from levels to [0, 1]."""
        settings, frames = self.settings, low.shape[1] // 3
        if settings.noise_chance:
            noise = torch.randn_like(low)
            noise = torch.where(_uniform(low) < 0.5, noise, noise[:, ::3].repeat_interleave(3, 1))
            low = low + noise * (settings.noise * _uniform(low) ** 2 * (_uniform(low) < settings.noise_chance))
        low = _whole_levels(low)
        if settings.jpeg_chance or settings.webp_chance:
            draws = torch.rand(5, len(low), 1, 1, 1, device=low.device).repeat_interleave(frames, 1)
            codec, damage, chroma, shift = draws[0], draws[1], draws[2], (draws[3:] * 16).long()
            quality = max(settings.quality) - (max(settings.quality) - min(settings.quality)) * damage**1.4
            saved = clean = low.unflatten(1, (frames, 3)).flatten(0, 1)
            if settings.jpeg_chance:
                jpeg = self._codecs.jpeg(clean, quality, chroma < 0.75, shift)
                saved = torch.where(codec < settings.jpeg_chance, jpeg, saved)
            if settings.webp_chance:
                saved = torch.where(codec >= 1 - settings.webp_chance, self._codecs.webp(clean, quality, shift), saved)
            low = _whole_levels(saved).reshape(low.shape)
        return low / 255


def filter_taps(name: str, scale: int, margin: int) -> Tensor:
    """The weights of the `(2 * margin + 1) * scale` samples around one low-resolution pixel."""
    length = (2 * margin + 1) * scale
    x = (torch.arange(length) - (length - 1) / 2) / scale
    if name == "bicubic":
        return resize(torch.eye(length), (2 * margin + 1, length))[margin]
    taps = {
        "bilinear": (1 - x.abs()).clamp(min=0),
        "lanczos": x.sinc() * (x / 3).sinc() * (x.abs() < 3),
        "area": (x.abs() < 0.5).float(),
        "nearest": (x.abs() < 0.75 / scale).float(),  # the middle two at an even scale, so that nothing shifts
    }[name]
    return taps / taps.sum()


def _uniform(pictures: Tensor) -> Tensor:
    return torch.rand(len(pictures), 1, 1, 1, device=pictures.device)


def _whole_levels(x: Tensor) -> Tensor:
    return (x + 0.5).floor_().clamp_(0, 255)


def _blurred(taps: Tensor, sigma: Tensor) -> Tensor:
    places = torch.arange(taps.shape[1], device=taps.device)
    gaussian = torch.softmax(-0.5 * ((places[:, None] - places) / (sigma[:, 0] + 1e-3)).square().clamp(max=120), -1)
    return (taps[:, None] @ gaussian)[:, 0]


def _banded(taps: Tensor, length: int, scale: int) -> Tensor:
    """(n, 1, outputs, length): matrices whose every row holds the taps `scale` further right than the row above."""
    outputs = (length - taps.shape[1]) // scale + 1
    repeated = F.pad(taps, (0, length + scale - taps.shape[1])).repeat(1, outputs)
    return repeated[:, : outputs * length].reshape(-1, 1, outputs, length)

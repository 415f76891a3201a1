"""A discriminator that judges every pixel, and the two losses of the game against it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm
from torch.nn.utils.parametrize import cached

from himamba_cli.training.losses import per_picture
from himamba_cli.training.precision import autocast
from himamba_cli.training.task import Prediction


class Discriminator(nn.Module):
    """A U-Net with spectral norms, of the kind that Real-ESRGAN (arXiv 2107.10833) uses."""

    def __init__(self, channels: int):
        super().__init__()
        widths = [channels << level for level in range(3)]
        self.first = nn.Conv2d(3, channels, 3, padding=1)
        self.down = nn.ModuleList(spectral_norm(nn.Conv2d(width, 2 * width, 4, 2, 1)) for width in widths)
        self.up = nn.ModuleList(spectral_norm(nn.Conv2d(2 * width, width, 3, padding=1)) for width in widths[::-1])
        self.last = nn.Conv2d(channels, 1, 3, padding=1)

    def forward(self, pictures: Tensor) -> Tensor:
        """Each pixel's logit of being real."""
        x, skipped = (2 * pictures - 1).contiguous(memory_format=torch.channels_last), []
        with autocast(pictures.device):
            x = F.leaky_relu(self.first(x), 0.2)
            for layer in self.down:
                skipped.append(x)
                x = F.leaky_relu(layer(x), 0.2)
            for layer, skip in zip(self.up, reversed(skipped), strict=True):
                x = F.leaky_relu(layer(x), 0.2)
                with torch.autocast("cuda", enabled=False):  # which would widen it to float32
                    x = skip + F.interpolate(x, skip.shape[2:], mode="bilinear")
            return self.last(x).float()

    def losses(self, prediction: Prediction) -> tuple[Tensor, Tensor]:
        """The upscaler's loss, and the discriminator's own."""
        with cached():  # one spectral norm of each layer for all the groups
            made, real = ([self(group) for group in groups] for groups in (prediction.outputs, prediction.targets))
        fooling = [F.softplus(-logits).mean() for logits in made]
        judging = [F.softplus(x).mean() + F.softplus(-y).mean() for x, y in zip(made, real, strict=True)]
        return per_picture(fooling, made), per_picture(judging, made)

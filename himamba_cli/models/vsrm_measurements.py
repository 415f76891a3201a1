"""The pixels of neighbouring frames, as measurements of one frame's picture.

Each pixel of a neighbour reads this frame's blurred picture, at the sub-pixel place that the flow points to. N counts
the frames that are measured, this one included. A finer grid is kept as channels of the input's grid, in the order of
`pixel_shuffle`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from himamba_cli.kernels.cubic import cubic
from himamba_cli.models import flow as optical

FINE = 4  # times the input's grid: fine enough to read the blurred picture bilinearly


def resampling(taps: Tensor) -> Tensor:
    """The 5x5 convolution that applies `taps`, (output phases, input phases, 5), along both axes."""
    taps = taps / taps.sum((1, 2), keepdim=True)
    return torch.einsum("aiy,bjx->abijyx", taps, taps).flatten(2, 3).flatten(0, 1)


def tap_distances(outputs: int, inputs: int) -> Tensor:
    """From each of those taps to its output, in input pixels."""

    def phases(n: int) -> Tensor:
        return (torch.arange(n) + 0.5) / n

    return phases(outputs)[:, None, None] - phases(inputs)[:, None] - torch.arange(-2, 3)


class CameraBlur(nn.Module):
    """From a picture `scale` times finer than the input to what a bicubic reduction would read at each fine place."""

    weight: Tensor

    def __init__(self, scale: int):
        super().__init__()
        x = tap_distances(FINE, scale)
        curvature = cubic(x - 1 / FINE) - 2 * cubic(x) + cubic(x + 1 / FINE)
        taps = cubic(x) - curvature / 12  # gives back what reading it bilinearly takes on average
        self.register_buffer("weight", resampling(taps), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(F.pad(x, (2, 2, 2, 2), "replicate"), self.weight)

    def transposed(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.weight.transpose(0, 1).flip(2, 3), padding=2)


class Alignment:
    """Where the pixels of N frames, with `flows` (batch, N, 2, height, width) into this one, lie on its fine grid."""

    def __init__(self, flows: Tensor):
        self.height, self.width = flows.shape[-2:]
        points = optical.pixel_grid(flows) + flows
        self.inside = optical.within(points)[:, :, 0]
        x, y = ((points.nan_to_num() + 0.5) * FINE - 0.5).unbind(2)
        x, y = x.clamp(0, FINE * self.width - 1), y.clamp(0, FINE * self.height - 1)
        left, top = x.floor().clamp(max=FINE * self.width - 2), y.floor().clamp(max=FINE * self.height - 2)
        self.across, self.down = x - left, y - top
        corner = top.long() * (FINE * self.width) + left.long()
        self.corners = torch.stack([corner + n for n in (0, 1, FINE * self.width, FINE * self.width + 1)], 1)
        sides = torch.stack([1 - self.across, self.across], 1)
        self.shares = torch.cat([sides * (1 - self.down[:, None]), sides * self.down[:, None]], 1)

    def _around(self, fine: Tensor) -> Tensor:
        return F.pixel_shuffle(fine, FINE).flatten(1).gather(1, self.corners.flatten(1)).view_as(self.shares)

    def read(self, fine: Tensor) -> Tensor:
        """What each frame would show if `fine` were the truth: (batch, N, height, width)."""
        return (self._around(fine) * self.shares).sum(1)

    def read_with_slopes(self, fine: Tensor) -> tuple[Tensor, Tensor]:
        """That, and how it changes with the flows: (batch, N, 2, height, width)."""
        a, b, c, d = self._around(fine).unbind(1)
        upper, lower = a.lerp(b, self.across), c.lerp(d, self.across)
        return upper.lerp(lower, self.down), FINE * torch.stack([(b - a).lerp(d - c, self.down), lower - upper], 2)

    def spread(self, values: Tensor) -> Tensor:
        """The transpose of `read`."""
        fine = values.new_zeros(len(values), FINE * self.height * FINE * self.width)
        fine = fine.scatter_add(1, self.corners.flatten(1), (values[:, None] * self.shares).flatten(1))
        return F.pixel_unshuffle(fine.view(len(values), 1, FINE * self.height, -1), FINE)


class Trust(nn.Module):
    """How far to believe each measurement, from 0 to 1: not where it is hidden, misplaced or of another scene."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second, self.last = nn.Linear(10, 16), nn.Linear(16, 16), nn.Linear(16, 1)
        nn.init.zeros_(self.last.weight)
        nn.init.zeros_(self.last.bias)

    @torch.no_grad()
    def _energies(self, errors: Tensor, slopes: Tensor, flows: Tensor) -> list[Tensor]:
        own = optical.halve(errors.square())
        near = optical.smooth(own)
        texture = optical.smooth(optical.halve(slopes.square().sum(2)))
        bends = optical.slopes(optical.halve(flows.flatten(0, 1))).unflatten(0, flows.shape[:2]).square().sum(2)
        broad = optical.smooth(optical.halve(errors).square())  # lost detail leaves only fine errors
        return [near, texture, own, optical.smooth(near, 3), broad, near[:, :1], near.mean(1, True), bends / 100]

    def forward(self, errors: Tensor, slopes: Tensor, flows: Tensor, distances: Tensor, scale: int) -> Tensor:
        """`errors` is (batch, N, height, width), with the nearest frame's first; `distances` is (N,), in frames."""
        near, texture, *_ = energies = self._energies(errors, slopes, flows)
        clues = [(x + 1e-6).log() / 3 + 3 for x in energies]
        clues += [distances.log1p()[:, None, None] - 1, torch.full_like(near, scale / 2 - 1.5)]
        hidden = F.silu(self.first(torch.stack(torch.broadcast_tensors(*clues), -1)))
        learned = 4 * self.last(F.silu(self.second(hidden)))[..., 0]
        plausible = 2 * ((2e-5 + 0.01 * texture) / (near + 1e-6)).log()
        return optical.double(torch.sigmoid(plausible + learned), errors)

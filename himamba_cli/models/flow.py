"""Optical flow: SPyNet's pyramid (Ranjan and Black, 2016), with a Lucas-Kanade step at each level.

A flow is (batch, 2, height, width), x then y, in pixels. The flow from `first` to `second` lies on the grid of
`first` and points at where each pixel is in `second`, so `warp(second, flow)` looks like `first`.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LEVELS = 6
COARSEST = 8  # a level is at least this many pixels across


def luma(frames: Tensor) -> Tensor:
    """From (..., 3, height, width) to (..., 1, height, width)."""
    red, green, blue = frames.split(1, -3)
    return (0.299 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def pixel_grid(like: Tensor) -> Tensor:
    """The x and y of each pixel, as (2, height, width)."""
    rows, columns = (torch.arange(n, device=like.device, dtype=torch.float32) for n in like.shape[-2:])
    return torch.stack(torch.meshgrid(columns, rows, indexing="xy"))


def sample(pictures: Tensor, points: Tensor, mode: str = "bilinear") -> Tensor:
    """The values at `points`, (batch, 2, any, any) in pixels. Beyond the edge they are those of the edge."""
    height, width = pictures.shape[-2:]
    grid = torch.stack([(points[:, 0] + 0.5) * (2 / width) - 1, (points[:, 1] + 0.5) * (2 / height) - 1], -1)
    return F.grid_sample(pictures, grid, mode, "border", align_corners=False)


def warp(pictures: Tensor, flow: Tensor) -> Tensor:
    return sample(pictures, pixel_grid(flow) + flow)


def compose(first: Tensor, second: Tensor) -> Tensor:
    """The flow that follows `first` and then `second`."""
    return first + warp(second, first)


def within(points: Tensor) -> Tensor:
    """Which of (..., 2, height, width) points lie on a picture of that size, as (..., 1, height, width)."""
    height, width = points.shape[-2:]
    x, y = points.split(1, -3)
    return (x >= -0.5) & (x <= width - 0.5) & (y >= -0.5) & (y <= height - 0.5)


def slopes(pictures: Tensor) -> Tensor:
    """Central differences along x and along y, joined on the channel axis."""
    p = F.pad(pictures, (1, 1, 1, 1), "replicate")
    return torch.cat([p[..., 1:-1, 2:] - p[..., 1:-1, :-2], p[..., 2:, 1:-1] - p[..., :-2, 1:-1]], 1) / 2


def halve(x: Tensor) -> Tensor:
    """The mean of each 2x2 square. Sliced sums, which are several times as fast as pooling on a CPU."""
    if x.shape[-1] % 2 or x.shape[-2] % 2:
        x = F.pad(x, (0, x.shape[-1] % 2, 0, x.shape[-2] % 2), "replicate")
    x = x[..., ::2, :] + x[..., 1::2, :]
    return (x[..., ::2] + x[..., 1::2]) / 4


def double(x: Tensor, like: Tensor) -> Tensor:
    """Back from the grid of `halve` to that of `like`."""
    return F.interpolate(x, scale_factor=2, mode="bilinear")[..., : like.shape[-2], : like.shape[-1]]


def smooth(x: Tensor, passes: int = 1) -> Tensor:
    """A binomial blur, which adds half a pixel of variance with each pass."""
    x = F.pad(x, (passes,) * 4, "replicate")
    for _ in range(2 * passes):
        x = x[..., 1:, :] + x[..., :-1, :]
        x = x[..., 1:] + x[..., :-1]
    return x / 16**passes


def lucas_kanade(flow: Tensor, error: Tensor, slope: Tensor) -> Tensor:
    """The smooth flow that best removes `error`, given the `slope` of the picture that `flow` points into.

    A wide window is solved first and holds a narrow one in place, wherever that has too little texture of its own.
    """
    dx, dy = (slope * within(pixel_grid(flow) + flow)).split(1, 1)
    shift = error + dx * flow[:, :1] + dy * flow[:, 1:]
    moments = halve(torch.cat([dx * dx, dx * dy, dy * dy, dx * shift, dy * shift, error * error], 1))
    texture = moments[:, :1] + moments[:, 2:3] + 1e-4
    moments = moments[:, :5] * (texture / (texture + 10 * moments[:, 5:]))  # what no small shift explains counts less
    wide = _solve(smooth(halve(moments), 4), smooth(halve(halve(flow))), 1e-6, 0.003)
    return double(_solve(smooth(moments, 2), double(wide, moments), 1e-4, 0.05), flow)


def _solve(moments: Tensor, prior: Tensor, least_pull: float, pull_share: float) -> Tensor:
    xx, xy, yy, x, y = moments.split(1, 1)
    pull = least_pull + pull_share * (xx + yy)
    xx, yy, x, y = xx + pull, yy + pull, x + pull * prior[:, :1], y + pull * prior[:, 1:]
    return torch.cat([yy * x - xy * y, xx * y - xy * x], 1) / (xx * yy - xy * xy)


def _level_network(widths: tuple[int, ...]) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise((8, *widths)):
        layers += [nn.Conv2d(inputs, outputs, 7, padding=3), nn.ReLU()]
    last = nn.Conv2d(widths[-1], 2, 7, padding=3, bias=False)
    nn.init.zeros_(last.weight)
    return nn.Sequential(*layers, last)


class FlowPyramid(nn.Module):
    """Coarse to fine. Each level's network, of hidden `widths`, starts at zero; with no widths there is none."""

    def __init__(self, widths: tuple[int, ...] = ()):
        super().__init__()
        self.levels = nn.ModuleList(_level_network(widths) for _ in range(LEVELS if widths else 0))

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        """Between frames (batch, channels, height, width): RGB, or luma alone if there are no networks."""
        pyramid = [torch.cat([first, second], 1)]
        while len(pyramid) < LEVELS and min(pyramid[-1].shape[-2:]) >= 2 * COARSEST:
            pyramid.append(halve(smooth(pyramid[-1])))
        flow = first.new_zeros(len(first), 2, *pyramid[-1].shape[-2:])
        for level, pair in reversed(list(enumerate(pyramid))):
            first, second = pair.chunk(2, 1)
            if level < len(pyramid) - 1:
                flow = 2 * double(flow, pair)
            grey, other = (luma(first), luma(second)) if self.levels else (first, second)
            for _ in range(min(level + 1, 3)):
                moved = warp(other, flow)
                flow = lucas_kanade(flow, grey - moved, slopes(grey + moved) / 2)
            if self.levels:
                flow = flow + self.levels[level](torch.cat([first - 0.5, warp(second, flow) - 0.5, flow / 4], 1))
        return flow

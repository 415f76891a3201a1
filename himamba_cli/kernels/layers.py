"""The parameters that fused operations take. What the operations compute is in `reference.py`."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Direction(NamedTuple):
    """The order in which a scan visits a grid. It runs on from the end of one line to the start of the next."""

    columns: bool = False
    backwards: bool = False


class Mixer(nn.Module):
    """A state-space layer between a norm and a gated projection."""

    def __init__(self, channels: int, states: int, expansion: float = 2):
        super().__init__()
        inner, rank = int(expansion * channels), math.ceil(channels / 16)
        self.norm = nn.LayerNorm(channels)
        self.in_proj = nn.Linear(channels, 2 * inner, bias=False)
        self.conv = nn.Conv2d(inner, inner, 3, padding=1, groups=inner)
        self.x_proj = nn.Linear(inner, rank + 2 * states, bias=False)
        self.dt_proj = nn.Linear(rank, inner)
        self.A_log = nn.Parameter(torch.arange(1.0, states + 1).log().repeat(inner, 1))
        self.D = nn.Parameter(torch.ones(inner))
        self.out_norm = nn.LayerNorm(inner)
        self.out_proj = nn.Linear(inner, channels, bias=False)


class GatedFFN(nn.Module):
    """A norm, a pointwise and a depthwise convolution, the product of the two halves, and a projection."""

    def __init__(self, channels: int, hidden: int):
        super().__init__()
        self.norm = nn.LayerNorm(channels)
        self.in_proj = nn.Linear(channels, 2 * hidden)
        self.conv = nn.Conv2d(2 * hidden, 2 * hidden, 3, padding=1, groups=2 * hidden)
        self.out_proj = nn.Linear(hidden, channels, bias=False)


class Fusion(NamedTuple):
    """Coarse features to blend into a mixer's result: `share` of that, and the rest from `up(regions)`."""

    regions: Tensor  # (batch, at least height / size, at least width / size, region channels)
    up: nn.Linear
    share: Tensor  # (channels,)
    size: int

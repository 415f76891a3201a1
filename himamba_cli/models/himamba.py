"""Hi-Mamba (arXiv 2410.10140). Equation and table numbers are the paper's.

Features are (batch, height, width, channels); regions are the same on a grid `region` times coarser.
`ops` is the backend that does the arithmetic; `kernels/reference.py` defines each of its operations.
"""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from himamba_cli.kernels.layers import Direction, Fusion, GatedFFN, Mixer
from himamba_cli.kernels.reference import REFERENCE, Backend

# H, V, RH and RV, for blocks 0, 1, 2, 3, 4, ... of the network
DIRECTIONS = (Direction(False, False), Direction(True, False), Direction(False, True), Direction(True, True))


@dataclass(frozen=True)
class HiMambaConfig:
    channels: int = 60
    depths: tuple[int, ...] = (4, 4, 4, 4, 4)  # blocks in each group
    ffn_ratio: float = 1.5
    expansion: float = 2.0
    states: int = 8
    channel_attention: bool = False
    scales: tuple[int, ...] = (2, 3, 4)
    region_ssm: bool = True  # Table 5
    gated_ffn: bool = True  # Table 5
    directions: Literal[1, 2, 4] = 4  # Table 6
    fusion: Literal["repeat", "upsample", "fixed"] = "repeat"  # Table 7
    region_channels: int | None = None  # Table 8; half of `channels` if None
    region: int = 4  # Table 9

    @property
    def region_width(self) -> int:
        return self.region_channels or self.channels // 2


SIZES = {
    "N": HiMambaConfig(channels=32, depths=(2, 2, 2), ffn_ratio=2.0, expansion=1.0, states=4),  # ours, not the paper's
    "T": HiMambaConfig(channels=48),
    "S": HiMambaConfig(),
    "L": HiMambaConfig(channels=180, depths=(4, 4, 8, 8, 8, 4, 4), ffn_ratio=2.0, channel_attention=True),
}


class PlainFFN(nn.Sequential):
    """The ablation's baseline for the gated FFN."""

    def __init__(self, channels: int, hidden: int):
        super().__init__(nn.LayerNorm(channels), nn.Linear(channels, hidden), nn.GELU(), nn.Linear(hidden, channels))


class ChannelAttention(nn.Module):
    def __init__(self, channels: int):
        super().__init__()
        self.squeeze = nn.Linear(channels, max(channels // 30, 1))
        self.excite = nn.Linear(max(channels // 30, 1), channels)

    def forward(self, x: Tensor) -> Tensor:
        mean = x.mean((1, 2), keepdim=True, dtype=torch.float32)
        return x * torch.sigmoid(self.excite(F.relu(self.squeeze(mean))))


class Block(nn.Module):
    """The hierarchical Mamba block: Eqs. 8, 9 and 12."""

    def __init__(self, config: HiMambaConfig, direction: Direction):
        super().__init__()
        channels, hidden = config.channels, int(config.channels * config.ffn_ratio)
        self.config, self.direction = config, direction
        self.local = Mixer(channels, config.states, config.expansion)
        if config.region_ssm:
            self.region = Mixer(config.region_width, config.states, config.expansion)
            self.region_up = nn.Linear(config.region_width, channels, bias=False)
            self.fusion = nn.Parameter(torch.full((channels,), 0.5), requires_grad=config.fusion != "fixed")
        self.skip1 = nn.Parameter(torch.ones(channels))
        self.ffn = GatedFFN(channels, hidden) if config.gated_ffn else PlainFFN(channels, 2 * hidden)
        self.attention = ChannelAttention(channels) if config.channel_attention else nn.Identity()
        self.skip2 = nn.Parameter(torch.ones(channels))

    def forward(self, x: Tensor, regions: Tensor | None, ops: Backend) -> tuple[Tensor, Tensor | None]:
        fusion = None
        if regions is not None:
            regions = ops.mixer(regions, self.region, self.direction)
            fusion = self._fusion(regions)
        x = ops.mixer(x, self.local, self.direction, self.skip1, fusion)
        if isinstance(self.ffn, GatedFFN) and not self.config.channel_attention:
            return ops.gated_ffn(x, self.ffn, self.skip2), regions
        y = ops.gated_ffn(x, self.ffn) if isinstance(self.ffn, GatedFFN) else self.ffn(x.float())
        return self.attention(y) + self.skip2 * x, regions

    def _fusion(self, regions: Tensor) -> Fusion:
        if self.config.fusion != "upsample":
            return Fusion(regions, self.region_up, self.fusion, self.config.region)
        smooth = F.interpolate(regions.permute(0, 3, 1, 2), scale_factor=self.config.region, mode="bilinear")
        return Fusion(smooth.permute(0, 2, 3, 1), self.region_up, self.fusion, 1)


class Group(nn.Module):
    """The direction-alternating group."""

    def __init__(self, config: HiMambaConfig, index: int):
        super().__init__()
        self.config = config
        if config.region_ssm:
            self.region_down = nn.Linear(config.channels, config.region_width, bias=False)
        blocks = range(sum(config.depths[:index]), sum(config.depths[: index + 1]))
        self.blocks = nn.ModuleList(Block(config, DIRECTIONS[i % config.directions]) for i in blocks)
        self.conv = nn.Conv2d(config.channels, config.channels, 3, padding=1)

    def forward(self, x: Tensor, ops: Backend) -> Tensor:
        y, regions = x, ops.regions(x, self.region_down, self.config.region) if self.config.region_ssm else None
        for block in self.blocks:
            y, regions = block(y, regions, ops)
        return ops.conv(y, self.conv, residual=x)


class HiMamba(nn.Module):
    """Eqs. 5 to 7: one trunk, and one pixel-shuffle head for each scale."""

    temporal = False

    def __init__(self, config: HiMambaConfig):
        super().__init__()
        channels = config.channels
        self.config = config
        self.stem = nn.Conv2d(3, channels, 3, padding=1)
        self.groups = nn.ModuleList(Group(config, index) for index in range(len(config.depths)))
        self.conv = nn.Conv2d(channels, channels, 3, padding=1)
        self.heads = nn.ModuleDict({f"x{s}": nn.Conv2d(channels, 3 * s * s, 3, padding=1) for s in config.scales})

    def features(self, image: Tensor, ops: Backend = REFERENCE) -> Tensor:
        """Shallow plus deep features of (batch, 3, height, width), RGB in [0, 1]."""
        x = shallow = ops.stem(image, self.stem)
        for group in self.groups:
            x = group(x, ops)
        return ops.conv(x, self.conv, residual=shallow)

    def head(self, features: Tensor, scale: int, ops: Backend = REFERENCE) -> Tensor:
        layer = self.heads[f"x{scale}"]
        assert isinstance(layer, nn.Conv2d)
        return ops.head(features, layer, scale)

    def forward(self, image: Tensor, scale: int, ops: Backend = REFERENCE) -> Tensor:
        """The result is not clamped."""
        return self.head(self.features(image, ops), scale, ops)

"""VSRM (ICCV 2025) at the paper's size. Equation and table numbers are those of its supplement.

A frame's features are (batch, height, width, channels). A stack is (batch, 3, height, width, channels): the features
aligned from two frames ago, this frame's, and those aligned from the last. A scan sees a stack as a grid of frames by
pixels, so its rows are space first and its columns time first.
"""

import math
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from himamba_cli.kernels.layers import Direction
from himamba_cli.kernels.reference import REFERENCE, Backend, channels_last
from himamba_cli.models import flow as optical

SPACE_FIRST = (Direction(), Direction(backwards=True))
TIME_FIRST = (Direction(columns=True),)
WINDOW = 4  # reference points, two by two


@dataclass(frozen=True)
class VSRMConfig:
    channels: int = 120
    branches: int = 4  # backward, forward, backward, forward
    depths: tuple[int, ...] = (6, 6, 6)  # dual aggregation blocks between the shortcuts of a branch
    states: int = 16
    ffn_ratio: float = 0.85
    flow_widths: tuple[int, ...] = (32, 64, 32, 16)
    scales: tuple[int, ...] = (4,)
    query_codes: bool = True  # Table 1
    reference_codes: bool = True  # Table 1

    def __post_init__(self) -> None:
        if not self.flow_widths or min(self.channels, self.branches, self.states, *self.depths, *self.flow_widths) < 1:
            raise ValueError("channels, branches, states, depths and flow_widths must each be 1 or more")


class Selection(nn.Module):
    """A selective scan whose step and B come from its input, and whose C may come from elsewhere."""

    def __init__(self, channels: int, states: int):
        super().__init__()
        rank = math.ceil(channels / 16)
        self.x_proj = nn.Linear(channels, rank + states, bias=False)
        self.c_proj = nn.Linear(channels, states, bias=False)
        self.dt_proj = nn.Linear(rank, channels)
        self.A_log = nn.Parameter(torch.arange(1.0, states + 1).log().repeat(channels, 1))
        self.D = nn.Parameter(torch.ones(channels))
        nn.init.uniform_(self.dt_proj.bias, math.log(0.005), math.log(0.2))

    def forward(self, u: Tensor, query: Tensor, direction: Direction, ops: Backend) -> Tensor:
        dt, B = self.x_proj(u).split((self.dt_proj.in_features, self.c_proj.out_features), -1)
        C = self.c_proj(query).expand_as(B)
        return ops.scan(u, F.softplus(self.dt_proj(dt)), -self.A_log.exp(), B, C, direction) + self.D * u


class StackMamba(nn.Module):
    """The spatial-to-temporal or the temporal-to-spatial block, by its directions."""

    def __init__(self, config: VSRMConfig, directions: tuple[Direction, ...]):
        super().__init__()
        channels, self.directions = config.channels, directions
        self.norm = nn.LayerNorm(channels)
        self.in_proj = nn.Linear(channels, 2 * channels, bias=False)
        self.conv = nn.Conv2d(channels, channels, 3, padding=1, groups=channels)
        self.scans = nn.ModuleList(Selection(channels, config.states) for _ in directions)
        self.out_proj = nn.Linear(channels, channels, bias=False)

    def forward(self, stack: Tensor, ops: Backend) -> Tensor:
        u, gate = self.in_proj(self.norm(stack)).chunk(2, -1)
        u = F.silu(channels_last(self.conv, u.flatten(0, 1))).reshape(stack.shape).flatten(2, 3)
        y = torch.stack([scan(u, u, way, ops) for scan, way in zip(self.scans, self.directions, strict=True)]).sum(0)
        return stack + self.out_proj(y.reshape(stack.shape) * F.silu(gate))


class TGFN(nn.Module):
    """The temporal gated feed-forward network."""

    def __init__(self, config: VSRMConfig):
        super().__init__()
        hidden = round(config.channels * config.ffn_ratio)
        self.norm = nn.LayerNorm(config.channels)
        self.in_proj = nn.Linear(config.channels, 2 * hidden)
        self.conv = nn.Conv3d(2 * hidden, 2 * hidden, 3, padding=1, groups=2 * hidden)
        self.out_proj = nn.Linear(hidden, config.channels, bias=False)

    def forward(self, stack: Tensor, ops: Backend) -> Tensor:
        gate, value = self.conv(self.in_proj(self.norm(stack)).movedim(-1, 1)).movedim(1, -1).chunk(2, -1)
        return stack + self.out_proj(F.gelu(gate) * value)


def dual_aggregation(config: VSRMConfig) -> list[nn.Module]:
    return [StackMamba(config, SPACE_FIRST), TGFN(config), StackMamba(config, TIME_FIRST), TGFN(config)]


def position_codes(places: Tensor, channels: int) -> Tensor:
    """Eq. 1, from (..., 2) to (..., channels), with periods from 8 pixels down to a quarter of one."""
    speeds = math.pi * 2 ** torch.linspace(-2, 3, math.ceil(channels / 4), device=places.device)
    angles = (places[..., None, :] * speeds[:, None]).flatten(-2)
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(-2)[..., :channels]


class DeformableCrossMamba(nn.Module):
    """Aligns another frame's features to this one. It starts as a bilinear warp."""

    def __init__(self, config: VSRMConfig):
        super().__init__()
        channels, self.config = config.channels, config
        self.query_norm, self.reference_norm = nn.LayerNorm(channels), nn.LayerNorm(channels)
        self.hidden = nn.Conv2d(2 * channels, max(channels // 4, 2), 3, padding=1)
        self.offsets = nn.Linear(self.hidden.out_channels, 2 * WINDOW, bias=False)
        self.in_proj = nn.Linear(channels, channels)
        self.scan = Selection(channels, config.states)
        self.out_proj = nn.Linear(channels, channels, bias=False)
        nn.init.zeros_(self.offsets.weight)
        nn.init.zeros_(self.out_proj.weight)

    def forward(self, here: Tensor, there: Tensor, flow: Tensor, ops: Backend) -> Tensor:
        there, target = there.movedim(-1, 1), optical.pixel_grid(flow) + flow
        warped = optical.sample(there, target).movedim(1, -1)
        query = self.query_norm(here)
        hidden = F.gelu(channels_last(self.hidden, torch.cat([query, self.reference_norm(warped)], -1)))

        # From here on the grid is pixels by reference points, and places count from the window's top left.
        target = target.flatten(2).mT[:, :, None]
        corner, query = target.floor(), query.flatten(1, 2)[:, :, None]
        window = optical.pixel_grid(flow.new_empty(2, 2)).flatten(1).T
        places = window + self.offsets(hidden).tanh().reshape(len(here), -1, WINDOW, 2)
        references = self.reference_norm(optical.sample(there, (corner + places).movedim(-1, 1)).movedim(1, -1))
        if self.config.reference_codes:
            references = references + position_codes(places, self.config.channels)
        if self.config.query_codes:
            query = query + position_codes(target - corner, self.config.channels)
        read = self.scan(F.silu(self.in_proj(references)), query, Direction(), ops)[:, :, -1]
        return warped + self.out_proj(read).reshape(here.shape)


class Branch(nn.Module):
    """One step of second-order propagation."""

    def __init__(self, config: VSRMConfig):
        super().__init__()
        self.alignment = DeformableCrossMamba(config)
        self.groups = nn.ModuleList(
            nn.ModuleList(layer for _ in range(depth) for layer in dual_aggregation(config)) for depth in config.depths
        )
        self.links = nn.ModuleList(nn.Linear(config.channels, config.channels) for _ in config.depths)
        self.conv = nn.Conv2d(config.channels, config.channels, 3, padding=1)
        with torch.no_grad():
            self.conv.weight.mul_(0.1)

    def forward(self, here: Tensor, earlier: list[tuple[Tensor, Tensor]], ops: Backend) -> Tensor:
        """`earlier` holds up to two results, the latest first, each with the flow to it."""
        aligned = [self.alignment(here, there, flow, ops) for there, flow in earlier]
        last, before_last, *_ = *aligned, torch.zeros_like(here), torch.zeros_like(here)
        stack = torch.stack([before_last, here, last], 1)
        for group, link in zip(self.groups, self.links, strict=True):
            assert isinstance(group, nn.ModuleList)
            y = stack
            for layer in group:
                y = layer(y, ops)
            stack = stack + link(y)
        return ops.conv(stack[:, 1], self.conv, residual=here)


PAPER = VSRMConfig()


class VSRM(nn.Module):
    temporal = True
    context = 2
    fade = 2  # every frame of a window reaches every result, so windows share results and fade into one another
    rim = 0

    def __init__(self, config: VSRMConfig = PAPER):
        super().__init__()
        channels, self.config = config.channels, config
        self.flow = optical.FlowPyramid(config.flow_widths)
        self.stem = nn.Conv2d(3, channels, 3, padding=1)
        self.branches = nn.ModuleList(Branch(config) for _ in range(config.branches))
        self.heads = nn.ModuleDict({f"x{s}": nn.Conv2d(channels, 3 * s * s, 3, padding=1) for s in config.scales})
        with torch.no_grad():
            for value in self.heads.parameters():
                value.mul_(0.02)

    def frames_in_memory(self, frames: int) -> float:
        """The peak memory for a clip, in that of a picture through a network as wide."""
        return 12 + frames / 2

    def forward(self, clips: Tensor, scale: int, ops: Backend = REFERENCE, keep: slice = slice(None)) -> Tensor:
        """The frames `keep` of (batch, frames, 3, height, width), enlarged and not clamped."""
        frames = clips.unbind(1)
        features = [ops.stem(frame, self.stem).float() for frame in frames]
        flows = {
            way: {i: self.flow(frames[i], frames[i + way]) for i in range(len(frames)) if 0 <= i + way < len(frames)}
            for way in (1, -1)
        }
        for index, branch in enumerate(self.branches):
            way = -1 if index % 2 else 1  # where the results to align lie
            # Training would otherwise hold every block of every frame: hundreds of gigabytes for one clip.
            step = partial(checkpoint, branch, use_reentrant=False, preserve_rng_state=False)
            for i in range(len(frames))[::-way]:
                earlier = [(features[i + way], flows[way][i])] if i in flows[way] else []
                if i + way in flows[way]:
                    earlier.append((features[i + 2 * way], optical.compose(flows[way][i], flows[way][i + way])))
                features[i] = (step if torch.is_grad_enabled() else branch)(features[i], earlier, ops)
        head = self.heads[f"x{scale}"]
        assert isinstance(head, nn.Conv2d)
        results = [
            ops.head(feature, head, scale) + F.interpolate(frame - 0.5, scale_factor=scale, mode="bilinear")
            for feature, frame in zip(features[keep], frames[keep], strict=True)
        ]
        return torch.stack(results, 1)

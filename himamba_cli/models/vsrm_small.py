"""VSRM-S: Hi-Mamba's result for each frame, corrected until it also explains the pixels of the frames around it.

The correction comes from a few steps of gradient descent on those measurements, with Mamba blocks to steer each step.
Then each result is blended with the two beside it. Where the neighbours tell nothing, Hi-Mamba's result stands.
`vsrm_measurements.py` explains N and how finer grids are kept.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from himamba_cli.kernels.layers import GatedFFN, Mixer
from himamba_cli.kernels.reference import REFERENCE, Backend
from himamba_cli.models import flow as optical
from himamba_cli.models.himamba import DIRECTIONS, HiMamba, HiMambaConfig
from himamba_cli.models.vsrm_measurements import FINE, Alignment, CameraBlur, Trust, resampling, tap_distances

DETAIL = 2  # the correction's grid, since a bicubic reduction lets through nothing that needs a finer one
UNIT = 0.03  # a typical correction, by which the networks' inputs and outputs are scaled
BATCH_PIXELS = 160_000

Flows = dict[int, Tensor]  # from each frame, by its number, into one frame


@dataclass(frozen=True)
class SmallVSRMConfig:
    backbone: HiMambaConfig = field(default_factory=lambda: HiMambaConfig(scales=(2, 4)))
    channels: int = 32
    states: int = 8
    radius: int = 4  # neighbouring frames on each side
    steps: tuple[int, ...] = (2, 3)  # of descent, after each refinement of the flows
    blend: bool = True
    scales: tuple[int, ...] = (2, 4)

    def __post_init__(self) -> None:
        if not self.steps or min(self.channels, self.states, self.radius, *self.steps) < 1 or self.radius > 16:
            raise ValueError("channels, states and steps must each be 1 or more, and radius from 1 to 16")
        if not set(self.scales) <= set(self.backbone.scales):
            raise ValueError("the backbone lacks one of the scales")


SMALL = SmallVSRMConfig()


class Solved(NamedTuple):
    """One frame, within the rim."""

    grey: Tensor  # the result's luma
    flows: Flows


class Step(nn.Module):
    """One step of descent. It starts as a fixed one with momentum, which sharpens what the blur has weakened."""

    def __init__(self, config: SmallVSRMConfig, index: int):
        super().__init__()
        phases = DETAIL**2
        self.direction = DIRECTIONS[index % len(DIRECTIONS)]
        self.enter = nn.Conv2d(2 * phases, config.channels, 3, padding=1)
        self.mixer = Mixer(config.channels, config.states, expansion=1)
        self.ffn = GatedFFN(config.channels, 2 * config.channels)
        self.skip1, self.skip2 = (nn.Parameter(torch.ones(config.channels)) for _ in range(2))
        self.leave = nn.Conv2d(config.channels, 4 * phases, 3, padding=1)
        self.filter = nn.Conv2d(phases, phases, 3, padding=1, bias=False)
        with torch.no_grad():
            self.mixer.dt_proj.bias.uniform_(-4, -1)
            for layer in (self.mixer.out_proj, self.ffn.out_proj):
                layer.weight.mul_(0.3)
            for value in self.leave.parameters():
                value.zero_()
            x = tap_distances(DETAIL, DETAIL).abs() * DETAIL
            self.filter.weight.copy_(resampling(2.4 * (x == 0) - 0.7 * (x == 1))[..., 1:-1, 1:-1])

    def forward(self, state: Tensor, pull: Tensor, detail: Tensor, pace: Tensor, ops: Backend) -> tuple[Tensor, Tensor]:
        """The next state, and the change to `detail`. `pull` points downhill and `pace` is the last change."""
        pull = 4 * torch.tanh(self.filter(pull) / 4)
        state = ops.conv(torch.cat([2 * pull, detail], 1).permute(0, 2, 3, 1), self.enter, residual=state)
        state = ops.gated_ffn(ops.mixer(state, self.mixer, self.direction, self.skip1), self.ffn, self.skip2)
        controls = ops.conv(state, self.leave).float().permute(0, 3, 1, 2).contiguous()
        gain, momentum, decay, guess = controls.tanh().chunk(4, 1)  # bounded, so that no step can run away
        return state, (1 + gain) ** 2 * pull + (0.6 + 0.6 * momentum) * pace + 0.5 * decay * detail + 0.5 * guess


class Output(nn.Module):
    """From the state and the correction to a change of Hi-Mamba's result at one scale."""

    def __init__(self, channels: int, scale: int):
        super().__init__()
        self.scale = scale
        self.blur = CameraBlur(scale)
        self.bias = nn.Parameter(torch.zeros(channels))
        self.guess = nn.Conv2d(channels, scale**2, 3, padding=1)
        self.tint = nn.Conv2d(channels, 3 * scale**2, 1, bias=False)
        self.filter = nn.Conv2d(DETAIL**2, scale**2, 5, padding=2, bias=False)
        with torch.no_grad():
            for value in (*self.guess.parameters(), self.tint.weight):
                value.zero_()
            x = tap_distances(scale, DETAIL) * DETAIL
            self.filter.weight.copy_(resampling(x.sinc() * (x / 4).sinc() * (x.abs() < 4)))  # Lanczos

    def forward(self, state: Tensor, detail: Tensor, ops: Backend) -> Tensor:
        grey = self.filter(detail) + 0.2 * ops.conv(state, self.guess).float().permute(0, 3, 1, 2)
        tint = self.tint(state.float().permute(0, 3, 1, 2)).unflatten(1, (3, -1))
        return F.pixel_shuffle(UNIT * grey[:, None].add(tint, alpha=0.2).flatten(1, 2), self.scale)


class Blend(nn.Module):
    """Moves a result towards those of the frames beside it, whose guesses err in other ways."""

    def __init__(self, scale: int):
        super().__init__()
        self.scale = scale
        self.trust = Trust()
        self.filter = nn.Conv2d(scale**2, scale**2, 5, padding=2, bias=False)
        with torch.no_grad():  # it starts by leaving alone what the input itself shows
            x = tap_distances(scale, scale)
            coarse = resampling(x.sinc() * (x / 2.5).sinc() * (x.abs() < 2.5))
            self.filter.weight.copy_(resampling((x == 0).float()) - coarse)

    def forward(self, own: Tensor, others: Tensor, flows: Tensor) -> Tensor:
        """The change to `own`, from (batch, N, ...) results and the flows from this frame into them."""
        fine = F.interpolate(flows.flatten(0, 1) * self.scale, scale_factor=self.scale, mode="bilinear")
        moved = optical.sample(others.flatten(0, 1)[:, None], optical.pixel_grid(fine) + fine, "bicubic")
        gaps = F.pixel_unshuffle(moved.view_as(others) - own, self.scale).unflatten(1, (-1, self.scale**2))
        slopes = optical.slopes(F.avg_pool2d(own, self.scale))[:, None]
        weights = self.trust(gaps.mean(2), slopes, flows, own.new_ones(1), self.scale)[:, :, None]
        weights = weights * optical.within(optical.pixel_grid(flows) + flows)
        return F.pixel_shuffle(self.filter((gaps * (weights / (1 + weights.sum(1, True)))).sum(1)), self.scale)


class SmallVSRM(nn.Module):
    temporal = True
    fade = 0  # a result depends on no frame beyond `context`, so windows meet exactly
    rim = 4  # is left as Hi-Mamba made it: callers mirror that much, and a mirror image moves the wrong way

    def __init__(self, config: SmallVSRMConfig = SMALL):
        super().__init__()
        self.config, self.context = config, config.radius + config.blend
        width = config.backbone.channels
        self.backbone = HiMamba(config.backbone)
        self.flow = optical.FlowPyramid()
        self.blur = CameraBlur(DETAIL)
        self.lift = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, config.channels))
        self.trusts = nn.ModuleList(Trust() for _ in config.steps)
        self.coverages = nn.ModuleList(nn.Linear(FINE**2 + 1, config.channels) for _ in config.steps)
        self.steps = nn.ModuleList(Step(config, index) for index in range(sum(config.steps)))
        self.outputs = nn.ModuleDict({f"x{scale}": Output(config.channels, scale) for scale in config.scales})
        self.blends = nn.ModuleDict({f"x{scale}": Blend(scale) for scale in config.scales})

    def frames_in_memory(self, frames: int) -> float:
        """The peak memory for a clip, in that of a picture through a network as wide."""
        return 6 + frames / 2

    def forward(self, clips: Tensor, scale: int, ops: Backend = REFERENCE, keep: slice = slice(None)) -> Tensor:
        """The frames `keep` of (batch, frames, 3, height, width), enlarged and not clamped."""
        batch, count, _, height, width = clips.shape
        if count == 1:
            return self.backbone(clips[:, 0], scale, ops)[:, None]
        rim = min(self.rim, (min(height, width) - 1) // 2)
        grey, kept = optical.luma(trimmed(clips, rim)), range(count)[keep]
        needed = range(max(kept[0] - self.config.blend, 0), min(kept[-1] + self.config.blend + 1, count))
        hops = self._hops(grey, needed)
        results = clips.new_empty(batch, len(kept), 3, height * scale, width * scale)
        solved: dict[int, Solved] = {}
        singly = self._singly(clips[:, needed.start : needed.stop], scale, ops)
        for here, (features, picture) in zip(needed, singly, strict=True):
            inner = trimmed(picture, rim * scale)
            features = features[:, rim : height - rim, rim : width - rim]
            change, flows = self._correct(features, inner, grey, self._chained(hops, here, grey), scale, ops)
            inner = inner + change
            if here in kept:
                results[:, here - kept[0]] = picture
                trimmed(results, rim * scale)[:, here - kept[0]] = inner
            if self.config.blend:
                solved = {i: solved[i] for i in solved if i >= here - 2} | {here: Solved(optical.luma(inner), flows)}
                for ready in (here - 1, here) if here == count - 1 else (here - 1,):
                    if ready in kept:
                        trimmed(results, rim * scale)[:, ready - kept[0]] += self._blend(solved, ready, scale)
        return results

    def _singly(self, clips: Tensor, scale: int, ops: Backend) -> Iterator[tuple[Tensor, Tensor]]:
        """The backbone's features and result for each frame. Small frames share a batch, which is faster."""
        for some in clips.split(max(BATCH_PIXELS // clips[:, 0, 0].numel(), 1), 1):
            features = self.backbone.features(some.transpose(0, 1).flatten(0, 1), ops)
            pictures = self.backbone.head(features, scale, ops)
            yield from zip(features.split(len(clips)), pictures.split(len(clips)), strict=True)

    def _hops(self, grey: Tensor, needed: range) -> dict[tuple[int, int], Tensor]:
        """The flows between adjacent frames that lead into the needed ones."""
        frames, radius = range(grey.shape[1]), self.config.radius
        pairs = [(i, i + 1) for i in frames[max(needed[0] - radius, 0) : needed[-1]]]
        pairs += [(i, i - 1) for i in frames[needed[0] + 1 : needed[-1] + radius + 1]]
        hops: dict[tuple[int, int], Tensor] = {}
        for some in (pairs[i : i + 2 * radius] for i in range(0, len(pairs), 2 * radius)):
            firsts, seconds = (torch.cat([grey[:, i] for i in side]) for side in zip(*some, strict=True))
            hops.update(zip(some, self.flow(firsts, seconds).split(len(grey)), strict=True))
        return hops

    def _chained(self, hops: dict[tuple[int, int], Tensor], here: int, grey: Tensor) -> Flows:
        """Nearest frames first, beginning with `here` itself."""
        flows = {here: grey.new_zeros(len(grey), 2, *grey.shape[-2:])}
        for distance in range(1, self.config.radius + 1):
            for there, nearer in ((here - distance, here - distance + 1), (here + distance, here + distance - 1)):
                if (hop := hops.get((there, nearer))) is not None:
                    flows[there] = hop if nearer == here else optical.compose(hop, flows[nearer])
        return flows

    def _correct(
        self, features: Tensor, picture: Tensor, grey: Tensor, first_flows: Flows, scale: int, ops: Backend
    ) -> tuple[Tensor, Flows]:
        """The change to Hi-Mamba's `picture`, and the refined flows."""
        output, frames = self.outputs[f"x{scale}"], list(first_flows)
        assert isinstance(output, Output)
        seen, flows = torch.cat([grey[:, i] for i in frames], 1), torch.stack(list(first_flows.values()), 1)
        distances = torch.cat([grey.new_full((1,), abs(i - frames[0])) for i in frames])
        blurred = output.blur(F.pixel_unshuffle(optical.luma(picture), scale))
        state = self.lift(features.float()) + output.bias
        detail = pace = seen.new_zeros(len(seen), DETAIL**2, *seen.shape[-2:])
        alignment, steps, explained = Alignment(flows), iter(self.steps), None
        for count, trust, coverage in zip(self.config.steps, self.trusts, self.coverages, strict=True):
            with torch.no_grad():
                estimate = blurred if explained is None else blurred + UNIT * explained
                shown, slopes = alignment.read_with_slopes(estimate)
                flows = _refined(flows, seen - shown, slopes)
                alignment = Alignment(flows)
            unexplained = (seen - alignment.read(blurred)) / UNIT
            errors = unexplained if explained is None else unexplained - alignment.read(explained)
            weights = trust(UNIT * errors, slopes, flows, distances, scale) * alignment.inside
            phases = alignment.spread(weights)
            total = optical.smooth(phases.sum(1, keepdim=True)) + 0.3
            state = state + coverage(torch.cat([phases * FINE / total, total.log() - 1], 1).permute(0, 2, 3, 1))
            for step in range(count):
                pull = self.blur.transposed(alignment.spread(weights * errors)) * (DETAIL**2 / total)
                state, pace = next(steps)(state, pull, detail, pace, ops)
                detail = detail + pace
                explained = self.blur(detail)
                if step < count - 1:
                    errors = unexplained - alignment.read(explained)
        return output(state, detail, ops), dict(zip(frames, flows.unbind(1), strict=True))

    def _blend(self, solved: dict[int, Solved], here: int, scale: int) -> Tensor:
        beside = [solved[i] for i in (here - 1, here + 1) if i in solved]
        others, flows = [other.grey for other in beside], [other.flows[here] for other in beside]
        return self.blends[f"x{scale}"](solved[here].grey, torch.cat(others, 1), torch.stack(flows, 1))


def trimmed(pictures: Tensor, rim: int) -> Tensor:
    return pictures[..., rim : pictures.shape[-2] - rim, rim : pictures.shape[-1] - rim]


def _refined(flows: Tensor, errors: Tensor, slopes: Tensor) -> Tensor:
    """The flows after a step against the estimate, which is less aliased than any frame. The first stays zero."""
    refined = optical.lucas_kanade(flows.flatten(0, 1), errors.flatten(0, 1)[:, None], slopes.flatten(0, 1))
    return torch.cat([flows[:, :1], refined.view_as(flows)[:, 1:]], 1)

"""The CPU backend: each operation streams through the picture once, a few lines at a time, in Numba."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from himamba_cli.kernels.cpu.conv import Convolution
from himamba_cli.kernels.cpu.ffn import FusedFFN
from himamba_cli.kernels.cpu.memory import dense, run
from himamba_cli.kernels.cpu.mixer import FusedMixer
from himamba_cli.kernels.cpu.scan import Scan
from himamba_cli.kernels.cpu.simd import BFLOAT16, LOG2E
from himamba_cli.kernels.layers import Direction, Fusion, GatedFFN, Mixer
from himamba_cli.kernels.reference import Backend, to_grid, to_sequence


def _bias(layer: nn.Conv2d | nn.Linear) -> Tensor:
    return layer.weight.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias


def _norm(layer: nn.LayerNorm) -> Tensor:
    return torch.stack([layer.weight, layer.bias])


def _front(layer: Mixer | GatedFFN, direction: Direction, skip: Tensor | None) -> tuple[Tensor, ...]:
    taps = layer.conv.weight.mT if direction.columns else layer.conv.weight
    taps = taps.flatten(1).flip(1) if direction.backwards else taps.flatten(1)
    into, bias = layer.in_proj.weight[: len(taps)], _bias(layer.in_proj)[: len(taps)]
    skip = into.new_zeros(into.shape[1]) if skip is None else skip
    return _norm(layer.norm), into.T, bias, taps.T, _bias(layer.conv), skip


def _features(x: Tensor, channels: int) -> Tensor:
    """Kernels check no bounds, so a wrong shape must not reach them."""
    if x.ndim != 4 or x.shape[3] != channels or 0 in x.shape[1:]:
        raise ValueError(f"expected (batch, height, width, {channels}), got {tuple(x.shape)}")
    return dense(x)


class CpuBackend(Backend):
    name = "cpu"

    @property
    def half(self) -> bool:
        return BFLOAT16 and not self.precise

    def bytes_per_pixel(self, channels: int) -> int:
        return 24 * channels

    def scan(self, u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, direction: Direction) -> Tensor:
        bc = torch.cat([B, C], -1).expand(*u.shape[:3], 2 * A.shape[1])
        lines = (dense(to_sequence(x, direction))[:, None] for x in (_features(u, len(A)), delta.expand_as(u), bc))
        return to_grid(run(Scan(), *lines, A.T * LOG2E)[:, 0], u.shape[1], u.shape[2], direction)

    def mixer(
        self, x: Tensor, layer: Mixer, direction: Direction, skip: Tensor | None = None, fusion: Fusion | None = None
    ) -> Tensor:
        out, spread, size = layer.out_proj.weight.T, None, 0
        if fusion is not None:
            size, out = fusion.size, out * fusion.share
            down, across = -(-x.shape[1] // size), -(-x.shape[2] // size)
            spread = F.linear(fusion.regions[:, :down, :across], fusion.up.weight * (1 - fusion.share[:, None]))
            spread = dense(spread.expand(len(x), down, across, x.shape[3]))
        matrices = layer.x_proj.weight.T, layer.dt_proj.weight.T, layer.in_proj.weight[len(layer.D) :].T, out
        rest = layer.dt_proj.bias, layer.A_log.exp().T * -LOG2E, layer.D, _norm(layer.out_norm)
        x = _features(x, layer.in_proj.in_features)
        return run(FusedMixer(direction, size, self.half), x, spread, *_front(layer, direction, skip), *matrices, *rest)

    def gated_ffn(self, x: Tensor, layer: GatedFFN, skip: Tensor | None = None) -> Tensor:
        x = _features(x, layer.in_proj.in_features)
        return run(FusedFFN(self.half), x, *_front(layer, Direction(), skip), layer.out_proj.weight.T)

    def conv(self, x: Tensor, layer: nn.Conv2d, residual: Tensor | None = None) -> Tensor:
        x = _features(x, layer.in_channels)
        residual = None if residual is None else dense(residual.expand(*x.shape[:3], layer.out_channels))
        operation = Convolution(self.half, input_gradient=x.requires_grad)
        return run(operation, x, residual, layer.weight.permute(2, 3, 1, 0), _bias(layer))

    def stem(self, image: Tensor, layer: nn.Conv2d) -> Tensor:
        x = _features(image.permute(0, 2, 3, 1) - 0.5, layer.in_channels)
        operation = Convolution(self.half, exact=True, input_gradient=x.requires_grad)
        return run(operation, x, None, layer.weight.permute(2, 3, 1, 0), _bias(layer))

    def head(self, x: Tensor, layer: nn.Conv2d, scale: int) -> Tensor:
        taps = layer.weight.unflatten(0, (-1, scale * scale)).permute(3, 4, 2, 1, 0).flatten(3)
        bias = _bias(layer).view(-1, scale * scale).T.flatten() + 0.5
        y = run(Convolution(self.half, scale, exact=True), _features(x, layer.in_channels), None, taps, bias)
        return y.view(len(y), y.shape[1], y.shape[2] * scale, -1).permute(0, 3, 1, 2)

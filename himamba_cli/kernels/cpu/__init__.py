"""The CPU backend: each operation streams through the picture once, a few lines at a time, in Numba."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor, nn

from himamba_cli.kernels.cpu.conv import Convolution
from himamba_cli.kernels.cpu.ffn import FusedFFN
from himamba_cli.kernels.cpu.memory import dense
from himamba_cli.kernels.cpu.mixer import FusedMixer
from himamba_cli.kernels.cpu.operation import Fold, Operation, PackedWeights, run
from himamba_cli.kernels.cpu.projection import Projection
from himamba_cli.kernels.cpu.scan import Scan
from himamba_cli.kernels.cpu.simd import BFLOAT16, INT16, LOG2E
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


def _core(layer: Mixer, share: Tensor | None) -> tuple[Tensor, ...]:
    out = layer.out_proj.weight.T if share is None else layer.out_proj.weight.T * share
    matrices = layer.x_proj.weight.T, layer.dt_proj.weight.T, layer.in_proj.weight[len(layer.D) :].T, out
    return *matrices, layer.dt_proj.bias, layer.A_log.exp().T * -LOG2E, layer.D, _norm(layer.out_norm)


def _taps(layer: nn.Conv2d) -> tuple[Tensor, Tensor]:
    return layer.weight.permute(2, 3, 1, 0), _bias(layer)


def _shuffled_taps(layer: nn.Conv2d, scale: int) -> tuple[Tensor, Tensor]:
    taps = layer.weight.unflatten(0, (-1, scale * scale)).permute(3, 4, 2, 1, 0).flatten(3)
    return taps, _bias(layer).view(-1, scale * scale).T.flatten() + 0.5


def _features(x: Tensor, channels: int) -> Tensor:
    """Kernels check no bounds, so a wrong shape must not reach them."""
    if x.ndim != 4 or x.shape[3] != channels or 0 in x.shape[1:]:
        raise ValueError(f"expected (batch, height, width, {channels}), got {tuple(x.shape)}")
    return dense(x)


class CpuBackend(Backend):
    name = "cpu"

    def __init__(self, precise: bool = False):
        super().__init__(precise)
        self.half = (BFLOAT16 or INT16) and not precise
        self._packed = PackedWeights()

    def _run(
        self, operation: Operation, inputs: Sequence[Tensor | None], fold: Fold, layer: nn.Module, *settings: Hashable
    ) -> Tensor:
        if torch.is_grad_enabled():
            return run(operation, inputs, fold())
        kept = self._packed.get(operation, fold, layer, *settings)
        return operation.forward(kept.packed, False, *inputs)

    def _projected(self, x: Tensor, layer: nn.Linear, size: int, share: Tensor | None = None) -> Tensor:
        """`regions`, less `share` of it."""

        def rest() -> Tensor:
            return torch.ones(layer.out_features) if share is None else 1 - share

        if torch.is_grad_enabled():
            return super().regions(x, layer, size) * rest()
        projection = Projection(size)
        kept = self._packed.get(projection, lambda: (layer.weight.T * rest(), _bias(layer) * rest()), layer, share)
        return projection.forward(kept.packed, _features(x, layer.in_features))

    def bytes_per_pixel(self, channels: int) -> int:
        return 24 * channels

    def scan(self, u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, direction: Direction) -> Tensor:
        bc = torch.cat([B, C], -1).expand(*u.shape[:3], 2 * A.shape[1])
        lines = [dense(to_sequence(x, direction))[:, None] for x in (_features(u, len(A)), delta.expand_as(u), bc)]
        return to_grid(run(Scan(), lines, [A.T * LOG2E])[:, 0], u.shape[1], u.shape[2], direction)

    def mixer(
        self, x: Tensor, layer: Mixer, direction: Direction, skip: Tensor | None = None, fusion: Fusion | None = None
    ) -> Tensor:
        x, spread, share, size = _features(x, layer.in_proj.in_features), None, None, 0
        if fusion is not None:
            share, size = fusion.share, fusion.size
            down, across = -(-x.shape[1] // size), -(-x.shape[2] // size)
            spread = self._projected(fusion.regions[:, :down, :across], fusion.up, 1, share)
            spread = dense(spread.expand(len(x), down, across, x.shape[3]))

        def fold() -> tuple[Tensor, ...]:
            return *_front(layer, direction, skip), *_core(layer, share)

        return self._run(FusedMixer(direction, size, self.half), (x, spread), fold, layer, direction, skip, share)

    def gated_ffn(self, x: Tensor, layer: GatedFFN, skip: Tensor | None = None) -> Tensor:
        def fold() -> tuple[Tensor, ...]:
            return *_front(layer, Direction(), skip), layer.out_proj.weight.T

        return self._run(FusedFFN(self.half), [_features(x, layer.in_proj.in_features)], fold, layer, skip)

    def regions(self, x: Tensor, layer: nn.Linear, size: int) -> Tensor:
        return self._projected(x, layer, size)

    def conv(self, x: Tensor, layer: nn.Conv2d, residual: Tensor | None = None) -> Tensor:
        x = _features(x, layer.in_channels)
        residual = None if residual is None else dense(residual.expand(*x.shape[:3], layer.out_channels))
        operation = Convolution(self.half, input_gradient=x.requires_grad)
        return self._run(operation, (x, residual), lambda: _taps(layer), layer)

    def stem(self, image: Tensor, layer: nn.Conv2d) -> Tensor:
        x = _features(image.permute(0, 2, 3, 1) - 0.5, layer.in_channels)
        operation = Convolution(self.half, exact=True, input_gradient=x.requires_grad)
        return self._run(operation, (x, None), lambda: _taps(layer), layer, "stem")

    def head(self, x: Tensor, layer: nn.Conv2d, scale: int) -> Tensor:
        operation, x = Convolution(self.half, scale, exact=True), _features(x, layer.in_channels)
        y = self._run(operation, (x, None), lambda: _shuffled_taps(layer, scale), layer, scale)
        return y.view(len(y), y.shape[1], y.shape[2] * scale, -1).permute(0, 3, 1, 2)

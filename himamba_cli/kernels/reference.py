"""The operations that models call, in plain torch: the interface, and the definition that other backends answer to.

Features are channels-last, (batch, height, width, channels). D is a mixer's inner width and N its number of states.
Every operation is differentiable. A backend overrides those it can do faster; it may return features in half
precision or with padded strides, and takes them in any form. Equation numbers are those of the Hi-Mamba paper.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from himamba_cli.kernels.layers import Direction, Fusion, GatedFFN, Mixer


def channels_last(layer: nn.Module, x: Tensor) -> Tensor:
    return layer(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def to_sequence(grid: Tensor, direction: Direction) -> Tensor:
    line = (grid.transpose(1, 2) if direction.columns else grid).flatten(1, 2)
    return line.flip(1) if direction.backwards else line


def to_grid(line: Tensor, height: int, width: int, direction: Direction) -> Tensor:
    line = line.flip(1) if direction.backwards else line
    return (
        line.unflatten(1, (width, height)).transpose(1, 2) if direction.columns else line.unflatten(1, (height, width))
    )


def chunked_scan(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor) -> Tensor:
    """Eq. 3 along (batch, length, ...), with all of about sqrt(length) chunks taking each step together.

    Each chunk is summed from a zero state, states are carried across chunks, and each chunk is replayed.
    """
    length = u.shape[1]
    steps = math.isqrt(length - 1) + 1

    def by_step(x: Tensor) -> tuple[Tensor, ...]:
        padding = x.new_zeros(len(x), -length % steps, x.shape[2])  # F.pad has corrupted long tensors on Apple GPUs
        return torch.cat([x, padding], 1).unflatten(1, (-1, steps)).unbind(2)

    deltas, drives, Bs, Cs = by_step(delta), by_step(delta * u), by_step(B), by_step(C)

    def advance(h: Tensor, step: int) -> Tensor:
        decayed = (deltas[step][..., None, :] * A.T).exp() * h
        return torch.addcmul(decayed, Bs[step][..., None], drives[step][..., None, :])

    h = u.new_zeros(*deltas[0].shape[:2], *A.T.shape)
    for step in range(steps):
        h = advance(h, step)
    entering = [torch.zeros_like(h[:, 0])]
    decays = (torch.stack(deltas).sum(0)[..., None, :] * A.T).exp()
    for decay, own in zip(decays.unbind(1)[:-1], h.unbind(1), strict=False):
        entering.append(decay * entering[-1] + own)
    h, y = torch.stack(entering, 1), []
    for step in range(steps):
        h = advance(h, step)
        y.append((h * Cs[step][..., None]).sum(-2))
    return torch.stack(y, 2).flatten(1, 2)[:, :length]


class Backend:
    name = "reference"

    def __init__(self, precise: bool = False):
        """`precise` forbids products in half precision, whose noise would show in 16-bit pictures."""
        self.precise = precise

    def bytes_per_pixel(self, channels: int) -> int:
        """About the most memory that a network of this width holds for each input pixel, without gradients."""
        return 170 * channels

    def scan(self, u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, direction: Direction) -> Tensor:
        """Eq. 3 without D. u, delta >= 0: (batch, height, width, D); A < 0: (D, N); B, C: (batch, height, width, N)."""
        u_line, delta_line, B_line, C_line = (to_sequence(x.float(), direction) for x in (u, delta, B, C))
        return to_grid(chunked_scan(u_line, delta_line, A, B_line, C_line), u.shape[1], u.shape[2], direction)

    def mixer(
        self, x: Tensor, layer: Mixer, direction: Direction, skip: Tensor | None = None, fusion: Fusion | None = None
    ) -> Tensor:
        """Eq. 11, then the fusion of Eq. 12, plus `skip * x`."""
        u, gate = layer.in_proj(layer.norm(x)).chunk(2, -1)
        u = F.silu(channels_last(layer.conv, u))
        states = layer.A_log.shape[1]
        dt, B, C = layer.x_proj(u).split((layer.dt_proj.in_features, states, states), -1)
        y = self.scan(u, F.softplus(layer.dt_proj(dt)), -layer.A_log.exp(), B, C, direction) + layer.D * u
        y = layer.out_proj(layer.out_norm(y) * F.silu(gate))
        if fusion is not None:
            spread = fusion.up(fusion.regions).repeat_interleave(fusion.size, 1).repeat_interleave(fusion.size, 2)
            y = fusion.share * y + (1 - fusion.share) * spread[:, : x.shape[1], : x.shape[2]]
        return y if skip is None else y + skip * x

    def gated_ffn(self, x: Tensor, layer: GatedFFN, skip: Tensor | None = None) -> Tensor:
        """Eq. 10, plus `skip * x`."""
        first, second = channels_last(layer.conv, layer.in_proj(layer.norm(x))).chunk(2, -1)
        y = layer.out_proj(first * second)
        return y if skip is None else y + skip * x

    def regions(self, x: Tensor, layer: nn.Linear, size: int) -> Tensor:
        """The mean of each square of `size`, projected. A square cut by the edge averages what it has."""
        return layer(channels_last(nn.AvgPool2d(size, ceil_mode=True), x))

    def conv(self, x: Tensor, layer: nn.Conv2d, residual: Tensor | None = None) -> Tensor:
        """A dense 3x3 convolution that keeps the size, plus `residual`, whose precision the result has."""
        y = channels_last(layer, x)
        return y if residual is None else residual + y

    def stem(self, image: Tensor, layer: nn.Conv2d) -> Tensor:
        """From (batch, 3, height, width) in [0, 1] to features, good to 11 bits or more."""
        return layer(image - 0.5).permute(0, 2, 3, 1)

    def head(self, x: Tensor, layer: nn.Conv2d, scale: int) -> Tensor:
        """From features to (batch, 3, height * scale, width * scale) with any strides, in float32."""
        return F.pixel_shuffle(layer(x.permute(0, 3, 1, 2)), scale) + 0.5


REFERENCE = Backend()

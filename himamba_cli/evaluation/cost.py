"""What a network costs on any machine."""

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from himamba_cli.kernels.layers import Direction
from himamba_cli.kernels.reference import Backend
from himamba_cli.models.network import Network

SIDE, FRAMES = 32, 5  # the cost is linear in pixels, so a small input serves


class CountedScans(Backend):
    """torch counts matrix products and convolutions. A scan adds three multiply-adds for each state it updates."""

    multiply_adds = 0

    def scan(self, u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, direction: Direction) -> Tensor:
        self.multiply_adds += 3 * u.numel() * A.shape[1]
        return u


def parameters(network: Network) -> int:
    return sum(parameter.numel() for parameter in network.parameters())


def multiply_adds_per_pixel(network: Network, scale: int) -> float:
    """For each pixel of the input, without the mirrored border or the overlap of tiles."""
    frames = (FRAMES,) if network.temporal else ()
    images = torch.rand(1, *frames, 3, SIDE, SIDE, device=next(network.parameters()).device)
    ops = CountedScans()
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        network(images, scale, ops)
    return (counter.get_total_flops() / 2 + ops.multiply_adds) / (images.numel() / 3)

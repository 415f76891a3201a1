"""Networks that cost next to nothing, for tests in which the real one is not the point."""

import torch

from himamba_cli.models.himamba import HiMamba, HiMambaConfig


def bilinear_taps(scale):
    """(scale, 3): the weight of a pixel and its two neighbours in each of the pixels that replace it."""
    centres = (torch.arange(scale) + 0.5) / scale - 0.5
    return (1 - (centres[:, None] - torch.arange(-1, 2)).abs()).clamp(min=0)


@torch.no_grad()
def interpolating(network):
    """Set the stem, the heads and the last convolution so that the network is a bilinear upscaler."""
    for layer in (network.stem, network.conv, *network.heads.values()):
        layer.weight.zero_()
        layer.bias.zero_()
    for colour in range(3):
        network.stem.weight[colour, colour, 1, 1] = 1
        for scale in network.config.scales:
            taps = torch.einsum("ay,bx->abyx", bilinear_taps(scale), bilinear_taps(scale)).flatten(0, 1)
            network.heads[f"x{scale}"].weight[colour * scale**2 : (colour + 1) * scale**2, colour] = taps
    return network.eval()


def trivial_network(scales=(2, 3, 4)):
    """A Hi-Mamba with no groups, which interpolates bilinearly."""
    return interpolating(HiMamba(HiMambaConfig(channels=3, depths=(), scales=scales)))


def tiny_network(scales=(2, 3, 4)):
    """A seeded Hi-Mamba with one block in each direction: bilinear, plus a few levels of what the blocks make."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        network = interpolating(HiMamba(HiMambaConfig(channels=16, depths=(4,), scales=scales)))
        network.conv.weight.normal_(std=0.005)
    return network

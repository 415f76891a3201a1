"""Clips with known motion, and temporal networks that cost next to nothing."""

import torch
from stand_ins import interpolating

from himamba_cli.evaluation.datasets import read_picture
from himamba_cli.files import bundled
from himamba_cli.models.himamba import HiMambaConfig
from himamba_cli.models.vsrm import VSRM, VSRMConfig
from himamba_cli.models.vsrm_small import SmallVSRM, SmallVSRMConfig


def panning(frames, side, step=(3, 1), name="astronaut.png", corner=(120, 60)):
    """(frames, 3, side, side) of a photograph, seen through a window that moves by `step` (x, y) pixels a frame."""
    picture = read_picture(bundled("samples") / name) / 255
    corners = ((corner[0] + step[0] * i, corner[1] + step[1] * i) for i in range(frames))
    return torch.stack([picture[:, y : y + side, x : x + side] for x, y in corners])


def stirred(network):
    """Whatever starts at zero gets small values, so that every path carries a signal."""
    generator = torch.Generator().manual_seed(0)
    for name, value in network.named_parameters():
        if not value.any() and not name.startswith("backbone."):
            value.data.normal_(std=0.01, generator=generator)
    return network


def tiny_vsrm():
    torch.manual_seed(0)
    return VSRM(VSRMConfig(channels=8, branches=2, depths=(1,), states=2, flow_widths=(2,), scales=(2, 4)))


def tiny_small_vsrm(**settings):
    """Untrained, over a backbone that interpolates bilinearly."""
    torch.manual_seed(0)
    settings = {"channels": 8, "states": 2, "radius": 2, "steps": (1, 1)} | settings
    network = SmallVSRM(SmallVSRMConfig(HiMambaConfig(channels=3, depths=(), scales=(2, 4)), **settings))
    interpolating(network.backbone)
    return network

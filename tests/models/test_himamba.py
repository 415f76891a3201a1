from dataclasses import replace

import pytest
import torch

from himamba_cli.kernels.cpu import CpuBackend
from himamba_cli.models.himamba import DIRECTIONS, SIZES, HiMamba, HiMambaConfig

SMALL = HiMambaConfig(channels=12, depths=(4,), states=2, scales=(2,))
SWITCHES = [
    {},
    {"region_ssm": False},
    {"gated_ffn": False},
    {"directions": 1},
    {"directions": 2},
    {"fusion": "upsample"},
    {"fusion": "fixed"},
    {"region_channels": 3},
    {"region": 1},
    {"region": 8},
    {"channel_attention": True},
]


@pytest.mark.parametrize(("size", "millions"), [("T", 0.87), ("S", 1.34), ("L", 22.58)])
def test_sizes_have_the_papers_parameter_counts(size, millions):
    with torch.device("meta"):
        network = HiMamba(replace(SIZES[size], scales=(2,)))
    assert sum(value.numel() for value in network.parameters()) == pytest.approx(millions * 1e6, rel=0.015)


@pytest.mark.parametrize("switch", SWITCHES, ids=str)
def test_each_ablation_trains_alike_on_the_cpu_backend(switch):
    torch.manual_seed(0)
    network, image = HiMamba(replace(SMALL, **switch)), torch.rand(2, 3, 9, 14)
    trained = [value for value in network.parameters() if value.requires_grad]
    results = network(image, 2), network(image, 2, CpuBackend(precise=True))
    torch.testing.assert_close(*results, atol=2e-3, rtol=0)
    for want, got in zip(*(torch.autograd.grad(result.square().sum(), trained) for result in results), strict=True):
        assert (got - want).norm() <= 0.01 * want.norm() + 1e-6


@pytest.mark.parametrize("count", [1, 2, 4])
def test_directions_alternate_through_the_groups(count):
    network = HiMamba(replace(SMALL, depths=(2, 2, 2), directions=count))
    directions = [block.direction for group in network.groups for block in group.blocks]
    assert directions == list(DIRECTIONS[:count] * 6)[:6]

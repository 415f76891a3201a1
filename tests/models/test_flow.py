import pytest
import torch
from moving import panning

from himamba_cli.evaluation.bicubic import reduce
from himamba_cli.models.flow import FlowPyramid, compose, luma, warp


@pytest.mark.parametrize("step", [(1, -2), (-7, 3), (26, 13)])
@pytest.mark.parametrize("widths", [(), (2,)])
def test_a_shift_is_found_to_a_small_part_of_a_pixel(step, widths):
    first, second = reduce(panning(2, 268, step), 4).split(1)
    flow = FlowPyramid(widths)(first, second) if widths else FlowPyramid()(luma(first), luma(second))
    error = flow + torch.tensor(step)[:, None, None] / 4
    assert error[..., 10:-10, 10:-10].norm(dim=1).median() < 0.08


def test_flat_frames_do_not_move():
    flat = torch.full((1, 1, 20, 33), 0.3)
    assert FlowPyramid()(flat, flat + 0.1).abs().max() < 1e-3


def test_warping_by_composed_flows_is_warping_twice():
    picture, (first, second) = torch.rand(1, 1, 16, 16), torch.randint(-2, 3, (2, 1, 2, 16, 16)).float()
    once, twice = warp(picture, compose(first, second)), warp(warp(picture, second), first)
    assert torch.allclose(once[..., 4:-4, 4:-4], twice[..., 4:-4, 4:-4], atol=1e-5)

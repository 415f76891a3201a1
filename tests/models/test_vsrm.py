"""What both sizes share, then the paper's size."""

import re

import pytest
import torch
from moving import panning, stirred, tiny_small_vsrm, tiny_vsrm

from himamba_cli.evaluation.bicubic import reduce
from himamba_cli.kernels import load_backend
from himamba_cli.kernels.reference import REFERENCE
from himamba_cli.models.vsrm import VSRM, DeformableCrossMamba, VSRMConfig
from himamba_cli.models.weights import load_weights, save_weights

both_sizes = pytest.mark.parametrize("make", [tiny_vsrm, tiny_small_vsrm])


@both_sizes
def test_a_result_depends_on_earlier_and_later_frames(make):
    clip = reduce(panning(5, 56), 4)[None]
    network = stirred(make())
    with torch.no_grad():
        middle = network(clip, 2, keep=slice(2, 3))
        for frame in (0, 1, 3, 4):
            changed = clip.clone()
            changed[:, frame] += 0.01 * torch.randn_like(clip[:, frame])
            assert not torch.equal(network(changed, 2, keep=slice(2, 3)), middle)


@both_sizes
@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (2, 2, 3, 2), (1, 3, 17, 11)])
def test_any_size_and_length(make, shape):
    batch, frames, height, width = shape
    with torch.no_grad():
        result = stirred(make())(torch.rand(batch, frames, 3, height, width), 4)
    assert result.shape == (batch, frames, 3, 4 * height, 4 * width)
    assert result.isfinite().all()


@both_sizes
def test_backends_agree_on_results_and_gradients(make):
    clip, network = reduce(panning(3, 60), 4)[None, ..., :13], stirred(make())
    learned = {name: value for name, value in network.named_parameters() if "x4" not in name}
    learned = {name: value for name, value in learned.items() if not re.match(r"flow.levels.[1-5]", name)}  # too coarse
    found = []
    for ops in (REFERENCE, load_backend("cpu", torch.device("cpu"), precise=True)):
        result = network(clip, 2, ops)
        found.append((result, *torch.autograd.grad(result.square().sum(), list(learned.values()))))
    for name, expected, actual in zip(["result", *learned], *found, strict=True):
        assert expected.any(), name
        assert (actual - expected).norm() < 0.02 * expected.norm(), name


@both_sizes
def test_saved_weights_give_the_same_result(make, tmp_path):
    network, clip = stirred(make()), torch.rand(1, 2, 3, 12, 12)
    save_weights(network, tmp_path / "model.safetensors")
    with torch.no_grad():
        assert torch.equal(load_weights(tmp_path / "model.safetensors")(clip, 2), network(clip, 2))


def test_the_papers_size_has_the_papers_parameters():
    with torch.device("meta"):
        assert sum(value.numel() for value in VSRM().parameters()) == pytest.approx(17.1e6, rel=0.02)


def test_the_alignment_recovers_a_known_shift():
    frames = reduce(panning(2, 160, (12, -8)), 4)
    network, (here, there) = tiny_vsrm(), frames.movedim(1, -1).split(1)
    alignment = DeformableCrossMamba(VSRMConfig(channels=3, states=2))
    with torch.no_grad():
        aligned = alignment(here, there, network.flow(frames[:1], frames[1:]), REFERENCE)
    inner = (0, slice(6, -6), slice(6, -6))
    assert (aligned - here)[inner].abs().mean() < 0.03 * (there - here)[inner].abs().mean()

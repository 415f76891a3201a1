import copy

import pytest
import torch
from torch import nn

from himamba_cli.training.muon import Orthogonaliser, newton_schulz
from himamba_cli.training.optimiser import AVERAGE, WEIGHTS, Optimiser, scheduled
from himamba_cli.training.recipe import OptimiserSettings

ONE, YES, NO = torch.tensor(1.0), torch.tensor(True), torch.tensor(False)


@pytest.fixture
def layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 40), nn.Tanh(), nn.Linear(40, 5))


def loss_of(layers, seed):
    return layers(torch.randn(64, 6, generator=torch.Generator().manual_seed(seed))).square().mean()


@pytest.mark.parametrize("muon", [0, 0.02])
def test_steps_agree_with_torchs_optimisers(layers, muon):
    twin, start = copy.deepcopy(layers), nn.utils.parameters_to_vector(layers.parameters())
    ours = Optimiser(layers, OptimiserSettings(adam=0.01, muon=muon, decay=0.5, clip=0.1))
    theirs = [torch.optim.Adam([p for p in twin.parameters() if p.ndim == 1 or not muon], 0.01, (0.9, 0.99), 1e-10)]
    if muon:
        matrices = [p for p in twin.parameters() if p.ndim == 2]
        theirs.append(torch.optim.Muon(matrices, muon, weight_decay=0.5, adjust_lr_fn="match_rms_adamw"))
    for seed in range(5):
        ours.step(ours.gradient(loss_of(layers, seed)), ONE, YES)
        twin.zero_grad()
        loss_of(twin, seed).backward()
        nn.utils.clip_grad_norm_(twin.parameters(), 0.1)
        for optimiser in theirs:
            optimiser.step()
    moved, expected = (nn.utils.parameters_to_vector(each.parameters()) - start for each in (layers, twin))
    assert (moved - expected).norm() < (0.05 if muon else 1e-4) * expected.norm()  # torch's Muon is in bfloat16


def test_padding_into_stacks_changes_nothing():
    torch.manual_seed(0)
    shapes = [(9, 24), (130, 33), (24, 9), (33, 33), (2, 200), (9, 24)]
    matrices = [torch.randn(shape) for shape in shapes]
    together = Orthogonaliser(shapes, torch.device("cpu"))(torch.cat([matrix.flatten() for matrix in matrices]))
    alone = [newton_schulz(matrix[None], torch.float32).flatten() for matrix in matrices]
    assert torch.allclose(together, torch.cat(alone), atol=1e-4)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_skipped_step_changes_nothing(layers, poison):
    optimiser = Optimiser(layers, OptimiserSettings(muon=0.02, decay=0.1, clip=1, average=0.9))
    optimiser.step(optimiser.gradient(loss_of(layers, 0)), ONE, YES)
    before, gradient = optimiser.state.clone(), optimiser.gradient(loss_of(layers, 1))
    gradient[3] = poison
    optimiser.step(gradient, ONE, NO)
    assert torch.equal(optimiser.state, before) and optimiser.steps == 1


def test_the_average_follows_the_weights(layers):
    optimiser = Optimiser(layers, OptimiserSettings(adam=0.01, average=0.15))
    expected = optimiser.state[WEIGHTS].clone()
    for seed in range(3):
        optimiser.step(optimiser.gradient(loss_of(layers, seed)), ONE, YES)
        expected = 0.15 * expected + 0.85 * optimiser.state[WEIGHTS]
    assert torch.allclose(optimiser.state[AVERAGE], expected, atol=1e-7)


def test_the_schedules():
    papers, steps = OptimiserSettings(schedule="halving"), (0, 249_999, 250_000, 400_000, 450_000, 475_000)
    assert [scheduled(papers, step, step / 500_000) for step in steps] == [1, 1, 1 / 2, 1 / 4, 1 / 8, 1 / 16]
    linear = OptimiserSettings(warm_up=10)
    assert [scheduled(linear, step, step / 100) for step in (4, 20, 60, 100)] == pytest.approx([0.5, 1, 0.5, 0])
    assert 2e-4 * scheduled(OptimiserSettings(schedule="cosine"), 9, 1) == pytest.approx(1e-7)

import pytest
import torch
from torch import nn

from himamba_cli.errors import HimambaError
from himamba_cli.training.adversarial import Discriminator
from himamba_cli.training.losses import Loss, absolute, grid, spectrum
from himamba_cli.training.optimiser import Optimiser
from himamba_cli.training.perceptual import Perceptual, Vgg
from himamba_cli.training.recipe import LossSettings, OptimiserSettings
from himamba_cli.training.task import Prediction

CPU = torch.device("cpu")


@pytest.mark.parametrize("size", [(8, 8), (9, 15), (7, 10), (10, 7)])
def test_the_direct_gradient_is_autograds(size):
    error = torch.randn(2, 3, *size, generator=torch.Generator().manual_seed(0), requires_grad=True)
    direct, plain = absolute(error, 0.5, 0.7), 0.5 * error.abs().mean() + 0.7 * spectrum(error).abs().mean()
    assert torch.allclose(direct, plain)
    assert torch.allclose(*(torch.autograd.grad(loss, error)[0] for loss in (direct, plain)), atol=1e-8)


def test_each_picture_counts_once_whatever_its_scale():
    outputs = [torch.full((3, 3, 4, 4), 0.1), torch.full((1, 3, 16, 16), 0.5)]
    prediction = Prediction(outputs, [torch.zeros_like(output) for output in outputs], [1, 4], own_loss=1.0)
    assert Loss(LossSettings(l1=1, charbonnier=2), CPU)(prediction).item() == pytest.approx(1.6, abs=1e-4)


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_the_grid_loss_sees_a_weave_and_not_texture_or_shade(scale):
    torch.manual_seed(0)
    weave, texture = torch.randn(4, 3, scale, scale).repeat(1, 1, 12, 12), torch.randn(4, 3, 12 * scale, 12 * scale)
    assert grid(weave, scale) > 4 * grid(texture, scale) > 0 == grid(torch.ones_like(weave), scale)


def test_a_vggs_features_are_those_at_the_end_of_its_first_four_stages():
    torch.manual_seed(0)
    layers, ends = [], []
    for depth in (2, 2, 3, 3, 3):
        layers += [layer for _ in range(depth) for layer in (nn.Conv2d(3, 3, 3, padding=1), nn.ReLU())]
        ends.append(len(layers) - 1)
        layers.append(nn.MaxPool2d(2))
    plain, x = nn.Sequential(*layers), torch.randn(1, 3, 33, 40)
    features = Vgg(plain.state_dict(prefix="features."), CPU)(x)
    torch.testing.assert_close(features, [plain[:end](x) for end in ends[:4]])


def test_the_perceptual_loss_grows_with_the_damage(resnet):
    torch.manual_seed(0)
    loss, target, noise = Perceptual(str(resnet), CPU), torch.rand(1, 3, 33, 40), torch.randn(1, 3, 33, 40)
    none, slight, heavy = (loss(target + amount * noise, target, 1, 1) for amount in (0, 0.01, 0.1))
    assert none == 0 < slight < heavy / 3


def test_the_texture_loss_prefers_misplaced_texture_to_none(resnet):
    torch.manual_seed(0)
    loss, (target, misplaced) = Perceptual(str(resnet), CPU), torch.rand(2, 1, 3, 64, 64)
    smooth = torch.full_like(target, 0.5)
    in_cells, in_place = (loss(misplaced, target, *w) / loss(smooth, target, *w) for w in ((0, 1), (1, 0)))
    assert in_cells < 0.5 < in_place


def test_other_weights_give_no_perceptual_loss(trivial_weights, tmp_path):
    for model in (trivial_weights, tmp_path / "absent.safetensors"):
        with pytest.raises(HimambaError, match="plain VGG or ResNet"):
            Perceptual(str(model), CPU)


def test_the_discriminator_learns_to_tell_and_then_asks_for_texture():
    torch.manual_seed(0)
    judge, real = Discriminator(2), torch.rand(2, 3, 18, 21)
    made = (0.5 + 0.1 * (real - 0.5)).requires_grad_()
    optimiser = Optimiser(judge, OptimiserSettings(adam=0.02))
    for _ in range(30):
        gradient = optimiser.gradient(judge.losses(Prediction([made], [real], [1]))[1])
        optimiser.step(gradient, torch.tensor(1.0), torch.tensor(True))
    fooling, judging = judge.losses(Prediction([made], [real], [1]))
    assert judging < 1 < fooling
    assert judge.losses(Prediction([real], [real], [1]))[0] < fooling / 2

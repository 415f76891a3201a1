"""As much of the GPU's path as can be tried without one."""

import numpy as np
import torch

from himamba_cli.kernels.reference import REFERENCE
from himamba_cli.training.learner import Learner
from himamba_cli.training.losses import Loss
from himamba_cli.training.processes import Processes
from himamba_cli.training.start import new_network
from himamba_cli.training.stills import Stills


def learner_on(device, recipe, notes, resnet):
    settings = ["loss.adversarial=0.1", "loss.discriminator_channels=2", "loss.perceptual=1", "batch.crop=8"]
    settings += ["loss.texture=1", "loss.grid=1"]
    settings += [f"degrade.{kind}_chance=0.5" for kind in ("blur", "noise", "jpeg", "webp")]
    recipe = recipe(*settings, "degrade.filters=[area,bicubic]", f"loss.perceptual_model={resnet}")
    task, network = Stills(recipe, device, "reference", notes), new_network(recipe).to(device)
    return Learner(recipe, network, REFERENCE, task, Loss(recipe.loss, device), 1, Processes()), task


def test_a_step_stays_on_its_device_and_reads_no_value(recipe, notes, resnet):
    """As a CUDA graph requires. Tensors on the meta device have no values, and do not mix with the host's."""
    learner, task = learner_on(torch.device("meta"), recipe, notes, resnet)
    learner._batch = {name: crops.to("meta") for name, crops in task.draw(np.random.default_rng(0)).items()}
    learner._accumulate()
    learner._update()
    assert all(tensor.is_meta for tensor in learner.tensors().values())


def test_batches_drawn_ahead_are_those_of_their_steps(recipe, notes, resnet):
    learner, _ = learner_on(torch.device("cpu"), recipe, notes, resnet)
    for number in (5, 6, 7, 2):
        torch.testing.assert_close(learner._drawn_ahead(number), learner._draw(number))


def test_the_judging_networks_give_the_same_loss_in_bfloat16(recipe, notes, resnet, monkeypatch):
    def second_loss():
        learner, _ = learner_on(torch.device("cpu"), recipe, notes, resnet)
        (_, first), (loss, second) = learner.step(0, 1), learner.step(1, 1)
        assert first and second
        return loss

    monkeypatch.setattr("himamba_cli.training.precision.has_bfloat16", lambda device: False)
    full = second_loss()
    monkeypatch.setattr("himamba_cli.training.precision.has_bfloat16", lambda device: True)
    assert 0 < abs(second_loss() - full) < 0.1 * full

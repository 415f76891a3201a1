import numpy as np
import pytest
import torch
from stand_ins import trivial_network

from himamba_cli.evaluation.bicubic import reduce
from himamba_cli.kernels.reference import REFERENCE
from himamba_cli.training.stills import Stills


@pytest.fixture
def predicted(recipe, notes, pictures):
    """What a bilinear network makes of a batch, and what it should have made."""

    def call(*settings):
        loaded = recipe("batch.size=24", "batch.scales=[2,3,4]", *settings, data=[pictures(5, 70)])
        task = Stills(loaded, torch.device("cpu"), "reference", notes)
        outputs, targets, *_ = task.predict(trivial_network(), task.draw(np.random.default_rng(0)), REFERENCE)
        return [[group.detach()[..., 12:-12, 12:-12] for group in groups] for groups in (outputs, targets)]

    return call


def test_inputs_are_the_reductions_of_their_targets(predicted):
    outputs, targets = predicted("batch.crop=16")
    for scale, output, target in zip((2, 3, 4), outputs, targets, strict=True):
        expected = trivial_network()(reduce(target, scale), scale)
        inside = (..., slice(3 * scale, -3 * scale), slice(3 * scale, -3 * scale))
        assert output.shape == (8, 3, 16 * scale - 24, 16 * scale - 24)
        assert torch.allclose(output[inside], expected[inside], atol=1.01 / 255)


@pytest.mark.parametrize("cached", ["true", "false"])
def test_a_teacher_moves_the_target_to_its_output(predicted, trivial_weights, cached, notes):
    def distances(share, *more):
        teacher = (f"teacher.model={trivial_weights}", f"teacher.cached={cached}", f"teacher.share={share}")
        pairs = zip(*predicted("batch.crop=16", *teacher, *more), strict=True)
        return torch.stack([(output - target).abs().mean() for output, target in pairs])

    assert distances(1).max() < 0.3 / 255
    assert torch.allclose(distances(0.5), distances(0) / 2, rtol=0.1) and distances(0).min() > 2 / 255
    assert (distances(1, "teacher.scales=[3]") < 0.3 / 255).tolist() == [False, True, False]
    assert notes.count("Running the teacher at x3") == (cached == "true")

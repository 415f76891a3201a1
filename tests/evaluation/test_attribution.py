import pytest
import torch
from stand_ins import tiny_network, trivial_network

from himamba_cli.engine import Engine
from himamba_cli.evaluation import attribution
from himamba_cli.evaluation.attribution import PATCH, Attribution, attribute, find_scene
from himamba_cli.evaluation.datasets import read_picture
from himamba_cli.files import bundled

COFFEE = bundled("samples") / "coffee.png"


def test_interpolation_draws_on_its_patch_alone_and_scans_reach_further(monkeypatch):
    monkeypatch.setattr(attribution, "STEPS", 3)
    monkeypatch.setattr(attribution, "FIELD", 24)
    scene = find_scene(COFFEE, 4, (300, 200))
    plain, scanning = (
        attribute("model", Engine(network, backend="reference"), scene, lambda: None)
        for network in (trivial_network(), tiny_network())
    )
    near = torch.zeros(24, 24, dtype=torch.bool)
    near[scene.top // 4 - 1 : scene.top // 4 + 6, scene.left // 4 - 1 : scene.left // 4 + 6] = True
    assert plain.weights[near].max() == 1
    assert not plain.weights[~near].any()
    assert scanning.weights[~near].any()


@pytest.mark.parametrize(("centre", "corner"), [((300, 200), (192, 292)), ((0, 0), (0, 0)), ((599, 399), (382, 583))])
def test_the_patch_is_where_it_was_asked_for(centre, corner):
    scene = find_scene(COFFEE, 3, centre)
    patch = scene.truth[:, scene.top : scene.top + PATCH + 1, scene.left : scene.left + PATCH + 1]
    assert torch.equal(patch, read_picture(COFFEE)[:, corner[0] :, corner[1] :][:, : PATCH + 1, : PATCH + 1])


@pytest.mark.parametrize("equal_pixels", [0, 1, 25, 100])
def test_the_diffusion_index_is_the_share_of_pixels_if_they_count_alike(equal_pixels):
    weights = (torch.arange(100) < equal_pixels).float().view(10, 10)
    assert Attribution("model", weights, weights).diffusion_index == pytest.approx(equal_pixels)

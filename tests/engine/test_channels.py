import pytest
import torch
from stand_ins import tiny_network

from himamba_cli.engine import Engine


@pytest.fixture(scope="module")
def engine():
    return Engine(tiny_network(), device="cpu", backend="reference", tile=32)


def square(colour, hidden):
    """An opaque square on a clear ground."""
    image = torch.cat([hidden.expand(1, 3, 24, 40), torch.zeros(1, 1, 24, 40)], 1)
    image[0, :, 6:18, 10:30] = torch.tensor([*colour, 1.0])[:, None, None]
    return image


@pytest.mark.parametrize("size", [(96, 160), (36, 60), (144, 240)])
def test_hidden_colour_has_no_effect_and_opaque_and_clear_stay_so(engine, size):
    hidden = torch.rand(1, 3, 24, 40, generator=torch.Generator().manual_seed(0))
    result = engine.upscale(square((0.9, 0.8, 0.7), hidden), size)
    assert torch.equal(result, engine.upscale(square((0.9, 0.8, 0.7), torch.zeros(1)), size))
    alpha, row, column = result[0, 3], size[0] // 12, size[1] // 20
    assert (alpha[4 * row : 8 * row, 6 * column : 14 * column] == 1).all()
    assert (alpha[: 2 * row] == 0).all() and (alpha[:, 16 * column :] == 0).all()
    assert (result[0, 0][alpha > 0.1] - 0.9).abs().max() < 0.06  # no dark halo


def test_a_strong_reduction_brings_no_black_into_the_edge(engine):
    result = engine.upscale(square((0.9, 0.8, 0.7), torch.zeros(1)), (3, 5))[0]
    assert (result[0][result[3] > 0.05] - 0.9).abs().max() < 0.06


def test_a_colour_that_is_all_but_hidden_does_not_bleed(engine):
    image = square((1.0, 1.0, 1.0), torch.zeros(1))
    image[0, 3].clamp_(min=1 / 255)
    result = engine.upscale(image, (96, 160))[0]
    assert result[0][result[3] > 0.3].min() > 0.85


def test_alpha_is_enlarged_as_a_grey_picture_is(engine):
    grey = torch.rand(1, 1, 12, 12, generator=torch.Generator().manual_seed(0))
    result = engine.upscale(torch.cat([torch.ones_like(grey), grey], 1), (24, 24))
    torch.testing.assert_close(result[:, 1:], engine.upscale(grey, (24, 24)), atol=2e-5, rtol=0)


def test_level_alpha_is_kept_and_costs_no_pass():
    engine, calls = Engine(tiny_network(), device="cpu", backend="reference"), []
    engine.network.register_forward_pre_hook(lambda *_: calls.append(1))
    result = engine.upscale(torch.full((1, 4, 8, 8), 0.4), (16, 16))
    assert len(calls) == 1
    assert (result[0, 3] - 0.4).abs().max() < 1e-6


def test_pictures_with_one_outline_share_its_pass():
    engine, batches = Engine(tiny_network(), device="cpu", backend="reference"), []
    images = torch.rand(5, 4, 8, 8, generator=torch.Generator().manual_seed(0))
    images[0, 3], images[3, 3], images[4, 3] = 1, images[2, 3], images[1, 3]
    expected = torch.cat([engine.upscale(image[None], (16, 16)) for image in images])
    engine.network.register_forward_pre_hook(lambda _, inputs: batches.append(len(inputs[0])))
    torch.testing.assert_close(engine.upscale(images, (16, 16)), expected, atol=2e-5, rtol=0)
    assert batches == [5, 2]

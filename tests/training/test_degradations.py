from io import BytesIO

import numpy as np
import pytest
import torch
from PIL import Image

from himamba_cli.evaluation.bicubic import reduce
from himamba_cli.training.codecs import Codecs
from himamba_cli.training.degradations import Degrader, filter_taps
from himamba_cli.training.recipe import DegradeSettings

FILTERS = ("bicubic", "bilinear", "lanczos", "area", "nearest")


@pytest.fixture
def face(photograph):
    return torch.tensor(photograph[40:184, 150:318]).permute(2, 0, 1)[None].float()


def saved(levels, kind, quality):
    file = BytesIO()
    Image.fromarray(levels[0].permute(1, 2, 0).byte().numpy()).save(file, kind, quality=quality)
    return torch.tensor(np.array(Image.open(file))).permute(2, 0, 1)[None].float()


@pytest.mark.parametrize("scale", [1, 2, 3, 4])
def test_the_plain_degradation_is_the_test_sets(face, scale):
    difference = (Degrader(DegradeSettings()).whole(face, scale) - reduce(face / 255, scale)).abs() * 255
    assert difference.max() < 1.01 and (difference > 0.5).float().mean() < 0.005  # ties may round either way


@pytest.mark.parametrize("scale", [1, 2, 3, 4, 8])
@pytest.mark.parametrize("name", FILTERS)
def test_no_filter_shifts_or_brightens(name, scale):
    taps = filter_taps(name, scale, 3)
    assert torch.allclose(taps, taps.flip(0), atol=1e-6) and taps.sum().item() == pytest.approx(1, abs=1e-5)


def test_blur_softens_without_shifting():
    torch.manual_seed(0)
    edge = (torch.arange(64) >= 32).float().expand(16, 3, 64, 64) * 254
    sharp = Degrader(DegradeSettings()).whole(edge, 2)
    soft = Degrader(DegradeSettings(blur_chance=1, blur=2, filters=FILTERS)).whole(edge, 2)
    assert soft.diff().amax((1, 2, 3)).mean() < 0.7 * sharp.diff().max()
    assert torch.allclose(soft[..., 15] + soft[..., 16], torch.tensor(254 / 255), atol=1.5 / 255)


@pytest.mark.parametrize("quality", [20, 50, 85])
def test_the_codecs_lose_what_the_real_ones_do(face, quality):
    codecs, level, shift = Codecs("cpu"), torch.full((1, 1, 1, 1), quality / 1), torch.zeros(2, 1, 1, 1, 1).long()
    jpeg = codecs.jpeg(face, level, level > 0, shift).clamp(0, 255) - face
    assert torch.cosine_similarity(jpeg.flatten(), (saved(face, "JPEG", quality) - face).flatten(), 0) > 0.85
    webp = codecs.webp(face, level, shift).clamp(0, 255) - face
    assert webp.std().item() == pytest.approx((saved(face, "WEBP", quality) - face).std().item(), rel=0.2)


@pytest.mark.parametrize("settings", [{"noise_chance": 0.5, "noise": 30}, {"jpeg_chance": 0.25, "webp_chance": 0.25}])
def test_each_picture_takes_its_own_chance_and_stays_in_place(face, settings):
    torch.manual_seed(0)
    clean = face[..., :21, :19].expand(200, -1, -1, -1)
    spoiled = Degrader(DegradeSettings(**settings)).spoil(clean) * 255
    assert 0.3 < ((spoiled - clean).abs().amax((1, 2, 3)) > 0.5).float().mean() < 0.6
    assert (spoiled.mean(0) - clean[0]).abs().mean() < (clean[0].roll(1, -1) - clean[0]).abs().mean() / 8


def test_the_frames_of_a_clip_are_degraded_alike(face):
    degrader = Degrader(DegradeSettings(filters=FILTERS, blur_chance=1, jpeg_chance=0.5, webp_chance=0.5))
    first, second = degrader(face[..., :64, :64].repeat(8, 2, 1, 1), 2).chunk(2, 1)
    assert torch.equal(first, second) and not torch.equal(first[0], first[1])

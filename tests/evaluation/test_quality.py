from dataclasses import replace

import pytest
from PIL import Image
from skimage import data
from stand_ins import trivial_network

from himamba_cli.engine import Engine
from himamba_cli.evaluation.datasets import open_dataset
from himamba_cli.evaluation.metrics import PERFECT
from himamba_cli.evaluation.quality import measure_quality
from himamba_cli.evaluation.standard_sets import standard_set


def score(engine, dataset, scale=2):
    return measure_quality("model", engine, dataset, scale, None, lambda: None)


@pytest.fixture
def clip(tmp_path):
    for i in range(7):
        Image.fromarray(data.astronaut()[::4, ::4][:, i : i + 96]).save(tmp_path / f"im{i + 1}.png")
    return tmp_path


def test_s_has_its_scores_on_set5(shared):
    quality = score(Engine("S"), open_dataset(shared / "data/test/Set5"), 4)
    assert quality.mean.psnr == pytest.approx(32.45, abs=0.02)
    assert quality.mean.ssim == pytest.approx(0.8985, abs=0.0005)


def test_each_frame_meets_its_own_truth(clip):
    engine = Engine(trivial_network(), backend="reference")
    stills = [score(engine, open_dataset(path)).mean for path in sorted(clip.iterdir())]
    whole = score(engine, open_dataset(clip)).mean
    assert whole.psnr == pytest.approx(sum(still.psnr for still in stills) / 7, abs=1e-3)
    assert whole.flicker > 0
    assert stills[0].flicker is None


def test_vimeo_is_scored_on_its_middle_frame(clip):
    vimeo = standard_set("Vimeo-90K-T")
    whole, middle = (score(None, replace(open_dataset(path), standard=vimeo)) for path in (clip, clip / "im4.png"))
    assert whole.mean.psnr == middle.mean.psnr


def test_a_flat_picture_leaves_the_mean_finite(tmp_path):
    Image.new("RGB", (32, 32)).save(tmp_path / "black.png")
    assert score(None, open_dataset(tmp_path)).mean.psnr == PERFECT

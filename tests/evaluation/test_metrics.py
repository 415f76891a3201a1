import numpy as np
import pytest
import torch
from skimage import color, data, metrics

from himamba_cli.evaluation.metrics import flicker, psnr, ssim


@pytest.mark.parametrize("luma", [True, False])
@pytest.mark.parametrize(("floor", "noise"), [(0, 20), (0, 2), (250, 1)])
def test_scores_agree_with_scikit_image(luma, floor, noise):
    truth = data.astronaut()[100:181, 200:297].clip(floor)
    result = (truth + np.random.default_rng(0).normal(0, noise, truth.shape)).round().clip(0, 255).astype(np.uint8)
    theirs = [(color.rgb2ycbcr(x)[..., :1] if luma else x)[3:-3, 3:-3] for x in (result, truth)]
    ours = [torch.tensor(x).permute(2, 0, 1) for x in (result, truth)]
    expected = metrics.structural_similarity(
        *theirs, data_range=255, channel_axis=2, gaussian_weights=True, use_sample_covariance=False
    )
    assert ssim(*ours, 3, luma) == pytest.approx(expected, abs=5e-5)
    assert psnr(*ours, 3, luma) == pytest.approx(metrics.peak_signal_noise_ratio(*theirs, data_range=255), abs=1e-3)


def test_floats_are_scored_as_their_8_bit_file_would_be():
    truth = torch.full((2, 3, 12, 12), 255, dtype=torch.uint8)
    result = torch.stack([torch.full((3, 12, 12), 1.3), torch.full((3, 12, 12), 254.4 / 255)])
    assert psnr(result, truth, luma=False).tolist() == [float("inf"), pytest.approx(48.1308, abs=1e-3)]


def test_flicker_ignores_motion_and_steady_error():
    truths = torch.randint(0, 200, (4, 3, 8, 8), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    pulsing = truths + torch.tensor([0, 10, 0, 0], dtype=torch.uint8).view(4, 1, 1, 1)
    assert flicker(truths + 10, truths).max() < 1e-3
    assert flicker(pulsing, truths).tolist() == pytest.approx([10 * 219 / 255, 10 * 219 / 255, 0], abs=1e-3)

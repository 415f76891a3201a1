import numpy as np
import pytest
import torch
from PIL import Image

from himamba_cli.evaluation.bicubic import crop_to_multiple, enlarge, reduce, resize
from himamba_cli.evaluation.metrics import psnr, to_levels


def read(path):
    return torch.tensor(np.array(Image.open(path).convert("RGB"))).permute(2, 0, 1)


@pytest.mark.parametrize(("scale", "published"), [(2, 33.68), (3, 30.40), (4, 28.43)])
def test_set5_has_the_published_inputs_and_bicubic_score(shared, scale, published):
    scores = []
    for path in (shared / "data/test/Set5").iterdir():
        truth = read(path)
        low = reduce(truth / 255, scale)
        assert torch.equal(to_levels(low), read(shared / f"data/test/Set5-inputs/X{scale}/{path.stem}x{scale}.png"))
        scores.append(psnr(enlarge(low, scale), crop_to_multiple(truth, scale), scale))
    assert np.mean(scores) == pytest.approx(published, abs=0.03)


@pytest.mark.parametrize("size", [(20, 31), (13, 100), (91, 17), (120, 141)])
def test_resize_is_pillows_bicubic_away_from_the_edge(size):
    image = torch.rand(40, 47, generator=torch.Generator().manual_seed(0))
    expected = np.array(Image.fromarray(image.numpy()).resize(size[::-1], Image.Resampling.BICUBIC))
    np.testing.assert_allclose(resize(image, size)[5:-5, 5:-5], expected[5:-5, 5:-5], atol=1e-5)


def test_a_batch_is_reduced_as_each_picture_is():
    batch = torch.rand(2, 3, 3, 14, 9, generator=torch.Generator().manual_seed(0))
    assert torch.equal(reduce(batch, 3)[1, 2], reduce(batch[1, 2], 3))
    assert reduce(batch, 3).shape == (2, 3, 3, 4, 3)

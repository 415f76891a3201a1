"""The trained model through the whole engine, against the scorer that made its published figures."""

import numpy as np
import pytest
import torch
from PIL import Image

from himamba_cli import Upscaler
from himamba_cli.engine.device import choose_device
from himamba_cli.files import bundled
from himamba_cli.kernels import usable_backends
from himamba_cli.models.catalogue import find_weights

PHOTO = np.asarray(Image.open(bundled("samples") / "coffee.png"))


def agreement(a, b):
    return 10 * np.log10(255**2 / max(np.mean((a.astype(float) - b) ** 2), 1e-9))


@pytest.mark.parametrize("backend", usable_backends(choose_device(None)))
def test_each_backend_agrees_with_the_scorer(shared, monkeypatch, backend):
    monkeypatch.syspath_prepend(shared / "reference")
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    import score

    upscale, model = Upscaler("S", backend=backend), score.load_model(find_weights("S"))
    for scale, (height, width) in ((4, (1, 1)), (3, (5, 3)), (2, (30, 97))):
        picture = PHOTO[200 : 200 + height, 200 : 200 + width]
        with torch.no_grad():
            assert agreement(upscale(picture, scale), score.upscale(model, picture, scale)) >= 50


def test_tiles_agree_with_the_whole():
    picture = PHOTO[100:164, 200:328]
    assert agreement(Upscaler("S", tile=64)(picture, 2), Upscaler("S", tile=0)(picture, 2)) >= 48

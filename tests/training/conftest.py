from contextlib import nullcontext

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from himamba_cli.files import bundled
from himamba_cli.training.recipe_files import load_recipe

TINY = """
extends = "fast"
[model]
channels = 8
depths = [1]
states = 2
[data]
pictures = "samples"
drawings = 0
[batch]
size = 2
crop = 12
scales = 2
[optimiser]
warm_up = 0
[budget]
steps = 4
[report]
crop = 24
"""


class Notes(list):
    """Stands where the terminal would, and keeps what it is told."""

    say = list.append

    def working(self, title, total):
        self.append(title)
        return nullcontext(lambda count: None)


@pytest.fixture
def notes():
    return Notes()


@pytest.fixture
def tiny(tmp_path):
    """The file of a recipe that trains in a blink."""
    path = tmp_path / "tiny.toml"
    path.write_text(TINY)
    return path


@pytest.fixture
def recipe(tiny):
    return lambda *settings, data=(): load_recipe(tiny, settings, data)


@pytest.fixture
def train(himamba, tiny, tmp_path, monkeypatch):
    """Runs the tiny recipe with these settings. The plot is left out, since it costs more than all the rest."""
    monkeypatch.setattr("himamba_cli.training.reports.draw_curves", lambda *_: None)

    def call(*settings, out="run", data=None, recipe=tiny):
        options = [word for setting in settings for word in ("--set", setting)] + ["--data", data] * bool(data)
        return himamba("train", recipe, "--out", tmp_path / out, "--backend", "reference", *options)

    return call


@pytest.fixture(scope="session")
def photograph():
    return np.array(Image.open(bundled("samples") / "astronaut.png").convert("RGB"))


@pytest.fixture
def pictures(tmp_path, photograph):
    """Writes different squares of a photograph to a new folder."""

    def write(count, side=64, folder="pictures"):
        folder = tmp_path / folder
        folder.mkdir(parents=True, exist_ok=True)
        for index in range(count):
            Image.fromarray(photograph[20 * index :, 30 * index :][:side, :side]).save(folder / f"{index}.png")
        return folder

    return write


@pytest.fixture(scope="session")
def resnet(tmp_path_factory):
    """A narrow random ResNet under timm's names."""
    generator, state = torch.Generator().manual_seed(0), {}
    layers = [("conv1", "bn1", 3, 7)]
    for block in ("layer1.0", "layer1.1", "layer2.0", "layer3.0"):
        layers += [(f"{block}.conv{index}", f"{block}.bn{index}", 4, 3) for index in (1, 2)]
    layers += [(f"layer{stage}.0.downsample.0", f"layer{stage}.0.downsample.1", 4, 1) for stage in (2, 3)]
    for conv, norm, inputs, side in layers:
        state[f"{conv}.weight"] = torch.randn(4, inputs, side, side, generator=generator) / side / inputs**0.5
        for name in ("weight", "bias", "running_mean", "running_var"):
            state[f"{norm}.{name}"] = 0.5 + torch.rand(4, generator=generator)
    path = tmp_path_factory.mktemp("resnet") / "model.safetensors"
    save_file(state, path)
    return path

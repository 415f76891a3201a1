import itertools
import shutil

import pytest
import torch

from himamba_cli.engine import Engine
from himamba_cli.errors import HimambaError
from himamba_cli.files import bundled
from himamba_cli.models import catalogue


def test_every_bundled_file_is_listed_and_has_a_card():
    assert {entry.path for entry in catalogue.CATALOGUE} == set(bundled("weights").glob("*.safetensors"))
    cards = "".join(path.read_text() for path in bundled("weights").glob("*.md"))
    assert all(entry.file in cards for entry in catalogue.CATALOGUE)


@pytest.mark.parametrize("name", [entry.name for entry in catalogue.CATALOGUE])
def test_a_flat_colour_stays_flat_to_its_edges(name):
    colours = torch.tensor([*itertools.product((0, 255), repeat=3), (128, 128, 128), (90, 150, 230)])[..., None, None]
    result = Engine(name).upscale(colours.expand(-1, -1, 12, 16) / 255, (48, 64)).cpu()
    assert ((result * 255).round() - colours).abs().max() <= 2


def test_names_files_and_training_folders(tmp_path, trivial_weights):
    assert catalogue.display_name("s-PHOTO") == "S-photo"
    assert catalogue.find_weights(str(trivial_weights)) == trivial_weights
    with pytest.raises(HimambaError, match="this folder has no export"):
        catalogue.find_weights(tmp_path)
    (tmp_path / "export").mkdir()
    shutil.copy(trivial_weights, tmp_path / catalogue.EXPORT)
    engine = Engine(tmp_path, backend="reference", ensemble=True)
    assert engine.name == tmp_path.name
    assert engine.fingerprint == catalogue.fingerprint(trivial_weights, True) != catalogue.fingerprint(trivial_weights)


@pytest.mark.parametrize("name", ["XL", "runs/typo.safetensors", "./runs/typo", ""])
def test_an_unknown_model_gets_the_choices(name):
    with pytest.raises(HimambaError, match="no such model or file; choose from S-photo, "):
        catalogue.load_model(name)


def test_a_size_without_weights_can_be_timed_but_not_used():
    assert catalogue.load_model("T", allow_untrained=True).config.channels == 48
    with pytest.raises(HimambaError, match="no trained weights"):
        Engine("T")

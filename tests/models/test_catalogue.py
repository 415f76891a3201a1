import itertools
import shutil

import pytest
import torch
from PIL import Image
from torch.nn.utils import parameters_to_vector

from himamba_cli import Upscaler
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


def test_detail_blends_the_weights_and_is_part_of_the_fingerprint():
    smooth, detailed, between = Engine("S-photo"), Engine("S-detail"), Engine(detail=0.25)
    x, y, z = (parameters_to_vector(engine.network.parameters()) for engine in (smooth, detailed, between))
    torch.testing.assert_close(z, 0.75 * x + 0.25 * y)
    ends = [catalogue.fingerprint("S-detail", detail=0), catalogue.fingerprint("S-photo", detail=1)]
    assert ends == [smooth.fingerprint, detailed.fingerprint]
    assert between.fingerprint == catalogue.fingerprint("S-detail", detail=0.25)
    assert between.fingerprint not in (*ends, catalogue.fingerprint("S-photo", detail=0.5))


@pytest.mark.parametrize("command", ["upscale", "video"])
@pytest.mark.parametrize("options", ["--detail 1.5", "--detail nan", "--detail 0.5 -m N"])
def test_a_detail_that_cannot_be_given_is_wrong_usage(himamba, command, options):
    result = himamba(command, bundled("samples") / "coffee.png", *options.split())
    assert result.status == 2 and "detail" in result.err and result.err.count("\n") == 1


def test_the_commands_detail_reaches_the_pixels(himamba, tmp_path):
    picture = Image.open(bundled("samples") / "coffee.png").crop((300, 200, 312, 212))
    picture.save(tmp_path / "a.png")
    assert himamba("upscale", tmp_path / "a.png", "--detail", 0.5).status == 0
    written = Image.open(tmp_path / "a_x4.png").tobytes()
    assert Upscaler(detail=0.5)(picture).tobytes() == written != Upscaler()(picture).tobytes()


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

"""What users stored with each version of the formats opens whole, and goes on.

The files in stored/1 were written by commit 0ce3c2b. Never make them again: a new version gets a folder of its own.
"""

import json
import shutil
from pathlib import Path

import films
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from himamba_cli.models import catalogue
from himamba_cli.models.weights import load_weights
from himamba_cli.training.checkpoint import load_checkpoint
from himamba_cli.training.recipe_files import load_recipe

STORED = Path(__file__).parent / "stored" / "1"


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED, tmp_path / "stored")


def assert_holds(new, old):
    """Later releases may add keys."""
    for key, value in old.items():
        if isinstance(value, dict):
            assert_holds(new[key], value)
        else:
            assert new[key] == value, key


@pytest.mark.parametrize("architecture", ["hi-mamba", "vsrm", "vsrm-small"])
@torch.no_grad()
def test_weights_give_what_they_gave(architecture):
    network, results = load_weights(STORED / f"{architecture}.safetensors"), load_file(STORED / "results.safetensors")
    clip = results["clip"].float()
    middle = network(clip, 2)[:, 1] if network.temporal else network(clip[:, 1], 2)
    torch.testing.assert_close(middle[..., 8:16, 8:16], results[architecture], atol=1e-3, rtol=0)


def test_a_recipe_means_what_it_meant():
    recipe = json.loads(json.dumps(load_recipe(STORED / "recipe.toml").model_dump()))
    assert_holds(recipe, json.loads((STORED / "recipe.json").read_text()))


def test_a_checkpoint_opens_whole_and_trains_on(himamba, stored, monkeypatch):
    monkeypatch.setattr("himamba_cli.training.reports.draw_curves", lambda *_: None)
    command = "train", stored / "recipe.toml", "--out", stored, "--backend", "reference"
    recipe = load_recipe(stored / "recipe.toml")
    before = load_checkpoint(STORED, recipe)

    assert "has spent its budget" in himamba(*command, "--set", "budget.steps=2").err
    torch.testing.assert_close(load_checkpoint(stored, recipe).tensors, before.tensors, atol=0, rtol=0)

    result = himamba(*command)
    assert "Going on from step 2" in result.err and "afresh" not in result.err
    after = load_checkpoint(stored, recipe).progress
    assert after.step == 4
    for new, old in zip(after.rows[:2], before.progress.rows, strict=True):
        assert new.step == old.step and new.psnr == pytest.approx(old.psnr, abs=0.01)
    assert after.rows[-1].psnr[2] == pytest.approx(26.8, abs=0.3)


@pytest.mark.parametrize(
    ("name", "released"),
    [
        ("S-photo", "c53973ae4661ebea"),
        ("S", "38ae7f55f28edb58"),
        ("N-photo", "f68efa17e9361b59"),
        ("N", "7e5080754b6e4ae7"),
        ("VSRM-S", "635feeffdebbbd67"),
        ("VSRM-S-photo", "f3962ff954bd5a1b"),
    ],
)
def test_every_released_model_is_still_there_for_the_films_that_it_began(name, released):
    assert catalogue.fingerprint(catalogue.earlier(name).get(released, name)) == released


def test_pictures_made_with_earlier_weights_count_as_done(himamba, tmp_path):
    source, output = tmp_path / "in.png", tmp_path / "in_x4.png"
    Image.new("RGB", (4, 4), "teal").save(source)
    [earlier] = catalogue.earlier("N-photo").values()
    assert himamba("upscale", source, "-m", earlier, "--backend", "reference").status == 0
    made = output.read_bytes()
    assert himamba("upscale", source, "-m", "N-photo").status == 0
    assert himamba("upscale", source, "-m", "N").status == 1
    assert output.read_bytes() == made


@pytest.mark.parametrize("replaced", [False, True])
def test_a_film_is_finished_with_the_weights_that_began_it(himamba, stored, trivial_weights, monkeypatch, replaced):
    if replaced:  # as a later release may replace N
        weights = shutil.copytree(catalogue.bundled("weights"), stored / "weights")
        (weights / "earlier").mkdir(exist_ok=True)
        present = weights / catalogue.listed("N").file
        present.rename(weights / "earlier" / present.with_suffix(".9.9.safetensors").name)
        shutil.copy(trivial_weights, present)
        monkeypatch.setattr(catalogue, "bundled", lambda _: weights)
    result = himamba("video", stored / "film.mp4", "-m", "N", "--backend", "reference")
    assert result.status == 0 and "going on after frame 8" in result.err, result.err
    assert "earlier N" in result.err or not replaced

    output, unbroken = stored / "film_x2.mp4", stored / "finished.mp4"
    assert films.frames(output)[:8] == films.frames(unbroken)[:8]
    assert abs(films.pictures(output, (48, 64))[8:] - films.pictures(unbroken, (48, 64))[8:].astype(int)).mean() < 2
    films.assert_same_times(stored / "film.mp4", output)
    films.assert_streams_copied(stored / "film.mp4", output)
    assert not (stored / "film_x2.mp4.unfinished").exists()

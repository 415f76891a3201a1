import json
import shutil

import numpy as np
import pytest
from PIL import Image
from skimage import color, data, metrics
from stand_ins import tiny_network

from himamba_cli.errors import HimambaError
from himamba_cli.evaluation import attribution, speed, timing
from himamba_cli.evaluation.bicubic import reduce
from himamba_cli.evaluation.datasets import read_picture
from himamba_cli.evaluation.metrics import to_levels
from himamba_cli.models.weights import save_weights


@pytest.fixture(autouse=True)
def quick(monkeypatch, tmp_path):
    """Rows are timed once and in this process, in a folder that holds truth/face.png."""

    def measure_here(job):
        times, peak = timing.run_job(job)
        return speed.Speed(job, times, peak / 1e6)

    monkeypatch.setattr(speed, "measure_speed", measure_here)
    monkeypatch.setattr(timing, "LEAST_RUNS", 1)
    monkeypatch.setattr(timing, "MOST_RUNS", 1)
    monkeypatch.setattr(attribution, "STEPS", 2)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "truth").mkdir()
    Image.fromarray(data.astronaut()[80:144, 180:260]).save("truth/face.png")


def test_json_has_quality_beside_bicubic_and_every_backend(himamba, trivial_weights):
    result = himamba("bench", "-m", trivial_weights, "--size", "24x16", "--compare", "--json", "--device", "cpu")
    report = json.loads(result.out)
    model, bicubic = report["quality"]
    assert (model["dataset"], model["scale"], bicubic["model"]) == ("samples", 4, "bicubic")
    assert 20 < model["psnr"] < bicubic["psnr"]
    assert 0.5 < model["ssim"] < bicubic["ssim"]
    rows = [(row["backend"], row["width"], row["height"], row["scale"]) for row in report["speed"]]
    assert rows == [("cpu", 24, 16, 4), ("reference", 24, 16, 4)]
    assert all(row["ms"] > 0 and row["peak_mb"] > 0 for row in report["speed"])
    assert report["environment"]["device"] == "cpu"
    assert "stock baseline is left out" in result.err


@pytest.mark.parametrize("flags", [[], ["--ensemble"]])
def test_the_score_is_that_of_the_file_that_upscale_writes(himamba, tmp_path, flags):
    save_weights(tiny_network(), tmp_path / "tiny.safetensors")
    low = to_levels(reduce(read_picture(tmp_path / "truth/face.png") / 255, 4))
    Image.fromarray(low.permute(1, 2, 0).numpy()).save("low.png")
    assert himamba("upscale", "low.png", "-m", "tiny.safetensors", *flags).status == 0
    lumas = [color.rgb2ycbcr(np.array(Image.open(name)))[4:-4, 4:-4, 0] for name in ("low_x4.png", "truth/face.png")]
    result = himamba("bench", "-m", "tiny.safetensors", "--data", "truth", "--only", "quality", "--json", *flags)
    expected = metrics.peak_signal_noise_ratio(*lumas, data_range=255)
    assert json.loads(result.out)["quality"][0]["psnr"] == pytest.approx(expected, abs=1e-4)


def test_pictures_that_are_not_scored_are_mentioned(himamba, trivial_weights, tmp_path):
    command = ("bench", "-m", trivial_weights, "--data", ".", "--only", "quality")
    assert himamba(*command).err == ""
    shutil.copy("truth/face.png", "loose.png")
    assert "Passed over 1 of the pictures, such as loose.png" in himamba(*command).err


def test_a_size_without_weights_is_timed_and_not_scored(himamba):
    result = himamba("bench", "-m", "T", "--size", "8x8", "--backend", "reference")
    assert (result.status, "Speed" in result.out, "Quality" in result.out) == (0, True, False)
    assert "T has no trained weights" in result.err


def test_a_row_that_fails_does_not_cost_the_others(himamba, trivial_weights, monkeypatch):
    def fail(job):
        raise HimambaError("out of memory")

    monkeypatch.setattr(speed, "measure_speed", fail)
    result = himamba("bench", "-m", trivial_weights, "--data", "truth")
    assert (result.status, result.err) == (1, "error: out of memory\n")
    assert "bicubic" in result.out


@pytest.mark.filterwarnings("error:Glyph")
def test_names_stay_text_in_tables_and_plots(himamba, trivial_weights, tmp_path):
    name = "[red]$^{x$写真.safetensors"
    shutil.copy(trivial_weights, name)
    result = himamba("bench", "-m", name, "--data", "truth", "--size", "8x8", "--plot", "plot.svg")
    assert result.out.count(name) == 2
    assert name in (tmp_path / "plot.svg").read_text("utf-8")


def test_the_attribution_map_is_drawn_and_replaces_nothing(himamba, trivial_weights, tmp_path):
    command = ("bench", "-m", trivial_weights, "--lam", "truth/face.png")
    assert 0 < json.loads(himamba(*command, "--json").out)["attribution"][0]["diffusion_index"] < 20
    assert Image.open("face_lam.png").width > 1000
    assert "--overwrite" in himamba(*command).err
    assert himamba(*command, "--plot", "truth/face.png", "--overwrite").status == 1
    assert Image.open("truth/face.png").size == (80, 64)


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["--size", "big"], 2, "--size big"),
        (["--size", "0x5"], 2, "from 1 to"),
        (["--inputs", "truth"], 2, "one --data"),
        (["--only", "quality", "--compare"], 2, "need speed"),
        (["--plot", "plot.doc"], 2, "plot.doc"),
        (["--data", "Set6"], 1, "Set6: no such folder"),
        (["--data", "truth", "--inputs", "nowhere"], 1, "nowhere"),
        (["--data", "truth", "--inputs", "truth", "-s", 2, "--plot", "plot.png"], 1, "face.png"),
        (["--lam", "truth/face.png", "--at", "500,3"], 1, "outside"),
        (["--lam", "truth/face.png", "-s", 5], 1, "no x5"),
    ],
)
def test_bad_requests_get_one_line_and_leave_nothing(himamba, trivial_weights, tmp_path, arguments, status, words):
    result = himamba("bench", "-m", trivial_weights, *arguments)
    assert (result.status, result.out, result.err.count("\n")) == (status, "", 1)
    assert words in result.err
    assert [path.name for path in tmp_path.iterdir()] == ["truth"]

"""`himamba train` as a user runs it."""

import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from io import StringIO
from pathlib import Path

import numpy as np
import pytest
import skimage.data
import torch
from PIL import Image
from rich.console import Console

from himamba_cli.evaluation.bicubic import enlarge, reduce
from himamba_cli.evaluation.metrics import psnr, to_levels
from himamba_cli.models.catalogue import load_model
from himamba_cli.training.learner import Learner
from himamba_cli.training.recipe_files import load_recipe

COMMAND = [str(Path(sys.executable).with_name("himamba")), "train"]


def assert_same_weights(first, second, tolerance=0.0):
    torch.testing.assert_close(load_model(first).state_dict(), load_model(second).state_dict(), rtol=0, atol=tolerance)


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HIMAMBA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def test_smoke_beats_bicubic_on_a_picture_that_it_has_not_seen(himamba, elsewhere):
    assert himamba("train", "recipes/smoke.toml", "--out", "run").status == 0
    truth = torch.tensor(skimage.data.chelsea()[:, :450]).permute(2, 0, 1) / 255
    low = reduce(truth, 2)
    Image.fromarray(to_levels(low).permute(1, 2, 0).numpy()).save("cat.png")
    assert himamba("upscale", "cat.png", "-s", 2, "-m", "run").status == 0
    result = torch.tensor(np.array(Image.open("cat_x2.png"))).permute(2, 0, 1)
    assert psnr(result, truth, 2) > psnr(enlarge(low, 2), truth, 2) + 0.2
    assert Image.open("run/curves.png").size == (1000, 380)


def test_the_papers_recipe_downloads_trains_and_survives_ctrl_c(himamba, elsewhere, pictures, tmp_path, monkeypatch):
    """The network and the batch are cut down here, since one true step takes seconds."""
    pictures(5, 130, "DIV2K_train_HR")
    shutil.make_archive("DIV2K_train_HR", "zip", tmp_path, "DIV2K_train_HR")
    step = Learner.step
    monkeypatch.setattr(Learner, "step", lambda *arguments: signal.raise_signal(signal.SIGINT) or step(*arguments))
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        monkeypatch.setenv("HIMAMBA_MIRROR", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            result = himamba(
                "train", "recipes/lightweight_x2.toml", "--set", "batch.size=1", "--set", "model.depths=[1]"
            )
        finally:
            server.shutdown()
    assert result.status == 130 and "DIV2K (about 3.5 GB" in result.err and "-m runs/lightweight_x2" in result.out
    assert himamba("upscale", "DIV2K_train_HR/0.png", "-s", 2, "-m", "runs/lightweight_x2").status == 0


def test_a_folder_named_like_a_bundled_model_is_not_mistaken_for_it(himamba, elsewhere, tiny):
    assert "-m ./S\n" in himamba("train", tiny, "--out", "S", "--backend", "reference").out
    assert load_recipe(tiny, ["model.start=S"]).model.start == "S"
    assert load_recipe(tiny, ["model.start=./S"]).model.start == str(Path("S").resolve())


def test_with_no_network_the_last_line_shows_data(himamba, elsewhere, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HIMAMBA_MIRROR", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        result = himamba("train", "recipes/lightweight_x2.toml", "--backend", "reference", "--device", "cpu")
    assert result.status == 1 and "--data FOLDER" in result.err.splitlines()[-1]
    assert not Path("runs").exists()
    assert result.err.index("a CPU will need days") < result.err.index("Downloading")


def test_a_killed_run_ends_with_the_weights_of_an_unbroken_one(himamba, tiny, tmp_path):
    arguments = [tiny, "--set", "budget.steps=30", "--out"]
    assert himamba("train", *arguments, tmp_path / "unbroken").status == 0
    with subprocess.Popen([*COMMAND, *arguments, tmp_path / "run", "--set", "report.minutes=0"]) as process:
        while process.poll() is None and not (tmp_path / "run/metrics.csv").exists():
            time.sleep(0.02)
        process.kill()
    assert "Going on from step" in himamba("train", *arguments, tmp_path / "run").err
    assert_same_weights(tmp_path / "run", tmp_path / "unbroken")
    assert not list((tmp_path / "run").rglob("*.part"))


def test_two_processes_learn_what_one_does_in_two_parts(train, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    settings = ["batch.size=4", "optimiser.schedule=constant", "degrade.noise_chance=1"]
    train(*settings, "batch.parts=2", "budget.steps=5", out="one")
    train(*settings, "batch.parts=2", "budget.steps=2")  # for the two to go on from
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    options = [f"--set={setting}" for setting in (*settings, "budget.steps=5")]
    arguments = [tiny, "--out", tmp_path / "run", "--backend=reference", *options]
    result = subprocess.run([*torchrun, *COMMAND, *arguments], capture_output=True, text=True, timeout=300)
    assert result.stdout.count("Finished at step 5") == 1 and "2 x cpu" in result.stderr, result.stderr
    assert_same_weights(tmp_path / "run", tmp_path / "one", 1e-4)


def test_the_live_view_shows_loss_psnr_speed_and_time_left(train, monkeypatch):
    screen = Console(file=StringIO(), force_terminal=True, width=80, _environ={"TERM": "xterm"})
    monkeypatch.setattr("himamba_cli.commands.training_view.console", screen)
    assert train().status == 0
    for part in ("100%", "step 4", "0:00:00 left", "loss", "held-out x2", "on bicubic"):
        assert part in screen.file.getvalue()

import signal
import subprocess
import sys

import pytest

from himamba_cli.commands import models, options
from himamba_cli.errors import HimambaError, UsageError
from himamba_cli.kernels import BACKENDS
from himamba_cli.models.catalogue import CATALOGUE

LIGHT = """
import sys
from himamba_cli.commands.app import run
for line in ("--help", "--version", "models", "upscale -h", "video -h", "bench -h", "train -h"):
    assert run(line.split()) == 0, line
assert not {"torch", "numba", "av", "pyvips", "matplotlib"} & sys.modules.keys()
"""
STUCK = """
import signal, sys, time
from pathlib import Path
from himamba_cli.commands.app import app, main
from himamba_cli.files import written_whole

@app.command()
def write(path: Path):
    with written_whole(path):
        print("begun", flush=True)
        time.sleep(60)

signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background starts with it ignored
main()
"""


def test_help_and_models_answer_without_heavy_imports():
    subprocess.run([sys.executable, "-c", LIGHT], check=True, stdout=subprocess.DEVNULL)


@pytest.mark.parametrize(
    ("words", "offered"),
    [
        ("upscale -m S-p", ["S-photo"]),
        ("upscale --backend tr", ["triton"]),
        ("upscale -m ./", []),
        ("upscale --format we", ["webp"]),
        ("video --codec pro", ["prores"]),
        ("bench -m S-p", ["S-photo"]),
        ("bench --data Urb", ["Urban100"]),
        ("train smo", ["smoke"]),
    ],
)
def test_the_shell_completes_values(himamba, monkeypatch, words, offered):
    asked = {
        "_HIMAMBA_COMPLETE": "complete_bash",
        "COMP_WORDS": f"himamba {words}",
        "COMP_CWORD": str(len(words.split())),
    }
    for name, value in asked.items():
        monkeypatch.setenv(name, value)
    assert himamba().out.split() == offered
    assert list(options.BACKENDS) == ["auto", *BACKENDS]


def test_models_lists_the_catalogue(himamba):
    result = himamba("models")
    assert result.status == 0
    assert {entry.name for entry in CATALOGUE} <= set(result.out.split())


@pytest.mark.parametrize(
    ("error", "status", "line"),
    [
        (HimambaError("[red]a\nb\x1b.png: bad"), 1, r"error: [red]a\nb\x1b.png: bad"),
        (UsageError("no " * 60 + "sense"), 2, "error: " + "no " * 60 + "sense"),
        (OSError(28, "No space left on device", "out.png"), 1, "error: out.png: No space left on device"),
        (
            RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"),
            1,
            "error: out of memory; close other programs, or use a smaller input or scale",
        ),
    ],
)
def test_an_error_is_one_line(himamba, monkeypatch, error, status, line):
    def fail(_):
        raise error

    monkeypatch.setattr(models, "read_header", fail)
    result = himamba("models")
    assert (result.status, result.out, result.err) == (status, "", line + "\n")


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_no_partial_file(tmp_path, number):
    command = [sys.executable, "-c", STUCK, "write", tmp_path / "out.png"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "begun\n"
        process.send_signal(number)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == 128 + number
    assert not list(tmp_path.iterdir())

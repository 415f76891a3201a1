"""Every command as users run it, cold and warm, on inputs that nothing was tuned to.

    python tests/benchmarks/commands.py [-m MODEL] [--frames N] [--warm] [--inputs DIR] [CASE]...

Each case runs in a fresh process: once with empty compile caches, and once with those that this left. The warm run is
split by what it was doing or waiting for (see sampled.py). Start-up is imports, loading the model and its kernels, and
exit.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyvips
from inputs import footage, photo
from PIL import Image

HIMAMBA = "from himamba_cli.commands.app import main; main()"
PYTHON = "import numpy; from himamba_cli import Upscaler; Upscaler(sys.argv[2])(numpy.load(sys.argv[1]), 4)"
CACHES = ("NUMBA_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH", "HIMAMBA_CACHE")
PARTS = ("reading", "model", "writing")


def still(width, height):
    return lambda path: photo(width, height).save(path, quality=92)


def mixed(path):
    path.mkdir()
    for index, size in enumerate(np.random.default_rng(0).integers(24, 400, (40, 2))):
        photo(*size).save(path / f"{index}.{('png', 'jpg', 'webp')[index % 3]}")


def transparent(path):
    picture = photo(800, 600)
    picture.putalpha(Image.radial_gradient("L").resize(picture.size).point(lambda level: 255 * (level < 150)))
    picture.save(path)


def deep(path):
    samples = np.array(photo(800, 600)).astype(np.uint16) * 257
    pyvips.Image.new_from_array(samples, interpretation="rgb16").tiffsave(path)


def animation(path):
    frames = [photo(400, 400).crop((4 * step, step, 4 * step + 240, step + 180)) for step in range(24)]
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=40, loop=0)


def cases(model, frames, inputs):
    """For each, its title, its input and what makes that, and its code and arguments."""

    def himamba(command, title, name, make, *options):
        return title, inputs / name, make, [HIMAMBA, command, inputs / name, "-m", model, "-o", "out/", *options]

    def film(width, height):
        title, name = f"{frames} frames of {width}x{height} H.264, x2", f"{height}-{frames}.mp4"
        return himamba("video", title, name, lambda path: footage(path, width, height, frames))

    array = inputs / "array.npy"
    return {
        "icon": himamba("upscale", "48x48 PNG, x4", "icon.png", still(48, 48)),
        "photograph": himamba("upscale", "12 MP JPEG, x2", "photo.jpg", still(4000, 3000), "-s", "2"),
        "panorama": himamba("upscale", "9000x700 JPEG, x2", "panorama.jpg", still(9000, 700), "-s", "2"),
        "folder": himamba("upscale", "40 pictures of mixed sizes and formats, x4", "mixed", mixed),
        "rgba": himamba("upscale", "800x600 PNG with alpha, x4", "rgba.png", transparent),
        "16-bit": himamba("upscale", "800x600 16-bit TIFF, x4", "deep.tif", deep),
        "animation": himamba("upscale", "24 frames of 240x180 GIF, x2", "moving.gif", animation, "-s", "2"),
        "sd": film(720, 480),
        "1080p": film(1920, 1080),
        "python": (
            "800x600 array through `Upscaler`, x4",
            array,
            lambda path: np.save(path, np.array(photo(800, 600))),
            [PYTHON, array, model],
        ),
        "train": ("`himamba train smoke`", inputs, None, [HIMAMBA, "train", "smoke", "--out", "run"]),
        "bench": (f"`himamba bench -m {model}`", inputs, None, [HIMAMBA, "bench", "-m", model]),
    }


def measure(arguments, environment):
    """Seconds in all, and in each part but start-up."""
    with TemporaryDirectory() as place:
        report, began = Path(place, "report.json"), time.perf_counter()
        command = [sys.executable, Path(__file__).absolute().with_name("sampled.py"), report, *arguments]
        run = subprocess.run(command, cwd=place, env=os.environ | environment, capture_output=True, text=True)
        total = time.perf_counter() - began
        assert not run.returncode, run.stderr
        return total, [json.loads(report.read_text()).get(part, 0) for part in PARTS]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-m", "--model", default="N-photo")
    parser.add_argument("--frames", type=int, default=12, help="of each film")
    parser.add_argument("--warm", action="store_true", help="run once, with the usual caches as they are")
    parser.add_argument("--inputs", type=Path, help="where the inputs are kept for later runs")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(cases("", 0, Path())))
    arguments = parser.parse_args()
    print("| Input | Cold | Warm | Start-up | Reading | Model | Writing |\n|---|--:|--:|--:|--:|--:|--:|")
    with TemporaryDirectory() as scratch:
        known = cases(arguments.model, arguments.frames, (arguments.inputs or Path(scratch)).absolute())
        for name in arguments.cases or known:
            title, path, make, command = known[name]
            if make and not path.exists():
                path.parent.mkdir(exist_ok=True)
                make(path)
            caches = {} if arguments.warm else {cache: str(Path(scratch, "caches", name, cache)) for cache in CACHES}
            cold = "" if arguments.warm else f"{measure(command, caches)[0]:.1f}"
            total, parts = measure(command, caches)
            cells = [title, cold, *(f"{seconds:.1f}" for seconds in (total, total - sum(parts), *parts))]
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()

"""Whole commands as users run them, on inputs that nothing was tuned to, split into start-up and the model.

    python tests/benchmarks/commands.py [-m MODEL] [CASE]...

Each case runs twice in a fresh process: with a network that only interpolates, which leaves start-up, reading and
writing, and with the model. Start-up is the time for a picture of one pixel.
"""

import argparse
import os
import subprocess
import sys
import sysconfig
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyvips
from PIL import Image

sys.path.insert(0, str(Path(__file__).parents[1]))
from films import make
from stand_ins import trivial_network

from himamba_cli.files import bundled
from himamba_cli.models.weights import save_weights

HIMAMBA = Path(sysconfig.get_path("scripts"), "himamba")
SAMPLE = bundled("samples") / "coffee.png"


def photo(width, height):
    """The sample mirrored out to that size, so that it is as hard to compress as a sharp photograph."""
    pixels = np.array(Image.open(SAMPLE).convert("RGB"))
    return Image.fromarray(np.pad(pixels, ((0, height), (0, width), (0, 0)), "symmetric")[:height, :width])


def still(name, width, height, scale=4):
    photo(width, height).save(name, quality=92)
    return [HIMAMBA, "upscale", name, "-s", str(scale)]


def folder():
    os.mkdir("mixed")
    for index, size in enumerate(np.random.default_rng(0).integers(24, 400, (40, 2))):
        photo(*size).save(f"mixed/{index}.{('png', 'jpg', 'webp')[index % 3]}")
    return [HIMAMBA, "upscale", "mixed"]


def transparent():
    picture = photo(800, 600)
    picture.putalpha(Image.radial_gradient("L").resize(picture.size).point(lambda level: 255 * (level < 150)))
    picture.save("rgba.png")
    return [HIMAMBA, "upscale", "rgba.png"]


def deep():
    pyvips.Image.new_from_array(np.array(photo(800, 600)).astype(np.uint16) * 257, interpretation="rgb16").tiffsave(
        "16.tif"
    )
    return [HIMAMBA, "upscale", "16.tif"]


def animation():
    frames = [photo(400, 400).crop((4 * step, step, 4 * step + 240, step + 180)) for step in range(24)]
    frames[0].save("moving.gif", save_all=True, append_images=frames[1:], duration=40, loop=0)
    return [HIMAMBA, "upscale", "moving.gif", "-s", "2"]


def film(width, height, frames):
    photo(width + 200, height + 100).save("wide.png")
    panning = f"-vf crop={width}:{height}:3*n:n -frames:v {frames} -pix_fmt yuv420p"
    return [HIMAMBA, "video", make(Path("clip.mp4"), "-loop 1 -i wide.png", panning)]


def python():
    code = "import sys, numpy; from himamba_cli import Upscaler; Upscaler(sys.argv[-1])(numpy.load('a.npy'), 4)"
    np.save("a.npy", np.array(photo(800, 600)))
    return [sys.executable, "-c", code]


CASES = {
    "start-up": ("One pixel", lambda: still("dot.png", 1, 1)),
    "icon": ("48x48 PNG, x4", lambda: still("icon.png", 48, 48)),
    "photograph": ("12 MP JPEG, x2", lambda: still("photo.jpg", 4000, 3000, 2)),
    "panorama": ("9000x700 JPEG, x2", lambda: still("panorama.jpg", 9000, 700, 2)),
    "folder": ("40 pictures of mixed sizes and formats, x4", folder),
    "rgba": ("800x600 PNG with alpha, x4", transparent),
    "16-bit": ("800x600 16-bit TIFF, x4", deep),
    "animation": ("24 frames of 240x180 GIF, x2", animation),
    "sd": ("24 frames of 720x480 H.264, x2", lambda: film(720, 480, 24)),
    "1080p": ("6 frames of 1920x1080 H.264, x2", lambda: film(1920, 1080, 6)),
    "python": ("800x600 array through `Upscaler`, x4", python),
}


def measure(prepare, model):
    with TemporaryDirectory() as place:
        os.chdir(place)
        command, start = [*prepare(), "-m", model], time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-m", "--model", default="N-photo")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    arguments = parser.parse_args()
    print(f"| Input | Without the model, s | With `{arguments.model}`, s |\n|---|--:|--:|")
    with TemporaryDirectory() as place:
        save_weights(trivial_network(), trivial := Path(place, "trivial.safetensors"))
        for title, prepare in map(CASES.__getitem__, arguments.cases or CASES):
            print(
                f"| {title} | {measure(prepare, trivial):.1f} | {measure(prepare, arguments.model):.1f} |", flush=True
            )


if __name__ == "__main__":
    main()

"""Time and memory of `himamba upscale` around the model."""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyvips

from himamba_cli.files import bundled

sys.path.insert(0, str(Path(__file__).parents[1]))
HIMAMBA = [sys.executable, "-c", "from himamba_cli.commands.app import main; main()", "upscale"]


def photograph(width, height):
    """The sample, doubled and repeated."""
    image = pyvips.Image.new_from_file(bundled("samples") / "coffee.png").resize(2)
    return image.embed(0, 0, width, height, extend="mirror")


def seconds(function):
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def command(*arguments, cap=None):
    """Seconds, peak resident gigabytes, exit status and messages of one run."""
    started = time.perf_counter()
    limit = (lambda: resource.setrlimit(resource.RLIMIT_AS, (cap, cap))) if cap else None
    process = subprocess.Popen(
        [*HIMAMBA, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, preexec_fn=limit
    )
    messages = process.stderr.read().decode().strip()
    _, status, usage = os.wait4(process.pid, 0)
    return time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e9, os.waitstatus_to_exitcode(status), messages


def trivial():
    from stand_ins import trivial_network

    from himamba_cli.models.weights import save_weights

    save_weights(trivial_network(), Path("trivial.safetensors"))
    return "trivial.safetensors"


def png():
    """Read and write 33 megapixels, with nothing between and then through the whole pipeline."""
    import imageio.v3 as imageio
    import torch

    from himamba_cli.engine import Engine
    from himamba_cli.pictures.upscaling import upscale_file

    class Untouched:
        fingerprint, device = "", torch.device("cpu")

        def strips(self, read, shape, size, **options):
            return (read(top, min(top + 32, shape[1])) for top in range(0, shape[1], 32))

    photograph(7680, 4320).pngsave("in.png", filter="all")
    engine = Engine(trivial())
    photograph(1920, 1080).pngsave("small.png", filter="all")
    runs = {
        "imageio": lambda: imageio.imwrite("imageio.png", imageio.imread("in.png")),
        "himamba, pixels passed through": lambda: upscale_file(
            Untouched(), "in.png", "ours.png", scale=1, overwrite=True
        ),
        "himamba, 2 to 33 MP with the trivial network": lambda: upscale_file(engine, "small.png", overwrite=True),
    }
    for name, run in runs.items():
        print(f"{name}: {min(seconds(run) for _ in range(2)):.2f} s")
    assert np.array_equal(imageio.imread("ours.png"), imageio.imread("imageio.png"))
    print({name: f"{os.path.getsize(name) / 1e6:.1f} MB" for name in ("imageio.png", "ours.png")})


def huge():
    photograph(8000, 8000).jpegsave("in.jpg", Q=90)
    model = trivial()
    for format in ("png", "tif", "jpg"):
        elapsed, memory, status, messages = command("in.jpg", "-m", model, "-o", f"out.{format}")
        assert status == 0, messages
        header = pyvips.Image.new_from_file(f"out.{format}")
        print(f"{format}: {header.width}x{header.height}, {elapsed:.1f} s, {memory:.2f} GB")
        os.remove(f"out.{format}")


def icons(side):
    """500 icons against the model's time for one picture of their area, without and with transparency."""
    import torch

    from himamba_cli.engine import Engine

    engine = Engine()
    y, x = np.mgrid[:side, :side] - (side - 1) / 2
    disc = np.uint8(255 * np.clip(side / 2 - np.hypot(x, y), 0, 1))
    colour = photograph(25 * side, 20 * side).numpy()
    for sheet in (colour, np.dstack([colour, np.tile(disc, (20, 25))])):
        folder = Path(f"icons{sheet.shape[2]}")
        folder.mkdir()
        for number in range(500):
            top, left = number // 25 * side, number % 25 * side
            icon = sheet[top : top + side, left : left + side]
            pyvips.Image.new_from_array(icon, interpretation="srgb").pngsave(folder / f"{number}.png")
        whole = torch.from_numpy(sheet).permute(2, 0, 1)[None] / 255
        engine.upscale(whole[..., :64, :64], (256, 256))
        model = seconds(lambda whole=whole: engine.upscale(whole, (80 * side, 100 * side)))
        start_up, batch = command(folder / "0.png", "-o", "one")[0], command(folder, "-o", f"{folder}-out")[0]
        os.remove("one/0_x4.png")
        print(
            f"{sheet.shape[2]} channels: model {model:.2f} s, start-up {start_up:.2f} s, 500 icons {batch:.2f} s",
            end=", ",
        )
        print(
            f"{(batch - start_up) / model:.2f} times the model; again {command(folder, '-o', f'{folder}-out')[0]:.2f} s"
        )


def damaged():
    """Under a cap of 2 GB of address space."""
    from picture_files import png_bytes, smooth

    image = photograph(4000, 3000)
    files = {f"cut{suffix}": image.write_to_buffer(suffix)[:-100_000] for suffix in (".jpg", ".png")}
    files |= {"empty.png": b"", "claims.png": png_bytes(smooth(), size=(200_000, 200_000))}
    for name, content in files.items():
        Path(name).write_bytes(content)
        elapsed, _, status, messages = command(name, cap=2 * 10**9)
        print(f"{elapsed:.2f} s, status {status}: {messages}")
    assert sorted(os.listdir()) == sorted(files)


if __name__ == "__main__":
    measures = {measure.__name__: measure for measure in (png, huge, icons, damaged)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--side", type=int, default=32, help="of an icon")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        measures[arguments.measure](*[arguments.side] * (arguments.measure == "icons"))

"""What the engine adds to a network: its tiles, its memory, and its batches of icons.

python tests/benchmarks/engine.py tiles FOLDER   # tiles of 128 against the whole, on a test set and a sky
python tests/benchmarks/engine.py stream MODEL WIDTH HEIGHT SCALE   # MODEL may be "trivial"
python tests/benchmarks/engine.py icons MODEL SMALLEST LARGEST CHANNELS
"""

import random
import resource
import sys
import time
from pathlib import Path

import torch

from himamba_cli.engine import Engine
from himamba_cli.evaluation.bicubic import crop_to_multiple, reduce
from himamba_cli.evaluation.metrics import psnr
from himamba_cli.pictures.finding import find_pictures
from himamba_cli.pictures.reading import read_rgb

sys.path.append(str(Path(__file__).parents[1]))
from stand_ins import trivial_network


def tiles(folder):
    engines = Engine("S", tile=0), Engine("S", tile=128)
    for scale in (4, 3, 2):
        scores = []
        for path in find_pictures(Path(folder)):
            truth = crop_to_multiple(torch.from_numpy(read_rgb(path)).permute(2, 0, 1)[None] / 255, scale)
            whole, cut = (engine.upscale(reduce(truth, scale), truth.shape[2:]).cpu() for engine in engines)
            scores.append(torch.cat([psnr(whole, truth, scale), psnr(cut, truth, scale), psnr(cut, whole, luma=False)]))
        whole, cut, agreement = torch.stack(scores).T
        overall = -10 * (10 ** (-agreement / 10)).mean().log10()
        print(f"x{scale}: {whole.mean():.3f} dB whole, {cut.mean():.3f} dB in tiles; they agree to {overall:.1f} dB")
        print("  the pictures that agree least:", *(f"{dB:.1f}" for dB in agreement.sort().values[:4]), flush=True)
    height = torch.linspace(0, 1, 200)[:, None] + torch.linspace(0, 0.2, 280)
    sky = torch.stack([torch.round(top + rise * height) / 255 for top, rise in ((80, 60), (140, 40), (220, 15))])[None]
    for model in ("S", "S-photo"):
        whole, cut = (Engine(model, tile=tile).upscale(sky, (800, 1120)) for tile in (0, 128))
        print(f"sky, {model}: tiles differ from the whole by {255 * (whole - cut).abs().max():.2f} levels at most")


def stream(model, width, height, scale):
    engine = Engine(trivial_network() if model == "trivial" else model)
    width, height, scale = int(width), int(height), int(scale)
    engine.upscale(torch.rand(1, 3, 64, 64), (64 * scale, 64 * scale))
    shape, size = (3, height, width), (height * scale, width * scale)
    start = time.perf_counter()
    rows = sum(strip.shape[1] for strip in engine.strips(lambda a, b: torch.rand(3, b - a, width), shape, size))
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{size[1]}x{rows}: {seconds:.1f} s, {seconds / width / height * 1e6:.2f} us an input pixel, {peak:.2f} GiB")


def icon(side, channels):
    """Noise, in a disc that no other icon shares if there is alpha."""
    line = torch.linspace(-1, 1, side)
    disc = ((0.8 + 0.2 * torch.rand(1) - torch.hypot(line, line[:, None])) * side / 2).clamp(0, 1)
    return torch.cat([torch.rand(3, side, side), disc[None]])[:channels]


def icons(model, smallest, largest, channels):
    engine, choose, times = Engine(model), random.Random(0).randint, []
    engine.upscale(icon(64, 4)[None], (256, 256))
    sides = [choose(int(smallest), int(largest)) for _ in range(500)]
    for case in (sides, [round(sum(side**2 for side in sides) ** 0.5)]):
        images = [icon(side, int(channels)) for side in case]
        start = time.perf_counter()
        engine.each(images, [(4 * side, 4 * side) for side in case])[-1].cpu()
        times.append(time.perf_counter() - start)
    print(f"500 icons: {times[0]:.2f} s; one picture of their area: {times[1]:.2f} s; {times[0] / times[1]:.2f} times")


if __name__ == "__main__":
    {"tiles": tiles, "stream": stream, "icons": icons}[sys.argv[1]](*sys.argv[2:])

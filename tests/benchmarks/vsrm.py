"""Measurements of the temporal models that `himamba bench` does not make.

python tests/benchmarks/vsrm.py overfit [STEPS]           the paper's size on one tiny clip
python tests/benchmarks/vsrm.py memory MODEL              peak memory after 100 and after 1,000 frames
python tests/benchmarks/vsrm.py time MODEL...             milliseconds a frame, side by side
python tests/benchmarks/vsrm.py footage VIDEOS SCALE CRF MODEL...   real clips through H.264; CRF 0 leaves them clean
"""

import resource
import sys
import time
from collections import deque
from itertools import islice
from pathlib import Path

import torch

from himamba_cli.engine import Engine
from himamba_cli.evaluation.bicubic import reduce
from himamba_cli.evaluation.datasets import read_picture
from himamba_cli.evaluation.metrics import flicker, psnr
from himamba_cli.files import bundled
from himamba_cli.kernels import load_backend
from himamba_cli.models.vsrm import VSRM
from himamba_cli.training.clips_making import through_h264
from himamba_cli.video.reading import read_rgb_frames

FRAMES, HEIGHT, WIDTH = 12, 256, 320  # of the truth, in `footage`


def swaying(frames, height, width):
    picture = read_picture(bundled("samples") / "coffee.png") / 255
    for number in range(frames):
        place = abs(number % 80 - 40)
        yield picture[:, place : place + height, 100 + 3 * place :][..., :width].clone()


def overfit(steps=30):
    torch.manual_seed(0)
    picture = read_picture(bundled("samples") / "astronaut.png") / 255
    network, truth = VSRM(), torch.stack([picture[:, 86 + i :, 186 + 3 * i :][:, :32, :32] for i in range(3)])
    low, ops = reduce(truth, 4)[None], load_backend("cpu", torch.device("cpu"), precise=True)
    optimiser = torch.optim.Adam(network.parameters(), betas=(0.9, 0.95), fused=True)
    for step in range(int(steps)):
        optimiser.param_groups[0]["lr"] = 5e-4 * min((step + 1) / 3, 2 - 2 * step / int(steps), 1)
        result = network(low, 4, ops)[0]
        optimiser.zero_grad()
        (result - truth).square().mean().backward()
        optimiser.step()
        print(f"step {step}: {psnr(result.detach(), truth).mean():.2f} dB", flush=True)
    with torch.no_grad():
        results = [network(low, 4, load_backend(name, torch.device("cpu"))) for name in ("reference", "cpu")]
    print(f"the backends agree to {-10 * (results[0] - results[1]).square().mean().log10():.1f} dB")


def memory(model):
    for number, _ in enumerate(Engine(model).frames(swaying(1000, 36, 64), (144, 256)), 1):
        if number in (100, 1000):
            print(f"{number} frames: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB at most")


def timing(*models):
    """The models take turns, and the best of three counts."""
    engines, frames = [Engine(model) for model in models], list(swaying(40, 108, 192))

    def milliseconds(engine):
        began = time.perf_counter()
        deque(engine.frames(frames, (432, 768)), 0)
        return round((time.perf_counter() - began) / len(frames) * 1000)

    rounds = [[milliseconds(engine) for engine in engines] for _ in range(3)]
    for engine, times in zip(engines, zip(*rounds, strict=True), strict=True):
        print(f"{engine.name}, 192x108 x4: {min(times)} ms a frame, of {times}")


def scenes(folder):
    """The last two clips, which training holds out, halved: each as it is and panned, one frozen, and a cut."""
    found = {}
    for path in sorted(Path(folder).glob("*.mp4"))[-2:]:
        frames = islice(read_rgb_frames(path), 60, 60 + FRAMES)
        clip = torch.stack([reduce(torch.from_numpy(frame).permute(2, 0, 1) / 255, 2) for frame in frames])
        top, left = (clip.shape[2] - HEIGHT) // 2 - 6, (clip.shape[3] - WIDTH) // 2
        found[path.stem] = clip[..., top : top + HEIGHT, left : left + WIDTH]
        panned = [frame[:, top + i :, left + 3 * i :][:, :HEIGHT, :WIDTH] for i, frame in enumerate(clip)]
        found[f"{path.stem}, panned"] = torch.stack(panned)
    first, _, second, _ = found.values()
    half = FRAMES // 2
    return found | {"still": first[[0] * FRAMES], "cut": torch.cat([first[:half], second[half:]])}


def footage(folder, scale, crf, *models):
    engines, scale = [Engine(model) for model in models], int(scale)
    print("PSNR in dB and flicker in levels:", *(engine.name for engine in engines))
    for name, truth in scenes(folder).items():
        low = through_h264(reduce(truth, scale), int(crf)) if int(crf) else reduce(truth, scale)
        results = [torch.stack(list(engine.frames(low, (HEIGHT, WIDTH)))) for engine in engines]
        scores = (f"{psnr(x, truth, scale).mean():8.2f} {flicker(x, truth, scale).mean():5.2f}" for x in results)
        print(f"{name:28}", *scores, flush=True)


if __name__ == "__main__":
    {"overfit": overfit, "memory": memory, "time": timing, "footage": footage}[sys.argv[1]](*sys.argv[2:])

"""Checks the triton backend on a GPU, and times it beside the prototype in ../shared and stock mamba-ssm.

    python tests/benchmarks/gpu.py [--device cuda:1] [--profile]

Without a GPU it runs one group of S on a few pixels in Triton's interpreter, which tests the script and times nothing
of interest. A rival that is not installed, or that fails, is named and left out.
"""

import argparse
import importlib
import os
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F

from himamba_cli.engine.precision import exact_convolutions
from himamba_cli.files import bundled
from himamba_cli.kernels import load_backend
from himamba_cli.kernels.reference import REFERENCE
from himamba_cli.models.catalogue import load_model
from himamba_cli.pictures.reading import read_rgb

PROTOTYPE = Path(__file__).parents[3] / "shared" / "prototype"
ON_GPU = torch.cuda.is_available()
PICTURES = [(180, 320, 4), (360, 640, 2), (1080, 1920, 2)] if ON_GPU else [(2, 3, 2)]  # height, width, scale
AWKWARD = [(1, 1), (3, 5), (30, 97), (360, 640)] if ON_GPU else [(2, 3)]
CROPS = (32, 64) if ON_GPU else (1, 2)  # in a training step: how many, and their side
LOSS_SCALE = 2.0**16 if ON_GPU else 2.0**6
LEAST_DECIBELS, MOST_GRADIENT_ERROR = 50, 0.05


def photograph(height, width, device, count=1):
    whole = torch.from_numpy(read_rgb(bundled("samples") / "coffee.png")).permute(2, 0, 1)[None].to(device) / 255
    picture = F.interpolate(whole, (height, width * count), mode="bilinear", antialias=True)
    return torch.cat(picture.chunk(count, 3)).contiguous()


def milliseconds(call):
    times = []
    for _ in range(8 if ON_GPU else 1):
        start = time.perf_counter()
        call()
        if ON_GPU:
            torch.cuda.synchronize()
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times[-5:])


def graphed(call):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            call()
    with torch.cuda.graph(graph, stream=stream):
        call()
    return graph.replay


def ours(model, precise=False):
    """Like each rival: a function of (image, scale), and the tensors that it trains."""
    from himamba_cli.kernels.gpu import TritonBackend

    return partial(model, ops=TritonBackend(precise)), list(model.parameters())


def prototype(model):
    sys.path.append(str(PROTOTYPE))
    padded = importlib.import_module("padded")
    stacked = {name: x.requires_grad_() for name, x in padded.stack(model.state_dict()).items()}
    directions = padded.direction_tensors(model.stem.weight.device)
    side = torch.cuda.Stream() if ON_GPU else None
    with torch.no_grad():
        folded = padded.fold(stacked, torch.float16)
    crossing = []  # what crosses streams must outlive the backward pass

    def run(image, scale):
        crossing.clear()
        weights = padded.fold(stacked, torch.float16) if torch.is_grad_enabled() else folded
        return padded.head(stacked, padded.trunk(stacked, weights, image, directions, side, crossing), scale)

    return run, list(stacked.values())


def stock(model, compiled=False):
    ops = load_backend("mamba-ssm", model.stem.weight.device)

    def run(image, scale):
        with torch.autocast("cuda", torch.float16, cache_enabled=False):
            return model(image, scale, ops)

    return torch.compile(run, dynamic=False) if compiled else run, list(model.parameters())


def gradients(run, parameters, low, high):
    loss = (run(low, 2) - high).square().add(1e-4).sqrt().mean()
    return torch.autograd.grad(loss * LOSS_SCALE, parameters, allow_unused=True)


def crops(count, side, device):
    high = photograph(2 * side, 2 * side, device, count)
    return F.avg_pool2d(high, 2), high


@torch.no_grad()
@exact_convolutions()
def check_pictures(model, device):
    right = True
    for height, width in AWKWARD:
        image = photograph(height, width, device)
        truth = model(image, 2, REFERENCE)
        for precise in (False, True) if ON_GPU else (False,):
            decibels = float(-10 * (ours(model, precise)[0](image, 2) - truth).square().mean().log10())
            print(f"{width}x{height}{', precise' * precise}: {decibels:.1f} dB from the reference", flush=True)
            right &= decibels > LEAST_DECIBELS
    return right


def check_gradients(model, device):
    run, parameters = ours(model)
    found, wanted = (
        torch.cat([x.flatten() for x in gradients(way, parameters, *crops(1, CROPS[1], device)) if x is not None])
        for way in (run, model)
    )
    error = float((found - wanted).norm() / wanted.norm())
    print(f"gradients: relative error {error:.1e}", flush=True)
    return error < MOST_GRADIENT_ERROR


def timings(rivals, jobs, profile):
    """A line for each rival; each job gives eager milliseconds, then those of a CUDA graph."""
    print(f"\n{'':16}" + "".join(f"{name:>22}" for name in jobs))
    for rival, make in rivals.items():
        try:
            contender, cells = make(), []
            for job in jobs.values():
                call = partial(job, *contender)
                eager = milliseconds(call)
                cells.append(f"{eager:.1f} / {milliseconds(graphed(call)):.1f}" if ON_GPU else f"{eager:.0f}")
                if profile and rival == "triton":
                    with torch.profiler.profile() as trace:
                        milliseconds(call)
                    print(trace.key_averages().table("self_device_time_total", 25))
            print(f"{rival:16}" + "".join(f"{cell:>22}" for cell in cells), flush=True)
        except Exception as error:
            if rival == "triton":
                raise
            print(f"{rival:16}left out: {str(error).strip().partition(chr(10))[0]}", flush=True)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--device", default="cuda:0" if ON_GPU else "cpu", type=torch.device)
    parser.add_argument("--profile", action="store_true", help="list the time of each of our kernels")
    options = parser.parse_args()
    device = options.device
    if ON_GPU:
        torch.cuda.set_device(device)
    else:
        os.environ["TRITON_INTERPRET"] = "1"
    print(f"{torch.cuda.get_device_name() if ON_GPU else 'no GPU: the interpreter'}, torch {torch.__version__}")
    model = load_model("S").to(device).requires_grad_()
    if not ON_GPU:
        del model.groups[1:]

    right = check_pictures(model, device)
    torch.backends.cudnn.benchmark = True  # as the prototype was timed
    rivals = {"triton": partial(ours, model), "prototype": partial(prototype, model), "stock": partial(stock, model)}

    def upscale(image, scale, run, _):
        with torch.no_grad():
            run(image, scale)

    jobs = {f"{w}x{h} x{scale}": partial(upscale, photograph(h, w, device), scale) for h, w, scale in PICTURES}
    print("\nS in milliseconds, eager / CUDA graph; the median of 5 warm runs")
    timings(rivals | {"stock, compiled": partial(stock, model, True)}, jobs, options.profile)

    right &= check_gradients(model, device)  # last, since a process that has trained no longer keeps folded weights
    low, high = crops(*CROPS, device)
    timings(rivals, {"forward and backward": partial(gradients, low=low, high=high)}, options.profile)
    raise SystemExit(0 if right else "the triton backend disagrees with the reference")


if __name__ == "__main__":
    main()

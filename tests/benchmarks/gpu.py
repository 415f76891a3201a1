"""Checks the triton backend on a GPU, and times it beside stock mamba-ssm, the prototype in ../shared and Real-ESRGAN.

    python tests/benchmarks/gpu.py [--device cuda:1] [--only CONTENDER]... [--profile]

A rival that is not installed, or that fails, is named and left out. Compiling the stock model takes some minutes.
"""

import argparse
import importlib
import statistics
import sys
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from rivals import RRDB, Compact

from himamba_cli.engine.precision import exact_convolutions
from himamba_cli.files import bundled
from himamba_cli.kernels import load_backend
from himamba_cli.kernels.reference import REFERENCE
from himamba_cli.models.catalogue import load_model
from himamba_cli.pictures.reading import read_rgb

PROTOTYPE = Path(__file__).parents[3] / "shared" / "prototype"
PICTURES = [(180, 320, 4), (360, 640, 2), (1080, 1920, 2)]  # height, width, scale
AWKWARD = [(1, 1), (3, 5), (30, 97), (360, 640)]
LOSS_SCALE = 2.0**16
LEAST_DECIBELS, MOST_GRADIENT_ERROR = 50, 0.05


def photograph(height, width, device, count=1):
    whole = torch.from_numpy(read_rgb(bundled("samples") / "coffee.png")).permute(2, 0, 1)[None].to(device) / 255
    picture = F.interpolate(whole, (height, width * count), mode="bilinear", antialias=True)
    return torch.cat(picture.chunk(count, 3)).contiguous()


def milliseconds(call):
    times = []
    for _ in range(8):
        start = time.perf_counter()
        call()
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
    """Like each rival, a function of (image, scale)."""
    return partial(model, ops=load_backend("triton", model.stem.weight.device, precise))


def prototype(model):
    sys.path.append(str(PROTOTYPE))
    padded = importlib.import_module("padded")
    stacked, directions = padded.stack(model.state_dict()), padded.direction_tensors(model.stem.weight.device)
    folded, side, crossing = padded.fold(stacked, torch.float16), torch.cuda.Stream(), []

    def run(image, scale):
        crossing.clear()
        return padded.head(stacked, padded.trunk(stacked, folded, image, directions, side, crossing), scale)

    return run


def stock(model, compiled=False):
    ops = load_backend("mamba-ssm", model.stem.weight.device)

    def run(image, scale):
        with torch.autocast("cuda", torch.float16, cache_enabled=False):
            return model(image, scale, ops)

    return torch.compile(run, dynamic=False) if compiled else run


def real_esrgan(architecture, device):
    """Always x4, with random weights."""
    network = architecture().to(device, torch.float16, memory_format=torch.channels_last)
    return lambda image, _: network(image.to(torch.float16, memory_format=torch.channels_last))


@exact_convolutions()
def check_pictures(name, model, device):
    right = True
    for height, width in AWKWARD:
        image = photograph(height, width, device)
        truth = model(image, 2, REFERENCE)
        half, precise = (-10 * (ours(model, way)(image, 2) - truth).square().mean().log10() for way in (False, True))
        print(f"{name}, {width}x{height}: {half:.1f} dB from the reference, and {precise:.1f} if precise", flush=True)
        right &= bool(min(half, precise) > LEAST_DECIBELS)
    return right


@torch.enable_grad()
def check_gradients(model, device):
    high, parameters = photograph(128, 128, device, 2), list(model.requires_grad_().parameters())

    def gradient(run):
        loss = (run(F.avg_pool2d(high, 2), 2) - high).square().add(1e-4).sqrt().mean()
        return torch.cat(
            [x.flatten() for x in torch.autograd.grad(loss * LOSS_SCALE, parameters, materialize_grads=True)]
        )

    wanted = gradient(model)
    error = float((gradient(ours(model)) - wanted).norm() / wanted.norm())
    print(f"gradients: relative error {error:.1e}", flush=True)
    return error < MOST_GRADIENT_ERROR


def prepared(contenders, device):
    """For each contender and picture, the call and its CUDA graph."""
    calls = {}
    for name, make in contenders.items():
        try:
            run = make()
            eager = [partial(run, photograph(height, width, device), scale) for height, width, scale in PICTURES]
            calls[name] = [(call, graphed(call)) for call in eager]
        except Exception as error:
            if name.startswith("himamba"):
                raise
            print(f"{name} is left out: {str(error).strip().partition(chr(10))[0]}", flush=True)
    return calls


def print_times(calls):
    print("\nMilliseconds, eager / CUDA graph; the median of 5 warm runs")
    print(f"{'':18}" + "".join(f"{f'{width}x{height} x{scale}':>20}" for height, width, scale in PICTURES))
    for name, row in calls.items():
        cells = (f"{milliseconds(call):.2f} / {milliseconds(replay):.2f}" for call, replay in row)
        print(f"{name:18}" + "".join(f"{cell:>20}" for cell in cells), flush=True)


def print_profile(title, call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        call()
        torch.cuda.synchronize()
    kernels = defaultdict(list)
    for event in trace.events():
        if event.device_type == torch.profiler.DeviceType.CUDA:
            kernels[event.name[:70]].append(event.device_time / 1000)
    print(f"\n{title}: milliseconds and launches of each kernel; those of two streams overlap")
    for name, times in sorted(kernels.items(), key=lambda item: -sum(item[1]))[:20]:
        print(f"{sum(times):8.2f} {len(times):5}  {name}")


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--device", default="cuda:0", type=torch.device)
    parser.add_argument("--only", action="append", metavar="CONTENDER")
    parser.add_argument("--profile", action="store_true", help="list the time of each of our kernels")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("this needs an NVIDIA GPU")
    torch.cuda.set_device(device := options.device)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    small, nano = (load_model(name).to(device) for name in ("S", "N"))
    right = check_pictures("S", small, device) & check_pictures("N", nano, device)

    torch.backends.cudnn.benchmark = True
    contenders = {
        "himamba S": partial(ours, small),
        "himamba N": partial(ours, nano),
        "prototype": partial(prototype, small),
        "stock": partial(stock, small),
        "stock, compiled": partial(stock, small, compiled=True),
        "Compact": partial(real_esrgan, Compact, device),
        "RRDB": partial(real_esrgan, RRDB, device),
    }
    calls = prepared({name: contenders[name] for name in options.only or contenders}, device)
    print_times(calls)
    if options.profile:
        for name in ("himamba S", "himamba N"):
            for (height, width, _), (_, replay) in zip(PICTURES, calls.get(name, []), strict=False):
                print_profile(f"{name}, {width}x{height}", replay)
    right &= check_gradients(small, device)  # last, since a process that has trained no longer keeps folded weights
    raise SystemExit(0 if right else "the triton backend disagrees with the reference")


if __name__ == "__main__":
    main()

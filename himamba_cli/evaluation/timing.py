"""Times one job and weighs its memory. `speed.py` runs this as a program, so that each job has a process to itself."""

import json
import re
import sys
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from torch import Tensor

from himamba_cli.engine import Engine
from himamba_cli.evaluation.bicubic import resize
from himamba_cli.evaluation.datasets import read_picture
from himamba_cli.files import bundled
from himamba_cli.models.catalogue import load_model

STOCK = ("stock, eager", "stock, compiled")  # the plain model on mamba-ssm's scan, in half precision
FRAMES = 24  # of the clip on which a temporal model is timed
LEAST_RUNS, MOST_RUNS, SECONDS = 3, 20, 3


@dataclass(frozen=True)
class Job:
    model: str
    backend: str
    device: str
    width: int  # of the input
    height: int
    scale: int
    tile: int | None = None
    ensemble: bool = False


def panning_shot(frames: int, height: int, width: int) -> Tensor:
    """A photograph that moves, since the engine computes a repeated frame once and treats noise as a cut."""
    scene = resize(read_picture(bundled("samples") / "coffee.png") / 255, (height, width + frames)).clamp(0, 1)
    return torch.stack([scene[..., left : left + width] for left in range(frames)])


def time_runs(call: Callable[[], object], device: torch.device) -> list[float]:
    """Milliseconds of each warm run. A GPU compiles on its first calls, and records its graph on a later one."""

    def run() -> float:
        start = time.perf_counter()
        call()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return 1000 * (time.perf_counter() - start)

    for _ in range(1 if device.type == "cpu" else 5):
        run()
    times: list[float] = []
    while len(times) < LEAST_RUNS or (len(times) < MOST_RUNS and sum(times) < 1000 * SECONDS):
        times.append(run())
    return times


def peak_bytes(device: torch.device) -> int:
    """On a GPU, what torch has held of its memory. On a CPU, the whole process: Python, libraries and all."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    if sys.platform == "linux":  # where getrusage would report the peak of the process that started this one
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def stock_call(engine: Engine, images: Tensor, scale: int, compiled: bool) -> Callable[[], object]:
    network = torch.compile(engine.network, mode="reduce-overhead") if compiled else engine.network

    def call() -> Tensor:
        with torch.no_grad(), torch.autocast(engine.device.type, torch.float16):
            return network(images[None] if engine.network.temporal else images, scale, engine.ops)

    return call


def run_job(job: Job) -> tuple[list[float], int]:
    """Milliseconds for a picture or a frame in each run, with the input on the device; and the peak of memory."""
    network = load_model(job.model, allow_untrained=True)
    backend = "mamba-ssm" if job.backend in STOCK else job.backend
    engine = Engine(network, device=job.device, backend=backend, tile=job.tile, ensemble=job.ensemble)
    images = panning_shot(FRAMES if network.temporal else 1, job.height, job.width).to(engine.device)
    size = (job.height * job.scale, job.width * job.scale)

    def call() -> object:
        return deque(engine.frames(images, size), 0) if network.temporal else engine.upscale(images, size)

    timed = stock_call(engine, images, job.scale, job.backend == STOCK[1]) if job.backend in STOCK else call
    return [ms / len(images) for ms in time_runs(timed, engine.device)], peak_bytes(engine.device)


if __name__ == "__main__":
    print(json.dumps(run_job(Job(**json.loads(sys.argv[1])))))

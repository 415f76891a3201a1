"""Which jobs to time, and what their times come to."""

import json
import math
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from statistics import median

import torch

from himamba_cli.errors import HimambaError
from himamba_cli.evaluation import timing
from himamba_cli.evaluation.timing import STOCK, Job
from himamba_cli.kernels import obstacle, usable_backends

OUTPUTS = ((320, 180), (640, 360), (1280, 720))  # the last is the papers'
LONGEST_RUN_MS = 4000  # a CPU goes on to the next output, of four times the pixels, if a run should take less
HEAVIEST_START = 1e11  # multiply-adds of a CPU's first run; a heavier one is shrunk to this


@dataclass(frozen=True)
class Speed:
    job: Job
    times: list[float]
    peak_mb: float

    @property
    def ms(self) -> float:
        return median(self.times)

    @property
    def megapixels_per_second(self) -> float:
        """Of output."""
        return self.job.width * self.job.height * self.job.scale**2 / self.ms / 1000


def backends_to_compare(device: torch.device) -> list[str]:
    return [*usable_backends(device), *(() if obstacle("mamba-ssm", device) else STOCK)]


def measure_speeds(job: Job, sizes: Sequence[tuple[int, int]], frames: int, per_pixel: float) -> Iterator[Speed]:
    """The job at each input size; or with none, at the papers' on a GPU and at those that are quick on a CPU."""
    inputs = [(width // job.scale, height // job.scale) for width, height in OUTPUTS]
    excess = math.sqrt(math.prod(inputs[0]) * frames * per_pixel / HEAVIEST_START)
    if job.device != "cpu":
        inputs = inputs[-1:]
    elif excess > 1:
        inputs = [(math.ceil(inputs[0][0] / excess), math.ceil(inputs[0][1] / excess))]
    for width, height in sizes or inputs:
        speed = measure_speed(replace(job, width=width, height=height))
        yield speed
        if not sizes and 4 * speed.ms * frames > LONGEST_RUN_MS:
            return


def measure_speed(job: Job) -> Speed:
    """In a fresh process, so that no row inherits the memory, caches or threads of another."""
    torch.cuda.empty_cache()
    command = [sys.executable, "-P", "-m", timing.__name__, json.dumps(asdict(job))]
    child = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if child.returncode:
        lines = child.stderr.strip().splitlines()
        cause = lines[-1] if child.returncode > 0 and lines else "it was stopped, perhaps for want of memory"
        raise HimambaError(f"{job.model} on {job.backend} at {job.width}x{job.height}: cannot be timed ({cause})")
    times, peak_bytes = json.loads(child.stdout.splitlines()[-1])
    return Speed(job, times, peak_bytes / 1e6)

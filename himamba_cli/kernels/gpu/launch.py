"""Whether kernels can be launched on a device, and in what shapes."""

# mypy: allow-untyped-defs
import os
import shutil
import sys
import sysconfig
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor


class Machine(NamedTuple):
    multiprocessors: int
    generation: int  # 7 for Turing, 8 for Ampere and Ada, 9 for Hopper


@cache
def machine(device: torch.device) -> Machine:
    if device.type != "cuda":  # Triton's interpreter
        return Machine(1, 9)
    properties = torch.cuda.get_device_properties(device)
    return Machine(properties.multi_processor_count, properties.major)


def on_tensor_cores(x: Tensor) -> bool:
    """On Turing, Triton multiplies matrices on the ordinary cores."""
    return x.dtype == torch.float16 and machine(x.device).generation >= 8


def is_narrow(x: Tensor, channels: int) -> bool:
    """Whether a layer of this width suits the kernels that hold all its weights at once."""
    return on_tensor_cores(x) and channels <= 64


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def padded(width: int) -> int:
    """The width at which rows are stored: whole 32-byte sectors, and sizes that tensor cores take."""
    return ceil_div(width, 16) * 16


def span(width: int) -> int:
    """The smallest side of a Triton tile that holds `width`."""
    return max(16, 1 << (width - 1).bit_length())


class Tiling(NamedTuple):
    """For a kernel that takes `rows` pixels at a time through a layer's inner channels, `block` at a time."""

    rows: int
    block: int
    warps: int
    stages: int  # of loads on their way
    resident: int  # programs on a multiprocessor


def tiling(x: Tensor, inner: int, narrow: Tiling | None = None) -> Tiling:
    """About the largest tiles of features `x` that stay in registers. `narrow` is sized for S on Hopper."""
    across = span(x.shape[-1])
    if not on_tensor_cores(x):
        return Tiling(16, min(32 if across <= 64 else 16, span(inner)), 4, 1, 4)
    if not narrow or across > 64 or inner > 128:
        return Tiling(32, min(64 if across <= 128 else 32, span(inner)), 8 if across > 64 else 4, 1, 2)
    rows, block, warps, stages, resident = (
        narrow if machine(x.device).generation == 9 else narrow._replace(rows=32, stages=2)
    )
    smaller = block // min(block, span(inner))
    return Tiling(rows, block // smaller, max(warps // smaller, 4), stages, min(resident * smaller, 5))


def over_tiles(kernel, tiles: Tiling, x: Tensor, *arguments, split: int = 1, **constants) -> None:
    """Launches `kernel(x, *arguments, pixels)`, whose programs take ROWS pixels at a time until none are left.

    They take their blocks in turn, unless these are `split` among that many programs.
    """
    pixels = x.numel() // x.shape[-1]
    shares = min(ceil_div(pixels, tiles.rows), max(tiles.resident * machine(x.device).multiprocessors // split, 1))
    sizes = {"ROWS": tiles.rows, "BLOCK": tiles.block, "STAGES": tiles.stages, "num_warps": tiles.warps}
    launch(kernel, (shares, split), x, *arguments, pixels, **sizes, **constants)


def launch(kernel, grid: tuple[int, ...], *arguments, num_stages: int = 1, **constants) -> None:
    kernel[grid](*arguments, **constants, num_stages=num_stages, enable_fp_fusion=True)


def over_pixels(kernel, x: Tensor, *arguments, **constants) -> None:
    """Launches `kernel(x, *arguments, pixels)` with a program for every ROWS pixels of x."""
    pixels = x.numel() // x.shape[-1]
    launch(kernel, (ceil_div(pixels, constants["ROWS"]),), x, *arguments, pixels, **constants)


@triton.jit
def _probe(Out):
    tl.store(Out, 1.0)


@cache
def launch_obstacle(device: torch.device) -> str | None:
    """Why Triton cannot launch kernels here, or None. It builds its link to the driver from C on first use."""
    if sys.platform == "linux":  # Triton for Windows brings its own compiler
        missing = {}
        if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
            missing["a C compiler"] = "gcc"
        if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
            missing["Python's headers"] = "python3-dev"
        if missing:
            return f"needs {' and '.join(missing)}; install {' and '.join(missing.values())}, or use --backend auto"
    try:
        with torch.cuda.device(device):
            launch(_probe, (1,), torch.empty(1, device=device))
    except Exception as error:  # a missing libcuda, an old driver or an unknown GPU each raise their own kind
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        return f"cannot launch kernels ({cause}); use --backend auto"
    return None

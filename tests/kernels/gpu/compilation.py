"""Compiles the kernels for GPUs that are not here, by running models with each launch stopped just short.

    python tests/kernels/gpu/compilation.py [--gpus 75 86 90] [--layers S L ...] [--precise]

prints the registers, spills and shared memory of every kernel, and fails if one would not fit.
"""

import argparse
import re
import subprocess
import tempfile
from contextlib import ExitStack
from typing import NamedTuple
from unittest import mock

import torch

from himamba_cli.kernels.layers import Direction
from himamba_cli.models.himamba import HiMamba, HiMambaConfig

SHARED_LIMITS = {
    gpu: 1024 * size for gpu, size in {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}.items()
}
LAYERS = {
    "S": {},
    "S-local": {"region_ssm": False},
    "T": {"channels": 48, "region_channels": 15},
    "L": {"channels": 180, "ffn_ratio": 2.0, "channel_attention": True},
    "N": {"channels": 32, "ffn_ratio": 2.0, "expansion": 1.0, "states": 4},
    "nano16": {"channels": 16, "expansion": 1.0, "states": 2, "region": 8},
    "nano32": {"channels": 32, "expansion": 1.5, "states": 4, "fusion": "upsample"},
    "wide16": {"channels": 120, "states": 16, "region_ssm": False},
    "scan": None,
}


class Compiled(NamedTuple):
    name: str
    registers: int
    spilled: int  # bytes a thread
    shared: int
    conversions: int  # of layout, inside loops; each is a trip through shared memory
    tensor_cores: bool


def run(layers, grid, precise, training):
    from himamba_cli.kernels.gpu import TritonBackend

    ops = TritonBackend(precise)
    with torch.set_grad_enabled(training):
        if LAYERS[layers] is None:
            u, A, B = (torch.ones(shape, requires_grad=True) for shape in ((*grid, 240), (240, 16), (*grid, 16)))
            y = sum(ops.scan(u, u, A, B, B, Direction(way, way)) for way in (False, True))
        else:
            model = HiMamba(HiMambaConfig(depths=(4,), scales=(2,), **LAYERS[layers]))
            y = model(torch.ones(grid[0], 3, *grid[1:]), 2, ops)
        if training:
            y.sum().backward()


def describe(kernel):
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    conversions = len(re.findall(r"^ {6,}\S+ = ttg.convert_layout", kernel.asm["ttgir"], re.MULTILINE))
    return Compiled(kernel.name, registers, stack, kernel.metadata.shared, conversions, "mma" in kernel.asm["ptx"])


def compile_for(gpu, layers, grids, precise=False, training=True):
    """For each (batch, height, width) in turn, the kernels that it needed and no earlier one had."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    from himamba_cli.kernels.gpu import carry, features, launch, products, scan, sliding

    absent = mock.Mock(get_current_device=lambda: gpu, get_current_target=lambda: GPUTarget("cuda", gpu, 32))
    launch_kernel, kernels = JITFunction.run, {}

    def compile_only(self, *arguments, grid, warmup, **options):
        assert 0 < grid[0] < 2**31 and all(0 < side < 2**16 for side in grid[1:])
        kernel = launch_kernel(self, *arguments, grid=grid, warmup=True, **options)
        kernels.setdefault(kernel.hash, kernel)

    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(driver, "_active", absent))
        patches.enter_context(mock.patch.object(JITFunction, "run", compile_only))
        for module in (carry, features, launch, products, scan, sliding):
            patches.enter_context(mock.patch.object(module, "machine", lambda _: launch.Machine(2, gpu // 10)))
        needed = []
        for grid in grids:
            known = len(kernels)
            run(layers, grid, precise, training)
            needed.append([describe(kernel) for kernel in list(kernels.values())[known:]])
    return needed


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--gpus", type=int, nargs="+", default=[75, 86, 90], choices=SHARED_LIMITS)
    parser.add_argument("--layers", nargs="+", default=list(LAYERS), choices=LAYERS)
    parser.add_argument("--precise", action="store_true")
    options, too_large = parser.parse_args(), []
    for layers in options.layers:
        for gpu in options.gpus:
            print(f"{f'{layers}, sm_{gpu}':22} registers  spilled   shared  conversions  tensor cores", flush=True)
            for kernel in compile_for(gpu, layers, [(1, 25, 25)], options.precise)[0]:
                print("  {:20} {:9} {:8} {:8} {:12} {!s:>13}".format(*kernel), flush=True)
                if kernel.shared > SHARED_LIMITS[gpu]:
                    too_large.append(f"{kernel.name} ({layers}, sm_{gpu})")
    raise SystemExit(f"too much shared memory: {', '.join(too_large)}" if too_large else 0)

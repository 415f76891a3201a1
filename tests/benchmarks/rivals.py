"""Our models beside the reference scorer and Real-ESRGAN's two architectures, at x4 on the CPU, in one run.

    pip install -e '.[benchmarks]'
    python tests/benchmarks/rivals.py [-m MODEL]... [--rival score.py|compact|rrdb]... [--size 420x300]

Each contender has a process of its own, with its libraries' default settings, and start-up is left out. Real-ESRGAN's
networks have random weights, which cost what trained ones do, and run in float32 on torch and on ONNX Runtime.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import sysconfig
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

ROOT = Path(__file__).parents[2]
SHARED = ROOT / "../shared"
SCALE, MOST_RUNS, SECONDS = 4, 5, 6


def conv(inputs, outputs):
    return nn.Conv2d(inputs, outputs, 3, padding=1)


class Compact(nn.Module):
    """realesr-general-x4v3: 1.21 M parameters."""

    def __init__(self):
        super().__init__()
        layers = [layer for inputs in (3, *[64] * 32) for layer in (conv(inputs, 64), nn.PReLU(64))]
        self.layers = nn.Sequential(*layers, conv(64, 3 * SCALE**2), nn.PixelShuffle(SCALE))

    def forward(self, x):
        return self.layers(x) + F.interpolate(x, scale_factor=SCALE)


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.growing, self.last = nn.ModuleList(conv(64 + 32 * i, 32) for i in range(4)), conv(192, 64)

    def forward(self, x):
        seen = [x]
        for layer in self.growing:
            seen.append(F.leaky_relu_(layer(torch.cat(seen, 1) if len(seen) > 1 else x), 0.2))
        return x + 0.2 * self.last(torch.cat(seen, 1))


class RRDB(nn.Module):
    """RealESRGAN_x4plus: 16.70 M parameters."""

    def __init__(self):
        super().__init__()
        self.first, self.middle = conv(3, 64), conv(64, 64)
        self.blocks = nn.ModuleList(nn.Sequential(Dense(), Dense(), Dense()) for _ in range(23))
        self.head = nn.Sequential()
        for resize in (nn.Upsample(scale_factor=2), nn.Upsample(scale_factor=2), nn.Identity()):
            self.head.extend([resize, conv(64, 64), nn.LeakyReLU(0.2, inplace=True)])
        self.head.append(conv(64, 3))

    def forward(self, x):
        x = shallow = self.first(x)
        for block in self.blocks:
            x = x + 0.2 * block(x)
        return self.head(shallow + self.middle(x))


def planes(picture):
    return torch.tensor(picture).permute(2, 0, 1)[None] / 255  # channels-last, which is oneDNN's faster layout


def on_torch(architecture):
    network = architecture().eval().requires_grad_(False).to(memory_format=torch.channels_last)
    return lambda picture: network(planes(picture).contiguous(memory_format=torch.channels_last))


def on_onnx_runtime(architecture):
    import onnxruntime

    file, axes = io.BytesIO(), {"x": {2: "height", 3: "width"}}
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        example = torch.rand(1, 3, 8, 8)
        torch.onnx.export(architecture().eval(), example, file, input_names=["x"], dynamic_axes=axes, dynamo=False)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(file.getvalue(), settings, providers=["CPUExecutionProvider"])
    return lambda picture: session.run(None, {"x": planes(picture).contiguous().numpy()})[0]


def scorer(weights):
    sys.path.insert(0, str(SHARED / "reference"))
    import score

    model = score.load_model(weights)
    return lambda picture: score.upscale(model, picture, SCALE)


RIVALS = {
    "score.py": {"`score.py` with `S`": (scorer, ROOT / "weights/himamba-s.safetensors")},
    "compact": {"Compact on torch": (on_torch, Compact), "Compact on ONNX Runtime": (on_onnx_runtime, Compact)},
    "rrdb": {"RRDB on torch": (on_torch, RRDB), "RRDB on ONNX Runtime": (on_onnx_runtime, RRDB)},
}


def time_rival(prepare, subject, size):
    """A rival that takes longer than SECONDS runs once, so it is warmed up on a corner of the picture."""
    picture = np.array(Image.open(ROOT / "himamba_cli/samples/coffee.png").convert("RGB").resize(size))
    upscale, times = prepare(subject), []
    upscale(picture[:32, :32])
    while len(times) < MOST_RUNS and sum(times) < 1000 * SECONDS:
        start = time.perf_counter()
        upscale(picture)
        times.append(1000 * (time.perf_counter() - start))
    return median(times), len(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-m", "--model", action="append")
    parser.add_argument("--rival", action="append", choices=RIVALS)
    parser.add_argument("--size", default="420x300")
    arguments = parser.parse_args()
    for name in [name for name in os.environ if name.startswith(("MALLOC_", "OMP_WAIT_POLICY"))]:
        del os.environ[name]

    command = [Path(sysconfig.get_path("scripts"), "himamba"), "bench", "--only", "speed", "--device", "cpu", "--json"]
    command += ["-s", str(SCALE), "--size", arguments.size, *(f"--model={model}" for model in arguments.model or ["S"])]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    ours = report["speed"]
    print(f"{arguments.size} at x{SCALE}; {json.dumps(report['environment'])}\n")
    print("| Contender | ms | Runs |" + "".join(f" Speed of `{row['model']}` against it |" for row in ours))
    print("|---" * (3 + len(ours)) + "|")

    def show(name, ms, runs):
        print(f"| {name} | {ms:.0f} | {runs} |" + "".join(f" {ms / row['ms']:.2f}x |" for row in ours), flush=True)

    for row in ours:
        show(f"himamba `{row['model']}`", row["ms"], row["runs"])
    for rival in arguments.rival or RIVALS:
        if rival == "score.py" and not SHARED.is_dir():
            print("score.py is left out: it needs ../shared", file=sys.stderr)
            continue
        for name, contender in RIVALS[rival].items():
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                show(name, *process.submit(time_rival, *contender, (ours[0]["width"], ours[0]["height"])).result())


if __name__ == "__main__":
    main()

"""Frames a second through the pipeline of `himamba video`, with everything but the encoder.

    python tests/benchmarks/video_pipeline.py [-m MODEL]... [--size 1920x1080] [--frames 240] [--device DEVICE]

Frames are decoded from H.264, sent to the device, converted to RGB, upscaled x2, converted to YUV, fetched, and put
into the frames that an encoder would be given. A first pass over a part of the film compiles the kernels.
"""

import argparse
import os
import time
from fractions import Fraction
from pathlib import Path
from tempfile import TemporaryDirectory

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # as the command does

import torch
from inputs import RATE, footage

from himamba_cli.engine import Engine
from himamba_cli.video import pipeline, reading, writing
from himamba_cli.video.job import Job
from himamba_cli.video.planning import make_plan
from himamba_cli.video.request import Request, Watcher
from himamba_cli.video.source import probe


def through_pipeline(engine, source):
    plan, made = make_plan(source, Request(), None), []

    def in_place_of_the_encoder(plan, job, items):
        for item in items:
            if isinstance(item, writing.Upscaled):
                made.append(writing.picture_of(plan.encoding, item, len(made)).pts)

    pipeline.encode_segments, began = in_place_of_the_encoder, time.perf_counter()
    pipeline.upscale_segments(plan, Job(plan.output), [engine], Watcher())
    assert len(made) == source.frame_count
    return len(made) / (time.perf_counter() - began)


def engine_alone(engine, source):
    images = [reading.image_of(frame, source, engine.device).clamp(0, 1) for frame in reading.frames(source)]
    began = time.perf_counter()
    for image in engine.frames(images, (2 * source.size[0], 2 * source.size[1])):
        last = image[0, 0, 0]
    last.item()
    return len(images) / (time.perf_counter() - began)


def decoder_alone(source):
    began = time.perf_counter()
    return sum(1 for _ in reading.frames(source)) / (time.perf_counter() - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-m", "--model", action="append")
    parser.add_argument("--size", default="1920x1080")
    parser.add_argument("--frames", type=int, default=240)
    parser.add_argument("--device")
    parser.add_argument("--film", type=Path, help="where the input is kept for later runs")
    arguments = parser.parse_args()
    with TemporaryDirectory() as folder:
        path = arguments.film or Path(folder, "film.mp4")
        if not path.exists():
            footage(path, *map(int, arguments.size.split("x")), arguments.frames)
        film = probe(path, duration=Fraction(arguments.frames, RATE))
        part = probe(path, duration=Fraction(max(arguments.frames // 8, 4), RATE))
        print("| Model | Input | Decoder alone | Engine alone | Pipeline |\n|---|---|--:|--:|--:|")
        for model in arguments.model or ["N"]:
            engine = Engine(model, device=arguments.device)
            through_pipeline(engine, part)
            rates = decoder_alone(film), engine_alone(engine, part), through_pipeline(engine, film)
            cells = f"`{model}`", f"{film.size[1]}x{film.size[0]}", *(f"{rate:.3g}" for rate in rates)
            print("|", " | ".join(cells), "|", flush=True)
        print(
            "Frames a second on", torch.cuda.get_device_name(engine.device) if engine.device.type == "cuda" else "CPU"
        )


if __name__ == "__main__":
    main()

"""Measurements of `himamba video` as a process.

python tests/benchmarks/video_command.py speed [MODEL [WIDTH [FRAMES]]]   the whole command against each stage alone
python tests/benchmarks/video_command.py memory                           a clip, and one ten times as long
python tests/benchmarks/video_command.py kills                            ten SIGKILLs against an unbroken run
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # as the command does, or the stage alone would be slower

from inputs import footage
from stand_ins import trivial_network

from himamba_cli.engine import Engine
from himamba_cli.engine.transfer import Download
from himamba_cli.models.weights import save_weights
from himamba_cli.video import pipeline, pixels, reading, writing
from himamba_cli.video.planning import make_plan
from himamba_cli.video.request import Request
from himamba_cli.video.source import probe


def launch(source, output, model):
    command = [Path(sys.executable).with_name("himamba"), "video", source, "-o", output, "-m", model]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def finish(process):
    """Its peak memory in MB."""
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_maxrss / 1024


def timed(work):
    began = time.perf_counter()
    return work(), time.perf_counter() - began


def speed(folder, trivial, model="S-photo", width="320", frames="60"):
    model, frames = trivial if model == "trivial" else model, int(frames)
    source = probe(footage(folder / "clip.mp4", int(width), int(width) * 9 // 32 * 2, frames))
    encoding, engine = make_plan(source, Request(), None).encoding, Engine(model)
    decoded, decoding = timed(lambda: list(reading.frames(source)))
    some = decoded[: max(frames // 12, 4)]
    images = [reading.image_of(frame, source, engine.device) for frame in some]
    list(engine.frames(images[:2], encoding.size))
    upscaling = min(timed(lambda: sum(1 for _ in engine.frames(images, encoding.size)))[1] for _ in range(2))
    enlarged = Engine(trivial).frames((reading.image_of(f, source, "cpu") for f in decoded), encoding.size)
    planes = [Download(pixels.to_planes(image, encoding.coding)) for image in enlarged]

    def encode():
        encoder = encoding.open()
        for number, item in enumerate(map(writing.Upscaled, decoded, planes)):
            encoder.encode(writing.picture_of(encoding, item, number))
        encoder.encode(None)

    stages = {"decode": frames / decoding, "upscale": len(some) / upscaling, "encode": frames / timed(encode)[1]}
    whole = frames / timed(lambda: finish(launch(source.path, folder / "out.mp4", model)))[1]
    print(*(f"{name} {rate:.2f} fps," for name, rate in stages.items()), f"whole command {whole:.2f} fps:", end=" ")
    print(f"{whole / min(stages.values()):.0%} of the slowest stage")


def memory(folder, trivial):
    for frames in (400, 4000):
        peak = finish(launch(footage(folder / f"{frames}.mp4", 160, 90, frames), folder / f"{frames}_out.mp4", trivial))
        print(f"{frames} frames: {peak:.0f} MB")


def kills(folder, trivial):
    """Eight fall anywhere in the film, and two while it is joined."""
    segments, moments = 12, random.Random(0)
    source = footage(folder / "clip.mp4", 48, 26, segments * pipeline.LONGEST_SEGMENT)
    _, seconds = timed(lambda: finish(launch(source, folder / "unbroken.mp4", trivial)))
    output, job = folder / "resumed.mp4", folder / "resumed.mp4.unfinished"
    for finished in [*sorted(moments.sample(range(segments - 1), 8)), segments, segments]:
        stale, process = set(job.glob("*.part")), launch(source, output, trivial)
        while len(list(job.glob("*.segment"))) < finished or not set(job.glob("*.part")) - stale:
            assert process.poll() is None, "it finished before the kill"
            time.sleep(0.005)
        time.sleep(moments.uniform(0, 0.05 if finished == segments else seconds / segments / 2))
        process.kill()
        assert process.wait() < 0 and not output.exists(), "it finished before the kill"
        print(len(list(job.glob("*.segment"))), end=" ", flush=True)
    finish(launch(source, output, trivial))
    same = output.read_bytes() == (folder / "unbroken.mp4").read_bytes()
    print(f"of {segments} segments at the kills; the same bytes as unbroken: {same}; work left behind: {job.exists()}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        weights = Path(scratch) / "trivial.safetensors"
        save_weights(trivial_network(), weights)
        {"speed": speed, "memory": memory, "kills": kills}[sys.argv[1]](Path(scratch), weights, *sys.argv[2:])

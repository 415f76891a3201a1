"""Making films, and checking upscaled ones, with an FFmpeg that is independent of PyAV's."""

import re
import subprocess
from fractions import Fraction

import imageio_ffmpeg
import numpy as np

PATTERN = "-f lavfi -i testsrc2=s=96x64:r=25:d=0.4"
TONE = "-f lavfi -i sine=d=0.4"
FAST_H264 = "-c:v libx264 -preset ultrafast"
BLOCK = 8


def ffmpeg(*arguments, check=True):
    """Strings are split at spaces; paths and lists are not."""
    words = []
    for argument in arguments:
        is_path = not isinstance(argument, str | list)
        words += [f"file:{argument}"] if is_path else argument.split() if isinstance(argument, str) else argument
    run = subprocess.run(
        [imageio_ffmpeg.get_ffmpeg_exe(), "-hide_banner", "-nostdin", "-y", *words], capture_output=True
    )
    assert not (check and run.returncode), run.stderr.decode(errors="replace")[-2000:]
    return run


def make(path, *arguments):
    ffmpeg(*arguments, path)
    return path


def info(path):
    return ffmpeg("-i", path, check=False).stderr.decode(errors="replace")


def listing(path, *arguments, decoder=""):
    """For each stream, its packets or frames as (time, duration, checksum)."""
    run = ffmpeg("-v error", decoder, "-i", path, *arguments, "-f framecrc -")
    text = run.stdout.decode()
    units = {index: Fraction(unit) for index, unit in re.findall(r"#tb (\d+): (\S+)", text)}
    streams = {index: [] for index in units}
    for line in text.splitlines():
        if not line.startswith("#"):
            index, _, time, duration, _, checksum, *_ = (field.strip() for field in line.split(","))
            streams[index].append((float(int(time) * units[index]), float(int(duration) * units[index]), checksum))
    return list(streams.values())


def frames(path, filters="null"):
    return listing(path, "-map 0:V:0 -fps_mode passthrough -enc_time_base 1/900000 -vf", [filters])[0]


def copied_streams(path):
    if len(re.findall(r"Stream #0:\d+.*: (?:Video|Audio|Subtitle)", info(path))) == 1:
        return []
    return listing(path, "-map 0:v -map 0:a? -map 0:s? -c copy")[1:]


def pictures(path, size, filters="null", decoder="", siting="left"):
    """(frames, height, width, RGBA) as a player shows them, averaged down to `size`."""
    height, width = size
    exact = "flags=accurate_rnd+full_chroma_int"
    graph = f"{filters},scale=in_chroma_loc={siting}:{exact}+bicubic,format=rgba,scale={width}:{height}:{exact}+area"
    run = ffmpeg(decoder, "-i", path, "-map 0:V:0 -fps_mode passthrough -vf", [graph], "-f rawvideo -pix_fmt rgba -")
    return np.frombuffer(run.stdout, np.uint8).reshape(-1, height, width, 4)


def flat_colour_errors(before, after):
    """For each flat block, how many levels its colour moved."""
    errors = []
    for old, new in zip(before, after, strict=True):
        height, width = (side // BLOCK * BLOCK for side in old.shape[:2])
        old, new = (
            image[:height, :width].reshape(height // BLOCK, BLOCK, -1, BLOCK, 4).swapaxes(1, 2) for image in (old, new)
        )
        flat = (np.ptp(old, axis=(2, 3)).max(-1) <= 2) & (old[..., 0, 0, 3] > 0)
        centres = [image[flat][:, 2:-2, 2:-2].mean((1, 2)) for image in (old, new)]
        errors.append(np.abs(centres[0] - centres[1]).max(-1))
    return np.concatenate(errors)


def time_error(before, after):
    assert len(before) == len(after)
    return max((abs(old[0] - new[0]) for old, new in zip(before, after, strict=True)), default=0)


def assert_same_times(source, output, filters="null"):
    assert time_error(frames(source, filters), frames(output)) <= 0.00101


def assert_streams_copied(source, output):
    for old, new in zip(copied_streams(source), copied_streams(output), strict=True):
        assert [packet[2] for packet in old] == [packet[2] for packet in new]
        assert time_error(old, new) <= 0.00101

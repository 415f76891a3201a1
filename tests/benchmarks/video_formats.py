"""Upscale every film in a folder with an interpolating network, and compare it with its source by another FFmpeg.

python tests/benchmarks/video_formats.py ../shared/data/formats/videos [--crf N] [--frames N]
"""

import argparse
import re
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import films
from stand_ins import trivial_network

from himamba_cli.engine import Engine
from himamba_cli.video.request import Request
from himamba_cli.video.source import probe
from himamba_cli.video.upscaling import upscale_video

SIDE_DATA = (
    r"rotation of \S+|Mastering display.*|MaxCLL.*|Chapter #.*|filename.*|DAR \d+:\d+|p10|smpte2084|arib-std-b67"
)


def check(engine, source, folder, crf, limit):
    """With `limit`, of the first frames only, and without comparing the other streams."""
    before = films.info(source)
    width, height = map(int, re.search(r"Video: .*, (\d+)x(\d+)", before).groups())
    film = probe(source)
    duration = (int(film.times[limit]) - film.zero) * film.tick if limit and limit < len(film.times) else None
    output = upscale_video(engine, source, folder, Request(crf=crf, duration=duration))
    after = films.info(output)
    lost = [fact for fact in re.findall(SIDE_DATA, before) if fact not in after]
    lost = [fact for fact in lost if not (duration and fact.startswith("Chapter"))]
    fields = "bwdif=send_field" if re.search("(top|bottom) first", before) else "null"
    fields = f"trim=end_frame={limit},{fields}" if duration else fields
    old, new = films.frames(source, fields), films.frames(output)
    if not duration:
        films.assert_streams_copied(source, output)

    size = (width, height) if "rotation of" in before else (height, width)
    decoder = "-c:v libvpx-vp9" if "alpha_mode" in before else ""
    some = f"select=not(mod(n\\,{len(old) // 8 + 1}))"
    errors = films.flat_colour_errors(
        films.pictures(source, size, f"{fields},{some}", decoder), films.pictures(output, size, some, decoder)
    )
    late = films.time_error(old, new) * 1000
    colours = f"{errors.max(initial=0):4.2f} levels, {(errors > 2).sum()} of {len(errors)} flat blocks above 2"
    print(f"{output.name:46} {len(new):4} frames, {late:4.2f} ms, {colours}", *lost, flush=True)
    return not lost and late <= 1.01 and (errors <= 2).all()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("place", type=Path)
    parser.add_argument("--crf", type=float)
    parser.add_argument("--frames", type=int)
    place, crf, limit = vars(parser.parse_args()).values()
    with tempfile.TemporaryDirectory() as scratch:
        engine = Engine(trivial_network())
        sources = sorted(place.iterdir()) if place.is_dir() else [place]
        results = [check(engine, source, Path(scratch), crf, limit) for source in sources]
    print(f"{sum(results)} of {len(results)} are right")
    sys.exit(not all(results))

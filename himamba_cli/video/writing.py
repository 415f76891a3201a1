"""The last stage of the pipeline: upscaled frames through the encoder, into segments."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from itertools import chain
from time import monotonic

import av
from av.video.frame import PictureType

from himamba_cli.engine.transfer import Download
from himamba_cli.errors import HimambaError
from himamba_cli.files import written_whole
from himamba_cli.video import pixels
from himamba_cli.video.encoding import Encoding
from himamba_cli.video.fields import Frame
from himamba_cli.video.job import Job
from himamba_cli.video.planning import Plan
from himamba_cli.video.scheduling import give_way
from himamba_cli.video.segments import SegmentWriter


@dataclass(frozen=True)
class Upscaled:
    frame: Frame
    planes: Download


@dataclass
class Cut:
    """The stretch of time that one segment holds. Its end may be brought forward while it is made."""

    start: int
    end: int
    pace: float  # seconds a frame in the segment before, since a temporal model takes frames long before it works
    began: float = field(default_factory=monotonic)
    frames: int = 0
    seconds: float = 0


class Abandoned(Exception):
    """The other side of the work stopped, and reports why."""


def encode_segments(plan: Plan, job: Job, items: Iterator[Upscaled | Cut]) -> None:
    """A segment whose cut never comes is not kept.

    At its cut an encoder still holds dozens of frames. Another thread drains it, or the model would stand idle.
    """
    give_way()
    draining: list[Future[None]] = []
    try:
        with ThreadPoolExecutor(1, "drain") as thread, suppress(Abandoned):
            for first in items:
                draining.append(thread.submit(_fed(plan.encoding, job, first, items)))
                if len(draining) > 1:
                    draining.pop(0).result()
        for last in draining:
            last.result()
    except (av.FFmpegError, ValueError) as error:
        raise HimambaError(f"{plan.output}: {plan.encoding.encoder} failed ({error})") from error


def _fed(encoding: Encoding, job: Job, first: Upscaled | Cut, rest: Iterator[Upscaled | Cut]) -> Callable[[], None]:
    """Gives a new encoder the frames up to the next cut. The result finishes the segment."""
    encoder, spans = encoding.open(), list[tuple[int, int]]()
    path = job.segment_path(first.frame.start if isinstance(first, Upscaled) else first.start)
    with ExitStack() as opening:
        writer = SegmentWriter(opening.enter_context(opening.enter_context(written_whole(path)).open("wb")))
        for item in chain([first], rest):
            if isinstance(item, Cut):
                break
            writer.write(encoder.encode(picture_of(encoding, item, len(spans))))
            spans.append((item.frame.start, item.frame.end))
        else:
            raise Abandoned
        cut, opened = item, opening.pop_all()

    def finish() -> None:
        with opened:
            writer.write(encoder.encode(None) if spans else [])
            writer.finish(cut.start, cut.end, spans, cut.seconds)

    return finish


def picture_of(encoding: Encoding, item: Upscaled, number: int) -> av.VideoFrame:
    (height, width), format = encoding.size, encoding.coding.layout.name
    if item.frame.has_captions:
        # Only reformatting makes a frame with another's side data. Its pixels are overwritten.
        picture = item.frame.picture.reformat(width, height, format, interpolation="POINT")
        picture.make_writable()
        picture.pict_type, picture.duration = PictureType.NONE, 0
    else:
        picture = av.VideoFrame(width, height, format)
    for plane, values in zip(pixels.planes_of(picture), item.planes.arrays(), strict=True):
        plane[...] = values
    picture.pts, picture.time_base = number, 1 / encoding.rate
    return picture

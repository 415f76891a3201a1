"""Interlacing and telecine: from frames as they were coded to whole pictures at the times they were taken."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import chain, groupby

import av

NTSC_FIELD = Fraction(1001, 60000)


@dataclass(frozen=True)
class Frame:
    """A picture, and the ticks between which it is shown."""

    picture: av.VideoFrame
    start: int
    end: int
    interlaced: bool = False


def without_pulldown(frames: Iterable[Frame], tick: Fraction) -> Iterator[Frame]:
    """Film flagged to last three fields, then two, is progressive, and each frame gets two and a half."""
    field = NTSC_FIELD / tick

    def fields(frame: Frame | None) -> int:
        count = (frame.end - frame.start) / field if frame else 0
        return round(count) if abs(count - round(count)) < 0.1 else 0

    before: Frame | None = None
    frame: Frame | None = None
    for after in chain(frames, [None]):
        if frame:
            if fields(frame) == 3 and fields(after) == 2:
                yield replace(frame, end=frame.end - round(field / 2), interlaced=False)
            elif fields(before) == 3 and fields(frame) == 2:
                yield replace(frame, start=frame.start - round(field / 2), interlaced=False)
            else:
                yield replace(frame, interlaced=False) if fields(frame) == 3 == fields(after) + 1 else frame
        before, frame = frame, after


def deinterlaced(frames: Iterable[Frame], field_order: str) -> Iterator[Frame]:
    """A frame for each field of the interlaced frames. The others pass untouched."""

    def kind(frame: Frame) -> tuple[int, int, str] | None:
        return (frame.picture.width, frame.picture.height, frame.picture.format.name) if frame.interlaced else None

    for interlaced, run in groupby(frames, kind):
        yield from _fields(run, field_order, *interlaced) if interlaced else run


def _fields(frames: Iterable[Frame], field_order: str, width: int, height: int, format: str) -> Iterator[Frame]:
    graph = av.filter.Graph()
    graph.link_nodes(
        graph.add_buffer(width=width, height=height, format=av.VideoFormat(format), time_base=Fraction(1)),
        graph.add("bwdif", mode="send_field", parity=field_order, deint="all"),
        graph.add("buffersink"),
    ).configure()
    spans: deque[tuple[int, int]] = deque()
    for frame in chain(frames, [None]):
        if frame:
            middle = (frame.start + frame.end + 1) // 2
            spans += (frame.start, middle), (middle, frame.end)
        graph.vpush(frame.picture if frame else None)
        while spans:
            try:
                picture = graph.vpull()
            except (av.BlockingIOError, av.EOFError):
                break
            yield Frame(picture, *spans.popleft())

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
    has_captions: bool = False  # among the picture's side data


def without_pulldown(frames: Iterable[Frame], tick: Fraction) -> Iterator[Frame]:
    """Film flagged to last three fields, then two, is progressive, and each frame gets two and a half."""
    field = float(NTSC_FIELD / tick)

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
                yield frame
        before, frame = frame, after


def deinterlaced(frames: Iterable[Frame], field_order: str) -> Iterator[Frame]:
    """A frame for each field of the interlaced frames. The others pass untouched."""

    def kind(frame: Frame) -> tuple[int, int, str] | None:
        return (frame.picture.width, frame.picture.height, frame.picture.format.name) if frame.interlaced else None

    for interlaced, run in groupby(frames, kind):
        if interlaced:
            yield from _fields(run, field_order)
        else:
            yield from run


def filter_for(picture: av.VideoFrame, name: str, **options: str) -> av.filter.Graph:
    graph = av.filter.Graph()
    source = graph.add_buffer(width=picture.width, height=picture.height, format=picture.format, time_base=Fraction(1))
    graph.link_nodes(source, graph.add(name, **options), graph.add("buffersink")).configure()
    return graph


def _fields(frames: Iterator[Frame], field_order: str) -> Iterator[Frame]:
    first = next(frames)
    graph = filter_for(first.picture, "bwdif", mode="send_field", parity=field_order, deint="all")
    spans: deque[tuple[int, int, bool]] = deque()
    for frame in chain([first], frames, [None]):
        if frame:
            middle = (frame.start + frame.end + 1) // 2
            spans += (frame.start, middle, frame.has_captions), (middle, frame.end, False)
        graph.vpush(frame.picture if frame else None)
        while spans:
            try:
                picture = graph.vpull()
            except (av.BlockingIOError, av.EOFError):
                break
            start, end, has_captions = spans.popleft()
            yield Frame(picture, start, end, has_captions=has_captions)

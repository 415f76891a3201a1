"""A segment: a stretch of the new video that is encoded on its own, and stored whole or not at all.

The file holds each packet after a `RECORD`, then a JSON index, then the index's length.
"""

import json
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain, islice
from pathlib import Path
from typing import BinaryIO, Final

import av
from av.packet import PacketSideData, packet_sidedata_type_from_literal

RECORD = struct.Struct("<I?II")  # frame number, is a keyframe, size, size of VP9's alpha
LENGTH = struct.Struct("<Q")
ALPHA: Final = "matroska_block_additional"


@dataclass(frozen=True)
class Segment:
    """It holds the frames that begin from `start` to before `end`."""

    path: Path
    start: int
    end: int
    frames: int
    reordering: int  # how many places after its turn a frame is stored, at most
    seconds: float  # of work

    @staticmethod
    def load(path: Path) -> "Segment":
        index = _index(path)
        return Segment(path, index["start"], index["end"], len(index["spans"]), index["reordering"], index["seconds"])

    def spans(self) -> list[list[int]]:
        """When each frame begins and ends."""
        return _index(self.path)["spans"]


def _index(path: Path) -> dict:
    with path.open("rb") as file:
        file.seek(-LENGTH.size, 2)
        (length,) = LENGTH.unpack(file.read())
        file.seek(-LENGTH.size - length, 2)
        return json.loads(file.read(length))


class SegmentWriter:
    def __init__(self, file: BinaryIO):
        self.file = file
        self.numbers: list[int] = []

    def write(self, packets: Iterable[av.Packet]) -> None:
        """Their `pts` count frames from the segment's start."""
        for packet in packets:
            assert packet.pts is not None
            alpha = bytes(packet.get_sidedata(ALPHA)) if packet.has_sidedata(ALPHA) else b""
            self.file.writelines([RECORD.pack(packet.pts, packet.is_keyframe, packet.size, len(alpha)), packet, alpha])
            self.numbers.append(packet.pts)

    def finish(self, start: int, end: int, spans: list[tuple[int, int]], seconds: float) -> None:
        if sorted(self.numbers) != list(range(len(spans))):
            raise ValueError(f"it made {len(self.numbers)} packets of {len(spans)} frames")
        reordering = max((place - number for place, number in enumerate(self.numbers)), default=0)
        index = {"start": start, "end": end, "spans": spans, "reordering": reordering, "seconds": seconds}
        text = json.dumps(index).encode()
        self.file.write(text + LENGTH.pack(len(text)))


def _packets(segment: Segment) -> Iterator[av.Packet]:
    spans = segment.spans()
    with segment.path.open("rb") as file:
        for _ in spans:
            number, is_keyframe, size, alpha_size = RECORD.unpack(file.read(RECORD.size))
            packet = av.Packet(size)
            file.readinto(packet)
            if alpha_size:
                alpha = PacketSideData(packet_sidedata_type_from_literal(ALPHA), alpha_size)  # type: ignore[call-arg]
                file.readinto(alpha)
                packet.set_sidedata(alpha)
            start, end = spans[number]
            packet.pts, packet.duration, packet.is_keyframe = start, end - start, is_keyframe
            yield packet


def joined(segments: Sequence[Segment], tick: Fraction, period: int) -> Iterator[av.Packet]:
    """The packets of all segments. Each is decoded when the frame a fixed number of places back is shown."""
    delay = max(segment.reordering for segment in segments)
    shown = (start for segment in segments for start, _ in segment.spans())
    (first,) = islice(shown, 1)
    decoded = chain(range(first - delay * period, first + 1, period), shown)
    for packet, time in zip(chain.from_iterable(map(_packets, segments)), decoded, strict=False):
        packet.dts, packet.time_base = time, tick
        yield packet

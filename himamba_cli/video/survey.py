"""One pass over a file's packets, before any work: when its frames are, and whether it is whole."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from zlib import crc32

import av
import numpy as np
from av.container import InputContainer

from himamba_cli.video.containers import INDEXED, Packets, duplicate, file_start, logged, outline
from himamba_cli.video.damage import Damage
from himamba_cli.video.sound import SoundCheck

SAMPLED_KEYFRAMES = 8
FIRST_PACKETS = 4
REORDERING = 5  # seconds by which packets may be stored out of their order in time


@dataclass
class Survey:
    """Times are in the video stream's time base."""

    times: array = field(default_factory=lambda: array("q"))  # of the frames
    keyframes: array = field(default_factory=lambda: array("q"))
    samples: list[list[av.Packet]] = field(default_factory=list)  # keyframes from all over, and the packet after each
    first_packets: dict[int, list[av.Packet]] = field(default_factory=dict)  # of each other stream
    seekable: bool = True  # whether a frame has the same time wherever decoding begins
    checksum: int = 0  # of the video's packets and their times
    late_streams: int = 0
    fault: str | None = None
    damaged_sound: dict[int, float] = field(default_factory=dict)  # where first in each stream, in seconds
    _stride: int = 1

    def add_frame(self, packet: av.Packet) -> None:
        self.checksum = crc32(packet, self.checksum)
        if self.samples and len(self.samples[-1]) == 1:
            self.samples[-1].append(duplicate(packet))
        if (packet.is_keyframe and len(self.keyframes) % self._stride == 0) or not self.samples:
            self.samples.append([duplicate(packet)])
            if len(self.samples) > 2 * SAMPLED_KEYFRAMES:
                self.samples, self._stride = self.samples[::2], self._stride * 2
        if not packet.is_discard:
            following = self.times[-1] + (packet.duration or 1) if self.times else 0
            self.times.append(next(time for time in (packet.pts, packet.dts, following) if time is not None))
            self.seekable &= packet.pts is not None
            if packet.is_keyframe:
                self.keyframes.append(self.times[-1])

    def add_other(self, packet: av.Packet) -> None:
        if len(first := self.first_packets.setdefault(packet.stream_index, [])) < FIRST_PACKETS:
            first.append(packet)


def skip_to(stream: av.VideoStream, time: Fraction | None) -> None:
    """Go to somewhat before `time` if the file has an index. The others must be read from their start."""
    container = stream.container
    assert isinstance(container, InputContainer) and stream.time_base
    if time and time - file_start(container) > 6 * REORDERING and container.format.name.startswith(INDEXED):
        container.seek(int((time - 6 * REORDERING) / stream.time_base), stream=stream)


def survey(
    path: Path, stream: av.VideoStream, start: Fraction | None, end: Fraction | None, progress: Callable[[float], None]
) -> Survey:
    """Of the part from `start` to `end`, in seconds, and a little more."""
    container = stream.container
    assert isinstance(container, InputContainer)
    found, packets = Survey(), Packets(container)
    damage, sound = Damage(path, packets, stream), SoundCheck(container)
    size, main, read_to_end = path.stat().st_size, stream.index, True
    with logged(av.logging.ERROR) as errors:
        try:
            skip_to(stream, start)
            for packet in packets:
                damage.watch(packet, packet.stream_index == main)
                if packet.stream_index != main:
                    found.add_other(packet)
                    sound.hear(packet)
                elif packet.size:
                    found.add_frame(packet)
                    if packet.is_keyframe:
                        progress((packet.pos or 0) / size)
                    if end is not None and damage.reached > end + REORDERING:
                        read_to_end = False
                        break
        except av.FFmpegError:
            damage.corrupt.append(damage.reached)

    complaints = [text.strip() for _, component, text in errors if component == container.format.name]
    found.fault, found.damaged_sound = damage.verdict(complaints, read_to_end), sound.damaged
    found.checksum = crc32(found.times, found.checksum)
    times = np.frombuffer(found.times, np.int64)
    times.sort()
    found.seekable &= not packets.joins and bool(np.diff(times).all())
    found.late_streams = len(outline(container)) - len(container.streams)
    return found

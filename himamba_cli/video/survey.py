"""One pass over a file's packets, before any work: when its frames are, and whether it is whole."""

from array import array
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from zlib import crc32

import av
import numpy as np
from av.container import InputContainer

from himamba_cli.video.containers import Packets, is_broadcast, logged, outline, packet_time, seconds

SAMPLED_KEYFRAMES = 8
FIRST_PACKETS = 4
REORDERING = 5  # seconds by which packets may be stored out of their order in time
SHORTFALL = Fraction(1, 2)  # seconds by which a whole file may miss its stated length
INDEXED = ("mov", "matroska")


@dataclass
class Survey:
    """Times are in the video stream's time base."""

    times: array = field(default_factory=lambda: array("q"))  # of the frames, in order
    keyframes: array = field(default_factory=lambda: array("q"))
    samples: list[av.Packet] = field(default_factory=list)  # keyframes from all over the film
    first_packets: dict[int, list[av.Packet]] = field(default_factory=lambda: defaultdict(list))  # by stream
    seekable: bool = True  # whether a frame has the same time wherever decoding begins
    checksum: int = 0  # of the video's packets and their times
    late_streams: int = 0
    fault: str | None = None


def clock(time: Fraction | float) -> str:
    minutes, rest = divmod(round(float(time), 1), 60)
    return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{rest:04.1f}"


def file_start(container: InputContainer) -> Fraction:
    return Fraction(container.start_time or 0, av.time_base)


def skip_to(stream: av.VideoStream, time: Fraction | None) -> None:
    """Go to somewhat before `time` if the file has an index. The others must be read from their start."""
    container = stream.container
    assert isinstance(container, InputContainer) and stream.time_base
    if time and time - file_start(container) > 6 * REORDERING and container.format.name.startswith(INDEXED):
        container.seek(int((time - 6 * REORDERING) / stream.time_base), stream=stream)


def survey(
    path: Path, stream: av.VideoStream, start: Fraction | None, end: Fraction | None, progress: Callable[[float], None]
) -> Survey:
    container = stream.container
    assert isinstance(container, InputContainer)
    found, size, main = Survey(), path.stat().st_size, stream.index
    packets = Packets(container)
    reached = file_start(container)
    latest, corrupt = 0, None
    stride, whole = 1, True
    with logged(av.logging.ERROR) as errors:
        try:
            skip_to(stream, start)
            for packet in packets:
                index = packet.stream_index
                if index != main and len(found.first_packets[index]) < FIRST_PACKETS:
                    found.first_packets[index].append(packet)
                if packet.is_corrupt and corrupt is None:
                    corrupt = reached
                reached = max(reached, packet_time(packet) + seconds(packet, packet.duration))
                if index != main or packet.is_discard or not packet.size:
                    continue
                found.seekable &= packet.pts is not None
                latest = next(t for t in (packet.pts, packet.dts, latest + (packet.duration or 1)) if t is not None)
                found.times.append(latest)
                found.checksum = crc32(packet, found.checksum)
                if packet.is_keyframe:
                    if len(found.keyframes) % stride == 0:
                        found.samples.append(packet)
                    if len(found.samples) > 2 * SAMPLED_KEYFRAMES:
                        found.samples, stride = found.samples[::2], stride * 2
                    found.keyframes.append(latest)
                    progress((packet.pos or 0) / size)
                if end is not None and seconds(packet, latest) > end + REORDERING:
                    whole = False
                    break
        except av.FFmpegError:
            corrupt = reached

    found.checksum = crc32(found.times, found.checksum)
    times = np.frombuffer(found.times, np.int64)
    times.sort()
    found.seekable &= not packets.clock_jumped and bool(np.diff(times).all())
    found.late_streams = len(outline(container)) - len(container.streams)
    complaints = [text.strip() for _, component, text in errors if component == container.format.name]
    if whole and _is_cut_off(container, size, reached, complaints):
        found.fault = f"cut off after {clock(reached - file_start(container))}"
    elif corrupt is not None and not is_broadcast(container):
        found.fault = f"damaged or cut off near {clock(corrupt - file_start(container))}"
    elif complaints and container.format.name.startswith(INDEXED):
        found.fault = f"damaged ({complaints[0]})"
    return found


def _is_cut_off(container: InputContainer, size: int, reached: Fraction, complaints: list[str]) -> bool:
    kind = container.format.name
    if kind == "mpegts":
        return False
    if kind.startswith("mov"):
        indexes = [stream.index_entries for stream in container.streams]
        return any(index[-1].pos + index[-1].size > size for index in indexes if len(index))
    if kind.startswith("matroska"):
        return any("ended prematurely" in complaint for complaint in complaints)
    if kind == "avi":
        stated = [stream.frames * (stream.time_base or 0) for stream in container.streams.video]
        return reached < max(stated) - SHORTFALL
    return kind in ("flv", "asf", "mxf") and reached < Fraction(container.duration or 0, av.time_base) * 0.98 - 1

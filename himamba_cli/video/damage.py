"""Telling a damaged or cut-off file from its packets. Demuxers read what is there and end without an error."""

import re
import struct
from bisect import bisect_left
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

import av
from av.container import InputContainer

from himamba_cli.video.containers import INDEXED, clock, file_start, is_broadcast, seconds

EDGE = 128 * 1024  # bytes at either end of a file that tell whether it is whole
PROGRAM_PACKET = re.compile(b"\0\0\1[\xbb-\xff](..)", re.DOTALL)
TRANSPORT_PACKETS = (188, 192, 204)  # bytes
ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")


class Damage:
    """Watches packets go by for signs that some are broken or missing. Times are in seconds."""

    def __init__(self, container: InputContainer, stream: av.VideoStream):
        self.container, self.stream = container, stream
        self.start = self.reached = self.shown = float(file_start(container))
        self.frames = 0
        self.corrupt: list[float] = []
        self.gaps: list[float] = []
        self._last: av.Packet | None = None

    def watch(self, packet: av.Packet, is_frame: bool) -> None:
        if packet.is_corrupt:
            self.corrupt.append(self.reached)
        self.frames += is_frame and packet.size > 0
        if is_frame and packet.dts is not None and not packet.is_discard:
            last, self._last = self._last, packet
            if last and last.duration and packet.dts - (last.dts or 0) > 1.9 * last.duration:
                self.gaps.append(self.reached)
            self.reached = float(seconds(packet, packet.dts + (packet.duration or 0)))
            self.shown = max(self.shown, float(seconds(packet, (packet.pts or 0) + (packet.duration or 0))))

    def verdict(self, path: Path, complaints: list[str], joins: list[Fraction], read_to_end: bool) -> str | None:
        if read_to_end and self._is_cut_off(path, complaints):
            return f"cut off after {clock(self.reached - self.start)}"
        corrupt = self.corrupt
        if is_broadcast(self.container):
            # Whole pieces, joined, upset the packet counters too. It is damage when a frame is missing there.
            corrupt = [time for time in corrupt if _is_near(time, self.gaps) and not _is_near(time, joins)]
        if corrupt:
            return f"damaged or cut off near {clock(corrupt[0] - self.start)}"
        kind = self.container.format.name
        if complaints and (kind.startswith(INDEXED) or (self.gaps and not is_broadcast(self.container))):
            return f"damaged ({complaints[0]})"
        if read_to_end and self._lacks_frames():
            return "damaged: frames that it lists are missing"
        return None

    def _lacks_frames(self) -> bool:
        stream, kind = self.stream, self.container.format.name
        if kind == "avi":
            return self.frames < sum(entry.size > 0 for entry in stream.index_entries)
        # An edit list leaves out frames too, but then the stated length is shorter as well.
        stated = ((stream.start_time or 0) + (stream.duration or 0)) * (stream.time_base or 0)
        return kind.startswith("mov") and len(stream.index_entries) < stream.frames and self.shown < stated - 1

    def _is_cut_off(self, path: Path, complaints: list[str]) -> bool:
        container, size = self.container, path.stat().st_size
        with path.open("rb") as file:
            head = file.read(EDGE)
            file.seek(max(size - EDGE, 0))
            tail = file.read()
        match container.format.name.split(",")[0]:
            case "mov":
                indexes = [stream.index_entries for stream in container.streams]
                return any(index[-1].pos + index[-1].size > size for index in indexes if len(index))
            case "matroska":
                return any("ended prematurely" in complaint for complaint in complaints)
            case "mpegts":
                return all(size % length for length in TRANSPORT_PACKETS) and tail[-188:-187] != b"G"
            case "mpeg":
                return _ends_inside_a_packet(tail)
            case "ogg":
                return not tail[tail.rfind(b"OggS\0") + 5] & 4  # the flag of a last page
            case "avi":
                # Past a gigabyte, the first chunk's size covers only part of the file.
                stated = max(stream.frames * (stream.time_base or 0) for stream in container.streams.video)
                return size < int.from_bytes(head[4:8], "little") < 2**32 - 1 or (
                    size > 2**30 and self.reached < stated - 1
                )
            case "asf":
                at = head.find(ASF_FILE_PROPERTIES)
                return at > 0 and size < int.from_bytes(head[at + 40 : at + 48], "little")
            case "flv":
                at = head.find(b"filesize\0")
                return at > 0 and size < struct.unpack_from(">d", head, at + 9)[0]
            case "mxf":
                return self.reached < (container.duration or 0) / av.time_base - 0.5
        return False


def _ends_inside_a_packet(tail: bytes) -> bool:
    """Of a program stream: from its last pack header on, each packet states its length."""
    end = max(tail.rfind(b"\0\0\1\xba"), 0)
    while header := PROGRAM_PACKET.search(tail, end):
        end = header.end() + int.from_bytes(header[1])
    return end > len(tail)


def _is_near(time: float, others: Sequence[float | Fraction]) -> bool:
    return bisect_left(others, time - 0.5) < bisect_left(others, time + 0.5)

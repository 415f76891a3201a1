"""Telling a damaged or cut-off file from its packets. Demuxers read what is there and end without an error."""

import struct
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

import av

from himamba_cli.video import framing
from himamba_cli.video.containers import INDEXED, Packets, clock, file_start, is_broadcast, seconds
from himamba_cli.video.framing import EDGE

BLANK = bytes(4096)  # how an unfinished download ends, whose room was set aside beforehand
TRANSPORT_PACKETS = (188, 192, 204)  # bytes
UNTIMED = 32  # frames: a disc may state the time only once in so many, so that a gap shows late


class Damage:
    """Watches packets go by for signs that some are broken or missing. Times are in seconds."""

    def __init__(self, path: Path, packets: Packets, stream: av.VideoStream):
        self.path, self.container, self.joins, self.stream = path, packets.container, packets.joins, stream
        self.start = self.reached = self.shown = float(file_start(self.container))
        self.frames = 0
        self._is_mpeg = stream.codec_context.name in ("mpeg1video", "mpeg2video")  # whose decoder ignores garbage
        self.corrupt: list[float] = []
        self.gaps: list[float] = []
        self._last: av.Packet | None = None
        self._places: deque[int] = deque(maxlen=UNTIMED)  # of the latest frames
        self._suspects: list[tuple[float, int, int]] = []  # a time, and the bytes before a break in the clock there
        self._breaks = self._furthest = 0

    def watch(self, packet: av.Packet, is_frame: bool) -> None:
        before = self.reached
        if packet.is_corrupt or (is_frame and self._is_mpeg and packet.size > 64 and b"\0\0\1" not in bytes(packet)):
            self.corrupt.append(self.reached)
        self.frames += is_frame and packet.size > 0
        if is_frame and packet.dts is not None and not packet.is_discard:
            last, self._last = self._last, packet
            if last and last.duration and packet.dts - (last.dts or 0) > 1.9 * last.duration:
                self.gaps.append(self.reached)
            self.reached = float(seconds(packet, packet.dts + (packet.duration or 0)))
            self.shown = max(self.shown, float(seconds(packet, (packet.pts or 0) + (packet.duration or 0))))
        self._furthest = max(self._furthest, packet.pos or 0)
        if self._places and (breaks := len(self.gaps) + len(self.joins)) > self._breaks:
            since = max(self._places[0], self._suspects[-1][2] if self._suspects else 0)
            self._suspects.append((before, since, self._furthest))
            self._breaks = breaks
        if is_frame and packet.pos is not None:
            self._places.append(packet.pos)

    def verdict(self, complaints: list[str], read_to_end: bool) -> str | None:
        if read_to_end and self._is_cut_off(complaints):
            return f"cut off after {clock(self.reached - self.start)}"
        corrupt = self.corrupt
        if is_broadcast(self.container):
            # Whole pieces, joined, upset the packet counters too. It is damage when a frame is missing there.
            corrupt = [time for time in corrupt if _is_near(time, self.gaps) and not _is_near(time, self.joins)]
        if corrupt:
            return f"damaged or cut off near {clock(corrupt[0] - self.start)}"
        kind = self.container.format.name
        if kind == "ogg" and any("CRC mismatch" in complaint for complaint in complaints):
            return "damaged: a checksum is wrong"
        if complaints and (kind.startswith(INDEXED) or (self.gaps and not is_broadcast(self.container))):
            return f"damaged ({complaints[0]})"
        if read_to_end and self._lacks_frames():
            return "damaged: frames that it lists are missing"
        return self._hole(read_to_end)

    def _hole(self, read_to_end: bool) -> str | None:
        kind = self.container.format.name.split(",")[0]
        with self.path.open("rb") as file:
            if kind in ("mpegts", "mpeg"):
                packet = framing.TRANSPORT_PACKET if kind == "mpegts" else framing.PROGRAM_PACKET
                times = (time for time, start, end in self._suspects if framing.has_hole(file, start, end, packet))
                return next((f"damaged near {clock(time - self.start)}" for time in times), None)
            if read_to_end and kind in framing.HAS_HOLE and framing.HAS_HOLE[kind](file):
                return "damaged: a part of it is blank or garbled"
        return None

    def _lacks_frames(self) -> bool:
        stream, kind = self.stream, self.container.format.name
        if kind == "avi":
            return self.frames < sum(entry.size > 0 for entry in stream.index_entries)
        if kind == "mxf":
            return self.frames < (stream.duration or 0)  # which counts frames
        # An edit list leaves out frames too, but then the stated length is shorter as well.
        stated = ((stream.start_time or 0) + (stream.duration or 0)) * (stream.time_base or 0)
        return kind.startswith("mov") and len(stream.index_entries) < stream.frames and self.shown < stated - 1

    def _is_cut_off(self, complaints: list[str]) -> bool:
        container, size = self.container, self.path.stat().st_size
        with self.path.open("rb") as file:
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
                torn = all(size % length for length in TRANSPORT_PACKETS) and tail[-188:-187] != b"G"
                return torn or tail.endswith(BLANK)
            case "mpeg":
                has_end_code = tail.rstrip(b"\0").endswith(b"\0\0\1\xb9")  # a Video CD is padded after it
                return _ends_inside_a_packet(tail) or (tail.endswith(BLANK) and not has_end_code)
            case "ogg":
                return not tail[tail.rfind(b"OggS\0") + 5] & 4  # the flag of a last page
            case "avi":
                # Past a gigabyte, the first chunk's size covers only part of the file.
                stated = max(stream.frames * (stream.time_base or 0) for stream in container.streams.video)
                return size < int.from_bytes(head[4:8], "little") < 2**32 - 1 or (
                    (size > 2**30 or tail.endswith(BLANK)) and self.reached < stated - 1
                )
            case "asf":
                at = head.find(framing.ASF_FILE_PROPERTIES)
                return at > 0 and size < int.from_bytes(head[at + 40 : at + 48], "little")
            case "flv":
                at = head.find(b"filesize\0")
                return at > 0 and size < struct.unpack_from(">d", head, at + 9)[0]
            case "mxf":
                return self.reached < (container.duration or 0) / av.time_base - 0.5
        return False


def _ends_inside_a_packet(tail: bytes) -> bool:
    """Of a program stream: from its last pack header on, each packet states its length."""
    pack = tail[max(tail.rfind(b"\0\0\1\xba"), 0) :]
    return any(end > len(pack) for _, end in framing.packets_in(pack, framing.PROGRAM_PACKET))


def _is_near(time: float, others: Sequence[float | Fraction]) -> bool:
    return bisect_left(others, time - 0.5) < bisect_left(others, time + 0.5)

"""Opening a local file with FFmpeg, and reading its packets on one steady clock."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from itertools import takewhile
from pathlib import Path

import av
from av.container import InputContainer

from himamba_cli.errors import HimambaError

# These demuxers open other files or addresses that the input names, or draw text files as pictures.
NOT_FILMS = {"concat", "dash", "hls", "image2", "imf", "lavfi", "rtp", "rtsp", "sap", "sdp", "tty", "vobsub"}
DEMUXERS = ",".join(sorted(av.formats_available - NOT_FILMS))

# A broadcast or disc clock that leaves these bounds, in seconds, was restarted. FFmpeg's command line agrees.
JUMP_BACK, JUMP_AHEAD = Fraction(-1, 10), 10

# A DVD lists no streams: its subtitles are found only when the first of them comes, minutes in.
DEEP_PROBE = {"probesize": "200M", "analyzeduration": "600M"}

INDEXED = ("mov", "matroska")

LOG = threading.Lock()


def local(path: Path) -> str:
    """A name that FFmpeg cannot take for a URL or a protocol."""
    return f"file:{path.absolute()}"


def open_input(path: Path) -> InputContainer:
    if not path.is_file():
        raise HimambaError(f"{path}: {'not a file' if path.exists() else 'no such file'}")
    if not path.stat().st_size:
        raise HimambaError(f"{path}: the file is empty")
    options = {"protocol_whitelist": "file", "format_whitelist": DEMUXERS, "fflags": "-genpts"}
    options |= {"scan_all_pmts": "1", "fix_teletext_pts": "0", "resync_size": str(2**31 - 1)}
    try:
        container = av.open(local(path), container_options=options, metadata_errors="surrogateescape")
        if container.format.name != "mpeg":
            return container
        container.close()
        return av.open(local(path), container_options=options | DEEP_PROBE, metadata_errors="surrogateescape")
    except PermissionError as error:
        raise HimambaError(f"{path}: permission denied") from error
    except av.ArgumentError as error:
        raise HimambaError(f"{path}: a playlist, picture or text, not a video file") from error
    except av.FFmpegError as error:
        with path.open("rb") as file:
            is_mp4 = file.read(8)[4:] == b"ftyp"
        cause = "cut off or damaged: its index is missing" if is_mp4 else "not a video file, or too damaged to read"
        raise HimambaError(f"{path}: {cause}") from error


@contextmanager
def logged(level: int) -> Iterator[list[tuple[int, str, str]]]:
    """What FFmpeg logs meanwhile, as (level, component, text). Some facts are told nowhere else."""
    with LOG, av.logging.Capture(local=False) as lines:
        before = av.logging.get_level()
        av.logging.set_level(level)
        av.logging.set_libav_level(level)
        av.logging.set_skip_repeated(False)
        try:
            yield lines
        finally:
            av.logging.set_level(before)


def outline(container: InputContainer) -> dict[int, str]:
    """FFmpeg's lines on each stream and its side data. PyAV has no property for chroma siting or cropping."""
    with logged(av.logging.VERBOSE):
        text = re.sub(r"(?m)^    Metadata:\n(?:      .*\n)*", "", container.dumps_format())  # type: ignore[attr-defined]
    return {int(block[1]): block[0] for block in re.finditer(r"^  Stream #0:(\d+).*\n(?:    .*\n)*", text, re.M)}


def is_broadcast(container: InputContainer) -> bool:
    """Transport and program streams start anywhere, on any clock, and state no length."""
    return container.format.name in ("mpegts", "mpeg", "wtv")


def clock(time: Fraction | float) -> str:
    minutes, rest = divmod(round(max(float(time), 0), 1), 60)
    return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{rest:04.1f}"


def file_start(container: InputContainer) -> Fraction:
    return Fraction(container.start_time or 0, av.time_base)


def seconds(packet: av.Packet, ticks: int | None) -> Fraction:
    return (ticks or 0) * packet.time_base


def packet_time(packet: av.Packet) -> Fraction:
    return seconds(packet, packet.dts if packet.pts is None else packet.pts)


class Packets:
    """A file's packets from where it stands, with the gaps closed where recordings were joined."""

    def __init__(self, container: InputContainer):
        self.container = container
        self.joins: list[Fraction] = []

    def __iter__(self) -> Iterator[av.Packet]:
        # PyAV ends with an empty packet for each stream, and fails on those that appeared after opening.
        packets = takewhile(lambda p: p.size or p.pts is not None or p.pos is not None, self.container.demux())
        return self._steadied(packets) if is_broadcast(self.container) else packets

    def _steadied(self, packets: Iterator[av.Packet]) -> Iterator[av.Packet]:
        shift = Fraction(0)
        expected: dict[int, Fraction] = {}
        for packet in packets:
            if packet.dts is not None and packet.stream.type in ("video", "audio"):
                time = seconds(packet, packet.dts) + shift
                jump = time - expected.get(packet.stream_index, time)
                # A stream may fall silent, or hold one picture, while the others go on.
                if jump < JUMP_BACK or (jump > JUMP_AHEAD and time - max(expected.values()) > JUMP_AHEAD):
                    shift, time = shift - jump, time - jump
                    self.joins.append(time)
                expected[packet.stream_index] = time + seconds(packet, packet.duration)
            if shift:
                move(packet, shift)
            yield packet


def duplicate(packet: av.Packet) -> av.Packet:
    """It belongs to no stream, and is not marked to be discarded."""
    new = av.Packet(packet.size)
    new.update(bytes(packet))
    for name in ("time_base", "pts", "dts", "duration", "is_keyframe"):
        setattr(new, name, getattr(packet, name))
    for side_data in packet.iter_sidedata():
        new.set_sidedata(side_data)
    return new


def move(packet: av.Packet, by: Fraction) -> None:
    ticks = round(by / packet.time_base)
    if packet.pts is not None:
        packet.pts += ticks
    if packet.dts is not None:
        packet.dts += ticks

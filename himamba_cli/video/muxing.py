"""Writing a container: its options, its tags, and packets in an order that it accepts."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import BinaryIO

import av
from av.container import OutputContainer
from av.rational import AVRational
from av.stream import Disposition, Stream

from himamba_cli.video.containers import local

MUXERS = {
    ".mp4": "mp4",
    ".mkv": "matroska",
    ".mov": "mov",
    ".m4v": "mp4",
    ".webm": "webm",
    ".ts": "mpegts",
    ".m2ts": "mpegts",
    ".mts": "mpegts",
}
VIDEO_CODECS = {
    "mp4": ("h264", "hevc", "av1", "vp9"),
    "mov": ("h264", "hevc", "prores"),
    "matroska": ("h264", "hevc", "av1", "vp9", "prores", "ffv1"),
    "webm": ("vp9", "av1"),
    "mpegts": ("h264", "hevc"),
}

# Tags that describe the old file or the old encoding, and those that --strip leaves on a stream.
STALE = re.compile(r"major_brand|minor_version|compatible_brands|encoder|software|duration(-\w+)?", re.IGNORECASE)
STATISTICS = re.compile(r"(bps|number_of_\w+|_statistics_\w+)(-\w+)?", re.IGNORECASE)
NEEDED_TO_PLAY = re.compile(r"language|title|name|filename|mimetype|alpha_mode|stereo_mode", re.IGNORECASE)


def open_output(file: Path | BinaryIO, suffix: str, *, free_tags: bool, keep_clock: bool = False) -> OutputContainer:
    """With `free_tags`, MP4 and MOV take any tag, as phones write them, but then no cover picture."""
    muxer, options = MUXERS[suffix], {}
    if muxer in ("mp4", "mov"):
        flags = "+write_colr" + "+faststart" * isinstance(file, Path) + "+use_metadata_tags" * free_tags
        # Unofficial are the boxes for 360° and stereo video, and TrueHD sound.
        options = {"movflags": flags, "movie_timescale": "90000", "strict": "experimental"}
    elif muxer == "mpegts":
        options = {"max_delay": "700000", "mpegts_m2ts_mode": str(int(suffix != ".ts"))}
        options["mpegts_copyts"] = str(int(keep_clock))
    target = local(file) if isinstance(file, Path) else file
    return av.open(target, "w", muxer, container_options=options, metadata_errors="surrogateescape")


def file_tags(tags: Mapping[str, str], strip: bool) -> dict[str, str]:
    return {} if strip else {key: value for key, value in tags.items() if not STALE.fullmatch(key)}


def label(new: Stream, old: Stream, *, strip: bool, unchanged: bool) -> None:
    """Give a stream the flags and tags of the one that it replaces."""
    if new.type != "attachment":
        new.disposition = old.disposition if unchanged else old.disposition & ~Disposition.multilayer
    for key, value in old.metadata.items():
        outdated = not unchanged and (STALE.fullmatch(key) or STATISTICS.fullmatch(key))
        if outdated or (strip and not NEEDED_TO_PLAY.fullmatch(key)):
            new.metadata.pop(key, None)
        else:
            new.metadata[key] = value


class Track:
    """A stream being written. Demuxers leave out or repeat decoding times, which muxers refuse."""

    def __init__(self, stream: Stream):
        self.stream = stream
        self.last: int | None = None
        self.gap = 0 if stream.container.format.name in ("matroska", "webm") else 1

    def write(self, packets: Iterable[av.Packet]) -> None:
        output, time_base = self.stream.container, self.stream.time_base
        assert isinstance(output, OutputContainer)
        for packet in packets:
            assert time_base
            packet.rescale_ts(AVRational(time_base.numerator, time_base.denominator))
            if packet.pts is None:
                packet.pts = (self.last or 0) + (packet.duration or 0) if packet.dts is None else packet.dts
            if packet.dts is None and self.stream.type != "video":
                packet.dts = packet.pts
            if packet.dts is not None:
                if self.last is not None and packet.dts < self.last + self.gap:
                    if packet.is_discard:  # lead-in of a later cut in an edit list
                        continue
                    packet.dts = self.last + self.gap
                packet.pts, self.last = max(packet.pts, packet.dts), packet.dts
            packet.stream = self.stream
            output.mux(packet)

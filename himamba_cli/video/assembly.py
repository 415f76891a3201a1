"""Putting the film together: the new video, and everything else from the input."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import cast

import av
from av.container import InputContainer, OutputContainer
from av.stream import Stream

from himamba_cli.errors import HimambaError
from himamba_cli.sizing import Size
from himamba_cli.video import muxing, streams
from himamba_cli.video.containers import Packets, is_broadcast, move, open_input, packet_time, seconds
from himamba_cli.video.muxing import MUXERS, Track
from himamba_cli.video.planning import Plan
from himamba_cli.video.scheduling import ordinary_priority
from himamba_cli.video.segments import Segment, joined
from himamba_cli.video.side_data import add_heir
from himamba_cli.video.source import faulty
from himamba_cli.video.survey import REORDERING, skip_to

PRIMING = Fraction(1, 20)  # seconds of sound before the start that a decoder needs


class Part:
    """The stretch of the input that is wanted, in seconds, and the time at which the output's clock starts."""

    def __init__(self, plan: Plan, segments: Sequence[Segment], broadcast: bool):
        source = plan.source
        self.start = None if source.start is None else segments[0].spans()[0][0] * source.tick
        self.end = None if source.end is None else segments[-1].spans()[-1][1] * source.tick
        self.keeps_clock = broadcast and MUXERS[plan.suffix] == "mpegts" and self.start is None
        self.keeps_clock &= source.zero * source.tick >= 1  # room for the decoder's buffer to fill
        restarts = broadcast and not self.keeps_clock
        self.origin = self.start if self.start is not None else source.zero * source.tick * restarts
        self.hides_lead_in = MUXERS[plan.suffix] in ("mp4", "mov")
        self.begun: set[int] = set()

    def takes(self, packet: av.Packet) -> bool:
        """A subtitle that is on screen at either edge is shortened."""
        stream, time = packet.stream, packet_time(packet)
        if self.end is not None and (seconds(packet, packet.dts) if stream.type == "video" else time) >= self.end:
            return False
        if packet.is_discard and stream.type == "audio" and time < -PRIMING and not self.hides_lead_in:
            return False
        if stream.type == "subtitle" and packet.duration and (self.start, self.end) != (None, None):
            stop = time + seconds(packet, packet.duration)
            time, stop = max(time, self.start or time), min(stop, self.end or stop)
            packet.pts = packet.dts = round(time / packet.time_base)
            packet.duration = max(round((stop - time) / packet.time_base), 0)
            return stop > time
        if self.start is not None and time >= self.start and (packet.is_keyframe or stream.type != "video"):
            self.begun.add(stream.index)
        return self.start is None or (stream.index in self.begun and time >= self.start)

    def chapters(self, container: InputContainer) -> list:
        kept = []
        for chapter in container.chapters():
            unit = chapter["time_base"]
            assert unit
            start, end = chapter["start"] * unit, chapter["end"] * unit
            if (self.start is None or end > self.start) and (self.end is None or start < self.end):
                start, end = max(start, self.origin), min(end, self.end or end)
                kept.append(
                    chapter | {"start": round((start - self.origin) / unit), "end": round((end - self.origin) / unit)}
                )
        return kept


def assemble(plan: Plan, segments: Sequence[Segment], path: Path) -> None:
    source, strip = plan.source, plan.request.strip
    segments = [segment for segment in segments if segment.frames]
    if not segments:
        raise HimambaError(f"{source.path}: no frame of its video can be decoded")
    with open_input(source.path) as container:
        part = Part(plan, segments, is_broadcast(container))
        whole = (part.start, part.end) == (None, None)
        with muxing.open_output(path, plan.suffix, free_tags=plan.free_tags, keep_clock=part.keeps_clock) as output:
            output.metadata.update(muxing.file_tags(container.metadata, strip))
            output.set_chapters(part.chapters(container))
            carried: dict[int, tuple[Track, streams.Convert]] = {}
            for old in sorted(container.streams, key=lambda stream: plan.ways.get(stream.index) == streams.ATTACH):
                if old.index == source.stream:
                    video = Track(_add_video(output, plan))
                    if not strip:  # Sony's is in a data track
                        video.stream.metadata.update(
                            ("timecode", s.metadata["timecode"]) for s in container.streams if "timecode" in s.metadata
                        )
                    muxing.label(video.stream, old, strip=strip, unchanged=False)
                elif way := plan.ways.get(old.index):
                    new, convert = streams.add_stream(output, old, way, source.survey.first_packets.get(old.index, []))
                    muxing.label(new, old, strip=strip, unchanged=whole and way == streams.COPY)
                    if old.type == "subtitle" and streams.codec_name(old) == "dvd_subtitle":
                        _state_canvas(new, source.size)
                    carried[old.index] = Track(new), convert
            with ordinary_priority():
                output.start_encoding()
            _interleave(plan, container, part, segments, video, carried)


def _interleave(
    plan: Plan,
    container: InputContainer,
    part: Part,
    segments: Sequence[Segment],
    video: Track,
    carried: dict[int, tuple[Track, streams.Convert]],
) -> None:
    """The old video's packets set the pace, so that the muxer never has much to hold back."""
    source = plan.source
    ours = joined(segments, source.tick, source.period)
    waiting = next(ours, None)

    def write_video(until: Fraction | float) -> None:
        nonlocal waiting
        while waiting is not None and seconds(waiting, waiting.dts) <= until:
            move(waiting, -part.origin)
            video.write([waiting])
            waiting = next(ours, None)

    if carried:
        main = container.streams[source.stream]
        assert isinstance(main, av.VideoStream)
        skip_to(main, part.start)
        for packet in _readable(Packets(container), source.salvage):
            if packet.stream_index == source.stream:
                write_video(packet_time(packet))
                if part.end is not None and packet_time(packet) > part.end + REORDERING:
                    break
            elif packet.stream_index in carried:
                track, convert = carried[packet.stream_index]
                if streams.is_cover(packet.stream):
                    track.write(convert(packet))
                elif part.takes(packet):
                    _trim_padding(packet)
                    move(packet, -part.origin)
                    try:
                        track.write(convert(packet))
                    except av.InvalidDataError as error:
                        if not (source.salvage or is_broadcast(container)):
                            raise faulty(source.path, f"its {track.stream.type} is damaged") from error
    for track, convert in carried.values():
        track.write(convert(None))
    write_video(float("inf"))


def _state_canvas(subtitles: Stream, size: Size) -> None:
    """Or players would place a DVD's subtitles as if they had been drawn for the larger picture."""
    header = subtitles.codec_context.extradata or b""
    if b"size:" not in header:
        subtitles.codec_context.extradata = b"size: %dx%d\n" % size[::-1] + header


def _trim_padding(packet: av.Packet) -> None:
    """An MP4 states where in its last packet the sound ends, which the demuxer does not pass on."""
    stream = packet.stream
    if stream.type == "audio" and stream.duration and stream.container.format.name.startswith("mov"):
        left = (stream.start_time or 0) + stream.duration - (packet.pts or 0)
        if 0 < left < (packet.duration or 0):
            packet.duration = left


def _readable(packets: Packets, salvage: bool) -> Iterator[av.Packet]:
    try:
        yield from packets
    except av.InvalidDataError:
        if not salvage:
            raise


def _display_matrix(plan: Plan) -> list[int] | None:
    """A phone's moves the turned picture back into view by its own size, which has changed."""
    source, matrix = plan.source, plan.source.display_matrix
    if matrix:
        before = source.size[::-1] if source.is_sideways else source.size
        for index, old, new in zip((7, 6), before, plan.shown_size, strict=True):
            matrix[index] = max(min(matrix[index] * new // old, 2**31 - 1), -(2**31))
    return matrix


def _add_video(output: OutputContainer, plan: Plan) -> Stream:
    source, encoding = plan.source, plan.encoding
    if stream := add_heir(output, source, encoding.codec):
        encoding.describe_picture(stream.codec_context)
        stream.codec_context.extradata = plan.header
    else:
        stream = cast(av.VideoStream, output.add_stream(encoding.encoder, encoding.rate))
        encoding.configure(stream.codec_context)
    stream.time_base = source.tick
    stream.set_display_matrix(_display_matrix(plan))
    if encoding.codec == "prores":
        stream.codec_context.codec_tag = encoding.open().codec_tag
    elif encoding.codec == "hevc" and output.format.name in ("mp4", "mov"):
        stream.codec_context.codec_tag = "hvc1"  # Apple's players take no other
    return stream

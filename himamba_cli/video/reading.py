"""Decoding: progressive, planar frames whose times rise, and are the same wherever decoding begins."""

from bisect import bisect_left, bisect_right
from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace
from itertools import dropwhile
from pathlib import Path

import av
import numpy as np
import torch
from av.video.reformatter import Interpolation
from torch import Tensor

from himamba_cli.video import pixels
from himamba_cli.video.containers import Packets, is_broadcast, open_input
from himamba_cli.video.fields import Frame, deinterlaced, filter_for, without_pulldown
from himamba_cli.video.pixels import Coding, Layout
from himamba_cli.video.source import FULL_RANGE, Source, decoder_of, faulty, probe

NEIGHBOURS = 4  # frames before a frame that can change its time or its deinterlaced picture


def read_rgb_frames(path: Path | str) -> Iterator[np.ndarray]:
    """Each frame of a video as it is shown: upright, progressive, uint8, H x W x 3."""
    source = probe(Path(path))
    a, b, _, c, d, *_ = source.display_matrix or (1, 0, 0, 0, 1)
    across, down = (c, b) if source.is_sideways else (a, d)
    flips = [dim for dim, sign in ((1, across), (0, down)) if sign < 0]
    for frame in frames(source):
        image = image_of(frame, source, "cpu")[:3].expand(3, -1, -1)
        levels = image.mul(255).add_(0.5).clamp_(0, 255).byte()
        upright = levels.permute(2, 1, 0) if source.is_sideways else levels.permute(1, 2, 0)
        yield upright.flip(flips).contiguous().numpy()


def image_of(frame: Frame, source: Source, device: torch.device | str) -> Tensor:
    left, right, top, bottom = source.crop
    picture = frame.picture
    image = pixels.to_rgb(picture, _coding(picture, source.coding), device)
    return image[: 3 + source.coding.layout.alpha, top : picture.height - bottom, left : picture.width - right]


def without_unused_alpha(source: Source) -> Source:
    """GIFs and screen recordings have an alpha channel whether or not anything in them is transparent."""
    layout = source.coding.layout
    if not layout.alpha:
        return source
    for frame in frames(source):
        if any(alpha.min() < 0.999 * (2**layout.depth - 1) for alpha in pixels.planes_of(frame.picture)[3:]):
            return source
    return replace(source, coding=replace(source.coding, layout=replace(layout, alpha=False)))


def _coding(picture: av.VideoFrame, usual: Coding) -> Coding:
    """Joined recordings may change their format or colours midway."""
    layout = Layout.holding(picture.format)
    stated = picture.colorspace not in (pixels.IDENTITY, pixels.UNSPECIFIED, 3)
    full_range = picture.color_range == FULL_RANGE if picture.color_range else usual.full_range
    return Coding(
        layout, picture.colorspace if stated else usual.matrix, full_range or layout.sampling == "rgb", usual.siting
    )


def entry_point(source: Source, time: int, lead: int) -> int | None:
    """The keyframe from which `lead` frames before `time` decode right, or None for the start of the file."""
    step = source.step
    keyframes = source.survey.keyframes
    times = source.survey.times
    needed = times[max(bisect_left(times, time // step) - lead - NEIGHBOURS, 0)]
    index = bisect_right(keyframes, needed) - 1
    return keyframes[index] * step if source.survey.seekable and index > 0 else None


def frames(source: Source, since: int | None = None, lead: int = 0) -> Generator[Frame, None, None]:
    """The frames of the part asked for. With `since`, they may begin as late as `lead` frames before it."""
    since = source.start if since is None else since
    with open_input(source.path) as container:
        stream = container.streams[source.stream]
        assert isinstance(stream, av.VideoStream)
        may_pull_down = is_broadcast(container) or stream.codec_context.name in ("mpeg2video", "vc1")
        entry = None if since is None else entry_point(source, since, lead)
    whole = _timed(_decoded(source, entry, since), source)
    whole = without_pulldown(whole, source.tick) if may_pull_down else whole
    for frame in deinterlaced(whole, source.field_order):
        if source.end is not None and frame.start >= source.end:
            return
        if source.start is None or frame.start >= source.start:
            yield frame


def _decoded(source: Source, entry: int | None, since: int | None) -> Iterator[av.VideoFrame]:
    """Damage stops the work, but for the torn first and last frames of a recording off the air."""
    step = source.step
    with open_input(source.path) as container:
        stream = container.streams[source.stream]
        assert isinstance(stream, av.VideoStream)
        decoder = decoder_of(stream)
        decoder.thread_type = av.codec.context.ThreadType.AUTO
        if decoder.name == "hevc" and not source.salvage:
            decoder.options = {"err_detect": "explode"}  # or it skips what it cannot parse, in silence
        if entry is not None:
            # Broadcast streams seek by decoding time, and to any packet.
            early = int(2 / source.tick) if is_broadcast(container) else 0
            container.seek((entry - early) // step, stream=stream)
        packets: Iterator[av.Packet] = (p for p in Packets(container) if p.stream_index == source.stream and p.size)
        if source.survey.keyframes:
            packets = dropwhile(lambda packet: not packet.is_keyframe, packets)
        torn_ends, started = is_broadcast(container), False
        last = entry or source.zero
        final = int(source.times[-1]) - NEIGHBOURS * source.period
        for picture in _pictures(decoder, packets):
            if picture is not None:
                time = picture.best_effort_timestamp
                last = last if time is None else time * step
                if entry is not None and not started and last > entry:
                    yield from _decoded(source, None, since)  # the file's index misled
                    return
            if picture is None or picture.is_corrupt:
                unwanted = since is not None and last < since - NEIGHBOURS * source.period
                torn = torn_ends and (not started or (source.end is None and last >= final))
                if not (source.salvage or unwanted or torn):
                    raise faulty(source.path, f"its video is damaged near {source.clock(last)}")
            if picture is not None:
                started = True
                yield picture


def _pictures(decoder: av.VideoCodecContext, packets: Iterable[av.Packet]) -> Iterator[av.VideoFrame | None]:
    """None stands for what could not be read."""
    try:
        for packet in packets:
            try:
                yield from decoder.decode(packet)
            except av.FFmpegError:
                yield None
    except av.InvalidDataError:
        yield None
    try:
        yield from decoder.decode(None)
    except av.FFmpegError:
        yield None


def _timed(pictures: Iterable[av.VideoFrame], source: Source) -> Iterator[Frame]:
    """A frame lasts until the next. One with no time, or none later than the last, follows on."""
    step = source.step
    held: Frame | None = None
    for picture in pictures:
        stated = picture.best_effort_timestamp
        start = (held.end if held else source.zero) if stated is None else stated * step
        if held:
            start = max(start, held.start + 4)
            yield replace(held, end=start)
        interlaced = picture.interlaced_frame or source.field_order != "auto"
        # Where each field is a packet, the stated duration is that of one.
        end = start + max(picture.duration * step or source.period, source.period * interlaced)
        held = Frame(_planar(picture), start, end, interlaced, "A53_CC" in picture.side_data)
    if held:
        yield held


def _planar(picture: av.VideoFrame) -> av.VideoFrame:
    name = Layout.holding(picture.format).name
    if picture.format.name.replace("yuvj", "yuv") != name:
        exact = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
        picture = picture.reformat(format=name, interpolation=exact)
    if picture.planes[0].line_size < 0:  # stored from the bottom up, as in old AVI files
        copier = filter_for(picture, "copy")
        copier.vpush(picture)
        picture = copier.vpull()
    return picture

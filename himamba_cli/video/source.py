"""What a film is: its picture stream, size, pixel shape, orientation and colours."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from math import ceil
from pathlib import Path
from statistics import mode
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition

from himamba_cli.errors import HimambaError
from himamba_cli.sizing import Size
from himamba_cli.video import pixels
from himamba_cli.video.containers import clock, file_start, is_broadcast, open_input, outline
from himamba_cli.video.fields import Frame
from himamba_cli.video.pixels import UNSPECIFIED, Coding, Layout
from himamba_cli.video.survey import Survey, survey

STILLS = Disposition.attached_pic | Disposition.timed_thumbnails
FULL_RANGE = 2
LARGEST_SIDE = 16384


@dataclass(frozen=True)
class Source:
    """Times are in ticks, which are fine enough to place a field between two frames."""

    path: Path
    stream: int
    survey: Survey
    tick: Fraction
    step: int  # ticks in a unit of the stream's time base
    zero: int  # where a player's clock starts
    times: np.ndarray  # of the frames to upscale, as far as packets tell
    start: int | None
    end: int | None
    period: int  # the usual time from one frame to the next
    rate: Fraction  # frames a second, for encoders' rate control
    size: Size  # the largest in the film
    pixel_shapes: dict[Size, Fraction]
    crop: tuple[int, ...]  # left, right, top, bottom
    coding: Coding
    tags: tuple[int, int, int]  # matrix, primaries and transfer, as stated
    interlaced: bool
    field_order: str  # for codecs whose frames do not tell: tff or bff; otherwise auto
    side_data: dict[str, bytes]  # of the first keyframe
    description: str
    salvage: bool

    @property
    def pixel_shape(self) -> Fraction:
        return self.pixel_shapes[self.size]

    @property
    def display_matrix(self) -> list[int] | None:
        stored = self.side_data.get("DISPLAYMATRIX")
        return np.frombuffer(stored, np.int32).tolist() if stored else None

    @property
    def is_sideways(self) -> bool:
        matrix = self.display_matrix
        return matrix is not None and abs(matrix[1]) > abs(matrix[0])

    @property
    def has_dolby_vision(self) -> bool:
        return "DOVI" in self.description or "DOVI_RPU_BUFFER" in self.side_data

    @property
    def frame_count(self) -> int:
        """Of the output, unless the film mixes interlaced and progressive frames."""
        return len(self.times) * (2 if self.interlaced else 1)

    def size_of(self, frame: Frame) -> Size:
        return _cropped(frame.picture, self.crop)

    def aspect_of(self, size: Size) -> float:
        return float(size[1] * self.pixel_shapes.get(size, self.pixel_shape) / size[0])

    def clock(self, time: int) -> str:
        return clock((time - self.zero) * self.tick)


def _cropped(picture: av.VideoFrame, crop: tuple[int, ...]) -> Size:
    left, right, top, bottom = crop
    return picture.height - top - bottom, picture.width - left - right


def faulty(path: Path, fault: str) -> HimambaError:
    return HimambaError(f"{path}: {fault}; --salvage upscales what can still be read")


def decoder_of(stream: av.VideoStream) -> av.VideoCodecContext:
    """FFmpeg's own VP8 and VP9 decoders drop alpha."""
    decoder = stream.codec_context
    tags = {key.lower(): value for key, value in stream.metadata.items()}
    if tags.get("alpha_mode") == "1" and decoder.name in ("vp8", "vp9"):
        stated, decoder = decoder, av.CodecContext.create("libvpx-vp9" if decoder.name == "vp9" else "libvpx", "r")
        for name in ("colorspace", "color_primaries", "color_trc", "color_range"):
            setattr(decoder, name, getattr(stated, name))
    return decoder


def _main_stream(path: Path, container: InputContainer) -> av.VideoStream:
    if container.format.name.endswith("_pipe"):
        raise HimambaError(f"{path}: a picture, not a video; use `himamba upscale`")
    streams = [stream for stream in container.streams.video if not stream.disposition & STILLS]
    if not streams:
        raise HimambaError(f"{path}: the file has no video")
    stream = max(streams, key=lambda stream: bool(stream.disposition & Disposition.default))
    if stream.codec_context is None:
        raise HimambaError(f"{path}: its video is in a codec that cannot be decoded, or is encrypted")
    if max(stream.width, stream.height) > LARGEST_SIDE:
        raise HimambaError(f"{path}: {stream.width}x{stream.height} is past the limit of {LARGEST_SIDE} pixels a side")
    return stream


class Sample(NamedTuple):
    frame: av.VideoFrame
    pixel_shape: Fraction
    packets: int  # that it took: two where each field is a packet, as from camcorders


def _sample(decoder: av.VideoCodecContext, packets: list[av.Packet]) -> Sample | None:
    for count in (1, 2):
        decoder.flush_buffers()
        with suppress(av.FFmpegError):
            for frame in (frame for packet in [*packets[:count], None] for frame in decoder.decode(packet)):
                return Sample(frame, decoder.sample_aspect_ratio or Fraction(1), count if frame.interlaced_frame else 1)
    return None


def _samples(stream: av.VideoStream, found: Survey, broadcast: bool) -> list[Sample]:
    """A container's word on the pixel shape outranks the codec's, for the size that it states."""
    stated_size, stated_shape = (stream.height, stream.width), stream.sample_aspect_ratio
    decoder, samples = decoder_of(stream), []
    decoder.flags2 |= av.codec.context.Flags2.show_all
    keyed = [packets for packets in found.samples if packets[0].is_keyframe] or found.samples
    for packets in keyed[: 3 if decoder.codec.intra_only else None]:
        if sample := _sample(decoder, packets):
            stated = (sample.frame.height, sample.frame.width) == stated_size and not broadcast
            samples.append(sample._replace(pixel_shape=stated_shape or Fraction(1)) if stated else sample)
    return samples


def _coding(frame: av.VideoFrame, description: str) -> Coding:
    layout = Layout.holding(frame.format)
    full = frame.color_range == FULL_RANGE or (not frame.color_range and layout.sampling in ("rgb", "grey"))
    matrix = frame.colorspace
    if matrix in (pixels.IDENTITY, UNSPECIFIED, 3):
        matrix = pixels.SMPTE170M if pixels.is_standard_definition(frame.height, frame.width) else pixels.BT709
    siting = re.search(rf"[(, ]({'|'.join(pixels.SITINGS)})\)", description)
    return Coding(layout, matrix, full or layout.sampling == "rgb", siting[1] if siting else "left")


def _field_order(stream: av.VideoStream, frame: av.VideoFrame) -> str:
    if frame.interlaced_frame or not (stream.codec_context.codec.intra_only or stream.codec_context.codec.lossless):
        return "auto"
    if stream.codec_context.name == "h264":
        return "auto"
    return {2: "tff", 3: "bff", 4: "tff", 5: "bff"}.get(stream.codec_context.field_order, "auto")


def _rate(stream: av.VideoStream, times: np.ndarray, period: int, tick: Fraction) -> Fraction:
    """The stated rate, unless the frames belie it."""
    usual = 1 / (period * tick)
    mean = (len(times) - 1) / (int(times[-1] - times[0]) * tick) if len(times) > 1 else usual
    known = [stream.guessed_rate, stream.average_rate, Fraction(24000, 1001)]
    stated = (rate for measured in (mean, usual) for rate in known if rate and abs(rate / measured - 1) < 0.02)
    return next(stated, usual).limit_denominator(1001)


def probe(
    path: Path,
    start: Fraction | None = None,
    duration: Fraction | None = None,
    *,
    salvage: bool = False,
    progress: Callable[[float], None] = lambda share: None,
) -> Source:
    """`start` and `duration` are in seconds. A file that is not whole is refused, unless it is to be salvaged."""
    with open_input(path) as container:
        stream = _main_stream(path, container)
        assert stream.time_base
        zero, description = file_start(container), outline(container)[stream.index]
        first = zero + start if start else None
        last = zero + (start or 0) + duration if duration else None
        found = survey(path, stream, first, last, progress)
        if found.fault and not salvage:
            raise faulty(path, found.fault)
        samples = _samples(stream, found, is_broadcast(container))
        if not (samples and found.times):
            raise HimambaError(f"{path}: no frame of its video can be decoded; it is damaged or encrypted")

        tick = Fraction(1, stream.time_base.denominator * ceil(10_000 / stream.time_base.denominator))
        step = int(stream.time_base / tick)
        times = np.unique(found.times)[:: mode(sample.packets for sample in samples)] * step
        period = int(np.median(np.diff(times))) if len(times) > 1 else round(1 / (stream.guessed_rate or 25) / tick)
        start_tick, end_tick = (None if time is None else ceil(time / tick) for time in (first, last))
        wanted = times[slice(*(None if t is None else times.searchsorted(t) for t in (start_tick, end_tick)))]
        if not len(wanted):
            length = clock((int(times[-1]) + period) * tick - zero)
            raise HimambaError(f"{path}: no frame lies in the part asked for; the film is {length} long")

        cropping = re.search(r"Frame cropping: (\d+)/(\d+)/(\d+)/(\d+)", description, re.IGNORECASE)
        crop = tuple(map(int, cropping.groups())) if cropping else (0, 0, 0, 0)
        sizes = [_cropped(sample.frame, crop) for sample in samples]
        shapes = {
            size: mode(sample.pixel_shape for sample, its in zip(samples, sizes, strict=True) if its == size)
            for size in sizes
        }
        frame = max((sample.frame for sample in samples), key=lambda frame: frame.height * frame.width)
        field_order = _field_order(stream, frame)
        return Source(
            path=path,
            stream=stream.index,
            survey=found,
            tick=tick,
            step=step,
            zero=round(zero / tick),
            times=wanted,
            start=start_tick,
            end=end_tick,
            period=period,
            rate=_rate(stream, times, period, tick),
            size=_cropped(frame, crop),
            pixel_shapes=shapes,
            crop=crop,
            coding=_coding(frame, description),
            tags=(frame.colorspace, frame.color_primaries, frame.color_trc),
            interlaced=field_order != "auto" or mode(sample.frame.interlaced_frame for sample in samples),
            field_order=field_order,
            side_data={kind.name: bytes(data) for kind, data in samples[0].frame.side_data.items()},
            description=description,
            salvage=salvage,
        )

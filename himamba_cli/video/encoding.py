"""The encoder, and the size, pixel format and colour tags of what it is given."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import cast

import av
from av.codec.context import Flags, ThreadType

from himamba_cli.errors import HimambaError, UsageError
from himamba_cli.sizing import Size
from himamba_cli.video import pixels
from himamba_cli.video.hdr import hdr_parameters
from himamba_cli.video.pixels import BT709, SMPTE170M, UNSPECIFIED, Coding, Layout, Sampling
from himamba_cli.video.request import DEFAULT_SCALE, Request
from himamba_cli.video.scheduling import ordinary_priority
from himamba_cli.video.source import FULL_RANGE, LARGEST_SIDE, Source

os.environ.setdefault("SVT_LOG", "0")  # SVT-AV1 prints its settings for every segment, past FFmpeg's log

LARGEST_FOR_H264 = 4096, 4096 * 2304  # side and area of level 5.2, where hardware decoders stop
SMALLEST_FOR_AV1 = 8  # SVT-AV1 opens for less, and then crashes
ANY: tuple[Sampling, ...] = ("420", "422", "444", "rgb")


@dataclass(frozen=True)
class Codec:
    encoder: str
    options: Mapping[str, str] = field(default_factory=dict)
    crf: float | None = None
    worst_crf: int = 51
    lossless: Mapping[str, str] | None = None  # the options for --crf 0
    parameters: tuple[str, ...] = ()  # the option for the library's own parameters, then ours
    depths: tuple[int, ...] = (8, 10)
    samplings: tuple[Sampling, ...] = ANY  # the first is the one that plays everywhere
    alpha: bool = False


# One step of chroma is two levels of blue, so at the encoders' own balance flat colours move by more than that.
# Without cpu-independent, x264's AVX-512 code gives other bytes at each run, and so after each resume.
X264 = ("x264-params", "chroma-qp-offset=-4", "stitchable=1", "cpu-independent=1")
X265 = ("x265-params", "cbqpoffs=-8", "crqpoffs=-8", "log-level=none", "info=0")
NVENC = Codec("", {"preset": "p6", "rc": "vbr"}, 19, samplings=("420",))
CODECS = {
    "h264": Codec("libx264", {"preset": "medium"}, 17, 51, {"qp": "0"}, X264),
    "hevc": Codec("libx265", {"preset": "fast"}, 18, 51, {}, X265, (8, 10, 12)),
    "av1": Codec("libsvtav1", {"preset": "8"}, 22, 63, None, ("svtav1-params",), samplings=("420",)),
    "vp9": Codec("libvpx-vp9", {"cpu-used": "3", "row-mt": "1"}, 20, 63, {"lossless": "1"}, depths=(8,), alpha=True),
    "prores": Codec("prores_ks", {"vendor": "apl0"}, depths=(10,), samplings=("422", "444"), alpha=True),
    "ffv1": Codec("ffv1", {"level": "3", "g": "1", "slicecrc": "1"}, depths=(8, 10, 12, 16), alpha=True),
    **{name: replace(NVENC, encoder=name) for name in ("h264_nvenc", "hevc_nvenc", "av1_nvenc")},
}


@dataclass(frozen=True)
class Encoding:
    codec: str  # h264, hevc...
    encoder: str
    options: dict[str, str]
    size: Size
    pixel_shape: Fraction
    coding: Coding
    tags: tuple[int, int, int]  # matrix, primaries, transfer
    rate: Fraction

    def configure(self, context: av.VideoCodecContext) -> None:
        """Frames are numbered, not timed, so that no encoder meets a timestamp that it dislikes."""
        self.describe_picture(context)
        context.time_base = 1 / self.rate
        context.bit_rate = 0
        context.thread_type = ThreadType.AUTO
        context.flags |= Flags.global_header
        siting = {"chroma_sample_location": self.coding.siting} if self.coding.layout.halved else {}
        context.options = siting | self.options

    def describe_picture(self, context: av.VideoCodecContext) -> None:
        formats = [format.name for format in av.Codec(self.encoder, "w").video_formats or ()]
        planar = self.coding.layout.name
        packed = {"gbrp": "bgr0", "gbrap": "bgra", "yuv420p10le": "p010le"}
        context.pix_fmt = planar if planar in formats else packed.get(planar, planar)
        context.height, context.width = self.size
        context.framerate = self.rate
        context.sample_aspect_ratio = self.pixel_shape
        context.colorspace, context.color_primaries, context.color_trc = self.tags
        context.color_range = FULL_RANGE if self.coding.full_range else 1
        context.field_order = 1  # progressive

    def open(self) -> av.VideoCodecContext:
        context = cast(av.VideoCodecContext, av.CodecContext.create(self.encoder, "w"))
        self.configure(context)
        with ordinary_priority():
            context.open()
        return context


def default_codec(source: Source, request: Request, muxer: str) -> str:
    layout = source.coding.layout
    if layout.alpha:
        return "prores" if muxer == "mov" else "vp9" if layout.depth == 8 and request.crf != 0 else "ffv1"
    if muxer == "webm":
        return "vp9" if layout.depth == 8 else "av1"
    height, width = _size(source, request, Fraction(1))
    side, area = LARGEST_FOR_H264
    return "hevc" if layout.depth > 8 or max(height, width) > side or height * width > area else "h264"


def choose_encoding(source: Source, request: Request, name: str, muxer: str, notes: list[str]) -> Encoding:
    codec, family = CODECS[name], name.removesuffix("_nvenc")
    lossless = request.crf == 0 or name == "ffv1"
    coding = _coding(source, codec, name, lossless, notes)
    # Matroska's own field for the pixel shape is out of PyAV's reach, so the codec has to carry it.
    squared = muxer in ("matroska", "webm") and family not in ("h264", "hevc")
    size = _size(source, request, source.pixel_shape if squared else Fraction(1), coding.layout)
    pixel_shape = source.pixel_shape
    if request.width and request.height:
        pixel_shape *= Fraction(source.size[1] * size[0], source.size[0] * size[1])
        pixel_shape = Fraction(1) if abs(pixel_shape - 1) < 0.01 else pixel_shape.limit_denominator(1000)
    if squared and pixel_shape != 1:
        notes.append(f"resampled to square pixels, since {family} in this container cannot state their shape")
    if max(size) > LARGEST_SIDE:
        raise HimambaError(
            f"{source.path}: {size[1]}x{size[0]} would be past the limit of {LARGEST_SIDE} pixels a side"
        )
    if name == "av1" and min(size) < SMALLEST_FOR_AV1:
        raise HimambaError(f"{source.path}: av1 needs at least {SMALLEST_FOR_AV1} pixels a side")
    encoder = "libx264rgb" if (name, coding.layout.sampling) == ("h264", "rgb") else codec.encoder
    return Encoding(
        codec=family,
        encoder=encoder,
        options=_options(source, request, codec, name, coding.layout),
        size=size,
        pixel_shape=Fraction(1) if squared else pixel_shape,
        coding=coding,
        tags=_tags(source, coding, size),
        rate=min(max(source.rate * (2 if source.interlaced else 1), Fraction(1)), Fraction(240)),
    )


def _size(source: Source, request: Request, stretch: Fraction, layout: Layout | None = None) -> Size:
    """--width and --height are of the picture as it is shown, after any rotation."""
    sides = source.size[0] / min(stretch, Fraction(1)), source.size[1] * max(stretch, Fraction(1))
    asked = (request.width, request.height) if source.is_sideways else (request.height, request.width)
    scales = (given / side for given, side in zip(asked, sides, strict=True) if given)
    scale = next(scales, request.scale or DEFAULT_SCALE)
    steps = [2 if layout and dim in layout.halved else 1 for dim in (-2, -1)]
    height, width = (
        max(round((given or side * scale) / step), 1) * step
        for given, side, step in zip(asked, sides, steps, strict=True)
    )
    return height, width


def _coding(source: Source, codec: Codec, name: str, lossless: bool, notes: list[str]) -> Coding:
    given = source.coding
    depth, alpha = given.layout.depth, given.layout.alpha
    if alpha and not codec.alpha:
        raise HimambaError(f"{source.path}: {name} cannot hold its transparency; use --codec vp9, prores or ffv1")
    if depth > 8 and codec.depths == (8,):
        raise HimambaError(f"{source.path}: {name} would cut its {depth} bits to 8; use --codec hevc, av1 or ffv1")
    wanted = depth if lossless else min(depth, 10)
    kept = next((bits for bits in codec.depths if bits >= wanted), codec.depths[-1])
    if kept < depth:
        notes.append(f"its {depth} bits become {kept}; --codec ffv1 keeps them all")

    sampling = given.layout.sampling
    if name == "prores":
        sampling = "444" if alpha or sampling in ("444", "rgb") else "422"
    elif not lossless or sampling not in codec.samplings or (alpha and name == "vp9"):
        sampling = codec.samplings[0]
    elif (name, sampling) == ("h264", "rgb") and kept > 8:
        sampling = "444"

    matrix, full_range = given.matrix, given.full_range and name != "prores"
    if given.layout.sampling == "rgb":
        matrix, full_range = (pixels.IDENTITY, True) if sampling == "rgb" else (BT709, False)
    elif given.layout.sampling == "grey":
        full_range &= lossless
    siting = "topleft" if given.siting == "topleft" and sampling == "420" and name in ("hevc", "av1") else "left"
    return Coding(Layout(sampling, kept, alpha), matrix, full_range, siting)


def _tags(source: Source, coding: Coding, size: Size) -> tuple[int, int, int]:
    """Players guess missing tags from the size, so write down what they guessed of the input where that changes."""
    matrix, primaries, transfer = (UNSPECIFIED if tag in (0, 3) else tag for tag in source.tags)
    was_standard = pixels.is_standard_definition(*source.size)
    if source.coding.layout.sampling == "rgb":
        guessed = BT709
    elif matrix != UNSPECIFIED or not (was_standard or pixels.is_standard_definition(*size)):
        return matrix, primaries, transfer
    else:
        guessed = {480: SMPTE170M, 486: SMPTE170M, 576: pixels.BT470BG}.get(source.size[0], BT709)
        guessed = guessed if was_standard else BT709
    return (
        coding.matrix,
        guessed if primaries == UNSPECIFIED else primaries,
        BT709 if transfer == UNSPECIFIED else transfer,
    )


def _options(source: Source, request: Request, codec: Codec, name: str, layout: Layout) -> dict[str, str]:
    options, parameters = dict(codec.options), list(codec.parameters[1:])
    crf = codec.crf if request.crf is None else request.crf
    if crf is not None:
        lowest = 1 if codec.lossless is None else 0
        if not lowest <= crf <= codec.worst_crf:
            raise UsageError(f"--crf {crf:g}: {name} takes {lowest} to {codec.worst_crf}")
        if crf == 0:
            options |= codec.lossless or {}
            parameters += ["lossless=1"] if name == "hevc" else []
        elif not {"b", "qp"} & set(request.encoder_options):
            options["cq" if name.endswith("nvenc") else "crf"] = f"{crf:g}"
    if name == "prores":
        options["profile"] = "4444" if layout.sampling == "444" else "hq"
    if name == "hevc":
        options["a53cc"] = "1"
    options |= request.encoder_options
    if codec.parameters:
        key = codec.parameters[0]
        parameters += hdr_parameters(codec.encoder, source.side_data)
        if joined := ":".join(filter(None, [*parameters, options.get(key)])):
            options[key] = joined
    return options

"""Carrying sound, subtitles, pictures and attachments into another container, as they are or without loss."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction

import av
from av.container import InputContainer, OutputContainer
from av.stream import Disposition, Stream

from himamba_cli.video.containers import outline, packet_time

COPY, ATTACH = "copy", "attach"  # any other way to carry a stream is the name of an encoder

PLAIN_SUBTITLES = {
    "mov_text": ["ass", "webvtt"],
    "subrip": ["mov_text", "webvtt"],
    "text": ["mov_text", "webvtt"],
    "webvtt": ["mov_text"],
}
PLAIN_SOUND = ("pcm_", "adpcm_", "flac", "alac", "wavpack", "tta", "wmalossless")
SILENCE = {"pcm_u8": b"\x80", "pcm_mulaw": b"\xff", "pcm_alaw": b"\xd5"}
JITTER, LOSSY_JITTER = Fraction(1, 50), Fraction(1, 10)  # seconds by which unbroken sound's stated times may stray
LONGEST_SILENCE = 3600  # seconds; a longer gap is a wrong timestamp

Convert = Callable[[av.Packet | None], Iterable[av.Packet]]  # None ends the stream


def codec_name(stream: Stream) -> str:
    if stream.codec_context:
        return stream.codec_context.codec.canonical_name
    assert isinstance(stream.container, InputContainer)
    stated = re.search(r": \w+: (\w+)", outline(stream.container)[stream.index])
    return stated[1] if stated else "none"


def is_cover(stream: Stream) -> bool:
    return bool(stream.disposition & Disposition.attached_pic)


def ways_to_carry(stream: Stream, muxer: str, decode_sound: bool) -> list[str]:
    """Best first. None loses anything, but compressed sound grows tenfold when decoded, so that is a last resort."""
    name = codec_name(stream)
    if is_cover(stream) and muxer in ("matroska", "webm"):
        return [ATTACH]
    if isinstance(stream, av.AudioStream) and stream.codec_context and (decode_sound or name.startswith(PLAIN_SOUND)):
        decoded = stream.format.packed.name
        wide = "s32" if name.startswith(("pcm_s32", "pcm_u32")) else "s24"
        return [COPY, "pcm_{}le".format({"u8": "s16", "s32": wide, "flt": "f32", "dbl": "f64"}.get(decoded, decoded))]
    return [COPY, *PLAIN_SUBTITLES.get(name, [])]


def add_stream(
    output: OutputContainer, stream: Stream, way: str, first_packets: Sequence[av.Packet]
) -> tuple[Stream, Convert]:
    """The new stream, and what turns each old packet into its packets."""
    if way == ATTACH:
        kind = {"mjpeg": "jpeg"}.get(codec_name(stream), codec_name(stream))
        name = stream.metadata.get("filename", f"cover.{kind.replace('jpeg', 'jpg')}")
        return output.add_attachment(name, f"image/{kind}", bytes(first_packets[0])), lambda packet: []
    if isinstance(stream, av.AudioStream):
        sound, convert = _add_copy(output, stream) if way == COPY else _add_sound(output, stream, way)
        name = codec_name(stream) if way == COPY else way
        if name.startswith("pcm_") and output.format.name in ("mp4", "mov"):
            convert = _without_gaps(convert, stream, name)
        return sound, convert
    return _add_copy(output, stream) if way == COPY else _add_subtitles(output, stream, way)


def _add_copy(output: OutputContainer, stream: Stream) -> tuple[Stream, Convert]:
    if stream.type == "subtitle" and not stream.codec_context:  # teletext
        copy = output.add_mux_stream(codec_name(stream))
    else:
        copy = output.add_stream_from_template(stream, opaque=True)
    if isinstance(stream, av.VideoStream) and not is_cover(stream):
        if rate := stream.average_rate:
            copy.codec_context.framerate = rate  # type: ignore[attr-defined]
        if output.format.name in ("mp4", "mov") and stream.codec_context.codec_tag in ("hvc1", "apcn", "apch", "ap4h"):
            copy.codec_context.codec_tag = stream.codec_context.codec_tag
    return copy, lambda packet: [] if packet is None else [packet]


def _without_gaps(convert: Convert, stream: av.AudioStream, codec: str) -> Convert:
    """MP4 and MOV count PCM samples and ignore their times, so all sound after a gap would come early."""
    sample = SILENCE.get(codec, b"\0") * (int(re.sub(r"\D", "", codec) or 8) // 8 * stream.channels)
    jitter = JITTER if codec_name(stream).startswith(PLAIN_SOUND) else LOSSY_JITTER
    rate, reached = stream.rate, None

    def filled(old: av.Packet | None) -> Iterator[av.Packet]:
        nonlocal reached
        for packet in convert(old):
            stated = round(packet_time(packet) * rate)
            reached = stated if reached is None else reached
            if jitter * rate < stated - reached < LONGEST_SILENCE * rate:
                for start in range(reached, stated, rate):
                    count = min(stated - start, rate)
                    silence = av.Packet(count * len(sample))
                    silence.update(sample * count)
                    silence.time_base, silence.pts, silence.duration = Fraction(1, rate), start, count
                    silence.is_keyframe = True
                    yield silence
                reached = stated
            reached += packet.size // len(sample)
            yield packet

    return filled


def _add_sound(output: OutputContainer, stream: av.AudioStream, codec: str) -> tuple[Stream, Convert]:
    layout = stream.layout if "channels" not in stream.layout.name else av.AudioLayout(f"{stream.channels}c")
    sound = output.add_stream(codec, stream.rate, layout=layout, time_base=Fraction(1, stream.rate))
    assert isinstance(sound, av.AudioStream)

    def convert(packet: av.Packet | None) -> Iterable[av.Packet]:
        for frame in stream.decode(packet):
            yield from sound.encode(frame)
        if packet is None:
            stream.codec_context.flush_buffers()
            yield from sound.encode(None)

    return sound, convert


def _add_subtitles(output: OutputContainer, stream: Stream, codec: str) -> tuple[Stream, Convert]:
    decoder = stream.codec_context
    decoder.open(strict=False)
    subtitles = output.add_stream(codec, time_base=Fraction(1, 1000))
    encoder = subtitles.codec_context
    assert isinstance(decoder, av.subtitles.codeccontext.SubtitleCodecContext)
    assert isinstance(encoder, av.subtitles.codeccontext.SubtitleCodecContext)
    encoder.subtitle_header = decoder.subtitle_header

    def convert(packet: av.Packet | None) -> Iterable[av.Packet]:
        if packet is None or not (cue := decoder.decode2(packet)):
            return []
        new = encoder.encode_subtitle(cue)
        new.time_base, new.pts, new.dts, new.duration = packet.time_base, packet.pts, packet.pts, packet.duration
        return [new]

    return subtitles, convert

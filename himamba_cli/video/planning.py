"""Deciding, before any work, which container and encoder the output gets and how each stream is carried."""

import io
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from hashlib import sha256
from itertools import product
from pathlib import Path

import av
from av.container import InputContainer
from av.stream import AttachmentStream, Disposition, Stream

from himamba_cli.errors import HimambaError, UsageError
from himamba_cli.sizing import Size
from himamba_cli.video import muxing, streams
from himamba_cli.video.containers import duplicate, logged, open_input
from himamba_cli.video.encoding import Encoding, choose_encoding, default_codec
from himamba_cli.video.muxing import MUXERS, VIDEO_CODECS
from himamba_cli.video.pixels import UNSPECIFIED
from himamba_cli.video.request import Request
from himamba_cli.video.scheduling import ordinary_priority
from himamba_cli.video.source import Source
from himamba_cli.video.streams import COPY, codec_name, is_cover

FOR_PRORES = (".mov", ".mkv")
FOR_ANY_FILM, FOR_SUBTITLES = (".mp4", ".mkv", ".mov", ".m2ts"), (".mkv", ".mp4", ".mov", ".m2ts")
# The muxer takes anything else too, as private data that nothing plays.
IN_TRANSPORT_STREAMS = re.compile(
    "h264|hevc|mpeg[124](video)?|vc1|aac(_latm)?|e?ac3|mp[23]|dts|truehd|opus|s302m|dvb_.*|pcm_bluray|hdmv_.*"
    "|klv|timed_id3|smpte_2038"
)
IPT_C2 = 15
FONT = re.compile(r"^\S*(font|opentype|truetype)|\.(tt[fc]|ot[fc]|woff2?)$", re.IGNORECASE)
POSITION = re.compile(rb"GPS ?[(:]|latitude ?:|\$G[PN](RMC|GGA)", re.IGNORECASE)  # as drones and dashcams write it
BAD_PARAMETER = re.compile("Error parsing option|Unknown option|Invalid value for")


@dataclass(frozen=True)
class Plan:
    source: Source
    request: Request
    output: Path
    encoding: Encoding
    ways: dict[int, str]  # how each other stream is carried
    free_tags: bool
    notes: list[str]
    header: bytes = b""  # the encoder's, which every segment shares

    @property
    def suffix(self) -> str:
        return self.output.suffix.lower()

    @property
    def shown_size(self) -> Size:
        height, width = self.encoding.size
        return (width, height) if self.source.is_sideways else (height, width)

    @property
    def settings(self) -> dict[str, object]:
        """All that finished segments depend on, bar the model."""
        encoding, source = self.encoding, self.source
        return {
            "input": source.survey.checksum,
            "part": [source.start, source.end],
            "size": list(encoding.size),
            "encoder": [encoding.encoder, encoding.options, encoding.coding.layout.name],
            "encoder version": sha256(self.header).hexdigest(),
        }


class Unfit(Exception):
    """A container cannot hold the thing named."""


def make_plan(source: Source, request: Request, output: Path | None) -> Plan:
    """`output` may be a folder. Without a name from the user, the input's kind of container is kept if it can be."""
    notes = _notes_on_layers(source)
    named = output is not None and bool(output.suffix) and not output.is_dir()
    if output is None or not named:
        output = (output or source.path.parent) / source.path.name
    elif output.suffix.lower() not in MUXERS:
        raise UsageError(f"{output}: the output's name must end in one of {', '.join(MUXERS)}")

    with open_input(source.path) as container:
        candidates = [output] if output.suffix.lower() in MUXERS else []
        usual = FOR_SUBTITLES if container.streams.subtitles else FOR_ANY_FILM
        others = FOR_PRORES if request.codec == "prores" else usual
        candidates += [output.with_suffix(suffix) for suffix in others if suffix != output.suffix.lower()]
        refusal = ""
        for decode_sound, candidate in product((False, True), candidates):
            try:
                plan = _plan_for(source, request, container, candidate, decode_sound)
            except Unfit as unfit:
                refusal = refusal or f"{candidate.suffix} cannot hold {unfit}"
                continue
            if candidate != output and named:
                raise HimambaError(f"{source.path}: {refusal}; {candidate.suffix} can")
            if candidate != output and output.suffix.lower() in MUXERS:
                notes.append(f"writing {candidate.suffix}, since {refusal}")
            chosen = (
                candidate if named else candidate.with_stem(f"{candidate.stem}_{request.label_for(plan.shown_size)}")
            )
            return _with_open_encoder(replace(plan, output=chosen, notes=notes + plan.notes))
    raise HimambaError(f"{source.path}: {refusal}, and no other container holds all of this file")


def _notes_on_layers(source: Source) -> list[str]:
    notes = []
    if source.has_dolby_vision:
        profile = re.search(r"DOVI configuration record:.* profile: (\d+)", source.description)
        if source.tags[0] == IPT_C2 or (profile[1] == "5" if profile else source.tags[2] == UNSPECIFIED):
            raise HimambaError(
                f"{source.path}: Dolby Vision profile 5 has no right colours without data that would no longer fit;"
                " use an HDR10 version"
            )
        notes.append("its Dolby Vision data would no longer fit and is dropped; the HDR picture beneath it is kept")
    if {"DYNAMIC_HDR_PLUS", "DYNAMIC_HDR_VIVID"} & set(source.side_data):
        notes.append("its dynamic HDR metadata (HDR10+ or Vivid) is dropped; the static metadata is kept")
    if "(multilayer)" in source.description:
        notes.append("of its two views or layers, only the first is kept")
    return notes


def _plan_for(source: Source, request: Request, container: InputContainer, output: Path, decode_sound: bool) -> Plan:
    suffix = output.suffix.lower()
    muxer, notes = MUXERS[suffix], list[str]()
    name = request.codec or default_codec(source, request, muxer)
    encoding = choose_encoding(source, request, name, muxer, notes)
    if encoding.codec not in VIDEO_CODECS[muxer] or (encoding.coding.layout.alpha and muxer == "mp4"):
        raise Unfit("transparency" if encoding.coding.layout.alpha else f"{encoding.codec} video")
    if muxer == "mpegts" and (source.display_matrix or container.chapters()):
        raise Unfit("its rotation" if source.display_matrix else "its chapters")
    if "A53_CC" in source.side_data and encoding.codec not in ("h264", "hevc"):
        notes.append(f"{encoding.codec} cannot hold its closed captions; h264 and hevc can")

    ways = {}
    for stream in container.streams:
        if stream.index == source.stream or _is_incidental(stream, source, request):
            continue
        what = f"stream {stream.index} ({_kind(stream)})"
        if request.strip and _may_tell_a_place(stream, source):
            notes.append(f"{what} is left out, for --strip")
            continue
        possible = streams.ways_to_carry(stream, muxer, decode_sound)
        way = next((way for way in possible if _holds(source, suffix, stream, way)), None)
        # Refusing helps only if some container would take the stream, and few with no decoder have one.
        if way is None and (
            stream.codec_context or stream.type == "attachment" or codec_name(stream) == "dvb_teletext"
        ):
            raise Unfit(what)
        if way is None:
            notes.append(f"{what} cannot be copied into {suffix} and is left out")
        else:
            ways[stream.index] = way
            if way not in (COPY, streams.ATTACH, codec_name(stream)):
                notes.append(f"{what} becomes {way}, which {suffix} holds")
            if (time := source.survey.damaged_sound.get(stream.index)) is not None:
                notes.append(f"{what} is damaged near {source.clock(round(time / source.tick))}, and stays so")
    if late := source.survey.late_streams:
        notes.append(f"{late} stream(s) that the file does not announce at its start are left out")

    tags = muxing.file_tags(container.metadata, request.strip)
    lost = _lost_tags(suffix, tags, free_tags=False)
    has_cover = any(is_cover(container.streams[index]) for index in ways)
    free_tags = bool(lost) and muxer in ("mp4", "mov") and not has_cover
    if lost := _lost_tags(suffix, tags, free_tags=True) if free_tags else lost:
        notes.append(f"{suffix} has no place for the tags {', '.join(lost)}; .mkv has")
    return Plan(source, request, output, encoding, ways, free_tags, notes)


def _is_incidental(stream: Stream, source: Source, request: Request) -> bool:
    """Muxers write timecode and chapter tracks anew, a disc's navigation is void, and telemetry holds places."""
    packets = source.survey.first_packets.get(stream.index, [])
    if stream.type in ("data", "unknown"):
        is_timecode = "timecode" in stream.metadata and len(packets) == 1
        return not packets or request.strip or is_timecode or codec_name(stream) == "dvd_nav_packet"
    if stream.disposition & Disposition.timed_thumbnails:
        return True
    return not packets and isinstance(stream, av.AudioStream) and not (stream.codec_context and stream.rate)


def _may_tell_a_place(stream: Stream, source: Source) -> bool:
    """A cover has a photograph's EXIF, an attachment may be anything, and drones log their flight as subtitles."""
    if isinstance(stream, AttachmentStream):
        return not FONT.search(f"{stream.mimetype} {stream.name}")
    packets = source.survey.first_packets.get(stream.index, [])
    return is_cover(stream) or (stream.type == "subtitle" and any(POSITION.search(bytes(cue)) for cue in packets))


def _kind(stream: Stream) -> str:
    if is_cover(stream):
        return "cover picture"
    if isinstance(stream, AttachmentStream):
        return f"attachment, {stream.name}"
    name = codec_name(stream)
    if name in ("none", "bin_data"):
        name = stream.metadata.get("handler_name", name).strip()
    return f"{stream.type}, {name}"


def _rehearse(
    suffix: str, tags: dict[str, str], free_tags: bool, carried: tuple[Stream, str, list[av.Packet]] | None = None
) -> InputContainer:
    """Write a file of one sham frame in memory and open it again: muxers drop much without complaint."""
    file = io.BytesIO()
    with muxing.open_output(file, suffix, free_tags=free_tags) as output:
        output.metadata.update(tags)
        video = output.add_mux_stream("vp8" if suffix == ".webm" else "mpeg4", 25, width=16, height=16)
        if carried:
            stream, way, packets = carried
            new, convert = streams.add_stream(output, stream, way, packets)
            muxing.label(new, stream, strip=False, unchanged=True)
        with ordinary_priority():
            output.start_encoding()
        sham = av.Packet(b"\0" * 16)
        sham.pts, sham.dts, sham.duration, sham.is_keyframe = 0, 0, 1, True
        muxing.Track(video).write([sham])
        if carried:
            track = muxing.Track(new)
            for packet in [*map(duplicate, packets), None]:
                track.write(convert(packet))
    file.seek(0)
    return av.open(file, "r", MUXERS[suffix], metadata_errors="surrogateescape")


def _holds(source: Source, suffix: str, stream: Stream, way: str) -> bool:
    name = codec_name(stream)
    if MUXERS[suffix] == "mpegts":
        on_discs_only = name.startswith(("pcm_bluray", "hdmv_"))
        return way == COPY and bool(IN_TRANSPORT_STREAMS.fullmatch(name)) and not (on_discs_only and suffix == ".ts")
    if stream.type == "data" and name == "none":
        return False
    packets = source.survey.first_packets.get(stream.index, [])
    with suppress(av.FFmpegError, ValueError), _rehearse(suffix, {}, False, (stream, way, packets)) as written:
        if len(written.streams) < 2:
            return not packets and stream.type != "attachment"
        back = written.streams[1]
        return (
            back.type == stream.type
            and is_cover(back) == is_cover(stream)
            and (way != COPY or codec_name(back) in (name, name.replace("mp2", "mp3")))
        )
    return False


def _lost_tags(suffix: str, tags: dict[str, str], free_tags: bool) -> list[str]:
    if not tags or MUXERS[suffix] in ("matroska", "webm"):
        return []
    if MUXERS[suffix] == "mpegts":
        return list(tags)
    with _rehearse(suffix, tags, free_tags) as written:
        kept = {key.lower() for key in written.metadata}
    return [key for key in tags if key.lower() not in kept | {"timecode"}]


def _with_open_encoder(plan: Plan) -> Plan:
    encoding, source = plan.encoding, plan.source
    with logged(av.logging.WARNING) as complaints:
        try:
            encoder = encoding.open()
        except av.FFmpegError as error:
            errors = (text.strip() for level, _, text in complaints if level <= av.logging.ERROR)
            encoder, cause = None, next(errors, error.strerror)
    if encoder is not None:
        for _, _, text in complaints if plan.request.encoder_options else ():
            if BAD_PARAMETER.search(text):
                raise UsageError(f"--encoder-option: {encoding.encoder} says: {text.strip()}")
        if encoder.options:
            raise UsageError(f"--encoder-option {', '.join(encoder.options)}: {encoding.encoder} has no such option")
        return replace(plan, header=encoder.extradata or b"")
    if encoding.encoder.endswith("_nvenc"):
        notes = [f"{encoding.encoder} does not open ({cause}), so the processor encodes"]
        software = choose_encoding(source, plan.request, encoding.codec, MUXERS[plan.suffix], [])
        return _with_open_encoder(replace(plan, encoding=software, notes=plan.notes + notes))
    height, width = encoding.size
    given = " with these --encoder-option values" if plan.request.encoder_options else ""
    raise HimambaError(f"{source.path}: {encoding.encoder} cannot encode {width}x{height}{given} ({cause})")

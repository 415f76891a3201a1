"""What a container says about a picture stream: HDR mastering, ambient light, 360° projection, stereo, profile."""

import io
import re

import av
from av.container import OutputContainer

from himamba_cli.video.containers import open_input
from himamba_cli.video.source import Source

WORTH_KEEPING = re.compile("Mastering|Content light|Spherical|Stereo 3D|ICC Profile|Ambient", re.IGNORECASE)
# The old codec's settings; Dolby Vision; cropping; interlacing; and Apple's second view.
NO_LONGER_TRUE = re.compile(b"avcC|hvcC|av1C|vpcC|glbl|dv[cvw]C|clap|fiel|lhvC|vexu")
SAMPLE_ENTRIES = {"h264": b"avc1", "hevc": b"hvc1", "av1": b"av01", "vp9": b"vp09", "prores": b"apch", "ffv1": b"FFV1"}


def add_heir(output: OutputContainer, source: Source, codec: str) -> av.VideoStream | None:
    """A stream for `codec` with the old one's side data, if there is any that it can inherit.

    PyAV hands side data on only from a template of the same codec. So the old stream's header is written to an MP4
    in memory, and the four letters that name its codec are changed.
    """
    if not WORTH_KEEPING.search(source.description):
        return None
    file = io.BytesIO()
    with open_input(source.path) as container:
        old = container.streams[source.stream]
        muxer = "mov" if old.codec_context.name in ("prores", "dnxhd", "cfhd") else "mp4"
        try:
            with av.open(
                file, "w", muxer, container_options={"movflags": "empty_moov", "strict": "unofficial"}
            ) as header:
                header.add_stream_from_template(old, opaque=True)
                header.start_encoding()
        except (av.FFmpegError, ValueError):
            return None
    data = file.getvalue()
    entry = data.rindex(b"stsd") + 16
    renamed = data[:entry] + SAMPLE_ENTRIES[codec] + NO_LONGER_TRUE.sub(b"free", data[entry + 4 :])
    with av.open(io.BytesIO(renamed), "r", "mp4") as template:
        return output.add_stream_from_template(template.streams.video[0], opaque=True)

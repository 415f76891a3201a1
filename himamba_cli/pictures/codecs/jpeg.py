"""JPEG. Bands of rows are coded on all cores and joined at restart markers."""

import re
import struct
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
import pyvips

from himamba_cli.pictures import pixels
from himamba_cli.pictures.formats import JPEG
from himamba_cli.pictures.metadata import COMMENT, Metadata, attachments, exif, xmp
from himamba_cli.pictures.metadata.colour import ADOBE_RGB, Colour, matrix_profile
from himamba_cli.pictures.metadata.ifd import Layout
from himamba_cli.pictures.metadata.text import text_of
from himamba_cli.pictures.output import Output, in_parallel
from himamba_cli.pictures.picture import Data, Page, Picture, Source, Unsupported

APP0, APP1, APP2, APP11, APP13, APP15, COM, SCAN = 0xE0, 0xE1, 0xE2, 0xEB, 0xED, 0xEF, 0xFE, 0xDA
FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
MARKER = re.compile(rb"\xff[^\x00\xff\xd0-\xd8]")
LOST_PIXELS = re.compile("premature end|bad Huffman|instead of RST", re.IGNORECASE)
END = b"\xff\xd9"
READ_AHEAD = 8  # bytes that libjpeg fetches before it needs them
RESTART_7 = b"\xff\xd7"
JFIF, ICC, PHOTOSHOP, MULTI_PICTURE = b"JFIF\0", b"ICC_PROFILE\0", b"Photoshop 3.0\0", b"MPF\0"
XMP, XMP_EXTENSION = b"http://ns.adobe.com/xap/1.0/\0", b"http://ns.adobe.com/xmp/extension/\0"
ISO_GAIN_MAP = b"urn:iso:std:iso:ts:21496"
PART = 65_400  # of a block that is split over segments
DEFAULT_DPI = (72, 96)  # where JFIF and EXIF disagree, the one that somebody set is right
MP_ENTRIES, MP_PREVIEW = 0xB002, 1
# Some phones append these after the picture with no tag to say so.
TRAILERS = {
    b"ftypmp42": attachments.MOTION_CLIP,
    b"ftypisom": attachments.MOTION_CLIP,
    b"DepthMap": attachments.DEPTH_MAP,
}
TAGS_AT_THE_END = re.compile(
    rb"(AXS[!*].{8}|\xa1\xb2\xc3\xd4|cbipcbbl)\Z", re.DOTALL
)  # AFCP, FotoStation, Photo Mechanic


def segments(data: Data, at: int = 0) -> Iterator[tuple[int, slice]]:
    """Up to and with the first scan's header."""
    while match := MARKER.search(data, at):
        marker, start = match[0][1], match.end()
        at = start + int.from_bytes(data[start : start + 2])
        yield marker, slice(start + 2, at)
        if marker == SCAN:
            return
    raise EOFError


def segment(marker: int, content: bytes) -> bytes:
    return struct.pack(">BBH", 0xFF, marker, len(content) + 2) + content


def read(source: Source, data: Data) -> Picture:
    found = [(marker, data[place], place.start) for marker, place in segments(data)]

    def parts(wanted: int, prefix: bytes) -> list[bytes]:
        return [part[len(prefix) :] for marker, part, _ in found if marker == wanted and part.startswith(prefix)]

    frame = next(part for marker, part, _ in found if marker in FRAMES)
    depth, height, width = struct.unpack_from(">BHH", frame)
    if depth != 8:
        raise Unsupported(f"a {depth}-bit JPEG cannot be read; save it as a 16-bit PNG or TIFF")
    metadata = Metadata(
        Colour(b"".join(part[2:] for part in sorted(parts(APP2, ICC)))),
        exif=exif.Exif.parse(next(iter(parts(APP1, exif.PREFIX)), b"")),
        xmp=next(iter(parts(APP1, XMP)), b""),
        photoshop=b"".join(parts(APP13, PHOTOSHOP)),
        texts=[(COMMENT, text_of(part)) for part in parts(COM, b"")],
    )
    if metadata.exif.says_adobe_rgb and not metadata.colour.icc and frame[5] == 3:
        metadata.colour = Colour(matrix_profile(*ADOBE_RGB, grey=False))
    if extension := b"".join(part[40:] for part in sorted(parts(APP1, XMP_EXTENSION))):
        metadata.xmp = xmp.joined(metadata.xmp, extension)
    for part in parts(APP0, JFIF)[:1]:
        unit, across, down = struct.unpack_from(">BHH", part.ljust(7, b"\0"), 2)
        if unit in (1, 2) and across and down and (across not in DEFAULT_DPI or not metadata.exif.dpi):
            metadata.dpi = (across * exif.INCHES[unit + 1], down * exif.INCHES[unit + 1])
    for marker, part, start in found:
        if marker == APP2 and part.startswith(MULTI_PICTURE):
            metadata.dropped |= further_pictures(data, part[4:], start + 4)
        elif marker == APP2 and part.startswith(ISO_GAIN_MAP):
            metadata.dropped.add(attachments.GAIN_MAP)
        elif marker == APP11 and b"c2pa" in part[:64]:
            metadata.dropped.add(attachments.CREDENTIALS)
    if data[-2:] != END:
        metadata.dropped |= {name for label, name in TRAILERS.items() if data.find(label, found[-1][2]) > 0}
        if TAGS_AT_THE_END.search(data[-12:]):
            metadata.dropped.add("an editor's tags at the end of the file")
    page = Page((height, width), 8, metadata, metadata.exif.orientation)
    ended = data.rfind(END, found[-1][2]) > 0
    return Picture(JPEG, [page], lambda _: decode(source) if ended else decode_unended(data), lossless=False)


def decode(source: Source) -> pyvips.Image:
    """libjpeg only warns, both of lost pixels and of the harmless slips that some cameras make."""
    try:
        return pixels.decode("jpeg", source, unlimited=True, fail_on="warning")
    except pyvips.Error as error:
        if LOST_PIXELS.search(str(error)):
            raise
    return pixels.decode("jpeg", source, unlimited=True)


def decode_unended(data: Data) -> pyvips.Image:
    """Some cameras leave out the end marker. The picture is whole if no pixel depends on what follows the file."""
    first, second = (decode(data[:] + filler * READ_AHEAD) for filler in (b"\x00", b"\xaa"))
    if (first != second).max():
        raise EOFError
    return first


def further_pictures(data: Data, index: bytes, base: int) -> set[str]:
    """What the pictures after the first are, by what their own headers say. Previews go unmentioned."""
    entries = exif.Exif.parse(index).root.blob(MP_ENTRIES, "<")
    names: set[str] = set()
    for kind, _, offset in struct.iter_unpack(Layout.of(index).order + "III4x", entries[16 : len(entries) // 16 * 16]):
        if (kind >> 16) & 0xFF != MP_PREVIEW and data[base + offset : base + offset + 2] == b"\xff\xd8":
            header = data[base + offset : base + offset + 8192].decode("latin-1")
            names |= attachments.named_in(header.replace("-", "")) or {attachments.OTHER}
    return names


def write(file: BinaryIO, output: Output) -> None:
    (page,), rows = output.pages, output.rows
    height, width = page.size

    def encode(band: np.ndarray) -> bytes:
        return pixels.from_array(band).jpegsave_buffer(
            Q=output.quality, subsample_mode="off", restart_interval=-(-width // 8), keep="none"
        )

    file.write(b"\xff\xd8")
    file.writelines(metadata_segments(page.metadata, output.stamp, grey=rows.channels == 1))
    # A restart follows each row of blocks, and restarts are numbered in eights: bands of 64 rows number alike.
    for index, coded in enumerate(in_parallel(encode, rows.bands(height, multiple=64))):
        for marker, place in segments(coded):
            content = coded[place]
            if not index and not APP0 <= marker <= APP15:
                file.write(
                    segment(marker, content[:1] + height.to_bytes(2) + content[3:] if marker in FRAMES else content)
                )
        file.write((RESTART_7 if index else b"") + coded[place.stop : -len(END)])
    file.write(END)


def metadata_segments(metadata: Metadata, stamp: bytes, grey: bool) -> Iterator[bytes]:
    density = [min(max(round(dpi), 1), 65535) for dpi in metadata.dpi or (1, 1)]
    yield segment(APP0, JFIF + struct.pack(">BBBHH2x", 1, 2, bool(metadata.dpi), *density))
    if metadata.exif:
        yield segment(APP1, exif.PREFIX + metadata.exif.block())
    yield segment(APP15, stamp)
    packet, extension, digest = metadata.xmp, b"", b""
    if len(packet) > PART:
        packet, extension, digest = xmp.split(packet, PART)
    if packet:
        yield segment(APP1, XMP + packet)
    for at, part in pieces(extension):
        yield segment(APP1, XMP_EXTENSION + digest + struct.pack(">II", len(extension), at) + part)
    profile = pieces(metadata.colour.profile(grey))
    yield from (segment(APP2, ICC + bytes([at // PART + 1, len(profile)]) + part) for at, part in profile)
    yield from (segment(APP13, PHOTOSHOP + part) for _, part in pieces(metadata.photoshop))
    for key, text in metadata.texts:
        yield from (segment(COM, part) for _, part in pieces((text if key == COMMENT else f"{key}: {text}").encode()))


def pieces(block: bytes) -> list[tuple[int, bytes]]:
    return [(at, block[at : at + PART]) for at in range(0, len(block), PART)]

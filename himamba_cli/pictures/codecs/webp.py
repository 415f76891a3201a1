"""WebP. Frames are coded one by one, as libwebp's own animation encoder merges those that repeat."""

import struct
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from himamba_cli.pictures import pixels
from himamba_cli.pictures.formats import WEBP
from himamba_cli.pictures.metadata import Metadata
from himamba_cli.pictures.metadata.colour import Colour
from himamba_cli.pictures.metadata.exif import Exif
from himamba_cli.pictures.output import Output, changes, in_parallel
from himamba_cli.pictures.picture import Data, Page, Picture, Source

HAS_ICC, HAS_ALPHA, HAS_EXIF, HAS_XMP, ANIMATED = 32, 16, 8, 4, 2
REPLACE = b"\x02"  # a frame is not blended with the canvas
FRAME_HEADER = 16
LARGE = 16_000_000  # pixels; above effort 2, libwebp starts again and again until the blocks' headers fit


def chunks(data: Data, at: int, end: int) -> Iterator[tuple[bytes, slice]]:
    while at + 8 <= end:
        kind, length = struct.unpack_from("<4sI", data, at)
        yield kind, slice(at + 8, at + 8 + length)
        at += 8 + length + length % 2


def chunk(kind: bytes, content: bytes) -> bytes:
    return struct.pack("<4sI", kind, len(content)) + content + bytes(len(content) % 2) if content else b""


def triples(*numbers: int) -> bytes:
    return b"".join(number.to_bytes(3, "little") for number in numbers)


def read(source: Source, data: Data) -> Picture:
    end = 8 + struct.unpack_from("<I", data, 4)[0]
    if end > len(data) + 1:
        raise EOFError
    found: dict[bytes, bytes] = {}
    delays, kinds = [], set()
    for kind, place in chunks(data, 12, min(end, len(data))):
        kinds.add(kind)
        if kind == b"ANMF":
            delays.append(int.from_bytes(data[place.start + 12 : place.start + 15], "little"))
            kinds |= {inner for inner, _ in chunks(data, place.start + FRAME_HEADER, place.stop)}
        elif kind in (b"VP8X", b"ICCP", b"ANIM", b"EXIF", b"XMP "):
            found[kind] = data[place]
    if b"VP8X" in found:
        width, height = (1 + int.from_bytes(found[b"VP8X"][at : at + 3], "little") for at in (4, 7))
    else:
        header = pixels.load("webp", source)
        width, height = header.width, header.height
    tags = Exif.parse(found.get(b"EXIF"))
    metadata = Metadata(Colour(found.get(b"ICCP", b"")), exif=tags, xmp=found.get(b"XMP ", b""))
    plays = int.from_bytes(found.get(b"ANIM", b"")[4:6], "little")
    page = Page((height, width), 8, metadata, tags.orientation, tuple(delays), plays)
    return Picture(WEBP, [page], lambda _: pixels.decode("webp", source, n=-1), lossless=b"VP8 " not in kinds)


def write(file: BinaryIO, output: Output) -> None:
    (page,), rows = output.pages, output.rows
    metadata, (height, width) = page.metadata, page.size
    profile = metadata.colour.profile(grey=False)

    def encode(change: tuple[int, int, np.ndarray]) -> tuple[bytes, bytes]:
        top, left, box = change
        if output.quality is None:
            options = {"lossless": True, "exact": True, "effort": 1, "Q": 25}
        else:
            options = {"Q": output.quality, "smart_subsample": True, "effort": 3 if height * width < LARGE else 2}
        coded = pixels.from_array(box).webpsave_buffer(keep="none", **options)
        parts = [(kind, place) for kind, place in chunks(coded, 12, len(coded)) if kind in (b"ALPH", b"VP8 ", b"VP8L")]
        where = triples(left // 2, top // 2, box.shape[1] - 1, len(box) - 1)
        return where, b"".join(chunk(kind, coded[place]) for kind, place in parts)

    present = {HAS_ICC: profile, HAS_ALPHA: rows.channels in (2, 4), HAS_EXIF: metadata.exif, HAS_XMP: metadata.xmp}
    flags = sum(flag for flag, there in (present | {ANIMATED: page.delays}).items() if there)
    file.write(b"RIFF\0\0\0\0WEBP" + chunk(b"VP8X", struct.pack("<I", flags) + triples(width - 1, height - 1)))
    file.write(chunk(b"ICCP", profile))
    if page.delays:
        file.write(chunk(b"ANIM", struct.pack("<4xH", min(page.plays, 65535))))
    for index, (where, coded) in enumerate(in_parallel(encode, changes(rows, page))):
        file.write(
            chunk(b"ANMF", where + triples(round(page.delays[index])) + REPLACE + coded) if page.delays else coded
        )
    file.write(chunk(b"EXIF", metadata.exif.block()) + chunk(b"XMP ", metadata.xmp) + chunk(b"HIMB", output.stamp))
    length = file.tell() - 8
    file.seek(4)
    file.write(struct.pack("<I", length))

"""GIF. The frames wait in a temporary file, as libvips takes an animation as one tall picture."""

import os
import re
import struct
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

import pyvips

from himamba_cli.pictures import pixels
from himamba_cli.pictures.formats import GIF
from himamba_cli.pictures.metadata import COMMENT
from himamba_cli.pictures.metadata.colour import Colour
from himamba_cli.pictures.metadata.text import text_of
from himamba_cli.pictures.output import Output
from himamba_cli.pictures.picture import Data, Page, Picture, Source

EXTENSION, IMAGE, TRAILER = 0x21, 0x2C, 0x3B
BLOCK = re.compile(rb"\0*[\x21\x2c]")  # some writers end a block twice
CONTROL, COMMENTARY, APPLICATION = 0xF9, 0xFE, 0xFF
XMP = b"XMP DataXMP"
# XMP is stored without lengths. A decoder takes its letters for lengths, and wherever it lands here, is led to the end.
LANDING = bytes([1, *range(255, -1, -1), 0])


def palette_bytes(flags: int) -> int:
    return 3 << ((flags & 7) + 1) if flags & 0x80 else 0


def blocks(data: Data) -> Iterator[tuple[int, bytes, slice]]:
    """Each extension's label, content and place, and each frame's as IMAGE. A cut-off frame raises IndexError."""
    at = 13 + palette_bytes(data[10])
    while match := BLOCK.match(data, at):
        start = at = match.end() - 1
        parts = []
        if data[at] == IMAGE:
            label = IMAGE
            at += 11 + palette_bytes(data[at + 9])
        else:
            label = data[at + 1]
            at += 2
        while length := data[at]:
            if label != IMAGE:
                parts.append(data[at + 1 : at + 1 + length])
            at += length + 1
        at += 1
        yield label, b"".join(parts), slice(start, at)
    if data[at : at + 1] != bytes([TRAILER]) and data.find(bytes([EXTENSION, CONTROL, 4]), at) > 0:
        raise ValueError("frames beyond the damage")


def extension(label: int, *parts: bytes) -> bytes:
    pieces = [part[at : at + 255] for part in parts for at in range(0, len(part), 255)]
    return bytes([EXTENSION, label]) + b"".join(bytes([len(piece)]) + piece for piece in pieces) + b"\0"


def read(source: Source, data: Data) -> Picture:
    width, height = struct.unpack_from("<HH", data, 6)
    page, delays, delay = Page((height, width), plays=1), [], 0
    places = [slice(0, 13 + palette_bytes(data[10]))]
    for label, content, place in blocks(data):
        places.append(place)
        if label == CONTROL:
            delay = 10 * int.from_bytes(content[1:3], "little")
        elif label == IMAGE:
            delays.append(delay)
            delay = 0
        elif label == COMMENTARY:
            page.metadata.texts.append((COMMENT, text_of(content)))
        elif label == APPLICATION and content.startswith((b"NETSCAPE2.0\x01", b"ANIMEXTS1.0\x01")):
            repeats = int.from_bytes(content[12:14], "little")
            page.plays = repeats + 1 if repeats else 0
        elif label == APPLICATION and content.startswith(XMP):
            start = data.find(XMP) + len(XMP)
            page.metadata.xmp = data[start : data.find(LANDING[:4], start)]
        elif label == APPLICATION and content.startswith(b"ICCRGBG1012"):
            page.metadata.colour = Colour(content[11:])
    if any(first.stop != second.start for first, second in pairwise(places)):  # the decoder would stop at the gap
        source = b"".join(data[place] for place in places) + bytes([TRAILER])
    if height * width < 2**28:  # else it is refused by its size; the decoder corrects a canvas that a frame overflows
        header = pixels.load("gif", source)
        page.size = (header.height, header.width)
    page.delays = tuple(delays) if len(delays) > 1 else ()
    return Picture(GIF, [page], lambda _: pixels.decode("gif", source, n=-1))


def write(file: BinaryIO, output: Output) -> None:
    (page,), rows = output.pages, output.rows
    (height, width), channels = page.size, rows.channels
    with TemporaryDirectory(prefix="himamba-") as folder:
        spool = Path(folder, "frames")
        with spool.open("wb") as frames:
            frames.writelines(band.tobytes() for band in rows.bands(height * page.frames))
        image = pyvips.Image.rawload(os.fsencode(spool), width, height * page.frames, channels)
        if pixels.has_alpha(image):
            image = image[:-1].bandjoin(image[-1] > 127)
        image = image.copy(interpretation="b-w" if channels < 3 else "srgb")
        image.set_type(pyvips.GValue.array_int_type, "delay", [round(delay) for delay in page.delays or (0,)])
        image.set_type(pyvips.GValue.gint_type, "loop", page.plays)
        coded = image.gifsave_buffer(page_height=height, keep_duplicate_frames=True, interpalette_maxerror=0, effort=4)
        del image  # Windows deletes no open file
    file.write(coded[:-1])
    file.writelines(extension(COMMENTARY, text.encode()) for _, text in page.metadata.texts)
    if page.metadata.xmp:
        file.write(bytes([EXTENSION, APPLICATION, len(XMP)]) + XMP + page.metadata.xmp + LANDING)
    file.write(extension(APPLICATION, b"HIMAMBA 1.0", output.stamp) + bytes([TRAILER]))

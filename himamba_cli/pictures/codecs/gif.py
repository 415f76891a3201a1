"""GIF. Frames are coded on all cores, each with a palette of its own, and joined."""

import re
import struct
from collections.abc import Iterator
from functools import reduce
from itertools import chain, pairwise
from typing import BinaryIO, NamedTuple

import numpy as np

from himamba_cli.pictures import pixels
from himamba_cli.pictures.formats import GIF
from himamba_cli.pictures.metadata import COMMENT
from himamba_cli.pictures.metadata.colour import Colour
from himamba_cli.pictures.metadata.text import text_of
from himamba_cli.pictures.output import Output, in_parallel
from himamba_cli.pictures.picture import Data, Page, Picture, Source

EXTENSION, IMAGE, TRAILER = 0x21, 0x2C, 0x3B
BLOCK = re.compile(rb"\0*[\x21\x2c]")  # some writers end a block twice
CONTROL, COMMENTARY, APPLICATION = 0xF9, 0xFE, 0xFF
KEEP, CLEAR, HAS_TRANSPARENCY = 4, 8, 1  # flags of a control block
SPARE_COLOUR = 255  # libvips makes palettes of 255 colours at most
LOOP, XMP = b"NETSCAPE2.0", b"XMP DataXMP"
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
        elif label == APPLICATION and content.startswith((LOOP + b"\x01", b"ANIMEXTS1.0\x01")):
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
    frames = (rows.take(page.size[0]) for _ in range(page.frames))
    for index, (coded, clears) in enumerate(in_parallel(encode, steps(frames))):
        palette = coded[13 : 13 + palette_bytes(coded[10])]
        found = {label: (content, coded[place]) for label, content, place in blocks(coded)}
        control, image = found[CONTROL][0], found[IMAGE][1]
        if index:
            image = image[:9] + bytes([0x80 | coded[10] & 7]) + palette + image[10:]
        else:
            file.write(coded[:13] + palette)
            if page.delays and page.plays != 1:
                file.write(extension(APPLICATION, LOOP, struct.pack("<BH", 1, min(max(page.plays - 1, 0), 65535))))
        # Decoders clear to an opaque background after a frame that names no transparent colour.
        flags = CLEAR | HAS_TRANSPARENCY if clears else KEEP | control[0] & HAS_TRANSPARENCY
        transparent = control[3] if control[0] & HAS_TRANSPARENCY else SPARE_COLOUR
        delay = min(round(page.delays[index] / 10), 65535) if page.delays else 0
        file.write(extension(CONTROL, struct.pack("<BHB", flags, delay, transparent)) + image)
    file.writelines(extension(COMMENTARY, text.encode()) for _, text in page.metadata.texts)
    if page.metadata.xmp:
        file.write(bytes([EXTENSION, APPLICATION, len(XMP)]) + XMP + page.metadata.xmp + LANDING)
    file.write(extension(APPLICATION, b"HIMAMBA 1.0", output.stamp) + bytes([TRAILER]))


class Step(NamedTuple):
    frame: np.ndarray
    beneath: np.ndarray | None  # the frame before, if it stays on the canvas
    clears: bool  # the canvas after it, since nothing else makes a pixel transparent again


def steps(frames: Iterator[np.ndarray]) -> Iterator[Step]:
    first, beneath = next(frames), None
    for frame, following in pairwise(chain([first], frames, [first])):
        clears = frame.shape[2] in (2, 4) and bool((is_opaque(frame) > is_opaque(following)).any())
        yield Step(frame, beneath, clears)
        beneath = None if clears else frame


def is_opaque(frame: np.ndarray) -> np.ndarray:
    return frame[..., -1] > 127 if frame.shape[2] in (2, 4) else np.ones(frame.shape[:2], bool)


def encode(step: Step) -> tuple[bytes, bool]:
    """A GIF of one frame. What stays as it was shows through, so that its dithering does not flicker."""
    frame, drawn = step.frame, is_opaque(step.frame)
    if step.beneath is not None:
        changed = reduce(np.logical_or, np.moveaxis(frame != step.beneath, 2, 0))
        changed[:, 1:-1] |= changed[:, :-2] & changed[:, 2:]  # a hole of one pixel costs more than its colour
        drawn &= changed
    layers = np.dstack([frame[..., : 1 if frame.shape[2] < 3 else 3], drawn * np.uint8(255)])
    return pixels.from_array(layers).gifsave_buffer(effort=4), step.clears

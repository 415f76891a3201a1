"""PNG and APNG. Bands of rows are deflated on all cores and joined into one stream."""

import re
import struct
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import count
from typing import BinaryIO

import numpy as np
from isal import isal_zlib

from himamba_cli.pictures import pixels
from himamba_cli.pictures.formats import PNG
from himamba_cli.pictures.metadata import Metadata, attachments, photoshop
from himamba_cli.pictures.metadata.colour import Colour
from himamba_cli.pictures.metadata.exif import Exif
from himamba_cli.pictures.output import Output, Rows, changes, in_parallel
from himamba_cli.pictures.picture import Data, Page, Picture, Source, Unsupported

SIGNATURE = b"\x89PNG\r\n\x1a\n"
COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}
COLOUR_CHUNKS = (b"gAMA", b"cHRM", b"sRGB", b"cICP", b"mDCV", b"cLLI")
FRAME_CONTROL = struct.Struct(">5I2H2B")  # sequence, width, height, left, top, delay's fraction, disposal, blending
XMP_KEY = "XML:com.adobe.xmp"
RAW_PROFILE = "Raw profile type "  # how GIMP and ImageMagick store other formats' metadata, in hexadecimal
METRE = 1 / 0.0254
MOST_TEXT = 256 * 2**20
# ImageMagick repeats EXIF tags as text, and believes them when it reads the file again.
STALE_TEXT = re.compile(r"(exif|tiff):(thumbnail:|Orientation|Pixel.Dimension|(Exif)?Image(Width|Length)|.Resolution)")
LEVEL = 2
UP = 2


def chunks(data: Data) -> Iterator[tuple[bytes, slice]]:
    at, kind = len(SIGNATURE), b""
    while kind != b"IEND" and at + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, at)
        yield kind, slice(at + 8, at + 8 + length)
        at += length + 12


def chunk(kind: bytes, content: bytes) -> bytes:
    return b"".join((len(content).to_bytes(4), kind, content, isal_zlib.crc32(content, zlib.crc32(kind)).to_bytes(4)))


def read(source: Source, data: Data) -> Picture:
    found: dict[bytes, bytes] = {}
    metadata, poster, unpacked = Metadata(), False, 0
    delays: list[float] = []
    for kind, place in chunks(data):
        if kind in (b"tEXt", b"zTXt", b"iTXt"):
            with suppress(ValueError, zlib.error):
                unpacked += read_text(kind, data[place], metadata)
            if unpacked >= MOST_TEXT:
                raise Unsupported(f"it holds over {MOST_TEXT >> 20} MB of text; save it without its metadata")
        elif kind == b"fcTL":
            numerator, denominator = FRAME_CONTROL.unpack(data[place])[5:7]
            delays.append(1000 * numerator / (denominator or 100))
        elif kind == b"IDAT":
            poster = not delays
        elif kind != b"fdAT":
            found[kind] = data[place]
    width, height, depth = struct.unpack_from(">IIB", found[b"IHDR"])
    icc = b""
    with suppress(zlib.error):
        icc = inflate(found.get(b"iCCP", b"").partition(b"\0")[2][1:])
    cicp = (found[b"cICP"][0], found[b"cICP"][1]) if b"cICP" in found else None
    metadata.colour = Colour(icc, cicp, {kind: found[kind] for kind in COLOUR_CHUNKS if kind in found})
    metadata.exif = Exif.parse(found[b"eXIf"]) if b"eXIf" in found else metadata.exif
    across, down, in_metres = struct.unpack_from(">IIB", found.get(b"pHYs", b"") + bytes(9))
    if in_metres and across and down:
        metadata.dpi = (whole_dpi(across), whole_dpi(down))
    if b"caBX" in found:
        metadata.dropped.add(attachments.CREDENTIALS)
    page = Page((height, width), max(depth, 8), metadata, metadata.exif.orientation)
    if b"acTL" not in found or not delays:
        return Picture(PNG, [page], lambda _: pixels.decode("png", source, unlimited=True))
    frames, page.plays = struct.unpack(">II", found[b"acTL"])
    if len(delays) < frames:
        raise EOFError
    page.delays, page.poster = tuple(delays), poster
    return Picture(PNG, [page], lambda _: pixels.stacked(compose(data, found, page)))


def whole_dpi(per_metre: int) -> float:
    """300 dpi is stored as 11811 to the metre, and must not come back as 299.9994."""
    dpi = per_metre / METRE
    return round(dpi) if abs(round(dpi) * METRE - per_metre) < 1 else dpi


def inflate(packed: bytes) -> bytes:
    return zlib.decompressobj().decompress(packed, MOST_TEXT) if packed else b""


def read_text(kind: bytes, content: bytes, metadata: Metadata) -> int:
    """Gives the text's length when unpacked."""
    name, body = content.split(b"\0", 1)
    key = name.decode("latin-1")
    if kind == b"iTXt":
        _, _, words = body[2:].split(b"\0", 2)
        body = inflate(words) if body[0] else words
    elif kind == b"zTXt":
        body = inflate(body[1:])
    if len(body) == MOST_TEXT:
        return len(body)
    profile = key.removeprefix(RAW_PROFILE).lower() if key.startswith(RAW_PROFILE) else None
    if profile in ("exif", "app1", "xmp", "iptc", "8bim"):
        body = bytes.fromhex(body.lstrip().split(b"\n", 2)[2].decode())  # after its name and length
    if key == XMP_KEY or profile == "xmp":
        metadata.xmp = body
    elif profile in ("exif", "app1"):
        metadata.exif = Exif.parse(body)
    elif profile in ("iptc", "8bim"):
        metadata.photoshop = body if body.startswith(b"8BIM") else photoshop.with_iptc(metadata.photoshop, body)
    elif not STALE_TEXT.match(key):
        metadata.texts.append((key, body.decode("utf-8" if kind == b"iTXt" else "latin-1", "replace")))
    return len(body)


def compose(data: Data, found: dict[bytes, bytes], page: Page) -> Iterator[np.ndarray]:
    """Each frame of an APNG as it is shown, by decoding it as a PNG of its own and laying it on the canvas."""
    cleared_after = (0, *page.size[::-1], 0, 0, 0, 0, 1, 0)
    frames: list[tuple[tuple, list[bytes]]] = [(cleared_after, [])] if page.poster else []
    for kind, place in chunks(data):
        if kind == b"fcTL":
            frames.append((FRAME_CONTROL.unpack(data[place]), []))
        elif kind in (b"IDAT", b"fdAT"):
            frames[-1][1].append(chunk(b"IDAT", data[place][4 * (kind == b"fdAT") :]))
    palette = [chunk(kind, found[kind]) for kind in (b"PLTE", b"tRNS") if kind in found]
    canvas = None
    for (_, width, height, left, top, _, _, disposal, blend), parts in frames:
        header = chunk(b"IHDR", struct.pack(">II", width, height) + found[b"IHDR"][8:])
        image = pixels.load("png", b"".join([SIGNATURE, header, *palette, *parts, chunk(b"IEND", b"")]))
        patch = pixels.to_array(image)
        canvas = np.zeros((*page.size, image.bands), patch.dtype) if canvas is None else canvas
        box = canvas[top : top + height, left : left + width]
        before = box.copy()
        box[:] = over(patch, before, pixels.peak(image)) if blend and pixels.has_alpha(image) else patch
        yield canvas.copy()
        if disposal:
            box[:] = before if disposal == 2 else 0


def over(front: np.ndarray, back: np.ndarray, opaque: int) -> np.ndarray:
    near = front[..., -1:] / np.float32(opaque)
    far = back[..., -1:] / np.float32(opaque) * (1 - near)
    colour = (front[..., :-1] * near + back[..., :-1] * far) / np.maximum(near + far, 1e-9)
    return np.concatenate([colour, (near + far) * opaque], -1).round()


def write(file: BinaryIO, output: Output) -> None:
    (page,), rows = output.pages, output.rows
    header = struct.pack(">IIBB3x", *page.size[::-1], page.depth, COLOUR_TYPES[rows.channels])
    file.write(SIGNATURE + chunk(b"IHDR", header) + chunk(b"hiMB", output.stamp))
    file.writelines(metadata_chunks(page.metadata, grey=rows.channels < 3))
    if page.delays:
        file.write(chunk(b"acTL", struct.pack(">II", len(page.delays), page.plays)))
    if page.poster or not page.delays:
        file.writelines(chunk(b"IDAT", part) for part in deflated(rows.bands(page.size[0])))
    if page.delays:
        sequence = count()
        for index, (top, left, box) in enumerate(changes(rows, page), start=page.poster):
            seconds = Fraction(page.delays[index - page.poster]) / 1000
            delay = seconds.limit_denominator(max(1, 65535 // (int(seconds) + 1))).as_integer_ratio()
            control = FRAME_CONTROL.pack(next(sequence), box.shape[1], len(box), left, top, *delay, 0, 0)
            file.write(chunk(b"fcTL", control))
            for part in deflated(Rows([box]).bands(len(box))):
                file.write(chunk(b"fdAT", next(sequence).to_bytes(4) + part) if index else chunk(b"IDAT", part))
    file.write(chunk(b"IEND", b""))


def metadata_chunks(metadata: Metadata, grey: bool) -> Iterator[bytes]:
    colour = metadata.colour
    if (colour.icc or not colour.png) and (profile := colour.profile(grey)):
        yield chunk(b"iCCP", b"ICC profile\0\0" + zlib.compress(profile))
    if colour.cicp and colour.hdr and not colour.png:
        yield chunk(b"cICP", bytes([*colour.cicp, 0, 1]))
    yield from (chunk(kind, content) for kind, content in colour.png.items())
    if metadata.dpi:
        yield chunk(b"pHYs", struct.pack(">IIB", *(min(round(dpi * METRE), 2**31 - 1) for dpi in metadata.dpi), 1))
    if metadata.exif:
        yield chunk(b"eXIf", metadata.exif.block())
    if metadata.xmp:
        yield chunk(b"iTXt", XMP_KEY.encode() + bytes(5) + metadata.xmp)
    if block := metadata.photoshop:
        lines = f"\nIPTC profile\n{len(block):8}\n" + block.hex("\n", -36) + "\n"
        yield chunk(b"zTXt", f"{RAW_PROFILE}iptc".encode() + bytes(2) + zlib.compress(lines.encode()))
    for key, text in metadata.texts:
        try:
            yield chunk(b"tEXt", f"{key}\0{text}".encode("latin-1"))
        except UnicodeEncodeError:
            yield chunk(b"iTXt", key.encode("latin-1") + bytes(5) + text.encode())


def deflated(bands: Iterable[np.ndarray]) -> Iterator[bytes]:
    """The parts of one zlib stream. Each band ends on a whole byte and refers to no other, so they can be joined."""

    def with_row_above() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        above = None
        for band in bands:
            yield band, np.zeros_like(band[:1]) if above is None else above
            above = band[-1:]

    def deflate(pair: tuple[np.ndarray, np.ndarray]) -> tuple[bytes, np.ndarray]:
        band, above = (
            np.ascontiguousarray(rows, rows.dtype.newbyteorder(">")).view(np.uint8).reshape(len(rows), -1)
            for rows in pair
        )
        filtered = np.empty((len(band), 1 + band.shape[1]), np.uint8)
        filtered[:, 0] = UP
        np.subtract(band[:1], above, out=filtered[:1, 1:])
        np.subtract(band[1:], band[:-1], out=filtered[1:, 1:])
        deflater = isal_zlib.compressobj(LEVEL, wbits=-15)
        return deflater.compress(filtered.data) + deflater.flush(isal_zlib.Z_SYNC_FLUSH), filtered

    start, checksum = b"\x78\x5e", 1
    for part, filtered in in_parallel(deflate, with_row_above()):
        yield start + part
        start, checksum = b"", isal_zlib.adler32(filtered.data, checksum)
    yield b"\x03\x00" + checksum.to_bytes(4)  # an empty last block

"""AVIF. Pillow does animation and grey but only 8 bits; libvips does more bits and lossless colour, in stills."""

import struct
from collections.abc import Iterator
from io import BytesIO
from itertools import islice, repeat
from typing import BinaryIO

import pyvips
from PIL import Image, ImageSequence
from PIL.AvifImagePlugin import AvifImageFile

from himamba_cli.pictures import pixels
from himamba_cli.pictures.codecs import boxes
from himamba_cli.pictures.codecs.boxes import PROPERTIES
from himamba_cli.pictures.codecs.pillow import as_file, pixels_of
from himamba_cli.pictures.formats import AVIF
from himamba_cli.pictures.metadata import Metadata, exif
from himamba_cli.pictures.metadata.colour import BT601, IDENTITY, Colour
from himamba_cli.pictures.output import Output
from himamba_cli.pictures.picture import Data, Page, Picture, Source, Unsupported

HIGH_DEPTH, TWELVE_BITS, MONOCHROME = 0x40, 0x20, 0x10
CODE_POINTS = struct.Struct(">4sHHHB")  # nclx, primaries, transfer, matrix, range
FULL_RANGE = 0x80
SPEED = 8


def read(source: Source, data: Data) -> Picture:
    boxes.check_whole(data)
    image = AvifImageFile(as_file(data))
    flags = [data[place][2] for place in boxes.find(data, f"{PROPERTIES}/av1C")] or [0]
    depth = 12 if flags[0] & TWELVE_BITS else 10 if flags[0] & HIGH_DEPTH else 8
    colours = [data[place] for place in boxes.find(data, f"{PROPERTIES}/colr")]
    codes = next((CODE_POINTS.unpack_from(colour) for colour in colours if colour.startswith(b"nclx")), None)
    colour = Colour(image.info.get("icc_profile", b""), (codes[1], codes[2]) if codes else None)
    tags = exif.Exif.parse(image.info.get("exif"))  # Pillow puts the container's turn and mirror into it
    metadata = Metadata(colour, exif=tags, xmp=image.info.get("xmp", b""), dropped=boxes.attached(data))
    page = Page(image.size[::-1], depth, metadata, tags.orientation)
    if image.n_frames > 1:
        if colour.hdr:
            raise Unsupported("an HDR AVIF animation would lose its range here; use `himamba video`")
        page.delays, page.plays = tuple(islice(delays_of(data), image.n_frames)), plays_of(data)
    elif depth > 8:
        header = pixels.load("heif", source, unlimited=True)
        page = Page((header.height, header.width), depth, metadata.resized(1, 1, tags.orientation))  # comes upright

    def decode(_: int) -> pyvips.Image:
        if depth > 8 and not page.delays:
            decoded = pixels.widened(pixels.decode("heif", source, unlimited=True), depth)
        else:
            decoded = pixels.stacked(pixels_of(frame) for frame in ImageSequence.Iterator(image))
        return decoded[2:] if decoded.bands > 2 and all(flag & MONOCHROME for flag in flags) else decoded

    return Picture(AVIF, [page], decode, lossless=codes is not None and codes[3] == IDENTITY)


def field(data: boxes.Whole, path: str, narrow: int, wide: int, size: int = 0) -> list[slice]:
    """Where a number is in each box on a path. Version 1 of a box has wider times, so the number stands elsewhere."""
    return [
        slice(place.start + at, place.start + at + (size or width))
        for place in boxes.find(data, path)
        for at, width in [(wide, 8) if data[place.start] else (narrow, 4)]
    ]


def delays_of(data: Data) -> Iterator[float]:
    ticks = int.from_bytes(data[field(data, "moov/trak/mdia/mdhd", 12, 20, size=4)[0]])
    for count, length in struct.iter_unpack(">II", data[boxes.find(data, "moov/trak/mdia/minf/stbl/stts")[0]][8:]):
        yield from repeat(1000 * length / ticks, count)


def plays_of(data: Data) -> int:
    """A track that repeats lasts as long as all its plays, or all ones for ever."""
    edits = boxes.find(data, "moov/trak/edts/elst")
    if not edits or not data[edits[0]][3] & 1:
        return 1 if edits else 0
    once = int.from_bytes(data[field(data, "moov/trak/edts/elst", 8, 8)[0]])
    plays = -(-int.from_bytes(data[field(data, "moov/trak/tkhd", 20, 28)[0]]) // max(once, 1))
    return plays if plays < 2**16 else 0


def write(file: BinaryIO, output: Output) -> None:
    (page,), rows = output.pages, output.rows
    grey = rows.channels == 1 and page.depth == 8
    colour = page.metadata.colour
    profile = b"" if colour.hdr else colour.profile(grey)
    if page.delays or grey or (page.depth == 8 and output.quality is not None):
        coded = encode_with_pillow(output, profile)
    else:
        coded = encode_with_libvips(output, profile)
    if colour.hdr and colour.cicp:
        set_code_points(coded, *colour.cicp, lossless=output.quality is None)
    if page.frames > 1 and page.plays:
        once = int.from_bytes(coded[field(coded, "moov/trak/edts/elst", 8, 8)[0]])
        for place in field(coded, "moov/trak/tkhd", 20, 28) + field(coded, "moov/mvhd", 16, 24):
            coded[place] = (once * page.plays).to_bytes(place.stop - place.start)
    file.write(coded + boxes.box(b"free", output.stamp))


def encode_with_pillow(output: Output, profile: bytes) -> bytearray:
    (page,), rows = output.pages, output.rows
    frames = [rows.take(page.size[0]) for _ in range(page.frames)]
    first, *others = (Image.fromarray(frame[..., 0] if frame.shape[2] == 1 else frame) for frame in frames)
    coded = BytesIO()
    first.save(
        coded,
        "AVIF",
        save_all=True,
        append_images=others,
        duration=[max(round(delay), 1) for delay in page.delays or (1,)],
        quality=output.quality or 100,
        subsampling="4:0:0" if first.mode == "L" else "4:4:4",
        speed=SPEED,
        icc_profile=profile,
        exif=page.metadata.exif.block(),
        xmp=page.metadata.xmp,
    )
    return bytearray(coded.getbuffer())


def encode_with_libvips(output: Output, profile: bytes) -> bytearray:
    (page,), metadata = output.pages, output.pages[0].metadata
    array = output.rows.take(page.size[0])
    image = pixels.from_array(array << (16 - page.depth) if page.depth > 8 else array).copy()
    blocks = {"icc": profile, "exif": metadata.exif.block(), "xmp": metadata.xmp}
    fields = {"icc": "icc-profile-data", "exif": "exif-data", "xmp": "xmp-data"}
    for name, block in blocks.items():
        if block:
            image.set_type(pyvips.GValue.blob_type, fields[name], exif.PREFIX * (name == "exif") + block)
    if metadata.dpi:  # libvips writes its own resolution into EXIF
        image = image.copy(xres=metadata.dpi[0] / 25.4, yres=metadata.dpi[1] / 25.4)
    placeholder = {"profile": "srgb"} if metadata.colour.hdr and output.quality is not None else {}
    return bytearray(
        image.heifsave_buffer(
            compression="av1",
            bitdepth=page.depth,
            lossless=output.quality is None,
            Q=output.quality or 100,
            subsample_mode="off",
            effort=9 - SPEED,
            keep=":".join(name for name, block in blocks.items() if block) or "none",
            **placeholder,
        )
    )


def set_code_points(coded: bytearray, primaries: int, transfer: int, lossless: bool) -> None:
    """Neither encoder takes code points, so they replace the first colour box. What is left over becomes padding."""
    place = boxes.find(coded, f"{PROPERTIES}/colr")[0]
    old = coded[place]
    matrix, levels = (
        CODE_POINTS.unpack(old)[3:] if old.startswith(b"nclx") else (IDENTITY if lossless else BT601, FULL_RANGE)
    )
    spare = len(old) - CODE_POINTS.size
    parents = [boxes.find(coded, path)[0] for path in ("meta", "meta/iprp", PROPERTIES)]
    if spare:
        coded[parents[0].stop : parents[0].stop] = boxes.box(b"free", bytes(spare - 8))
    coded[place] = CODE_POINTS.pack(b"nclx", primaries, transfer, matrix, levels)
    for shrunk in (*parents, place):
        struct.pack_into(">I", coded, shrunk.start - 8, shrunk.stop - shrunk.start + 8 - spare)

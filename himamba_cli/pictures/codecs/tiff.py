"""TIFF, with pages of any sizes and kinds. Strips are deflated on all cores."""

import os
from typing import BinaryIO

import numpy as np
import pyvips
from isal import isal_zlib as zlib
from PIL.Image import DecompressionBombError
from PIL.TiffImagePlugin import TiffImageFile

from himamba_cli.pictures import pixels
from himamba_cli.pictures.codecs.pillow import as_file, pixels_of
from himamba_cli.pictures.formats import TIFF
from himamba_cli.pictures.metadata import Metadata, exif, photoshop
from himamba_cli.pictures.metadata.colour import Colour
from himamba_cli.pictures.metadata.ifd import BYTE, LAYERS, LONG, LONG8, SHORT, UNDEFINED, Directory, Layout, Tag
from himamba_cli.pictures.output import Output, in_parallel
from himamba_cli.pictures.picture import Data, Page, Picture, Source, Unsupported

KIND, WIDTH, HEIGHT, BITS, COMPRESSION, PHOTOMETRIC, STRIP_OFFSETS = 254, 256, 257, 258, 259, 262, 273
SAMPLES, ROWS_PER_STRIP, STRIP_BYTES, PREDICTOR, EXTRA_SAMPLES, SAMPLE_FORMAT, DNG = 277, 278, 279, 317, 338, 339, 50706
PREVIEW_OR_MASK = 0b101
GREY, RGB, DEFLATE, DIFFERENCES, STRAIGHT_ALPHA, UNSIGNED, FLOAT = 1, 2, 8, 2, 2, 1, 3
CMYK, YCBCR, LAB, JPEG = 5, 6, 8, 7
COMMON_COMPRESSIONS = {1, 2, 3, 4, 5, JPEG, DEFLATE, 32773, 32946, 50001}
RARE_COMPRESSIONS = {6, 34925, 50000}  # old scanners' JPEG, LZMA, Zstandard
LONGEST_CLASSIC = 3_900_000_000  # bytes of pixels; beyond, offsets may need BigTIFF's 64 bits


def read(source: Source, data: Data) -> Picture:
    layout = Layout.of(data)
    chain: dict[int, Directory] = {}
    at = layout.first(data)
    while at and at not in chain:
        chain[at], at = layout.read(data, at)
    directories = list(chain.values())
    if DNG in directories[0].tags:
        raise Unsupported("this is a camera's raw file; develop it to a TIFF first")
    numbers = [n for n, directory in enumerate(directories) if not int(directory.number(KIND)) & PREVIEW_OR_MASK] or [0]

    def decode(index: int) -> pyvips.Image:
        if needs_pillow(directories[numbers[index]]):
            file = TiffImageFile(as_file(data))
            file.seek(numbers[index])
            try:
                return pixels.from_array(pixels_of(file))
            except DecompressionBombError as error:
                raise Unsupported("it is too large for this kind of TIFF; save it as RGB with LZW or ZIP") from error
        image = pixels.decode("tiff", source, page=numbers[index], unlimited=True)
        extra = directories[numbers[index]].tags.get(EXTRA_SAMPLES, Tag(SHORT, ())).values
        colours = image.bands - len(extra)
        alpha = [colours + n for n, meaning in enumerate(extra) if meaning][:1]
        return image[[*range(colours), *alpha]] if len(alpha) < len(extra) else image

    return Picture(TIFF, [describe(directories[number], layout.order) for number in numbers], decode)


def needs_pillow(directory: Directory) -> bool:
    """For what the libvips wheel lacks or misreads."""
    compression, space, bits = (directory.number(tag, 1) for tag in (COMPRESSION, PHOTOMETRIC, BITS))
    if bits not in (1, 2, 4, 8, 16, 32) or compression not in COMMON_COMPRESSIONS | RARE_COMPRESSIONS:
        raise Unsupported(
            f"a TIFF of {bits} bits with compression {compression} cannot be read; save it with LZW or ZIP"
        )
    if compression in RARE_COMPRESSIONS and (bits > 8 or space == CMYK):
        raise Unsupported("this TIFF's compression is read only for 8-bit grey and RGB; save it with LZW or ZIP")
    return compression in RARE_COMPRESSIONS or (space == YCBCR and compression != JPEG) or (space == LAB and bits == 8)


def describe(directory: Directory, order: str) -> Page:
    tags = exif.Exif(directory, order)
    resources = photoshop.with_iptc(directory.blob(exif.PHOTOSHOP, order), directory.blob(exif.IPTC, order))
    colour = Colour(directory.blob(exif.ICC, order))
    metadata = Metadata(colour, exif=tags, xmp=directory.blob(exif.XMP, order), photoshop=resources)
    if LAYERS in directory.tags:
        metadata.dropped.add("Photoshop layers")
    if 0 in directory.tags.get(EXTRA_SAMPLES, Tag(SHORT, ())).values:
        metadata.dropped.add("extra channels")
    if directory.number(PHOTOMETRIC) == LAB:
        metadata.dropped.add("Lab (now sRGB)")
    bits = directory.number(BITS, 1)
    depth = 32 if directory.number(SAMPLE_FORMAT) == FLOAT else 16 if bits > 8 else 8
    page = Page((int(directory.number(HEIGHT)), int(directory.number(WIDTH))), depth, metadata, tags.orientation)
    return Page(page.upright_size, depth, metadata) if needs_pillow(directory) else page  # Pillow turns it upright


def write(file: BinaryIO, output: Output) -> None:
    first, rows = output.pages[0].metadata.exif, output.rows
    channels = rows.channels if len(output.pages) == 1 else 4
    layout = Layout(
        first.order, sum(page.pixels * channels * page.depth // 8 for page in output.pages) > LONGEST_CLASSIC
    )
    start, note_offset = first.start(layout.header(0))
    file.write(start)
    link = layout.pointer.size

    def deflate(band: np.ndarray) -> bytes:
        differences = band.copy()
        if band.dtype != np.float32:
            differences[:, 1:] -= band[:, :-1]
        return zlib.compress(differences.astype(layout.order + band.dtype.char, copy=False).data, 2)

    for page in output.pages:
        directory = directory_for(page, rows.channels, rows.band_height())
        offsets, lengths = [], []
        for strip in in_parallel(deflate, rows.bands(page.size[0])):
            offsets.append(file.tell())
            lengths.append(file.write(strip))
        directory.tags[STRIP_OFFSETS] = Tag(LONG8 if layout.big else LONG, tuple(offsets))
        directory.tags[STRIP_BYTES] = Tag(LONG, tuple(lengths))
        file.write(bytes(file.tell() % 2))
        here = file.tell()
        file.write(layout.write(directory, here, note_offset))
        file.seek(link)
        file.write(layout.pointer.pack(here))
        file.seek(0, os.SEEK_END)
        link, note_offset = here + layout.table_size(directory), 0
    file.write(output.stamp)


def directory_for(page: Page, channels: int, strip_height: int) -> Directory:
    metadata, floating = page.metadata, page.depth == 32
    iptc = photoshop.iptc_of(metadata.photoshop)
    tags = {
        WIDTH: Tag(LONG, (page.size[1],)),
        HEIGHT: Tag(LONG, (page.size[0],)),
        BITS: Tag(SHORT, (page.depth,) * channels),
        COMPRESSION: Tag(SHORT, (DEFLATE,)),
        PHOTOMETRIC: Tag(SHORT, (GREY if channels < 3 else RGB,)),
        SAMPLES: Tag(SHORT, (channels,)),
        ROWS_PER_STRIP: Tag(LONG, (strip_height,)),
        PREDICTOR: Tag(SHORT, (1 if floating else DIFFERENCES,)),
        SAMPLE_FORMAT: Tag(SHORT, (FLOAT if floating else UNSIGNED,) * channels),
        EXTRA_SAMPLES: Tag(SHORT, (STRAIGHT_ALPHA,) if channels in (2, 4) else ()),
        exif.ICC: Tag(UNDEFINED, metadata.colour.profile(grey=channels < 3)),
        exif.XMP: Tag(BYTE, metadata.xmp),
        exif.IPTC: Tag(LONG, iptc + bytes(-len(iptc) % 4)),
        exif.PHOTOSHOP: Tag(BYTE, metadata.photoshop),
    }
    tags |= exif.resolution_tags(metadata.dpi) if metadata.dpi else {}
    root = metadata.exif.root
    return Directory(root.tags | {number: tag for number, tag in tags.items() if tag.values}, root.children)

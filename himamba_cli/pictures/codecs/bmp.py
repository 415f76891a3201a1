"""BMP."""

import struct
from typing import BinaryIO

import numpy as np
from PIL.BmpImagePlugin import BmpImageFile

from himamba_cli.pictures import pixels
from himamba_cli.pictures.codecs.pillow import as_file, blue_first, pixels_of, without_padding
from himamba_cli.pictures.codecs.png import METRE, whole_dpi
from himamba_cli.pictures.formats import BMP
from himamba_cli.pictures.metadata import Metadata
from himamba_cli.pictures.metadata.colour import Colour
from himamba_cli.pictures.output import Output
from himamba_cli.pictures.picture import Data, Page, Picture, Source

FILE_HEADER = 14
BIT_FIELDS = 3
ALPHA_MASKS = struct.pack("<4I4s48x", 0xFF0000, 0xFF00, 0xFF, 0xFF000000, b"BGRs")
GREYS = bytes(channel for level in range(256) for channel in (level, level, level, 0))


def read(source: Source, data: Data) -> Picture:
    image = BmpImageFile(as_file(data))
    metadata = Metadata()
    if min(dpi := image.info.get("dpi", (0, 0))) > 0:
        metadata.dpi = (whole_dpi(round(dpi[0] * METRE)), whole_dpi(round(dpi[1] * METRE)))
    if data[FILE_HEADER] == 124 and data[70:74] == b"DEBM":  # a version 5 header, with an embedded profile
        offset, length = struct.unpack_from("<II", data, 126)
        metadata.colour = Colour(data[FILE_HEADER + offset : FILE_HEADER + offset + length])
    page = Page(image.size[::-1], 8, metadata)
    return Picture(BMP, [page], lambda _: pixels.from_array(without_padding(pixels_of(image))))


def write(file: BinaryIO, output: Output) -> None:
    (page,), rows = output.pages, output.rows
    (height, width), channels = page.size, 4 if rows.channels == 2 else rows.channels
    stride = -(-width * channels // 4) * 4
    masks, palette = ALPHA_MASKS * (channels == 4), GREYS * (channels == 1)
    density = [min(round(dpi * METRE), 2**31 - 1) for dpi in page.metadata.dpi or (0, 0)]
    shape = (40 + len(masks), width, height, 1, 8 * channels, BIT_FIELDS if masks else 0, stride * height)
    header = struct.pack("<IiiHHIIiiI4x", *shape, *density, len(palette) // 4) + masks + palette + output.stamp
    start = FILE_HEADER + len(header)
    end = start + stride * height
    file.write(struct.pack("<2sI4xI", b"BM", end, start) + header)
    for band in rows.bands(height):  # the bottom row comes first in the file
        stored = np.zeros((len(band), stride), np.uint8)
        stored[::-1, : width * channels] = blue_first(band).reshape(len(band), -1)
        end -= stored.nbytes
        file.seek(end)
        file.write(stored.data)

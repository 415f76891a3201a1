"""TGA."""

import struct
from typing import BinaryIO

import pyvips
from PIL.TgaImagePlugin import TgaImageFile

from himamba_cli.pictures import pixels
from himamba_cli.pictures.codecs.pillow import as_file, blue_first, pixels_of, without_padding
from himamba_cli.pictures.formats import TGA
from himamba_cli.pictures.output import Output
from himamba_cli.pictures.picture import Data, Page, Picture, Source

TRUE_COLOUR, GREY, TOP_FIRST, ALPHA_BITS = 2, 3, 0x20, 0x0F
FOOTER = bytes(8) + b"TRUEVISION-XFILE.\0"


def read(source: Source, data: Data) -> Picture:
    image = TgaImageFile(as_file(data))
    declares_alpha = data[17] & ALPHA_BITS

    def decode(_: int) -> pyvips.Image:
        array = pixels_of(image)
        return pixels.from_array(array if declares_alpha else without_padding(array))

    return Picture(TGA, [Page(image.size[::-1])], decode)


def write(file: BinaryIO, output: Output) -> None:
    (page,), rows = output.pages, output.rows
    channels = rows.channels
    kind, layout = GREY if channels < 3 else TRUE_COLOUR, TOP_FIRST | (8 if channels in (2, 4) else 0)
    file.write(struct.pack("<BxB9xHHBB", len(output.stamp), kind, *page.size[::-1], 8 * channels, layout))
    file.write(output.stamp)
    file.writelines((band if kind == GREY else blue_first(band)).tobytes() for band in rows.bands(page.size[0]))
    file.write(FOOTER)

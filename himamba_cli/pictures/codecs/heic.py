"""HEIC, through pillow-heif. libheif turns the picture upright, so EXIF's orientation is not applied again."""

from typing import BinaryIO

import numpy as np
import pillow_heif
import pyvips

from himamba_cli.pictures import pixels
from himamba_cli.pictures.codecs import boxes
from himamba_cli.pictures.formats import HEIC
from himamba_cli.pictures.metadata import Metadata, attachments, exif
from himamba_cli.pictures.metadata.colour import BT601, IDENTITY, SRGB, Colour
from himamba_cli.pictures.output import Output
from himamba_cli.pictures.picture import Data, Page, Picture, Source

LIGHT_LEVELS = ("content_light_level", "mastering_display_colour_volume", "ambient_viewing_environment")
MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


def read(source: Source, data: Data) -> Picture:
    boxes.check_whole(data)
    file = pillow_heif.open_heif(data[:], convert_hdr_to_8bit=False)
    images = sorted(file, key=lambda image: not image.info["primary"])
    pages = [describe(image) for image in images]
    if boxes.find(data, f"{boxes.PROPERTIES}/irot") or boxes.find(data, f"{boxes.PROPERTIES}/imir"):
        for page in pages:  # tagged faces are placed on the picture as it is stored
            page.metadata = page.metadata.resized(1, 1, page.metadata.exif.orientation)
    pages[0].metadata.dropped |= boxes.attached(data)
    if boxes.find(data, "moov"):
        pages[0].metadata.dropped.add(attachments.MOTION_CLIP)

    def decode(index: int) -> pyvips.Image:
        image = pixels.widened(pixels.from_array(np.asarray(images[index])), pages[index].depth)
        if images[index].premultiplied_alpha:
            return (image.unpremultiply(max_alpha=pixels.peak(image)) + 0.5).cast(image.format)
        return image

    lossless = images[0].info.get("nclx_profile", {}).get("matrix_coefficients") == IDENTITY
    return Picture(HEIC, pages, decode, lossless)


def describe(image: pillow_heif.HeifImage) -> Page:
    info = image.info
    codes = info.get("nclx_profile")
    cicp = (codes["color_primaries"], codes["transfer_characteristics"]) if codes else None
    colour = Colour(info.get("icc_profile", b""), cicp, heif={key: info[key] for key in LIGHT_LEVELS if key in info})
    metadata = Metadata(colour, exif=exif.Exif.parse(info["exif"]), xmp=info.get("xmp", b""))
    return Page(image.size[::-1], info["bit_depth"], metadata)


def write(file: BinaryIO, output: Output) -> None:
    heif = pillow_heif.HeifFile()
    for page in output.pages:
        array, metadata = output.rows.take(page.size[0]), page.metadata
        channels, colour = array.shape[2], metadata.colour
        mode = MODES[channels] + (";16" if page.depth > 8 else "")
        array = np.ascontiguousarray(array << (16 - page.depth) if page.depth > 8 else array)
        info = heif.add_frombytes(mode, page.size[::-1], array.data.cast("B")).info
        primaries, transfer = colour.cicp or SRGB
        info |= colour.heif | {
            "bit_depth": page.depth,
            "exif": exif.PREFIX + metadata.exif.block() if metadata.exif else None,
            "xmp": metadata.xmp or None,
            "icc_profile": (colour.icc if colour.cicp else colour.profile(grey=channels < 3)) or None,
            "color_primaries": primaries,
            "transfer_characteristics": transfer,
            "matrix_coefficients": IDENTITY if output.quality is None and channels > 2 else BT601,
            "full_range_flag": 1,
            # HEVC decoders stop at 35 megapixels, so phones store a grid of tiles; readers allow 1000 of them.
            "tile_size": 0 if max(page.size) <= 4096 else 1024 if page.pixels < 900_000_000 else 2048,
        }
    # Phones decode 4:2:0 in hardware, and some decode nothing else.
    quality, chroma = (-1, 444) if output.quality is None else (output.quality, 420)
    heif.save(file, quality=quality, chroma=chroma, enc_params={"preset": "veryfast"})
    file.write(boxes.box(b"free", output.stamp))

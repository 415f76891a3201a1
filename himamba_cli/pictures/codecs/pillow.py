"""Pixels from Pillow, for the formats that the libvips wheel lacks."""

import warnings
from io import BytesIO
from typing import IO, cast

import numpy as np
from PIL import Image

from himamba_cli.pictures.picture import Data

# Pillow remarks on each broken tag, in EXIF too. Tags are read by metadata/, which passes over such tags.
warnings.filterwarnings("ignore", module=r"PIL\.TiffImagePlugin")


def as_file(data: Data) -> IO[bytes]:
    if isinstance(data, bytes):
        return BytesIO(data)
    data.seek(0)
    return cast(IO[bytes], data)


def pixels_of(image: Image.Image) -> np.ndarray:
    """With one to four channels; a palette of greys is grey."""
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    array = np.asarray(image.convert(mode + "A" * image.has_transparency_data))
    if image.mode == "P" and (array[..., :1] == array[..., 1:3]).all():
        array = array[..., 2:]
    return array.reshape(image.height, image.width, -1)


def without_padding(array: np.ndarray) -> np.ndarray:
    """Many programs fill a pixel's fourth byte with zeros, and do not mean an invisible picture."""
    return array[..., :3] if array.shape[2] == 4 and not array[..., 3].any() else array


def blue_first(band: np.ndarray) -> np.ndarray:
    """The order in which BMP and TGA store channels. Grey with alpha becomes colour with alpha."""
    return band[..., {1: [0], 2: [0, 0, 0, 1], 3: [2, 1, 0], 4: [2, 1, 0, 3]}[band.shape[2]]]

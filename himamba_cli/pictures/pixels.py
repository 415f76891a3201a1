"""Decoded pixels, held by libvips: in memory when they are few, in a temporary file when they are many."""

import os
import shutil
from collections.abc import Iterable

import numpy as np
import pyvips

from himamba_cli.pictures.picture import Source, Unsupported

IN_MEMORY_BYTES = 256 * 2**20
FEW_PIXELS = 256 * 256  # are computed sooner than libvips starts its threads
SAMPLE_TYPES: dict[str, np.dtype] = {"uchar": np.dtype("u1"), "ushort": np.dtype("u2"), "float": np.dtype("f4")}

pyvips.cache_set_max(0)  # the cache would serve a file's old pixels, and hold on to memory


def load(loader: str, source: Source, **options: object) -> pyvips.Image:
    """Reads the header only. Below "error", libvips fills what it cannot decode with black and says nothing."""
    options = {"access": "sequential", "fail_on": "error"} | options
    if isinstance(source, bytes):
        return pyvips.Operation.call(f"{loader}load_buffer", source, **options)
    # As a stream, because libvips takes the brackets in a file's name for options.
    return pyvips.Operation.call(f"{loader}load_source", pyvips.Source.new_from_file(os.fsencode(source)), **options)


def from_array(array: np.ndarray) -> pyvips.Image:
    """For (height, width, channels) or (height, width)."""
    grey = array.ndim == 2 or array.shape[2] < 3
    names = ("grey16", "rgb16") if array.dtype == np.uint16 else ("b-w", "srgb")
    return pyvips.Image.new_from_array(array, interpretation=names[not grey])


def to_array(image: pyvips.Image) -> np.ndarray:
    if image.width * image.height > FEW_PIXELS:
        samples = image.write_to_memory()
    else:
        samples = pyvips.Region.new(image).fetch(0, 0, image.width, image.height)
    return np.frombuffer(samples, SAMPLE_TYPES[image.format]).reshape(image.height, image.width, image.bands)


def stacked(frames: Iterable[np.ndarray]) -> pyvips.Image:
    return from_array(np.concatenate(list(frames)))


def decode(loader: str, source: Source, **options: object) -> pyvips.Image:
    """All of it now, so that damage shows before any work and rows can be read in any order."""
    image = load(loader, source, **options)
    if image.format not in SAMPLE_TYPES:
        raise Unsupported("its samples are signed, or wider than 16 bits; save it as 16-bit unsigned")
    size = image.width * image.height * image.bands * SAMPLE_TYPES[image.format].itemsize
    if size <= IN_MEMORY_BYTES:
        return image.copy_memory()
    file = pyvips.Image.new_temp_file("%s.v")
    if shutil.disk_usage(folder := os.path.dirname(file.filename)).free < size:
        raise Unsupported(f"its pixels need {size / 1e9:.1f} GB in {folder}; make room, or name another as TMPDIR")
    image.write(file)
    return file


def peak(image: pyvips.Image) -> int:
    return {"uchar": 255, "ushort": 65535}.get(image.format, 1)


def has_alpha(image: pyvips.Image) -> bool:
    return image.bands in (2, 4)


def widened(image: pyvips.Image, depth: int) -> pyvips.Image:
    """Decoders put 10 or 12 bits at the top of 16, where white and opaque fall short of 65535."""
    return image if depth in (8, 16) else image | (image >> depth)


def upright(image: pyvips.Image, orientation: int) -> pyvips.Image:
    if orientation == 1:
        return image
    image = image.copy()
    image.set_type(pyvips.GValue.gint_type, "orientation", orientation)
    return image.autorot()


def to_srgb(image: pyvips.Image, profile: bytes) -> pyvips.Image:
    """Relative colorimetric with black point compensation, as Photoshop converts. Grey stays grey."""
    if image.format == "float":
        image = (image * 65535 + 0.5).cast("ushort").copy(interpretation="rgb16" if image.bands > 2 else "grey16")
    tagged = image.copy()
    tagged.set_type(pyvips.GValue.blob_type, "icc-profile-data", profile)
    depth = 8 if image.format == "uchar" else 16
    converted = tagged.icc_transform("srgb", embedded=True, black_point_compensation=True, depth=depth)
    return converted if image.bands > 2 else converted[[1, 3][: image.bands]]


def cmyk_to_srgb(image: pyvips.Image, profile: bytes) -> pyvips.Image:
    """With no profile the inks are taken as ideal, which is how browsers show them."""
    if profile[16:20] == b"CMYK":
        return to_srgb(image, profile)
    white = peak(image)
    rgb = ((white - image[:3]) * (white - image[3]) / white + 0.5).cast(image.format)
    return (rgb.bandjoin(image[4]) if image.bands > 4 else rgb).copy(interpretation="srgb" if white == 255 else "rgb16")

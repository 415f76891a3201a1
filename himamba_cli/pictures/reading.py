"""Opening a picture of any format, and decoding it to grey or RGB, upright, with straight alpha."""

import mmap
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyvips

from himamba_cli.errors import HimambaError
from himamba_cli.pictures import pixels
from himamba_cli.pictures.codecs import codec_for
from himamba_cli.pictures.formats import CAMERA_RAW, FORMATS, HEAD_BYTES, Format, identify
from himamba_cli.pictures.picture import Data, Picture, Source, Unsupported, name_of

# What parsers and decoders raise on a damaged file. Pillow's word for it is SyntaxError.
DAMAGE = (
    pyvips.Error,
    struct.error,
    OSError,
    EOFError,
    SyntaxError,
    ValueError,
    LookupError,
    RuntimeError,
    StopIteration,
    ArithmeticError,
    TypeError,
)


def read_rgb(source: Path | str | bytes) -> np.ndarray:
    """The first frame, upright, as uint8 (height, width, 3). What is transparent is laid over mid grey."""
    array = read_pixels(source)
    if array.dtype != np.uint8:
        array = (array * np.float32(255 / 65535 if array.dtype == np.uint16 else 255) + 0.5).astype(np.uint8)
    if array.shape[2] in (2, 4):
        array = ((array[..., :-1] - np.float32(128)) * (array[..., -1:] / np.float32(255)) + 128.5).astype(np.uint8)
    return array if array.shape[2] == 3 else array.repeat(3, 2)


def read_pixels(source: Path | str | bytes) -> np.ndarray:
    """The first frame, upright, as (height, width, 1 to 4 channels) of uint8, uint16 or float32."""
    source = Path(source) if isinstance(source, str) else source
    return pixels.to_array(decode_frames(open_picture(source), 0, name_of(source))[0])


def open_picture(source: Source, name: str | None = None) -> Picture:
    """Reads the headers only."""
    name = name or name_of(source)
    data = contents(source, name)
    if isinstance(source, Path) and source.suffix.lower() in CAMERA_RAW:
        raise HimambaError(f"{name}: this is a camera's raw file; develop it to a TIFF first")
    format = identify(data[:HEAD_BYTES])
    if format is None:
        raise HimambaError(f"{name}: not a picture in {', '.join(format.name for format in FORMATS)}")
    with explained(name, format):
        picture = codec_for(format).read(source, data)
        if not all(page.pixels > 0 for page in picture.pages):
            raise ValueError("no pixels")
    return picture


def contents(source: Source, name: str) -> Data:
    """A file's bytes, mapped so that those never looked at cost nothing."""
    try:
        if not (source.stat().st_size if isinstance(source, Path) else source):
            raise HimambaError(f"{name}: the file is empty")
        if isinstance(source, bytes):
            return source
        with source.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise HimambaError(f"{name}: cannot read it ({error.strerror}); check the name and its permissions") from error


def decode_frames(picture: Picture, index: int, name: str, srgb: bool = False) -> list[pyvips.Image]:
    """The frames of one page. With `srgb` they are converted from the page's own colours."""
    page = picture.pages[index]
    colour, (height, width) = page.metadata.colour, page.size
    with explained(name, picture.format):
        image = picture.decode(index)
        if (image.height, image.width) != (height * page.frames, width):
            raise ValueError("not the size that the header gives")
        if image.interpretation == "cmyk":
            image = pixels.cmyk_to_srgb(image, colour.icc)
            page.metadata.dropped.add("CMYK (now sRGB)")
        elif image.interpretation in ("lab", "labs"):
            image = image.colourspace("srgb" if page.depth == 8 else "rgb16")
        elif srgb and (profile := colour.profile(grey=image.bands < 3)):
            image = pixels.to_srgb(image, profile)
        if image.bands > 4:
            raise Unsupported(f"it has {image.bands} channels; save it as grey or RGB")
        if image.format == "float" and (image != image).max():
            raise Unsupported("some of its values are not numbers (NaN); fill them in first")
        if image.format == "float" and not -1e-3 <= image.min() <= image.max() <= 1 + 1e-3:
            raise Unsupported("its floating-point values go outside 0 to 1; tone-map it to 16 bits first")
        frames = [image.crop(0, n * height, width, height) for n in range(page.frames)] if page.delays else [image]
        return [pixels.upright(frame, page.orientation) for frame in frames]


@contextmanager
def explained(name: str, format: Format) -> Iterator[None]:
    try:
        yield
    except Unsupported as error:
        raise HimambaError(f"{name}: {error}") from error
    except MemoryError as error:
        raise HimambaError(f"{name}: not enough memory to decode this {format.name} file") from error
    except DAMAGE as error:
        raise HimambaError(f"{name}: this {format.name} file is cut off or damaged; get a whole copy") from error

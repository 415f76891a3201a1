"""The formats, what each can hold, and telling them apart by content."""

import re
import struct
from dataclasses import dataclass
from pathlib import Path

from himamba_cli.errors import UsageError

HEAD_BYTES = 64
# TIFF files by their content, but what a TIFF reader finds in them is a thumbnail.
CAMERA_RAW = {".3fr", ".arw", ".cr2", ".dcr", ".dng", ".erf", ".iiq", ".nef", ".nrw", ".pef", ".sr2", ".srw"}


@dataclass(frozen=True)
class Format:
    name: str
    suffixes: tuple[str, ...]
    signature: bytes
    longest_side: int
    # Of: alpha (on or off), soft (alpha in between), frames, pages, hdr, icc, grey-icc, dpi (outside EXIF),
    # exif, xmp, iptc, text, and lossless (as well as lossy).
    holds: str
    depths: tuple[int, ...] = (8,)
    quality: int | None = None  # the default when it is lossy

    def can(self, ability: str) -> bool:
        return ability in self.holds.split()

    @property
    def codec(self) -> str:
        return {".jpg": "jpeg", ".tif": "tiff"}.get(self.suffixes[0], self.suffixes[0][1:])


PNG = Format(
    "PNG",
    (".png", ".apng"),
    rb"\x89PNG\r\n\x1a\n",
    1_000_000,
    "alpha soft frames hdr icc grey-icc dpi exif xmp iptc text",
    (8, 16),
)
TIFF = Format(
    "TIFF",
    (".tif", ".tiff"),
    rb"II[*+]\0|MM\0[*+]",
    10_000_000,
    "alpha soft pages icc grey-icc dpi exif xmp iptc",
    (8, 16, 32),
)
JPEG = Format(
    "JPEG",
    (".jpg", ".jpeg", ".jpe", ".jfif"),
    rb"\xff\xd8\xff",
    65_500,
    "icc grey-icc dpi exif xmp iptc text",
    quality=95,
)
WEBP = Format("WebP", (".webp",), rb"RIFF....WEBP", 16_383, "lossless alpha soft frames icc exif xmp", quality=95)
AVIF = Format(
    "AVIF",
    (".avif",),
    rb"....ftyp(....){0,12}?avi[fs]",
    16_384,
    "lossless alpha soft frames hdr icc exif xmp",
    (8, 10, 12),
    90,
)
HEIC = Format(
    "HEIC",
    (".heic", ".heif", ".hif"),
    rb"....ftyp(....){0,12}?hei[cxms]",
    32_768,
    "lossless alpha soft pages hdr icc grey-icc exif xmp",
    (8, 10, 12),
    70,
)
GIF = Format("GIF", (".gif",), rb"GIF8[79]a", 65_535, "alpha frames xmp text")
BMP = Format("BMP", (".bmp", ".dib"), rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0", 32_767, "alpha soft dpi")
JXL = Format(
    "JPEG XL", (".jxl",), rb"\xff\x0a|\0\0\0\x0cJXL ", 65_535, "lossless alpha soft icc grey-icc exif xmp", (8, 16), 95
)
# TGA has no signature: this is a header whose every field is one that the format allows.
TGA = Format(
    "TGA",
    (".tga",),
    rb".(\0[\x02\x03\x0a\x0b]....[\0\x0f\x10\x18\x20]|\x01[\x01\x09]....[\x0f\x10\x18\x20]).{8}[\x08\x0f\x10\x18\x20]"
    rb"[\0\x01\x08\x10\x11\x18\x20\x21\x28\x30\x31\x38]",
    65_535,
    "alpha soft",
)
FORMATS = (PNG, TIFF, JPEG, WEBP, AVIF, HEIC, GIF, BMP, JXL, TGA)
BY_SUFFIX = {suffix: format for format in FORMATS for suffix in format.suffixes}


def identify(head: bytes) -> Format | None:
    """The format of a file that starts with these bytes."""
    format = next((format for format in FORMATS if re.match(format.signature, head, re.DOTALL)), None)
    if format is TGA and not all(struct.unpack_from("<HH", head, 12)):
        return None
    return format


def identify_file(path: Path) -> Format | None:
    if path.suffix.lower() in CAMERA_RAW:
        return None
    with path.open("rb") as file:
        return identify(file.read(HEAD_BYTES))


def format_named(name: str) -> Format:
    """The format for an extension, with or without its dot."""
    suffix = "." + name.lower().removeprefix(".")
    if suffix not in BY_SUFFIX:
        known = ", ".join(format.suffixes[0][1:] for format in FORMATS)
        raise UsageError(f"{name}: not a picture format; use one of {known}")
    return BY_SUFFIX[suffix]

"""JPEG XL, through the optional pyjpegxl. libjxl turns the picture upright."""

from types import ModuleType
from typing import BinaryIO

import pyvips

from himamba_cli.pictures import pixels
from himamba_cli.pictures.codecs.boxes import box, boxes
from himamba_cli.pictures.formats import JXL
from himamba_cli.pictures.metadata import Metadata, attachments
from himamba_cli.pictures.metadata.colour import Colour
from himamba_cli.pictures.metadata.exif import Exif
from himamba_cli.pictures.output import Output
from himamba_cli.pictures.picture import Data, Page, Picture, Source, Unsupported

BARE = b"\xff\x0a"
CONTAINER = box(b"JXL ", b"\r\n\x87\n") + box(b"ftyp", b"jxl \0\0\0\0jxl ")


def library() -> ModuleType:
    try:
        import pyjpegxl
    except ImportError as error:
        raise Unsupported("JPEG XL needs one more package: pip install pyjpegxl") from error
    return pyjpegxl


def read(source: Source, data: Data) -> Picture:
    content = data[:]
    found = {} if content.startswith(BARE) else dict(reversed(list(boxes(content, 0, len(content)))))
    start = found[b"jxlc"].start if b"jxlc" in found else found[b"jxlp"].start + 4 if found else 0
    lossless = keeps_its_colours(Bits(content[start + len(BARE) : start + 128])) and b"jbrd" not in found
    header = library().probe(content)
    tags = header.exif or b""
    tags = tags[4 + int.from_bytes(tags[:4]) :] if tags.startswith(b"\0") else tags  # some writers omit this offset
    metadata = Metadata(Colour(header.icc or b""), exif=Exif.parse(tags), xmp=header.xmp or b"")
    if b"jhgm" in found:
        metadata.dropped.add(attachments.GAIN_MAP)
    page = Page((header.height, header.width), 8 if header.bits_per_sample <= 8 else 16, metadata)

    def decode(_: int) -> pyvips.Image:
        return pixels.from_array(library().decode_to_numpy(content, dtype=f"uint{page.depth}")[1])

    return Picture(JXL, [page], decode, lossless)


class Bits:
    def __init__(self, data: bytes):
        self.rest = int.from_bytes(data, "little")

    def take(self, count: int = 1) -> int:
        self.rest, value = divmod(self.rest, 1 << count)
        return value

    def choose(self, *widths: int) -> int:
        """Two bits choose the width of a number. Gives the choice."""
        choice = self.take(2)
        self.take(widths[choice])
        return choice

    def skip_size(self) -> None:
        widths = (5,) if self.take() else (9, 13, 18, 30)
        for side in range(2):
            if not side or not self.take(3):
                self.take(widths[self.take(2) if len(widths) > 1 else 0])


def keeps_its_colours(bits: Bits) -> bool:
    """Whether the header rules out XYB, the space of lossy files. The binding tells neither this nor of frames."""
    bits.skip_size()
    if bits.take():  # all defaults
        return False
    if bits.take():  # extra fields
        bits.take(3)
        if bits.take():
            bits.skip_size()
        if bits.take() or bits.take():
            raise Unsupported("a JPEG XL animation, or one with a preview frame, cannot be read; save it as APNG")
    if bits.take():  # floating point
        raise Unsupported("a floating-point JPEG XL cannot be read; save it with 16 bits")
    bits.choose(0, 0, 0, 6)
    bits.take()
    extra_channels = bits.choose(0, 0, 4, 12)
    if extra_channels > 1 or (extra_channels and not bits.take()):
        return True  # the flag is beyond a list of channels; lossless is the safe guess
    return not bits.take()


def write(file: BinaryIO, output: Output) -> None:
    (page,), metadata = output.pages, output.pages[0].metadata
    libjxl = library()  # before the model's work
    array = output.rows.take(page.size[0]).copy()
    coded = libjxl.encode_from_numpy(
        array,
        lossless=output.quality is None,
        quality=min(0.1 + (100 - (output.quality or 100)) * 0.09, 15),  # libjxl's distance for a quality
        speed=libjxl.EncoderSpeed.Falcon,
        icc=metadata.colour.profile(grey=array.shape[2] < 3) or None,
    )
    file.write(CONTAINER + box(b"jxlc", coded) if coded.startswith(BARE) else coded)
    if metadata.exif:
        file.write(box(b"Exif", bytes(4) + metadata.exif.block()))
    if metadata.xmp:
        file.write(box(b"xml ", metadata.xmp))
    file.write(box(b"free", output.stamp))

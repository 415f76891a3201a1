"""What a picture file says of itself before any pixel is decoded."""

import mmap
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import pyvips

from himamba_cli.pictures.formats import Format
from himamba_cli.pictures.metadata import Metadata
from himamba_cli.sizing import Size

Source = Path | bytes
Data = bytes | mmap.mmap


class Unsupported(Exception):
    """A sound file of a kind that cannot be upscaled faithfully. The message is the cause and what to do."""


@dataclass
class Page:
    """A still, an animation, or one page of a document."""

    size: Size
    depth: int = 8
    metadata: Metadata = field(default_factory=Metadata)
    orientation: int = 1  # as EXIF numbers it
    delays: tuple[float, ...] = ()  # milliseconds for each frame of an animation
    plays: int = 0  # 0 is for ever
    poster: bool = False  # an APNG may start with a picture that is no part of the animation

    @property
    def frames(self) -> int:
        return self.poster + len(self.delays) or 1

    @property
    def pixels(self) -> int:
        return self.size[0] * self.size[1] * self.frames

    @property
    def upright_size(self) -> Size:
        return (self.size[1], self.size[0]) if self.orientation > 4 else self.size


@dataclass
class Picture:
    format: Format
    pages: list[Page]
    decode: Callable[[int], pyvips.Image]  # a page as it is stored, its frames one below the other
    lossless: bool = True


def name_of(source: Source) -> str:
    return str(source) if isinstance(source, Path) else "the picture"

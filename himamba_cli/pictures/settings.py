"""What the user asks for."""

import math
from dataclasses import dataclass

from himamba_cli.errors import UsageError
from himamba_cli.pictures.formats import Format
from himamba_cli.sizing import Sizing, check_positive

DEFAULT_SCALE = 4
MAX_GIGAPIXELS = 10


@dataclass(frozen=True)
class Settings(Sizing):
    default_scale = DEFAULT_SCALE

    format: Format | None = None
    quality: int | None = None
    depth: int | None = None
    wrap: bool = False
    strip: bool = False
    overwrite: bool = False
    max_gigapixels: float = MAX_GIGAPIXELS

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive("--max-gigapixels", self.max_gigapixels)
        if self.quality is not None and not 1 <= self.quality <= 100:
            raise UsageError(f"--quality {self.quality}: it must be from 1 to 100")
        if self.depth not in (None, 8, 10, 12, 16):
            raise UsageError(f"--depth {self.depth}: it must be 8, 10, 12 or 16")

    def size_for(self, size: tuple[int, int]) -> tuple[int, int]:
        """The output's (height, width). A side that is not given follows the other."""
        height, width = size
        scale = self.width / width if self.width else self.height / height if self.height else self.scale
        height, width = (max(1, math.floor(side * (scale or DEFAULT_SCALE) + 0.5)) for side in size)
        return self.height or height, self.width or width

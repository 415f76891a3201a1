"""How large the user wants a picture or a film."""

from dataclasses import dataclass
from typing import ClassVar

from himamba_cli.errors import UsageError

Size = tuple[int, int]  # height, width


def check_positive(option: str, value: float | None) -> None:
    if value is not None and not 0 < value < 1e12:
        raise UsageError(f"{option} {value}: it must be a number above 0")


@dataclass(frozen=True)
class Sizing:
    default_scale: ClassVar[int]

    scale: float | None = None
    width: int | None = None
    height: int | None = None

    def __post_init__(self) -> None:
        if self.scale is not None and (self.width or self.height):
            raise UsageError("give either a scale or a width and height, not both")
        for name in ("scale", "width", "height"):
            check_positive(f"--{name}", getattr(self, name))

    def label_for(self, size: Size) -> str:
        """What the default name of an output of this size carries."""
        return f"{size[1]}x{size[0]}" if self.width or self.height else f"x{self.scale or self.default_scale:g}"

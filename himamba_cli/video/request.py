"""What a caller asks of `upscale_video`, and what it is told meanwhile."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction

from himamba_cli.errors import UsageError

CODECS = ("h264", "hevc", "av1", "vp9", "prores", "ffv1", "h264_nvenc", "hevc_nvenc", "av1_nvenc")
DEFAULT_SCALE = 2


@dataclass(frozen=True)
class Request:
    scale: float | None = None
    width: int | None = None
    height: int | None = None
    codec: str | None = None
    crf: float | None = None
    encoder_options: Mapping[str, str] = field(default_factory=dict)
    start: Fraction | None = None  # seconds
    duration: Fraction | None = None
    strip: bool = False
    salvage: bool = False
    overwrite: bool = False

    def __post_init__(self) -> None:
        if self.scale is not None and (self.width or self.height):
            raise UsageError("give either --scale, or --width and --height")
        for name in ("scale", "width", "height", "duration"):
            if (value := getattr(self, name)) is not None and not 0 < value < 1e12:
                raise UsageError(f"--{name} {value}: it must be a number above 0")
        if self.codec not in (None, *CODECS):
            raise UsageError(f"--codec {self.codec}: choose one of {', '.join(CODECS)}")
        if self.crf is not None and self.codec in ("prores", "ffv1"):
            raise UsageError(f"--crf has no meaning for {self.codec}")

    def label(self, height: int, width: int) -> str:
        """What the default name of an output of this size ends in."""
        return f"{width}x{height}" if self.width or self.height else f"x{self.scale or DEFAULT_SCALE:g}"


class Watcher:
    """Is told how the work goes. This one says nothing."""

    def checking(self, share: float) -> None:
        """So much of the input has been read through."""

    def note(self, text: str) -> None:
        """Something about the output that the user would not expect."""

    def upscaling(self, target: str, done: int, total: int) -> None:
        """The work begins, with `done` frames from an earlier run."""

    def advance(self) -> None:
        """One more frame. Each device calls this from its own thread."""

    def assembling(self) -> None:
        """All frames are made."""

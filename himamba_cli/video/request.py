"""What a caller asks of `upscale_video`, and what it is told meanwhile."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction

from himamba_cli.errors import UsageError
from himamba_cli.sizing import Sizing, check_positive

CODECS = ("h264", "hevc", "av1", "vp9", "prores", "ffv1", "h264_nvenc", "hevc_nvenc", "av1_nvenc")
DEFAULT_SCALE = 2


@dataclass(frozen=True)
class Request(Sizing):
    default_scale = DEFAULT_SCALE

    codec: str | None = None
    crf: float | None = None
    encoder_options: Mapping[str, str] = field(default_factory=dict)
    start: Fraction | None = None  # seconds
    duration: Fraction | None = None
    strip: bool = False
    salvage: bool = False
    overwrite: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive("--duration", None if self.duration is None else float(self.duration))
        if self.codec not in (None, *CODECS):
            raise UsageError(f"--codec {self.codec}: choose one of {', '.join(CODECS)}")
        if self.crf is not None and self.codec in ("prores", "ffv1"):
            raise UsageError(f"--crf has no meaning for {self.codec}")


class Watcher:
    """Is told how the work goes. This one says nothing."""

    def checking(self, share: float) -> None:
        """So much of the input has been read through."""

    def note(self, text: str) -> None:
        """Something about the output that the user would not expect."""

    def upscaling(self, target: str, done: int, total: int) -> None:
        """The work begins, with `done` frames from an earlier run."""

    def computed(self, frames: float) -> None:
        """Work on frames that are yet to come: a temporal model makes many at once. Negative if they are not needed."""

    def advance(self) -> None:
        """One more frame. Each device calls this from its own thread."""

    def assembling(self) -> None:
        """All frames are made."""

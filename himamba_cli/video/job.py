"""The folder beside the output that holds finished segments until the film is whole."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path

from filelock import FileLock, Timeout

from himamba_cli.errors import HimambaError
from himamba_cli.files import written_whole
from himamba_cli.video.segments import Segment

FORMAT = 1
WORTH_ASKING = 600  # seconds of finished work that a changed command does not throw away unasked
BEGINNING, END = -(2**62), 2**62

Span = tuple[int, int]


class Job:
    def __init__(self, output: Path):
        self.output = output
        self.folder = output.with_name(f"{output.name}.unfinished")
        self.film = self.folder / "film"
        self._record = self.folder / "job.json"
        self._delivered = self.folder / "delivered"

    @property
    def is_delivered(self) -> bool:
        """The last run was stopped between naming the output and clearing up."""
        return self._delivered.exists() and not self.film.exists() and self.output.exists()

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep other runs out. The folder outlasts the block only with finished work in it."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.folder / "lock", blocking=False)
            lock.acquire()
        except Timeout as error:
            raise HimambaError(f"{self.output}: another himamba is writing it now") from error
        except OSError as error:
            raise HimambaError(
                f"{self.output}: cannot write there ({error.strerror}); choose another folder"
            ) from error
        try:
            yield
        finally:
            spent = self.is_delivered or not any(self.folder.glob("*.segment"))
            self._remove(*(["*.segment", "job.json"] if spent else ["delivered"]), ".himamba-*.part", "film")
            lock.release()
            if spent:
                self._remove("lock", "delivered")
                with suppress(OSError):
                    self.folder.rmdir()

    def settings(self) -> dict[str, object]:
        """Those of the segments that are there."""
        try:
            stored = json.loads(self._record.read_bytes())
        except (FileNotFoundError, ValueError):
            return {}
        if stored["format"] > FORMAT:
            raise HimambaError(f"{self.folder}: begun by a later himamba; upgrade, or delete this folder")
        return stored["settings"]

    def begin(self, settings: Mapping[str, object], overwrite: bool, note: Callable[[str], None]) -> None:
        """Keep the finished segments if they were made of the same input in the same way."""
        self._remove("delivered", "film", ".himamba-*.part")
        stored = self.settings()
        changed = [name for name, value in settings.items() if stored.get(name) != value]
        if not changed:
            return
        if segments := self.segments():
            cause, work = f"the {changed[0]} changed", sum(segment.seconds for segment in segments)
            if work > WORTH_ASKING and not overwrite:
                raise HimambaError(
                    f"{self.folder}: {cause} since these {work / 60:.0f} minutes of work were done;"
                    " repeat the first command, choose another output, or start anew with --overwrite"
                )
            note(f"starting anew, since {cause}")
        self._remove("*.segment")
        with written_whole(self._record) as partial:
            partial.write_text(json.dumps({"format": FORMAT, "settings": settings}, indent=2))

    def segment_path(self, start: int) -> Path:
        return self.folder / f"{start}.segment"

    def segments(self) -> list[Segment]:
        """In order. One that has lost its end is left out, and so made again."""
        found = []
        for path in self.folder.glob("*.segment"):
            with suppress(OSError, ValueError, OverflowError):
                found.append(Segment.load(path))
        return sorted(found, key=lambda segment: segment.start)

    def remaining(self, cuts: Sequence[int]) -> list[Span]:
        """The stretches of time that no segment holds, split at `cuts`."""
        edges = [BEGINNING, *(edge for segment in self.segments() for edge in (segment.start, segment.end)), END]
        gaps = [(start, end) for start, end in zip(edges[::2], edges[1::2], strict=True) if start < end]
        return [span for start, end in gaps for span in pairwise([start, *(t for t in cuts if start < t < end), end])]

    def deliver(self) -> None:
        self._delivered.touch()
        try:
            self.film.replace(self.output)
        except OSError as error:
            raise HimambaError(
                f"{self.output}: cannot be replaced ({error.strerror}); move it away, and the same command goes on"
            ) from error

    def _remove(self, *patterns: str) -> None:
        for pattern in patterns:
            for path in list(self.folder.glob(pattern)):
                path.unlink(missing_ok=True)

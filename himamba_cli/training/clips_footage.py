"""Real footage: video files and folders of frames, decoded once and split from the clips that are held out."""

import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from himamba_cli.errors import HimambaError
from himamba_cli.pictures.finding import find_files, in_number_order
from himamba_cli.training.cache import Entry, cached
from himamba_cli.training.decoding import contents_of, pixels_of
from himamba_cli.training.recipe import ClipSettings
from himamba_cli.training.sources import File, files_of
from himamba_cli.training.task import Messages
from himamba_cli.video.reading import read_rgb_frames

VIDEOS = (".avi", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpg", ".mts", ".ts", ".webm", ".y4m")


class Film(NamedTuple):
    name: str
    frames: list[np.ndarray]  # uint8 (3, height, width)

    @property
    def checksum(self) -> int:
        return zlib.crc32(self.frames[-1][:, 0].tobytes(), len(self.frames))


def videos_in(source: str) -> list[Path]:
    path = Path(source)
    files = find_files(path, recursive=True) if path.is_dir() else [path] * path.is_file()
    return [file for file in files if file.suffix.lower() in VIDEOS]


def read_films(source: str, settings: ClipSettings, messages: Messages) -> list[Film]:
    """The clips of one entry of `data.pictures`, in the order of their names."""
    with ExitStack() as archives:
        clips: dict[str, list[File]] = defaultdict(list)
        for file in files_of(source, archives, messages) if settings.folders else ():
            clips[str(PurePosixPath(file.name).parent)].append(file)
        for path in videos_in(source):
            clips[path.as_posix()] = [
                File(path.as_posix(), (path.stat().st_size, path.stat().st_mtime_ns), partial(Path, path))
            ]
        names = _chosen(sorted(clips), source, settings)
        clips = {name: sorted(clips[name], key=lambda file: in_number_order(file.name)) for name in names}
        version = [(file.name, file.stamp) for files in clips.values() for file in files]
        entries = cached(
            "clips", (source, settings.shrink), partial(_decode, clips, settings.shrink, messages), version
        )
    films: dict[str, list[np.ndarray]] = defaultdict(list)
    for notes, pixels in entries:
        films[notes["name"]].append(pixels)
        if "fault" in notes:
            messages.say(f"Skipped {notes['fault']}")
            del films[notes["name"]]
    return [Film(name, frames) for name, frames in films.items()]


def usable(films: list[Film], frames: int, side: int, messages: Messages) -> list[Film]:
    """Those that hold a clip of that length and size."""
    faults = {
        film.name: f"{film.name}: {len(film.frames)} frames of {film.frames[0].shape[2]}x{film.frames[0].shape[1]} "
        f"do not hold {frames} of {side}x{side}; lower clips.frames or batch.crop"
        for film in films
        if len(film.frames) < frames or min(film.frames[0].shape[1:]) < side
    }
    if films and len(faults) == len(films):
        raise HimambaError(faults[films[0].name])
    for fault in faults.values():
        messages.say(f"Skipped {fault}")
    return [film for film in films if film.name not in faults]


def split(films: list[Film], frames: int, held_out: int) -> tuple[list[Film], list[Film]]:
    """The last clips are held out, or the end of the only one."""
    if len(films) != 1:
        count = min(held_out, len(films) // 2)
        return films[: len(films) - count], films[len(films) - count :]
    name, pictures = films[0]
    if len(pictures) < 2 * frames:
        raise HimambaError(f"{name}: too short to hold {frames} frames out for validation; add another clip")
    return [Film(name, pictures[:-frames])], [Film(name, pictures[-frames:])]


def _chosen(names: list[str], source: str, settings: ClipSettings) -> list[str]:
    names = [name for name in names if not any(fnmatchcase(name, f"*/{pattern}") for pattern in settings.without)]
    if not settings.listed:
        return names
    try:
        listed = set((Path(source) / settings.listed).read_text("utf-8-sig", "replace").split())
    except OSError as error:
        advice = 'give --data the folder that has it, or --set clips.listed=""'
        raise HimambaError(f"{Path(source) / settings.listed}: cannot read it ({error.strerror}); {advice}") from error
    return [name for name in names if any(name[cut.end() :] in listed for cut in re.finditer("/", name))]


def _decode(clips: dict[str, list[File]], shrink: int, messages: Messages) -> Iterator[Entry]:
    with messages.working("Reading clips", len(clips)) as advance:
        for name, files in clips.items():
            try:
                yield from (({"name": name}, pixels) for pixels in _shrunk(name, _frames(files), shrink))
            except HimambaError as error:
                yield {"name": name, "fault": str(error)}, np.zeros((3, 0, 0), np.uint8)
            advance(1)


def _frames(files: list[File]) -> Iterator[np.ndarray]:
    for file in files:
        if file.name.lower().endswith(VIDEOS):
            yield from read_rgb_frames(file.name)
        else:
            yield pixels_of(file.name, contents_of(file))


def _shrunk(name: str, frames: Iterable[np.ndarray], shrink: int) -> Iterator[np.ndarray]:
    shape = None
    for frame in frames:
        if frame.shape != (shape := shape or frame.shape):
            raise HimambaError(f"{name}: its frames are not all of one size")
        size = [max(length // shrink, 1) for length in frame.shape[:2]]
        planes = torch.from_numpy(frame)[None].permute(0, 3, 1, 2)
        yield F.interpolate(planes, size, mode="bicubic", antialias=True)[0].numpy()

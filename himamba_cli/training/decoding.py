"""From the files of a source to pictures in the cache."""

import os
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from himamba_cli.errors import HimambaError
from himamba_cli.evaluation.bicubic import resize
from himamba_cli.pictures.reading import read_rgb
from himamba_cli.training.cache import Entry, cached
from himamba_cli.training.recipe import DataSettings
from himamba_cli.training.sources import DAMAGE, File, files_of
from himamba_cli.training.task import Messages

CELL = 384  # pictures are weighed in cells of about this side
WORKERS = min(os.cpu_count() or 1, 8)


class Still(NamedTuple):
    """Pixels are uint8 (3, height, width). `low` is the input, where the data comes in pairs."""

    name: str
    checksum: int
    edges: list[list[float]]  # the strength in each cell
    high: np.ndarray
    low: np.ndarray | None = None

    @property
    def size(self) -> str:
        return f"{self.high.shape[2]}x{self.high.shape[1]}"


def decoded(source: str, settings: DataSettings, messages: Messages) -> list[Still]:
    """The pictures that can be read. The others are named, at every run."""
    with ExitStack() as archives:
        files = files_of(source, archives, messages)
        if not files:
            raise HimambaError(f"{source}: no pictures in it; name a folder or zip of pictures with --data")
        if settings.pairs:
            files = [file for file in files if any(within(folder) in file.name.lower() for folder in settings.pairs)]
        make = partial(_decode_all, files, settings.shrink, messages)
        version = [(file.name, file.stamp) for file in files]
        entries = cached("pictures", (source, settings.pairs, settings.shrink), make, version)
    for notes, _ in entries:
        if "fault" in notes:
            messages.say(f"Skipped {notes['fault']}")
    return [Still(**notes, high=pixels) for notes, pixels in entries if "fault" not in notes]


def within(folder: str) -> str:
    """What the lower-case name of a file holds, if it lies at any depth in a folder of this name."""
    return "/" + folder.lower().replace("\\", "/").strip("/") + "/"


def edge_strengths(pixels: np.ndarray) -> list[list[float]]:
    rows, columns = (max(round(length / CELL), 1) for length in pixels.shape[1:])
    bands = np.array_split(pixels[1], rows)
    return [[_edge_strength(cell) for cell in np.array_split(band, columns, 1)] for band in bands]


def _edge_strength(cell: np.ndarray) -> float:
    """How much of the gradient keeps its direction over 12x12 pixels: high for lines, low for sand and sea."""
    height, width = ((length - 2) // 12 * 12 for length in cell.shape)
    if min(height, width) < 12:
        return 0
    grey = cell[: height + 2, : width + 2].astype(np.float32)
    dy, dx = grey[2:, 1:-1] - grey[:-2, 1:-1], grey[1:-1, 2:] - grey[1:-1, :-2]
    squares = (dx * dx - dy * dy, 2 * dx * dy)  # of dx + i dy, so that opposite slopes add up
    sums = (x.reshape(-1, 12, width).sum(1).reshape(-1, 12).sum(1) for x in squares)
    return round(float(np.sqrt(np.hypot(*sums)).mean()), 1)


def _decode_all(files: list[File], shrink: int, messages: Messages) -> Iterator[Entry]:
    with ThreadPoolExecutor(WORKERS) as pool, messages.working("Reading pictures", len(files)) as advance:
        for start in range(0, len(files), 2 * WORKERS):  # a few at a time, to bound the memory
            some = files[start : start + 2 * WORKERS]
            for job in [pool.submit(_decode, file.name, contents_of(file), shrink) for file in some]:
                yield job.result()
                advance(1)


def contents_of(file: File) -> bytes | Path | Exception:
    """Archives are read by one thread."""
    try:
        return file.read()
    except DAMAGE as error:
        return error


def pixels_of(name: str, contents: bytes | Path | Exception) -> np.ndarray:
    """An error names the file, even one in an archive."""
    if isinstance(contents, Exception):
        raise HimambaError(f"{name}: cannot unpack it ({contents})") from contents
    try:
        return read_rgb(contents)
    except HimambaError as error:
        if isinstance(contents, Path):
            raise
        raise HimambaError(f"{name}: {str(error).partition(': ')[2]}") from error


def _decode(name: str, contents: bytes | Path | Exception, shrink: int) -> Entry:
    try:
        pixels = pixels_of(name, contents)
    except HimambaError as error:
        return {"fault": str(error)}, np.zeros((3, 0, 0), np.uint8)
    checksum, planes = zlib.crc32(np.ascontiguousarray(pixels).data), pixels.transpose(2, 0, 1)
    if shrink > 1:
        size = (max(planes.shape[1] // shrink, 1), max(planes.shape[2] // shrink, 1))
        planes = np.stack([resize(torch.tensor(plane).float(), size).round().clamp(0, 255).byte() for plane in planes])
    return {"name": name, "checksum": checksum, "edges": edge_strengths(planes)}, planes

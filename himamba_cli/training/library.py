"""The training pictures: decoded once, paired, split from those held out, and drawn from by weight."""

import os
import re
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
import torch

from himamba_cli.errors import HimambaError, UsageError
from himamba_cli.evaluation.bicubic import resize
from himamba_cli.pictures.reading import read_rgb
from himamba_cli.training.cache import Entry, cached, digest
from himamba_cli.training.drawings import drawing
from himamba_cli.training.recipe import Recipe
from himamba_cli.training.sources import DAMAGE, DATA_SETS, File, files_of
from himamba_cli.training.task import Messages

CELL = 384  # pictures are weighed in cells of about this side
WORKERS = min(os.cpu_count() or 1, 16)
SMALLEST_HELD_OUT = 16  # input pixels


class Still(NamedTuple):
    """Pixels are uint8 (3, height, width). `low` is the input, where the data comes in pairs."""

    name: str
    checksum: int
    edges: list[list[float]]  # the strength in each cell
    high: np.ndarray
    low: np.ndarray | None = None


class Place(NamedTuple):
    """A picture, and how far down and across its possible crops one lies, each in [0, 1)."""

    picture: int
    down: float
    across: float

    def corner(self, pixels: np.ndarray, side: int) -> tuple[int, int]:
        return int(self.down * (pixels.shape[1] - side + 1)), int(self.across * (pixels.shape[2] - side + 1))


class Library:
    def __init__(self, recipe: Recipe, messages: Messages):
        self._settings, self._messages = recipe.data, messages
        self._scale = max(recipe.batch.scales)
        self._side = recipe.batch.crop * self._scale
        if not self._settings.pictures:
            raise UsageError("this recipe names no pictures; give a folder or zip of yours with --data")
        self._where = ", ".join(self._settings.pictures)
        stills = [still for source in self._settings.pictures for still in self._decoded(source)]
        if self._settings.pairs:
            stills = self._paired(stills, *self._settings.pairs)
        stills = self._large_enough(stills)
        self.fingerprint = digest(sorted(still.checksum for still in stills), self._settings.shrink)
        self.training, self.held_out = self._split(stills)
        self.description = self._describe()
        self._cells, weights = self._weighed_cells()
        if self._settings.drawings and not self._settings.pairs:
            drawings, share = self._drawings(), self._settings.drawings
            self._cells += [(len(self.training) + index, 0, 1, 0, 1) for index in range(len(drawings))]
            weights = np.append(weights * (1 - share), np.full(len(drawings), share / len(drawings)))
            self.training += drawings
        self._thresholds = np.cumsum(weights)[:-1]

    def place(self, rng: np.random.Generator) -> Place:
        pick, down, across = rng.random(3)
        picture, row, rows, column, columns = self._cells[self._thresholds.searchsorted(pick)]
        return Place(picture, (row + down) / rows, (column + across) / columns)

    def crop(self, rng: np.random.Generator, side: int, margin: int = 0) -> np.ndarray:
        """A random square of a training picture with a margin around it, mirrored where that is past the edge."""
        place = self.place(rng)
        pixels = self.training[place.picture].high
        top, left = place.corner(pixels, min(side, *pixels.shape[1:]))
        top, left, side = top - margin, left - margin, side + 2 * margin
        inside = pixels[:, max(top, 0) : top + side, max(left, 0) : left + side]
        if inside.shape[1:] == (side, side):
            return inside
        above, before = max(-top, 0), max(-left, 0)
        beyond = ((0, 0), (above, side - above - inside.shape[1]), (before, side - before - inside.shape[2]))
        return np.pad(inside, beyond, "symmetric")

    def _decoded(self, source: str) -> list[Still]:
        pairs, shrink = self._settings.pairs, self._settings.shrink
        with ExitStack() as archives:
            files = files_of(source, archives, self._messages)
            if not files:
                raise HimambaError(f"{source}: no pictures in it; name a folder or zip of pictures with --data")
            if pairs:
                files = [file for file in files if any(_pair_key(file.name, folder) for folder in pairs)]
            version = [(file.name, file.stamp) for file in files]
            entries = cached("pictures", (source, pairs, shrink), partial(self._decode_all, files), version)
        for notes, _ in entries:
            if "fault" in notes:
                self._messages.say(f"Skipped {notes['fault']}")
        return [Still(**notes, high=pixels) for notes, pixels in entries if "fault" not in notes]

    def _decode_all(self, files: list[File]) -> Iterator[Entry]:
        with ThreadPoolExecutor(WORKERS) as pool, self._messages.working("Reading pictures", len(files)) as advance:
            for start in range(0, len(files), 2 * WORKERS):
                jobs = [
                    pool.submit(_decode, file.name, _contents(file), self._settings.shrink)
                    for file in files[start : start + 2 * WORKERS]
                ]
                for job in jobs:
                    yield job.result()
                    advance(1)

    def _paired(self, stills: list[Still], inputs: str, targets: str) -> list[Still]:
        lows = {key: still for still in stills if (key := _pair_key(still.name, inputs))}
        pairs, faults = [], []
        for still in stills:
            if not (key := _pair_key(still.name, targets)):
                continue
            if (low := lows.pop(key, None)) is None:
                faults.append(f"{still.name}: it has no partner in {inputs}")
            elif tuple(length // self._scale for length in still.high.shape[1:]) != low.high.shape[1:]:
                faults.append(
                    f"{still.name}: it is {_size(still.high)}, and its input is {_size(low.high)}, "
                    f"which does not fit batch.scales = {self._scale}"
                )
            else:
                high = still.high[:, : low.high.shape[1] * self._scale, : low.high.shape[2] * self._scale]
                pairs.append(still._replace(high=high, low=low.high))
        faults += [f"{low.name}: it has no partner in {targets}" for low in lows.values()]
        if not pairs:
            expected = f"{self._where}: no folders named {inputs} and {targets} in it; set data.pairs to yours"
            raise HimambaError(faults[0] if faults else expected)
        for fault in faults:
            self._messages.say(f"Skipped {fault}")
        return pairs

    def _large_enough(self, stills: list[Still]) -> list[Still]:
        if not stills:
            raise HimambaError(f"{self._where}: none of the pictures can be read")
        small = [still for still in stills if min(still.high.shape[1:]) < self._side]
        crop = f"the crop of {self._side}x{self._side}"
        if len(small) == len(stills):
            largest = max(small, key=lambda still: min(still.high.shape[1:])).high
            raise HimambaError(
                f"{self._where}: every picture is smaller than {crop} (the largest is {_size(largest)}); "
                f"use larger ones, or --set batch.crop={max(min(largest.shape[1:]) // self._scale, 8)}"
            )
        for still in small[:5]:
            self._messages.say(f"Skipped {still.name}: at {_size(still.high)} it is smaller than {crop}")
        if len(small) > 5:
            self._messages.say(f"Skipped {len(small) - 5} more pictures that are smaller than {crop}")
        return [still for still in stills if min(still.high.shape[1:]) >= self._side]

    def _split(self, stills: list[Still]) -> tuple[list[Still], list[Still]]:
        """By the pictures' contents, so that neither their names nor a second copy of one can cross the line."""
        stills = sorted({still.checksum: still for still in stills}.values(), key=lambda still: still.checksum)
        count = max(min(self._settings.held_out, len(stills) // 5), 1)
        if len(stills) < 5:  # too few to spare one whole
            parts = [self._without_strip(still) for still in stills]
            if strips := [strip for _, strip in parts if strip]:
                return [rest for rest, _ in parts], strips
        if len(stills) == 1:
            raise HimambaError(f"{self._where}: too small to hold a part out for validation; add another picture")
        return stills[count:], stills[:count]

    def _without_strip(self, still: Still) -> tuple[Still, Still | None]:
        rows = still.high.shape[1] // self._scale
        cut = max(rows - max(rows // 5, SMALLEST_HELD_OUT), self._side // self._scale)
        if rows - cut < SMALLEST_HELD_OUT:
            return still, None
        rest, strip = (
            still._replace(
                high=still.high[:, top * self._scale : bottom * self._scale],
                low=None if still.low is None else still.low[:, top:bottom],
            )
            for top, bottom in ((0, cut), (cut, rows))
        )
        return rest, strip

    def _describe(self) -> str:
        named = [DATA_SETS[source.lower()].name for source in self._settings.pictures if source.lower() in DATA_SETS]
        others = ["other sources"] if len(named) < len(self._settings.pictures) else []
        count, kind = len(self.training), "pair" if self._settings.pairs else "picture"
        megapixels = sum(still.high[0].size for still in self.training) / 1e6
        origin = f" from {' and '.join(named + others)}" if named else ""
        return f"{count:,} {kind}{'s' * (count != 1)} ({megapixels:,.1f} megapixels){origin}"

    def _weighed_cells(self) -> tuple[list[tuple[int, int, int, int, int]], np.ndarray]:
        """Cells count by their area and, with `edges`, those rich in edges up to four times."""
        cells, areas, strengths = [], [], []
        for picture, still in enumerate(self.training):
            rows, columns = len(still.edges), len(still.edges[0])
            for row, column in np.ndindex(rows, columns):
                cells.append((picture, row, rows, column, columns))
                areas.append(still.high[0].size / (rows * columns))
                strengths.append(still.edges[row][column])
        weights = np.array(areas)
        if self._settings.edges:
            weights *= 1 + np.digitize(strengths, np.quantile(strengths, (0.45, 0.75, 0.9)))
        return cells, weights / weights.sum()

    def _drawings(self) -> list[Still]:
        side, count = max(CELL, self._side), min(max(len(self._cells) // 6, 4), 1500)
        rng = np.random.default_rng(0)
        stills = [self.training[index] for index in rng.integers(len(self.training), size=count)]

        def draw(seed: int) -> Entry:
            pixels = stills[seed].high
            top, left = (max(length - side, 0) // 2 for length in pixels.shape[1:])
            middle = pixels[:, top : top + side, left : left + side]
            padding = ((0, 0), (0, side - middle.shape[1]), (0, side - middle.shape[2]))
            return {}, drawing(seed, np.pad(middle, padding, "symmetric"))

        def draw_all() -> Iterator[Entry]:
            with ThreadPoolExecutor(WORKERS) as pool, self._messages.working("Drawing", count) as advance:
                for entry in pool.map(draw, range(count)):
                    yield entry
                    advance(1)

        entries = cached("drawings", (self._where, side), draw_all, [(s.checksum, s.high.shape) for s in stills])
        return [Still("drawing", zlib.crc32(pixels[0, 0].tobytes()), [[0]], pixels) for _, pixels in entries]


def edge_strengths(pixels: np.ndarray) -> list[list[float]]:
    """For each cell, how much of the gradient keeps its direction over 12x12: high for lines, low for sand and sea."""
    grey = pixels[1].astype(np.float32)
    height, width = ((length - 2) // 12 * 12 for length in grey.shape)
    if min(height, width) < 12:
        return [[0]]
    dy = grey[2 : height + 2, 1 : width + 1] - grey[:height, 1 : width + 1]
    dx = grey[1 : height + 1, 2 : width + 2] - grey[1 : height + 1, :width]
    real, imaginary = (
        x.reshape(-1, 12, width).sum(1).reshape(height // 12, -1, 12).sum(2) for x in (dx * dx - dy * dy, 2 * dx * dy)
    )
    strength = np.sqrt(np.hypot(real, imaginary))
    rows, columns = (max(round(length / CELL), 1) for length in grey.shape)
    return [
        [round(float(cell.mean()), 1) for cell in np.array_split(band, columns, 1)]
        for band in np.array_split(strength, rows)
    ]


def _contents(file: File) -> bytes | Path | Exception:
    """Archives are read by one thread."""
    try:
        return file.read()
    except DAMAGE as error:
        return error


def _decode(name: str, contents: bytes | Path | Exception, shrink: int) -> Entry:
    nothing = np.zeros((3, 0, 0), np.uint8)
    if isinstance(contents, Exception):
        return {"fault": f"{name}: cannot unpack it ({contents})"}, nothing
    try:
        pixels = read_rgb(contents)
    except HimambaError as error:
        return {
            "fault": str(error) if isinstance(contents, Path) else f"{name}: {str(error).partition(': ')[2]}"
        }, nothing
    checksum, planes = zlib.crc32(np.ascontiguousarray(pixels).data), pixels.transpose(2, 0, 1)
    if shrink > 1:
        size = (max(planes.shape[1] // shrink, 1), max(planes.shape[2] // shrink, 1))
        planes = np.stack([resize(torch.tensor(plane).float(), size).round().clamp(0, 255).byte() for plane in planes])
    return {"name": name, "checksum": checksum, "edges": edge_strengths(planes)}, planes


def _pair_key(name: str, folder: str) -> str | None:
    """What a picture in `folder` has in common with its partner: its path, less that folder, its type and any x2."""
    path, marker = PurePosixPath(name.lower()), "/" + folder.lower().replace("\\", "/").strip("/") + "/"
    above, found, below = f"{path.with_suffix('')}".rpartition(marker)
    return f"{above}/{re.sub(r'[-_]?x[1-8]$', '', below)}" if found else None


def _size(pixels: np.ndarray) -> str:
    return f"{pixels.shape[2]}x{pixels.shape[1]}"

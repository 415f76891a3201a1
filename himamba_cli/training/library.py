"""The training pictures: split from those held out, and drawn from by weight."""

import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from himamba_cli.errors import HimambaError, UsageError
from himamba_cli.training.cache import Entry, cached, digest
from himamba_cli.training.decoding import CELL, WORKERS, Still, decoded
from himamba_cli.training.drawings import drawing
from himamba_cli.training.pairing import paired
from himamba_cli.training.recipe import Recipe
from himamba_cli.training.sources import DATA_SETS
from himamba_cli.training.task import Messages

SMALLEST_HELD_OUT = 16  # input pixels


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
        stills = [still for source in self._settings.pictures for still in decoded(source, recipe.data, messages)]
        if self._settings.pairs:
            stills = paired(stills, self._settings.pairs, self._scale, self._where, messages)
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

    def _large_enough(self, stills: list[Still]) -> list[Still]:
        if not stills:
            raise HimambaError(f"{self._where}: none of the pictures can be read")
        small = [still for still in stills if min(still.high.shape[1:]) < self._side]
        crop = f"the crop of {self._side}x{self._side}"
        if len(small) == len(stills):
            largest = max(small, key=lambda still: min(still.high.shape[1:]))
            raise HimambaError(
                f"{self._where}: every picture is smaller than {crop} (the largest is {largest.size}); "
                f"use larger ones, or --set batch.crop={max(min(largest.high.shape[1:]) // self._scale, 8)}"
            )
        for still in small[:5]:
            self._messages.say(f"Skipped {still.name}: at {still.size} it is smaller than {crop}")
        if len(small) > 5:
            self._messages.say(f"Skipped {len(small) - 5} more pictures that are smaller than {crop}")
        return [still for still in stills if min(still.high.shape[1:]) >= self._side]

    def _split(self, stills: list[Still]) -> tuple[list[Still], list[Still]]:
        """By the pictures' contents, so that neither their names nor a second copy of one can cross the line."""
        stills = sorted(stills, key=lambda still: still.checksum)
        distinct = list({still.checksum: still for still in stills}.values())
        if len(distinct) < 5 and (strips := [strip for _, strip in map(self._without_strip, distinct) if strip]):
            return [rest for rest, _ in map(self._without_strip, stills)], strips  # too few to spare one whole
        if len(distinct) == 1:
            raise HimambaError(f"{self._where}: too small to hold a part out for validation; add another picture")
        held_out = distinct[: max(min(self._settings.held_out, len(distinct) // 5), 1)]
        return [still for still in stills if still.checksum > held_out[-1].checksum], held_out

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

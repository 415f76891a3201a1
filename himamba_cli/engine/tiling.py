"""Cutting a picture into overlapping tiles, and blending what the network makes of them.

The scan runs on from the end of one row to the start of the next, so no margin makes a tile equal the whole picture.
Tiles overlap by little, therefore: the rim is dropped, and the rest is cross-faded.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

import torch
from torch import Tensor

from himamba_cli.engine.rows import Read, joined
from himamba_cli.sizing import Size

RIM = 4  # the network's result is off this near the end of its input
FADE = 8
OVERLAP = RIM + FADE + RIM
SMALLEST_SIDE = 32
SMALLEST_TILE = (SMALLEST_SIDE + OVERLAP) ** 2
FAITHFUL_SIDE = 128  # splitting evenly stops here: in shorter tiles the scans stray from those of the whole picture
STRIP_VALUES = 1 << 20  # a strip of the result stays in a CPU's cache for whoever takes it next
GPU_STRIP_VALUES = 1 << 24  # later steps copy a strip several times, for which a whole row of tiles leaves no room


@dataclass(frozen=True)
class Axis:
    """Tiles of one length along one side of a picture."""

    length: int
    starts: tuple[int, ...]

    @property
    def work(self) -> int:
        return self.length * len(self.starts)

    def spans(self, scale: int) -> list[tuple[int, int]]:
        """The part of each enlarged tile that is kept. It begins with the fade from the tile before."""
        cuts = [(before + self.length + start - FADE) // 2 for before, start in pairwise(self.starts)]
        edges = pairwise([0, *cuts, self.starts[-1] + self.length])
        return [((a - start) * scale, (b - start) * scale) for start, (a, b) in zip(self.starts, edges, strict=True)]


def split(total: int, count: int, grid: int, shortest: int = 0) -> Axis:
    """The shortest `count` equal tiles that cover `total` and start on the network's grid of regions."""
    if count == 1:
        return Axis(total, (0,))
    steps = max((total - OVERLAP) * (count - 1) // (count * grid), 0)  # of the grid, from the first start to the last
    steps = min(steps, max(total - shortest, 0) // grid)
    while steps and total - steps * grid - math.ceil(steps / (count - 1)) * grid < OVERLAP:
        steps -= 1
    starts = {steps * index // (count - 1) * grid for index in range(count)}
    return Axis(total - steps * grid, tuple(sorted(starts)))


def split_by_side(total: int, side: int, grid: int) -> Axis:
    """Tiles that each cover at most `side` pixels of the picture, not counting overlap or rim.

    Small tiles overlap twice as far, since they see so little else.
    """
    side = max(side, SMALLEST_SIDE)
    return split(total, max(math.ceil((total - 2 * RIM) / side), 1), grid, min(side, FAITHFUL_SIDE) + 2 * OVERLAP)


@lru_cache(maxsize=256)
def split_by_area(size: Size, pixels: int, tallest: int, grid: int) -> tuple[Axis, Axis]:
    """The rows and columns with the least overlap, for tiles of about `pixels` and `tallest` rows at most."""
    height, width = size

    def fewest(total: int, longest: int) -> int:
        return max(math.ceil((total - OVERLAP) / max(longest - OVERLAP, SMALLEST_SIDE)), 1)

    def with_rows(count: int) -> tuple[Axis, Axis]:
        rows = split(height, count, grid)
        return rows, split(width, fewest(width, pixels // rows.length), grid)

    extremes = (pixels // min(width, SMALLEST_SIDE + OVERLAP), math.isqrt(pixels) // 2)
    least, most = (fewest(height, min(tallest, rows)) for rows in extremes)
    return min(map(with_rows, range(least, most + 1)), key=lambda axes: axes[0].work * axes[1].work)


def fade_in(tile: Tensor, before: Tensor, dim: int, start: int) -> None:
    """Cross-fade in place from `before` to `tile`, along `dim` from `start`."""
    length = before.shape[dim]
    share = torch.linspace(1 - 0.5 / length, 0.5 / length, length, dtype=tile.dtype, device=tile.device)
    tile.narrow(dim, start, length).lerp_(before, share[:, None] if dim == 2 else share)


def tiled(
    read: Read,
    axes: tuple[Axis, Axis],
    scale: int,
    enlarge: Callable[[Tensor], Tensor],
    together: int = 1,
    advance: Callable[[float], object] | None = None,
) -> Iterator[Tensor]:
    """Strips of the enlarged picture. Only one row of tiles is held at a time.

    `enlarge` gets up to `together` tiles as one batch, and `advance` is told what share of all the tiles they were.
    """
    rows, columns = axes
    fade, tile_count = FADE * scale, len(rows.starts) * len(columns.starts)
    spans = columns.spans(scale)

    def enlarge_row(band: Tensor) -> list[Tensor]:
        tiles: list[Tensor] = []
        for first in range(0, len(columns.starts), together):
            batch = [band[..., left : left + columns.length] for left in columns.starts[first : first + together]]
            tiles += enlarge(joined(batch, 0)).chunk(len(batch))
            if advance:
                advance(len(batch) / tile_count)
        for (before, (_, end)), (tile, (start, _)) in pairwise(zip(tiles, spans, strict=True)):
            fade_in(tile, before[..., end : end + fade], 3, start)
        return [tile[..., start:end] for tile, (start, end) in zip(tiles, spans, strict=True)]

    above: list[Tensor] = []
    for top, (start, end) in zip(rows.starts, rows.spans(scale), strict=True):
        parts = enlarge_row(read(top, top + rows.length))
        for index, before in enumerate(above):
            fade_in(parts[index], before, 2, start)
        above = [part[:, :, end : end + fade].clone() for part in parts]
        row_values = sum(part[:, :, 0].numel() for part in parts)
        strip_values = STRIP_VALUES if parts[0].is_cpu else GPU_STRIP_VALUES
        step = max(strip_values // row_values, 16) if tile_count > 1 else end - start
        for row in range(start, end, step):
            yield joined([part[:, :, row : min(row + step, end)] for part in parts], 3)
        del parts

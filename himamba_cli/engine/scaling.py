"""Any ratio from a network's few: passes that reach it or go beyond, then a bicubic resize that streams."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import combinations_with_replacement
from typing import NamedTuple

import torch
from torch import Tensor

from himamba_cli.engine.precision import without_autocast
from himamba_cli.engine.rows import joined, readable
from himamba_cli.kernels.cubic import cubic
from himamba_cli.sizing import Size

STRETCH = 1.25  # interpolation may add this much, where the alternative is another pass at five times the cost
BLOCK = 64


def passes(scales: Sequence[int], source: Size, size: Size) -> tuple[int, ...]:
    """The heads to run, one after the other. The smallest comes first, because the last pass costs the most."""
    lesser, greater = sorted(new / old for new, old in zip(size, source, strict=True))
    largest, count = max(scales), 1
    while largest > 1 and largest**count * STRETCH < min(greater, 2 * lesser):
        count += 1
    chains = sorted(combinations_with_replacement(sorted(scales), count), key=math.prod)
    return next((chain for chain in chains if math.prod(chain) >= greater), chains[-1])


class Block(NamedTuple):
    """Up to BLOCK pixels of a resized line are `weights @ line[start:end]`."""

    start: int
    end: int
    weights: Tensor


@lru_cache(maxsize=16)
def blocks(old: int, new: int, context: int, device: torch.device) -> list[Block]:
    """Resizes `old` pixels, which have `context` more on each side, to `new`."""
    step = old / new
    spread, result = max(step, 1), []
    for centres in ((torch.arange(new, dtype=torch.float64) + 0.5) * step - 0.5 + context).split(BLOCK):
        start = max(math.ceil(centres[0] - 2 * spread), 0)
        end = min(math.floor(centres[-1] + 2 * spread) + 1, old + 2 * context)
        weights = cubic((torch.arange(start, end) - centres[:, None]) / spread)
        result.append(Block(start, end, (weights / weights.sum(1, keepdim=True)).float().to(device)))
    return result


def resized(strips: Iterator[Tensor], source: Size, context: int, size: Size, device: torch.device) -> Iterator[Tensor]:
    """Strips of `source` pixels with `context` more all round become strips of `size`."""
    down, across = (blocks(old, new, context, device) for old, new in zip(source, size, strict=True))

    def narrowed(strip: Tensor) -> Tensor:
        lines = strip.contiguous().flatten(0, 2)
        with without_autocast(device):
            parts = [lines[:, start:end] @ weights.T for start, end, weights in across]
        return joined(parts, 1).unflatten(0, strip.shape[:3])

    read = readable(map(narrowed, strips))
    for start, end, weights in down:
        rows = read(start, end)
        with without_autocast(device):
            rows = weights @ rows
        yield rows
    for _ in strips:  # context that no row needed; the source is still read to its end
        pass

"""Gathering small pictures and frames into batches, since each call of a network has a cost of its own."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import compress, islice

import torch
from torch import Tensor

from himamba_cli.engine.rows import joined
from himamba_cli.sizing import Size


def shared_canvases(needed: dict[int, Size], call_pixels: int) -> dict[Size, list[int]]:
    """Numbered pictures by canvas. They join a larger one if that wastes fewer pixels than a call is worth."""
    alike = defaultdict(list)
    for index, size in needed.items():
        alike[size].append(index)
    canvases: dict[Size, list[int]] = {}
    for size in sorted(alike, key=math.prod, reverse=True):
        most = math.prod(size) + call_pixels / len(alike[size])
        roomy = (other for other in canvases if other[0] >= size[0] and other[1] >= size[1] and math.prod(other) < most)
        canvases.setdefault(min(roomy, key=math.prod, default=size), []).extend(alike[size])
    return canvases


def in_batches(frames: Iterator[Tensor], count: int, run: Callable[[Tensor], Tensor]) -> Iterator[Tensor]:
    """Runs `count` frames at a time, less those that repeat the frame before."""
    previous: Tensor | None = None
    results: list[Tensor] = []
    while batch := list(islice(frames, count)):
        pairs = zip([previous, *batch], batch, strict=False)
        changed = [before is None or not torch.equal(before, frame) for before, frame in pairs]
        new = [frame[None] for frame in compress(batch, changed)]
        results = [*results[-1:], *(run(joined(new, 0)) if new else ())]
        index = len(results) - len(new) - 1
        for is_new in changed:
            index += is_new
            yield results[index]
        previous = batch[-1]

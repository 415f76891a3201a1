"""A film of any length through a temporal network: a few frames at a time, and never across a cut."""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby, islice, repeat
from operator import attrgetter
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from himamba_cli.models.network import TemporalNetwork

# Enlarges that slice of a (frames, channels, height, width) clip, which finishes so many frames.
Run = Callable[[Tensor, slice, int], Tensor]

# A window gives between these many results: as many as have WINDOW_PIXELS in their inputs.
FEWEST, MOST, WINDOW_PIXELS = 4, 48, 12_000_000
THUMBNAIL = 12


class Frame(NamedTuple):
    pixels: Tensor
    shot: int
    showings: int  # how many times in a row it comes


def windowed(network: TemporalNetwork, frames: Iterable[Tensor], run: Run, room: int = MOST) -> Iterator[Tensor]:
    """One result for each (channels, height, width) frame, in order. There is memory for `room` results."""
    for _, shot in groupby(_distinct(iter(frames)), attrgetter("shot")):
        yield from _through_shot(network, shot, run, room)


def is_cut(before: Tensor, after: Tensor) -> bool:
    """Whether two frames' thumbnails differ by nearly as much as unrelated pictures of their contrast would."""
    cell = (max(before.shape[1] // THUMBNAIL, 1), max(before.shape[2] // THUMBNAIL, 1))
    thumbnails = torch.stack([F.avg_pool2d(frame, cell) for frame in (before, after)])
    contrast = (thumbnails - thumbnails.mean((2, 3), keepdim=True)).abs().mean()
    return bool(thumbnails.diff(dim=0).abs().mean() > 0.7 * contrast + 0.01)


def _distinct(frames: Iterator[Tensor]) -> Iterator[Frame]:
    shot, following = 0, next(frames, None)
    while (frame := following) is not None:
        showings = 1
        while (following := next(frames, None)) is not None and torch.equal(frame, following):
            showings += 1
        yield Frame(frame, shot, showings)
        shot += following is not None and is_cut(frame, following)


def _through_shot(network: TemporalNetwork, shot: Iterator[Frame], run: Run, room: int) -> Iterator[Tensor]:
    held, start = list(islice(shot, 1)), 0  # the frames in memory, and the first of them that has no result yet
    length = min(max(min(WINDOW_PIXELS // held[0].pixels[0].numel(), room), FEWEST), MOST)
    fading: list[Tensor] = []
    while start < len(held):
        wanted = start + length + network.fade + network.context
        held += islice(shot, wanted - len(held))
        stop = start + length if len(held) == wanted else len(held)
        results = run(torch.stack([frame.pixels for frame in held]), slice(start, stop + network.fade), stop - start)
        for index, earlier in enumerate(fading):
            results[index].lerp_(earlier, 1 - (index + 1) / (len(fading) + 1))
        for index, frame in enumerate(held[start:stop]):
            yield from repeat(results[index].clone(), frame.showings)  # a view would keep the whole window alive
        fading = list(results[stop - start :].clone())
        del results
        held, start = held[max(stop - network.context, 0) :], min(stop, network.context)

"""Scoring a model, or plain interpolation, on a data set."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import Tensor

from himamba_cli.engine import Engine
from himamba_cli.evaluation.bicubic import enlarge
from himamba_cli.evaluation.datasets import Dataset, Item, read_item
from himamba_cli.evaluation.metrics import PERFECT, flicker, psnr, ssim, to_levels

CROPS, CROP_SIDE = 2, 96


@dataclass(frozen=True)
class Score:
    psnr: float
    ssim: float
    flicker: float | None  # of clips


@dataclass(frozen=True)
class Quality:
    model: str
    dataset: Dataset
    scale: int
    mean: Score
    items: dict[str, Score]
    crops: list[tuple[Tensor, Tensor]]  # the result and the truth, at the busiest spot of the first few items


def baseline_name(scale: int) -> str:
    return "bicubic" if scale > 1 else "input"


def measure_quality(
    model: str, engine: Engine | None, dataset: Dataset, scale: int, jpeg: int | None, advance: Callable[[], object]
) -> Quality:
    """With no engine, the baseline. Each picture or clip counts once in the mean. `advance` hears of each frame."""
    protocol = dataset.protocol(scale)
    border = scale if protocol.border else 0
    scores: dict[str, Score] = {}
    crops: list[tuple[Tensor, Tensor]] = []
    for item in dataset.items:
        psnrs, ssims, flickers, last = [], [], [], None
        middle = len(item.files) // 2
        for index, (result, truth) in enumerate(_results(engine, item, scale, jpeg)):
            if index == middle or not protocol.middle_frame:
                psnrs.append(min(psnr(result, truth, border, protocol.luma).item(), PERFECT))
                ssims.append(ssim(result, truth, border, protocol.luma).item())
            if last:
                flickers.append(flicker(torch.stack([last[0], result]), torch.stack([last[1], truth]), border).item())
            if index == middle and len(crops) < CROPS:
                top, left = busiest_square(truth, CROP_SIDE)
                spot = (..., slice(top, top + CROP_SIDE), slice(left, left + CROP_SIDE))
                crops.append((result[spot].cpu().clone(), truth[spot].cpu().clone()))
            last = result, truth
            advance()
        scores[item.name] = _mean(psnrs, ssims, flickers)
    each = scores.values()
    mean = _mean([x.psnr for x in each], [x.ssim for x in each], [x.flicker for x in each if x.flicker is not None])
    return Quality(model, dataset, scale, mean, scores, crops)


def busiest_square(image: Tensor, side: int) -> tuple[int, int]:
    """The top and left of the square with the strongest edges."""
    side = min(side, *image.shape[1:])
    grey, step = image.float().mean(0, keepdim=True), max(side // 4, 1)
    edges = grey.diff(dim=1, append=grey[:, -1:]).square() + grey.diff(dim=2, append=grey[..., -1:]).square()
    squares = F.avg_pool2d(edges, side, step)[0]
    row, column = divmod(int(squares.argmax()), squares.shape[1])
    return row * step, column * step


def _mean(psnrs: list[float], ssims: list[float], flickers: list[float]) -> Score:
    return Score(fmean(psnrs), fmean(ssims), fmean(flickers) if flickers else None)


def _results(engine: Engine | None, item: Item, scale: int, jpeg: int | None) -> Iterator[tuple[Tensor, Tensor]]:
    """Each frame's result and truth, in uint8. A clip is never in memory whole."""
    frames = read_item(item, scale, jpeg)
    first = next(frames)
    size = (first[1].shape[1], first[1].shape[2])
    waiting: deque[Tensor] = deque()

    def inputs() -> Iterator[Tensor]:
        for low, truth in chain([first], frames):
            waiting.append(truth)
            yield low

    results: Iterator[Tensor]
    if engine is None:
        results = (enlarge(low, scale) for low in inputs())
    elif item.moving:
        results = engine.frames(inputs(), size)
    else:
        results = (engine.upscale(low[None], size)[0] for low in inputs())
    return ((to_levels(result), waiting.popleft().to(result.device)) for result in results)

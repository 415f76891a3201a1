"""Between decoded pictures and the engine's tensors. The only module here that imports torch."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pyvips
import torch
from torch import Tensor

from himamba_cli.engine import Engine
from himamba_cli.engine.transfer import Download, uploaded
from himamba_cli.pictures import pixels
from himamba_cli.pictures.loading import Loaded
from himamba_cli.pictures.tones import Tones, tones_of


def together(engine: Engine, group: list[Loaded], wrap: bool) -> Iterator[tuple[Loaded, np.ndarray]]:
    """Small stills, which share batches."""
    for precise in (False, True):
        chosen = [loaded for loaded in group if (loaded.pages[0].depth > 8) == precise]
        tones = [tones_of(loaded.first, loaded.pages[0].metadata.colour) for loaded in chosen]
        images = list(map(partial(to_tensor, engine.device), (loaded.first[0] for loaded in chosen), tones))
        results = engine.each(images, [loaded.pages[0].size for loaded in chosen], wrap=wrap, precise=precise)
        for loaded, result, its_tones in zip(chosen, results, tones, strict=True):
            yield loaded, to_samples(result, its_tones, loaded.pages[0].depth)


def strips_of(engine: Engine, loaded: Loaded, wrap: bool, progress: Callable[[int], object]) -> Iterator[np.ndarray]:
    for index, page in enumerate(loaded.pages):
        frames, precise = loaded.frames(index), page.depth > 8
        tones = tones_of(frames, page.metadata.colour)
        if page.delays and not wrap:
            images = (to_tensor(engine.device, image, tones) for image in frames)
            for frame in engine.frames(images, page.size, precise=precise):
                progress(frames[0].width * frames[0].height)
                yield to_samples(frame, tones, page.depth)
            continue
        for image in frames:
            read, shape = partial(read_rows, engine.device, image, tones), (image.bands, image.height, image.width)
            for strip in engine.strips(read, shape, page.size, wrap=wrap, precise=precise, progress=progress):
                yield to_samples(strip, tones, page.depth)


def read_rows(device: torch.device, image: pyvips.Image, tones: Tones, top: int, bottom: int) -> Tensor:
    return to_tensor(device, image.crop(0, top, image.width, bottom - top), tones)


def to_tensor(device: torch.device, image: pyvips.Image, tones: Tones) -> Tensor:
    tensor = uploaded(pixels.to_array(image), device).float().div_(pixels.peak(image)).permute(2, 0, 1)
    if tones != Tones():
        colour_of(tensor).mul_(tones.gain).clamp_(0, 1).pow_(tones.exponent)
    return tensor


def to_samples(strip: Tensor, tones: Tones, depth: int) -> np.ndarray:
    """Rounded on the engine's device, so that only the narrow samples cross to the host."""
    if tones != Tones():
        strip = strip.clone()
        colour_of(strip).pow_(1 / tones.exponent).div_(tones.gain)
    if depth < 32:
        strip = strip.mul(2**depth - 1).add_(0.5).to(torch.uint8 if depth == 8 else torch.uint16)
    return Download([strip.permute(1, 2, 0).contiguous()]).arrays()[0]


def colour_of(image: Tensor) -> Tensor:
    return image[: 1 if len(image) < 3 else 3]

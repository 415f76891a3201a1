"""Between decoded pictures and the engine's tensors. The only module here that imports torch."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np
import pyvips
import torch
from torch import Tensor

from himamba_cli.engine import Engine
from himamba_cli.pictures import pixels
from himamba_cli.pictures.loading import Loaded
from himamba_cli.pictures.plan import Job


def enlarge(
    engine: Engine, group: list[Loaded], wrap: bool, progress: Callable[[Job, int], object]
) -> Iterator[Iterable[np.ndarray]]:
    """For each picture, the strips of its output. Several are small stills, and go through the model together."""
    if len(group) == 1:
        yield strips_of(engine, group[0], wrap, partial(progress, group[0].job))
        return
    results: dict[int, Tensor] = {}
    for precise in (False, True):
        chosen = [index for index, loaded in enumerate(group) if (loaded.pages[0].depth > 8) == precise]
        images, sizes = [to_tensor(group[i].first[0]) for i in chosen], [group[i].pages[0].size for i in chosen]
        if chosen:
            results.update(zip(chosen, engine.each(images, sizes, wrap=wrap, precise=precise), strict=True))
    for index, loaded in enumerate(group):
        progress(loaded.job, loaded.job.pixels)
        yield [to_samples(results.pop(index), loaded.pages[0].depth)]


def strips_of(engine: Engine, loaded: Loaded, wrap: bool, progress: Callable[[int], object]) -> Iterator[np.ndarray]:
    for index, page in enumerate(loaded.pages):
        frames, precise = loaded.frames(index), page.depth > 8
        if page.delays and not wrap:
            for frame in engine.frames(map(to_tensor, frames), page.size, precise=precise):
                progress(frames[0].width * frames[0].height)
                yield to_samples(frame, page.depth)
            continue
        for image in frames:
            read, shape = partial(read_rows, image), (image.bands, image.height, image.width)
            for strip in engine.strips(read, shape, page.size, wrap=wrap, precise=precise, progress=progress):
                yield to_samples(strip, page.depth)


def read_rows(image: pyvips.Image, top: int, bottom: int) -> Tensor:
    return to_tensor(image.crop(0, top, image.width, bottom - top))


def to_tensor(image: pyvips.Image) -> Tensor:
    array = np.divide(pixels.to_array(image), pixels.peak(image), dtype=np.float32)
    return torch.from_numpy(array).permute(2, 0, 1)


def to_samples(strip: Tensor, depth: int) -> np.ndarray:
    """Rounded on the engine's device, so that only the narrow samples cross to the host."""
    if depth < 32:
        strip = strip.mul(2**depth - 1).add_(0.5).to(torch.uint8 if depth == 8 else torch.int32)
    array = strip.permute(1, 2, 0).contiguous().cpu().numpy()
    return array.astype(np.uint16) if 8 < depth < 32 else array

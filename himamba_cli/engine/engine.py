"""Pictures and frames of any size and kind, as tensors, through a network and out at any size.

Pictures are float32 in [0, 1], channels first: grey, grey and alpha, RGB or RGBA. Sizes are (height, width).
Every method takes the same road: extend the edges, enlarge in tiles once or more, crop, resize.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor

from himamba_cli.engine import windows
from himamba_cli.engine.batching import in_batches, shared_canvases
from himamba_cli.engine.channels import enlarge_channels, premultiplied, settled, straightened
from himamba_cli.engine.device import choose_device
from himamba_cli.engine.rows import Read, collected, cropped, extended, joined, readable, remembered, rows_of
from himamba_cli.engine.runner import Pass, Runner
from himamba_cli.engine.scaling import passes, resized
from himamba_cli.engine.tiling import RIM, SMALLEST_TILE, Axis, split, split_by_area, split_by_side, tiled
from himamba_cli.errors import UsageError
from himamba_cli.kernels import load_backend
from himamba_cli.models import catalogue
from himamba_cli.models.himamba import HiMamba
from himamba_cli.models.network import Network
from himamba_cli.models.weights import contents
from himamba_cli.sizing import Size

Progress = Callable[[int], object]  # is told of input pixels as they are finished
Advance = Callable[[float], None] | None  # is told of shares of the work
Shape = tuple[int, int, int, int]  # batch, channels, height, width

WRAP_CONTEXT = 12  # pixels from the opposite side that a texture is shown, before the rim
ROW_BYTES = 320 << 20  # for one row of enlarged tiles: a very wide picture gets shallower ones
CPU_CALL, GPU_CALL = 2_000, 100_000  # the fixed cost of calling a network, in pixels
MOST_FRAMES = 16  # in a batch


class Engine:
    """`tile` is the longest side of a tile in input pixels; None chooses from free memory, and 0 never cuts."""

    def __init__(
        self,
        model: str | Path | Network = catalogue.DEFAULT,
        *,
        device: str | torch.device | None = None,
        backend: str = "auto",
        tile: int | None = None,
        ensemble: bool = False,
        detail: float | None = None,
    ):
        if tile is not None and tile < 0:
            raise UsageError(f"tile {tile}: give a side in pixels, or 0 for the whole picture")
        self.tile, self.ensemble = tile, ensemble
        self.device = choose_device(device, backend)
        self.ops = load_backend(backend, self.device)
        if isinstance(model, str | Path):
            self.name, weights = catalogue.display_name(model), catalogue.find_weights(model)
            model = catalogue.load_model(weights, detail=detail)
            self.fingerprint = catalogue.fingerprint(weights, ensemble, detail)
        elif detail is not None:
            raise UsageError(catalogue.BLENDS_ONLY)
        else:
            self.name = type(model).__name__
        self.network = model.to(self.device, torch.float32)
        self.context = 0 if isinstance(self.network, HiMamba) else self.network.context
        self._runner = Runner(self.network, self.name, self.device, self.ops, ensemble)

    @cached_property
    def fingerprint(self) -> str:
        """Stands for the weights and the ensemble. Devices, backends and tiles change too little to count."""
        return catalogue.digest(contents(self.network), self.ensemble)

    def upscale(
        self, images: Tensor, size: Size, *, wrap: bool = False, precise: bool = False, progress: Progress | None = None
    ) -> Tensor:
        """(batch, channels, height, width) to (batch, channels, *size), on the engine's device.

        `wrap` is for textures that tile. `precise` forbids half precision, whose noise would show in 16 bits.
        """
        batch = self._batch(canvas_for(size_of(images), wrap))
        parts = ((part, counting(progress, len(part) * math.prod(size_of(part)))) for part in images.split(batch))
        return joined([self._whole(part, size, wrap, precise, advance, None) for part, advance in parts], 0)

    def strips(
        self,
        read: Callable[[int, int], Tensor],
        shape: tuple[int, int, int],
        size: Size,
        *,
        wrap: bool = False,
        precise: bool = False,
        progress: Progress | None = None,
    ) -> Iterator[Tensor]:
        """The result from top to bottom, as (channels, rows, width), in memory that follows the width alone.

        `read(top, bottom)` gives those rows of the input. Unless `wrap`, it is asked for each row once and in order.
        """

        def read_batch(top: int, bottom: int) -> Tensor:
            return self._placed(read(top, bottom))[None]

        source = read_batch if wrap else remembered(read_batch)
        advance = counting(progress, shape[1] * shape[2])
        return (strip[0] for strip in self._stream(source, (1, *shape), size, wrap, precise, advance))

    def each(
        self, images: Sequence[Tensor], sizes: Sequence[Size], *, wrap: bool = False, precise: bool = False
    ) -> list[Tensor]:
        """Many small (channels, height, width) pictures. Those of nearly one size are extended to share a batch."""
        kinds: dict[tuple[tuple[int, ...], int], dict[int, Size]] = defaultdict(dict)
        for index, (image, size) in enumerate(zip(images, sizes, strict=True)):
            kinds[self._scales(shape_of(image[None]), size), len(image)][index] = canvas_for(size_of(image), wrap)
        groups = (
            (scales, *group)
            for (scales, _), needed in kinds.items()
            for group in shared_canvases(needed, CPU_CALL if self.device.type == "cpu" else GPU_CALL).items()
        )
        results = {}
        for scales, canvas, members in groups:
            count, scale = self._batch(canvas), math.prod(scales)
            for batch in (members[first : first + count] for first in range(0, len(members), count)):
                pictures = (self._placed(images[index])[None] for index in batch)
                stack = torch.cat([on_canvas(rows_of(x), size_of(x), canvas, wrap)(0, canvas[0]) for x in pictures])
                strips = self._enlarged(rows_of(stack), shape_of(stack), scales, precise)
                for index, large in zip(batch, collected(strips, canvas[0] * scale).split(1), strict=True):
                    fitted = self._fitted(iter([large]), size_of(images[index]), scale, sizes[index], wrap)
                    results[index] = collected(fitted, sizes[index][0])[0]
        return [results[index] for index in range(len(images))]

    def frames(
        self, frames: Iterable[Tensor], size: Size, *, precise: bool = False, progress: Progress | None = None
    ) -> Iterator[Tensor]:
        """One (channels, *size) frame for each that goes in. A frame that repeats the last is not computed again."""

        def run(batch: Tensor, keep: slice | None = None, finished: int | None = None) -> Tensor:
            advance = counting(progress, (finished or len(batch)) * math.prod(size_of(batch)))
            return self._whole(batch, size, False, precise, advance, keep)

        for (channels, height, width), alike in groupby(frames, key=lambda frame: frame.shape):
            if isinstance(self.network, HiMamba):
                yield from in_batches(alike, min(self._batch(canvas_for((height, width), False)), MOST_FRAMES), run)
            else:
                room = self._runner.memory // (2 * 4 * channels * math.prod(size))  # as tiles, and joined
                yield from windows.windowed(self.network, alike, run, room)

    def _batch(self, canvas: Size) -> int:
        return max(self._runner.budget() // math.prod(canvas), 1)

    def _placed(self, images: Tensor) -> Tensor:
        if not images.is_floating_point():
            raise UsageError(f"give floats from 0 to 1, not {images.dtype}")
        return images.detach().to(self.device, torch.float32)

    def _scales(self, shape: Shape, size: Size) -> tuple[int, ...]:
        if shape[1] > 4 or min(*shape, *size) < 1:
            raise UsageError(f"cannot make {size[1]}x{size[0]} from {shape[3]}x{shape[2]} with {shape[1]} channels")
        return passes(self.network.config.scales, shape[2:], size)

    def _whole(
        self, images: Tensor, size: Size, wrap: bool, precise: bool, advance: Advance, keep: slice | None
    ) -> Tensor:
        strips = self._stream(rows_of(self._placed(images)), shape_of(images), size, wrap, precise, advance, keep)
        return collected(strips, size[0])

    def _stream(
        self,
        read: Read,
        shape: Shape,
        size: Size,
        wrap: bool,
        precise: bool,
        advance: Advance,
        keep: slice | None = None,
    ) -> Iterator[Tensor]:
        batch, channels, height, width = shape
        scales, canvas = self._scales(shape, size), canvas_for((height, width), wrap)
        read = on_canvas(read, (height, width), canvas, wrap)
        strips = self._enlarged(read, (batch, channels, *canvas), scales, precise, advance, keep)
        return self._fitted(strips, (height, width), math.prod(scales), size, wrap)

    def _enlarged(
        self,
        read: Read,
        shape: Shape,
        scales: tuple[int, ...],
        precise: bool,
        advance: Advance = None,
        keep: slice | None = None,
    ) -> Iterator[Tensor]:
        """A pass for each scale, each reading the strips of the one before. Only the first looks across frames."""
        batch, channels, height, width = shape
        step, later = Pass(scales[0], precise, keep), scales[1:]
        pixels = self._runner.budget() // batch if keep is None else self._runner.budget(batch)
        batch = len(range(batch)[keep or slice(None)])
        axes = self._axes((batch, channels, height, width), step.scale, pixels)
        together = max(pixels // (axes[0].length * axes[1].length), 1) if keep is None else 1
        enlarge = partial(enlarge_channels, partial(self._runner.enlarge, step=step), scale=step.scale, keep=keep)
        strips = tiled(read, axes, step.scale, enlarge, together, None if later else advance)
        if not later:
            return strips
        shape = (batch, channels, height * step.scale, width * step.scale)
        return self._enlarged(readable(map(settled, strips)), shape, later, precise, advance)

    def _axes(self, shape: Shape, scale: int, pixels: int) -> tuple[Axis, Axis]:
        batch, channels, height, width = shape
        grid = self._runner.grid
        if self.tile == 0:
            return split(height, 1, grid), split(width, 1, grid)
        if self.tile:
            return split_by_side(height, self.tile, grid), split_by_side(width, self.tile, grid)
        row_bytes = min(ROW_BYTES, self._runner.memory) if self.device.type == "cpu" else self._runner.memory // 2
        tallest = row_bytes // (4 * batch * channels * width * scale**2)
        return split_by_area((height, width), max(pixels, SMALLEST_TILE), tallest, grid)

    def _fitted(self, strips: Iterator[Tensor], source: Size, scale: int, size: Size, wrap: bool) -> Iterator[Tensor]:
        """From the enlarged canvas to the picture on it, at `size`."""
        height, width = source[0] * scale, source[1] * scale
        if (height, width) == tuple(size):
            return map(settled, cropped(strips, margin(wrap) * scale, size))
        context = (margin(wrap) - RIM) * scale
        strips = cropped(strips, RIM * scale, (height + 2 * context, width + 2 * context))
        strips = resized(map(premultiplied, strips), (height, width), context, size, self.device)
        return map(settled, map(straightened, strips))


def shape_of(images: Tensor) -> Shape:
    if images.ndim != 4:
        raise UsageError("give pictures as (channels, height, width), and a batch as (batch, channels, height, width)")
    batch, channels, height, width = images.shape
    return batch, channels, height, width


def size_of(image: Tensor) -> Size:
    return image.shape[-2], image.shape[-1]


def margin(wrap: bool) -> int:
    return RIM + WRAP_CONTEXT if wrap else RIM


def canvas_for(size: Size, wrap: bool) -> Size:
    return size[0] + 2 * margin(wrap), size[1] + 2 * margin(wrap)


def on_canvas(read: Read, size: Size, canvas: Size, wrap: bool) -> Read:
    """Without the margin a flat colour gets a rim. Repeating the edge pixel in place of a mirror costs 0.3 dB."""
    return extended(read, size, margin(wrap), canvas, "wrap" if wrap else "symmetric")


def counting(progress: Progress | None, total: int) -> Advance:
    """Turns shares of the work into whole pixels that add up to `total`."""
    if progress is None:
        return None
    done = 0.0

    def advance(share: float) -> None:
        nonlocal done
        before, done = done, done + share * total
        progress(round(done) - round(before))

    return advance

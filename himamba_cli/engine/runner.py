"""Running the network on RGB tiles: within memory, in all eight orientations if asked, and never to a NaN."""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from himamba_cli.engine.device import fatal_memory, is_out_of_memory, working_memory
from himamba_cli.engine.graphs import MOST_GRAPHS, Graphs
from himamba_cli.engine.precision import exact_convolutions, without_autocast
from himamba_cli.engine.rows import collected, rows_of
from himamba_cli.engine.tiling import OVERLAP, SMALLEST_TILE, split_by_area, tiled
from himamba_cli.errors import HimambaError
from himamba_cli.kernels import load_backend
from himamba_cli.kernels.reference import Backend
from himamba_cli.models.himamba import HiMamba
from himamba_cli.models.network import Network

# Tiles larger than these gain nothing, and make the progress bar and Ctrl-C slow to answer.
CPU_PIXELS = 512 * 512
GPU_PIXELS = 2048 * 1152
FLIPS: tuple[tuple[int, ...], ...] = ((), (2,), (3,), (2, 3))


@dataclass(frozen=True)
class Pass:
    """One trip through the network."""

    scale: int
    precise: bool = False
    keep: slice | None = None  # if set, the batch is one clip, and these of its frames are wanted


class Runner:
    def __init__(self, network: Network, name: str, device: torch.device, ops: Backend, ensemble: bool):
        self.network, self.name, self.device, self.ops, self.ensemble = network, name, device, ops, ensemble
        self.grid: int = min(getattr(network.config, "region", 4), OVERLAP)
        # The reference scan launches a hundred thousand kernels for one tile, which is too many to record.
        recordable = device.type == "cuda" and ops.name != "reference" and not network.temporal
        self.graphs = Graphs(device) if recordable else None
        self.memory = working_memory(device)
        pixel_bytes = ops.bytes_per_pixel(network.config.channels)
        self.affordable = self.memory // pixel_bytes
        self.too_many = fatal_memory(device) / pixel_bytes  # pixels; lowered whenever memory runs out

    @cached_property
    def precise_ops(self) -> Backend:
        return load_backend(self.ops.name, self.device, precise=True)

    def budget(self, frames: int = 1) -> int:
        """How many pixels to give the network at once; for a clip, of each frame."""
        best = CPU_PIXELS if self.device.type == "cpu" else GPU_PIXELS
        held = 1 if isinstance(self.network, HiMamba) else self.network.frames_in_memory(frames)
        return int(max(min(best, self.affordable / held, self.too_many / 2), SMALLEST_TILE))

    @torch.no_grad()
    def enlarge(self, tiles: Tensor, step: Pass) -> Tensor:
        """(batch, 3, height, width), unclamped. What does not fit in memory is done in parts, now and from now on."""
        batch, _, height, width = tiles.shape
        separable = batch > 1 and step.keep is None
        pixels = height * width * (batch if separable else 1)
        smallest = not separable and pixels < 2 * SMALLEST_TILE
        if smallest or pixels < 0.75 * self.too_many:
            try:
                # A graph is recorded and replayed on the current device. A negative index changes nothing.
                with torch.cuda.device(self.device if self.device.type == "cuda" else -1):
                    return self._finite(tiles, step)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if smallest:
                    message = f"{self.device}: out of memory even for the smallest tile; close other programs"
                    raise HimambaError(message) from error
            # Only out here are the failed attempt's tensors free, which its traceback held.
            self.too_many = pixels
            if self.graphs:
                self.graphs.clear()
        if separable:
            return torch.cat([self.enlarge(half, step) for half in tiles.chunk(2)])
        axes = split_by_area((height, width), max(int(self.too_many / 2), SMALLEST_TILE), height, self.grid)
        return collected(tiled(rows_of(tiles), axes, step.scale, partial(self.enlarge, step=step)), height * step.scale)

    def _finite(self, tiles: Tensor, step: Pass) -> Tensor:
        """Half precision can overflow where full precision does not."""
        for precise in (True,) if step.precise else (False, True):
            with without_autocast(self.device), exact_convolutions() if precise else nullcontext():
                result = self._averaged(tiles, Pass(step.scale, precise, step.keep))
            if result.sum().isfinite():
                return result
        if not tiles.isfinite().all():
            raise HimambaError("the picture holds values that are not numbers (NaN or infinity)")
        raise HimambaError(f"{self.name}: the model gives values that are not numbers; use another model or backend")

    def _averaged(self, tiles: Tensor, step: Pass) -> Tensor:
        total = self._once(tiles, step)
        if not self.ensemble:
            return total
        for flips in FLIPS[1:]:
            total += self._once(tiles.flip(flips), step).flip(flips)
        for flips in FLIPS:
            total += self._once(tiles.mT.flip(flips), step).flip(flips).mT
        return total.div_(8)

    def _once(self, tiles: Tensor, step: Pass) -> Tensor:
        ops = self.precise_ops if step.precise else self.ops
        if step.keep is not None:
            return self.network(tiles[None], step.scale, ops, step.keep)[0]
        if self.network.temporal:
            return self.network(tiles[:, None], step.scale, ops)[:, 0]
        # A graph keeps its memory for good, and a large tile hides its launches anyway.
        if self.graphs and tiles[:, 0].numel() * MOST_GRAPHS <= self.affordable:
            return self.graphs.run(lambda x: self.network(x, step.scale, ops), tiles, (step.scale, step.precise))
        return self.network(tiles, step.scale, ops)

"""Training on pictures. For each scale, a batch holds crops of the targets and of any ready-made inputs."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from himamba_cli.engine import Engine
from himamba_cli.errors import UsageError
from himamba_cli.evaluation.bicubic import crop_to_multiple
from himamba_cli.evaluation.metrics import to_levels
from himamba_cli.kernels.reference import Backend
from himamba_cli.models.himamba import HiMamba
from himamba_cli.training.cache import Entry, cached
from himamba_cli.training.degradations import Degrader
from himamba_cli.training.library import Library, Still
from himamba_cli.training.recipe import Recipe
from himamba_cli.training.task import Example, Messages, Prediction

Layers = dict[str, np.ndarray]  # one picture as "low", "high" and perhaps "taught", the teacher's output


class Stills:
    def __init__(self, recipe: Recipe, device: torch.device, backend: str, messages: Messages):
        self._recipe, self._device, self._messages = recipe, device, messages
        self._counts, self._crop = recipe.batch.counts, recipe.batch.crop
        self._taught = [scale for scale in self._counts if scale in (recipe.teacher.scales or self._counts)]
        self._teacher = self._load_teacher(backend)
        self._library = Library(recipe, messages)
        self.description, self.fingerprint = self._library.description, self._library.fingerprint
        self._degrader, self._host_degrader = Degrader(recipe.degrade, device), Degrader(recipe.degrade)
        self._held_out = [self._example(still, scale) for still in self._library.held_out for scale in self._counts]
        self._ready_made = {scale: self._layers(scale) for scale in self._counts}
        if recipe.teacher.cached:
            self._teacher = None

    def draw(self, rng: np.random.Generator) -> dict[str, Tensor]:
        batch = {}
        for scale, count in self._counts.items():
            for index in range(count):
                crops = self._crops(rng, scale)
                upside_down, mirrored, turned, recoloured = rng.random(4)
                shift = 0 if recoloured >= self._recipe.data.colours else 1 + int(rng.integers(2))
                for layer, crop in crops.items():
                    if not index:
                        batch[f"{layer}{scale}"] = np.empty((count, *crop.shape), np.uint8)
                    crop = crop[:, :: -1 if upside_down < 0.5 else 1, :: -1 if mirrored < 0.5 else 1]
                    crop, out = crop.transpose(0, 2, 1) if turned < 0.5 else crop, batch[f"{layer}{scale}"][index]
                    out[: 3 - shift], out[3 - shift :] = crop[shift:], crop[:shift]
        return {name: torch.from_numpy(crops) for name, crops in batch.items()}

    def predict(self, network: HiMamba, batch: dict[str, Tensor], ops: Backend) -> Prediction:
        share, lows, targets = self._recipe.teacher.share, {}, {}
        for scale in self._counts:
            high, taught = batch.get(f"high{scale}"), batch.get(f"taught{scale}")
            levels = (batch[f"taught{scale}"] if high is None else high).float()
            if not self._ready_made[scale]:
                lows[scale], edge = self._degrader.reduce(levels, scale), self._degrader.margin * scale
                levels = levels[..., edge:-edge, edge:-edge]
            elif high is not None and taught is not None:
                levels.lerp_(taught.float(), share)
            targets[scale] = levels / 255
        if lows:  # of all scales together, which takes fewer operations
            spoiled = self._degrader.spoil(torch.cat(list(lows.values())))
            lows = dict(zip(lows, spoiled.split([self._counts[scale] for scale in lows]), strict=True))
        lows = {scale: lows[scale] if scale in lows else batch[f"low{scale}"] / 255 for scale in self._counts}
        if self._teacher:
            with torch.no_grad():
                assert isinstance(self._teacher.network, HiMamba)
                outputs = _outputs(self._teacher.network, {s: lows[s] for s in self._taught}, self._teacher.ops)
            for scale, output in zip(self._taught, outputs, strict=True):
                targets[scale].lerp_(output.clamp(0, 1), share)
        return Prediction(_outputs(network, lows, ops), list(targets.values()), list(lows))

    def examples(self, network: HiMamba, ops: Backend) -> Iterator[Example]:
        for scale, low, high in self._held_out:
            low = low.to(self._device)
            yield Example(scale, low, network(low[None], scale, ops)[0], high.to(self._device))

    def _crops(self, rng: np.random.Generator, scale: int) -> Layers:
        if not self._ready_made[scale]:
            return {"high": self._library.crop(rng, self._crop * scale, self._degrader.margin * scale)}
        place = self._library.place(rng)
        layers, crops = self._ready_made[scale][place.picture], {}
        top, left = place.corner(layers["low"], self._crop)
        for layer, pixels in layers.items():
            by = 1 if layer == "low" else scale
            crops[layer] = pixels[:, top * by : (top + self._crop) * by, left * by : (left + self._crop) * by]
        return crops

    def _load_teacher(self, backend: str) -> Engine | None:
        if not (name := self._recipe.teacher.model) or not self._taught:
            return None
        teacher = Engine(name, device=str(self._device), backend=backend)
        if teacher.network.temporal:
            raise UsageError(f"{name}: a teacher must be a model for pictures, such as S")
        if missing := set(self._taught) - set(teacher.network.config.scales):
            raise UsageError(f"{name}: this teacher has no x{min(missing)}; list the others in teacher.scales")
        return teacher

    def _layers(self, scale: int) -> list[Layers]:
        """Every training picture with its input, or none if inputs are made afresh at each step."""
        stills, settings = self._library.training, self._recipe.teacher
        if not (self._teacher and settings.cached and scale in self._taught):
            return [{"low": still.low, "high": still.high} for still in stills if still.low is not None]
        key = (self._recipe.data, self._recipe.degrade, settings.model, scale)
        version = (self._teacher.fingerprint, [(still.checksum, still.high.shape) for still in stills])
        entries = cached("teacher", key, partial(self._teach, self._teacher, scale), version)
        return [
            {"low": low, "taught": taught} | ({"high": still.high} if settings.share < 1 else {})
            for still, (_, low), (_, taught) in zip(stills, entries[::2], entries[1::2], strict=True)
        ]

    def _teach(self, teacher: Engine, scale: int) -> Iterator[Entry]:
        with self._messages.working(f"Running the teacher at x{scale}", len(self._library.training)) as advance:
            for still in self._library.training:
                low = self._input(still, scale)
                taught = teacher.upscale(low[None], (low.shape[1] * scale, low.shape[2] * scale))[0]
                yield from (({}, to_levels(picture).cpu().numpy()) for picture in (low, taught))
                advance(1)

    def _example(self, still: Still, scale: int) -> tuple[int, Tensor, Tensor]:
        """The middle of a held-out picture, and its input."""
        height, width = (min(length // scale, self._recipe.report.crop) for length in still.high.shape[1:])
        top, left = (still.high.shape[1] // scale - height) // 2, (still.high.shape[2] // scale - width) // 2
        middle = still._replace(
            high=still.high[:, top * scale : (top + height) * scale, left * scale : (left + width) * scale],
            low=None if still.low is None else still.low[:, top : top + height, left : left + width],
        )
        return scale, self._input(middle, scale), torch.tensor(middle.high) / 255

    def _input(self, still: Still, scale: int) -> Tensor:
        """The same at every call: the picture itself seeds its degradation."""
        if still.low is not None:
            return torch.tensor(still.low) / 255
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(still.checksum + scale)
            return self._host_degrader.whole(crop_to_multiple(torch.tensor(still.high), scale)[None], scale)[0]


def _outputs(network: HiMamba, lows: dict[int, Tensor], ops: Backend) -> list[Tensor]:
    """Inputs of every scale go through the trunk together."""
    parts = network.features(torch.cat(list(lows.values())), ops).split([len(low) for low in lows.values()])
    return [network.head(part, scale, ops) for scale, part in zip(lows, parts, strict=True)]

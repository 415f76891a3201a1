"""Training on clips. For each scale, a batch holds the input frames, the scored frames' targets and any known flows."""

from collections.abc import Iterator
from dataclasses import asdict
from threading import Lock

import numpy as np
import torch
from torch import Tensor

from himamba_cli.errors import HimambaError, UsageError
from himamba_cli.evaluation.metrics import to_levels
from himamba_cli.kernels.reference import Backend
from himamba_cli.models.catalogue import load_model
from himamba_cli.models.himamba import HiMamba
from himamba_cli.models.network import TEMPORAL_SIZES, TemporalNetwork
from himamba_cli.models.vsrm import PAPER
from himamba_cli.models.vsrm_small import SMALL, SmallVSRMConfig, trimmed
from himamba_cli.training import clips_making as making
from himamba_cli.training.cache import digest
from himamba_cli.training.clips_footage import Film, read_films, split, usable, videos_in
from himamba_cli.training.clips_making import MARGIN, MASTER, RIM, Clip
from himamba_cli.training.degradations import Degrader
from himamba_cli.training.library import Library
from himamba_cli.training.recipe import Recipe
from himamba_cli.training.start import configured, take_weights
from himamba_cli.training.task import Example, Messages, Prediction

HOST_GENERATOR = Lock()  # torch has one, and several threads draw for a GPU
TWO_LAYERS = 0.4  # of the clips made from stills


def new_network(recipe: Recipe) -> TemporalNetwork:
    """`model.start` names weights of the whole network, and `model.backbone` a model for pictures to put in VSRM-S."""
    start, settings = recipe.model.start, recipe.model.settings
    source = load_model(start) if start else None
    if isinstance(source, HiMamba):
        raise UsageError(f"{start}: it is a model for pictures; VSRM-S takes one as model.backbone")
    size = (recipe.model.size or "VSRM-S").upper()
    if size not in TEMPORAL_SIZES:
        raise UsageError(f"model.size = {recipe.model.size}: choose from {', '.join(TEMPORAL_SIZES)}")
    base = source.config if source and not recipe.model.size else PAPER if size == "VSRM" else SMALL
    backbone = None
    if isinstance(base, SmallVSRMConfig):
        if name := settings.get("backbone"):
            backbone = load_model(str(name))
            if not isinstance(backbone, HiMamba) or not set(recipe.batch.scales) <= set(backbone.config.scales):
                raise UsageError(f"{name}: a backbone must be a model for pictures with every scale of batch.scales")
        trunk = asdict(backbone.config if backbone else base.backbone) | {"scales": sorted(recipe.batch.scales)}
        recipe = recipe.model_copy(update={"model": recipe.model.model_copy(update={"backbone": trunk})})
    network = configured("vsrm-small" if isinstance(base, SmallVSRMConfig) else "vsrm", base, recipe)
    assert not isinstance(network, HiMamba)
    if source:
        take_weights(network, source, str(start))
    if backbone:
        take_weights(network.get_submodule("backbone"), backbone, settings["backbone"])
    return network


class Clips:
    def __init__(self, recipe: Recipe, device: torch.device, messages: Messages):
        _check(recipe)
        self._recipe, self._settings, self._device = recipe, recipe.clips, device
        settings, sources = recipe.clips, recipe.data.pictures
        self._counts, self._crop, self._degrader = recipe.batch.counts, recipe.batch.crop, Degrader(recipe.degrade)
        scored = min(settings.scored or settings.frames, settings.frames)
        self._keep = slice(first := settings.frames // 2 - scored // 2, first + scored)

        filmed = [source for source in sources if settings.folders or videos_in(source)]
        films = [film for source in filmed for film in read_films(source, settings, messages)]
        if filmed and not films:
            raise HimambaError(f"{', '.join(filmed)}: no clips in it; give --data videos, or folders of frames")
        films = usable(films, settings.frames, (self._crop + 2 * RIM) * max(self._counts), messages)
        self._films, held_out = split(films, settings.frames, settings.held_out)
        self._stills = None
        if pictures := tuple(source for source in sources if source not in filmed):
            data = recipe.data.model_copy(update={"pictures": pictures})
            self._stills = Library(recipe.model_copy(update={"data": data}), messages)

        frames = sum(len(film.frames) for film in self._films)
        parts = [f"{len(self._films):,} clip{'s' * (len(self._films) != 1)} ({frames:,} frames)"] * bool(films)
        self.description = " and ".join(parts + ([self._stills.description] if self._stills else []))
        self.fingerprint = digest([film.checksum for film in films], self._stills and self._stills.fingerprint)
        self._held_out = [example for scale in self._counts for example in self._examples(held_out, scale)]

    def draw(self, rng: np.random.Generator) -> dict[str, Tensor]:
        batch = {}
        for scale, count in self._counts.items():
            clips = [self._clip(scale, rng) for _ in range(count)]
            batch[f"low{scale}"] = torch.stack([self._degraded(clip.low, rng) for clip in clips])
            batch[f"high{scale}"] = to_levels(torch.stack([clip.high for clip in clips]))
            if self._settings.flow:
                batch[f"flows{scale}"] = torch.stack([clip.flows for clip in clips])
        return batch

    def predict(self, network: TemporalNetwork, batch: dict[str, Tensor], ops: Backend) -> Prediction:
        outputs, targets, flow_loss = [], [], torch.zeros((), device=self._device)
        for scale in self._counts:
            low = batch[f"low{scale}"] / 255
            outputs.append(trimmed(network(low, scale, ops, self._keep), network.rim * scale).flatten(0, 1))
            targets.append(trimmed(batch[f"high{scale}"], network.rim * scale).flatten(0, 1) / 255)
            if self._settings.flow and network.flow.levels:
                flow_loss = flow_loss + _flow_error(network, low, batch[f"flows{scale}"]) / len(self._counts)
        return Prediction(outputs, targets, list(self._counts), self._settings.flow * flow_loss)

    def examples(self, network: TemporalNetwork, ops: Backend) -> Iterator[Example]:
        middle = self._settings.frames // 2
        for scale, levels, high in self._held_out:
            low, rim = levels.to(self._device) / 255, network.rim
            output = network(low[None], scale, ops, slice(middle, middle + 1))[0, 0]
            target = high.to(self._device)
            yield Example(scale, trimmed(low[middle], rim), trimmed(output, rim * scale), trimmed(target, rim * scale))

    def _clip(self, scale: int, rng: np.random.Generator) -> Clip:
        settings = self._settings
        if not self._films or rng.random() < settings.stills:
            clip = self._moved([self._still(rng) for _ in range(1 + (rng.random() < TWO_LAYERS))], scale, rng)
        else:
            film = self._films[rng.integers(len(self._films))]
            clip = self._filmed(film, scale, rng.random() < settings.shake, rng)
        return making.with_cut(clip, self._keep, rng) if rng.random() < settings.cuts else clip

    def _moved(self, stills: list[np.ndarray], scale: int, rng: np.random.Generator) -> Clip:
        layers = [making.turned(torch.tensor(still), rng) / 255 for still in stills]
        clip = making.moved_stills(layers, self._settings.frames, self._keep, scale, rng)
        return clip._replace(low=making.unsteady(clip.low, rng))

    def _filmed(self, film: Film, scale: int, shake: bool, rng: np.random.Generator) -> Clip:
        gaps = self._settings.frames - 1
        stride = int(rng.integers(min(self._settings.stride, (len(film.frames) - 1) // gaps))) + 1
        start = int(rng.integers(len(film.frames) - stride * gaps))
        frames = film.frames[start : start + stride * gaps + 1 : stride]
        return making.filmed(frames[:: rng.choice((1, -1))], self._crop, self._keep, scale, shake, rng)

    def _still(self, rng: np.random.Generator) -> np.ndarray:
        """From the pictures or, if there are none, from a frame."""
        if self._stills:
            return self._stills.crop(rng, self._crop * MASTER, MARGIN * MASTER)
        frames = self._films[rng.integers(len(self._films))].frames
        return self._square(frames[rng.integers(len(frames))], rng)

    def _square(self, pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        side = (self._crop + 2 * MARGIN) * MASTER
        top, left = (rng.integers(max(length - side, 0) + 1) for length in pixels.shape[1:])
        part = pixels[:, top : top + side, left : left + side]
        return np.pad(part, [(0, 0), *((0, side - length) for length in part.shape[1:])], "symmetric")

    def _degraded(self, low: Tensor, rng: np.random.Generator) -> Tensor:
        """In levels. This runs on the host, because an encoder does."""
        settings, degrade = self._settings, self._recipe.degrade
        if rng.random() < degrade.blur_chance:
            low = making.blurred(low, degrade.blur * rng.random())
        with HOST_GENERATOR, torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(rng.integers(2**63)))
            low = self._degrader.spoil(255 * low.flatten(0, 1)[None]).reshape(low.shape)
        if rng.random() < settings.h264_chance:
            low = making.through_h264(low, int(rng.integers(min(settings.crf), max(settings.crf) + 1)))
        return to_levels(low)

    def _examples(self, films: list[Film], scale: int) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Held-out footage as it is and shaken, and held-out stills moved: the same at every call."""
        rng = np.random.default_rng(scale)
        shakes = (False, bool(self._settings.shake))
        clips = [self._filmed(film, scale, shake, rng) for film in films for shake in shakes]
        for still in self._stills.held_out if self._stills else ():
            clips.append(self._moved([self._square(still.high, rng)], scale, rng))
        for clip in clips:
            yield scale, self._degraded(clip.low, rng), clip.high[self._settings.frames // 2 - self._keep.start]


def _check(recipe: Recipe) -> None:
    if not recipe.data.pictures:
        raise UsageError("this recipe names no clips; give videos, folders of frames or pictures with --data")
    if recipe.teacher.model or recipe.data.pairs or set(recipe.degrade.filters) != {"bicubic"}:
        raise UsageError("teacher.model, data.pairs and degrade.filters are for pictures; leave them out for VSRM")
    if recipe.batch.crop < 16 or recipe.batch.crop % 2 or not set(recipe.batch.scales) <= {2, 3, 4}:
        raise UsageError("VSRM needs an even batch.crop of 16 or more, and batch.scales among 2, 3 and 4")


def _flow_error(network: TemporalNetwork, low: Tensor, known: Tensor) -> Tensor:
    """The mean distance, in pixels, between the network's flows and those that are known."""
    flows, known = network.flow(low[:, :-1].flatten(0, 1), low[:, 1:].flatten(0, 1)), known.flatten(0, 1)
    distances = ((flows - known.nan_to_num()).square().sum(1) + 1e-6).sqrt()
    given = known[:, 0].isfinite()
    return (distances * given).sum() / given.sum().clamp(min=1)

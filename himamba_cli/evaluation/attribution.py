"""Local attribution maps (Gu and Dong 2021): which pixels of the input a patch of the result draws on."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from himamba_cli.engine import Engine
from himamba_cli.errors import HimambaError
from himamba_cli.evaluation.bicubic import crop_to_multiple, enlarge, reduce
from himamba_cli.evaluation.datasets import read_picture
from himamba_cli.evaluation.quality import busiest_square
from himamba_cli.kernels import load_backend

# The settings of the method's authors, so that the index compares with theirs.
PATCH = 16  # pixels of the result
FIELD = 64  # pixels of the input
SIGMA, TAPS, STEPS = 1.2, 9, 50


@dataclass(frozen=True)
class Scene:
    truth: Tensor  # uint8: the part of the picture around the patch
    scale: int
    top: int  # of the patch, in `truth`
    left: int


@dataclass(frozen=True)
class Attribution:
    model: str
    weights: Tensor  # (height, width) of the input, at most 1
    result: Tensor

    @property
    def diffusion_index(self) -> float:
        """100 times one minus the Gini coefficient: near 0 if one pixel decides, and 100 if all count alike."""
        ordered = self.weights.flatten().double().sort().values
        if not ordered.any():
            return 0.0
        ranks = 2 * torch.arange(1, len(ordered) + 1) - len(ordered) - 1
        return 100 * (1 - (ranks * ordered).sum() / (len(ordered) * ordered.sum())).item()


def find_scene(path: Path, scale: int, centre: tuple[int, int] | None) -> Scene:
    """Around the patch at (x, y) of a ground truth, or else around its busiest patch."""
    whole = read_picture(path)
    picture = crop_to_multiple(whole, scale)
    height, width = picture.shape[1:]
    if min(height, width) <= PATCH:
        raise HimambaError(f"{path}: is too small for a patch of {PATCH} pixels; choose a larger picture")
    if centre and (centre[0] >= whole.shape[2] or centre[1] >= whole.shape[1]):
        raise HimambaError(f"{path}: is {whole.shape[2]}x{whole.shape[1]}, so --at {centre[0]},{centre[1]} is outside")
    if centre:
        corner = (centre[1] - PATCH // 2, centre[0] - PATCH // 2)
    else:
        rim_y, rim_x = (min(FIELD * scale, length - PATCH) // 3 for length in (height, width))
        kept = enlarge(reduce(picture / 255, scale), scale)  # detail that the input has lost would show nothing
        top, left = busiest_square(kept[:, rim_y : height - rim_y, rim_x : width - rim_x], PATCH)
        corner = (top + rim_y, left + rim_x)
    spans, offsets = [], []
    for start, length in zip(corner, (height, width), strict=True):
        start = min(max(start, 0), length - PATCH - 1)
        first = max(min((start + PATCH // 2) // scale - FIELD // 2, length // scale - FIELD), 0) * scale
        spans.append(slice(first, first + FIELD * scale))
        offsets.append(start - first)
    return Scene(picture[:, *spans], scale, *offsets)


def attribute(model: str, engine: Engine, scene: Scene, advance: Callable[[], object]) -> Attribution:
    """Integrates the gradient of the patch's sharpness along a path from a blurred input to the true one."""
    network, ops = engine.network, load_backend(engine.ops.name, engine.device, precise=True)
    if scene.scale not in network.config.scales:
        raise HimambaError(f"{model}: has no x{scene.scale} of its own; choose -s from {network.config.scales}")
    low = reduce(scene.truth.to(engine.device) / 255, scene.scale)
    total = torch.zeros_like(low)
    for before, image in pairwise(_blur(low, SIGMA * (1 - step / STEPS)) for step in range(STEPS + 1)):
        leaf = image.clone().requires_grad_()
        result = network(leaf[None, None] if network.temporal else leaf[None], scene.scale, ops).flatten(0, -3)
        patch = result[:, scene.top : scene.top + PATCH + 1, scene.left : scene.left + PATCH + 1]
        edges = torch.stack([patch.diff(dim=1)[..., :-1], patch.diff(dim=2)[:, :-1]])
        total += torch.autograd.grad(torch.linalg.vector_norm(edges, dim=0).sum(), leaf)[0] * (image - before)
        advance()
    weights = total.sum(0).abs().cpu()
    return Attribution(model, weights / weights.max().clamp(min=1e-12), result.detach().clamp(0, 1).cpu())


def _blur(image: Tensor, sigma: float) -> Tensor:
    offsets = torch.arange(TAPS, device=image.device) - TAPS // 2
    taps = torch.softmax(-(offsets**2) / (2 * max(sigma, 1e-3) ** 2), 0)
    padded = F.pad(image, (TAPS // 2,) * 4, "replicate")
    return (padded.unfold(1, TAPS, 1) @ taps).unfold(2, TAPS, 1) @ taps

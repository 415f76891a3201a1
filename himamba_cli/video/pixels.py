"""Planar pixel formats, and conversion between them and RGB on the model's device.

FFmpeg's own converter ignores chroma siting and rounds 16-bit white down, so it only ever repacks samples here.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal

import av
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from himamba_cli.engine.transfer import uploaded
from himamba_cli.kernels.cubic import cubic

# The code points of ITU-T H.273, which FFmpeg uses for matrix, primaries and transfer alike.
IDENTITY, BT709, UNSPECIFIED, BT470BG, SMPTE170M, YCGCO = 0, 1, 2, 5, 6, 8
RED_AND_BLUE_IN_LUMA = {
    BT709: (0.2126, 0.0722),
    4: (0.30, 0.11),
    BT470BG: (0.299, 0.114),
    SMPTE170M: (0.299, 0.114),
    7: (0.212, 0.087),
}
BT2020 = (0.2627, 0.0593)

# Where a chroma sample lies between its two luma samples, (down, across).
SITINGS = {
    "left": (0.5, 0.0),
    "center": (0.5, 0.5),
    "topleft": (0.0, 0.0),
    "top": (0.0, 0.5),
    "bottomleft": (1.0, 0.0),
    "bottom": (1.0, 0.5),
}

Sampling = Literal["420", "422", "444", "rgb", "grey"]
SAMPLINGS: dict[tuple[int, int], Sampling] = {(2, 2): "420", (1, 2): "422"}


@dataclass(frozen=True)
class Layout:
    """A planar pixel format."""

    sampling: Sampling
    depth: int = 8
    alpha: bool = False

    @staticmethod
    def holding(format: av.VideoFormat) -> "Layout":
        """The planar format that loses nothing of `format`."""
        components = format.components
        alpha = format.has_palette or any(component.is_alpha for component in components)
        bits = max(component.bits for component in components)
        depth = 8 if bits <= 8 else 10 if bits <= 10 else 12 if bits <= 12 else 16
        if format.is_rgb or format.has_palette or format.is_bayer or len(components) == 2:
            return Layout("rgb", depth, alpha)
        if len(components) == 1:
            return Layout("grey", depth)
        sample = av.VideoFormat(format.name, 4, 4)
        steps = 4 // sample.chroma_height(), 4 // sample.chroma_width()
        return Layout(SAMPLINGS.get(steps, "444"), depth, alpha)

    @property
    def name(self) -> str:
        a = "a" * self.alpha
        family = {"rgb": f"gbr{a}p", "grey": "gray"}.get(self.sampling, f"yuv{a}{self.sampling}p")
        return family if self.depth == 8 else f"{family}{self.depth}le"

    @property
    def halved(self) -> list[int]:
        """The dimensions along which chroma has half the samples."""
        return {"420": [-2, -1], "422": [-1]}.get(self.sampling, [])


@dataclass(frozen=True)
class Coding:
    """How a frame's numbers stand for colours."""

    layout: Layout
    matrix: int
    full_range: bool
    siting: str = "left"


def is_standard_definition(height: int, width: int) -> bool:
    """Where players take untagged video for BT.601."""
    return height <= 576 and width < 1280


def planes_of(frame: av.VideoFrame) -> list[np.ndarray]:
    """Views of the planes of a planar frame."""
    dtype = np.dtype(np.uint8 if frame.format.components[0].bits == 8 else "<u2")
    return [
        np.frombuffer(plane, dtype).reshape(plane.height, -1)[:, : plane.width]  # type: ignore[call-overload]
        for plane in frame.planes
    ]


@cache
def _from_rgb(coding: Coding) -> tuple[np.ndarray, np.ndarray]:
    """The matrix and offsets that take RGB in [0, 1] to the levels of the first three planes."""
    peak, step = 2**coding.layout.depth - 1, 2 ** (coding.layout.depth - 8)
    black, luma, chroma = (0, peak, peak) if coding.full_range else (16 * step, 219 * step, 224 * step)
    if coding.layout.sampling in ("rgb", "grey"):
        return np.eye(3)[[1, 2, 0]] * luma, np.full(3, black)
    if coding.matrix == YCGCO:
        matrix = np.array([[1, 2, 1], [-1, 2, -1], [2, 0, -2]]) / 4
    else:
        red, blue = RED_AND_BLUE_IN_LUMA.get(coding.matrix, BT2020)
        y = np.array([red, 1 - red - blue, blue])
        matrix = np.stack([y, ([0, 0, 1] - y) / (2 - 2 * blue), ([1, 0, 0] - y) / (2 - 2 * red)])
    return matrix * [[luma], [chroma], [chroma]], np.array([black, 128 * step, 128 * step])


def _mixed(channels: Sequence[Tensor], weights: np.ndarray, offset: float, out: Tensor | None = None) -> Tensor:
    """A weighted sum. A matrix product would be slower on a CPU, and rounded to TF32 on some GPUs."""
    total = torch.add(channels[0].new_full((), offset), channels[0], alpha=weights[0], out=out)
    for channel, weight in zip(channels[1:], weights[1:], strict=True):
        if abs(weight) > 1e-12:
            total.add_(channel, alpha=weight)
    return total


@cache
def _taps(offset: float) -> np.ndarray:
    return cubic(torch.arange(-2, 3, dtype=torch.float64) - offset).numpy()


def _doubled(chroma: Tensor, dim: int, siting: float, length: int) -> Tensor:
    """Chroma (2, h, w) at the places of the luma samples along `dim`."""
    padded = pad(chroma[None], (2, 2, 0, 0) if dim == -1 else (0, 0, 2, 2), mode="replicate")[0]
    shifted = [padded.narrow(dim, start, chroma.shape[dim]) for start in range(5)]
    phases = [_mixed(shifted, _taps((phase - siting) / 2), 0) for phase in (0, 1)]
    return torch.stack(phases, dim).flatten(dim - 1, dim).narrow(dim, 0, length)


def _summed_pairs(planes: Tensor, dim: int, siting: float) -> Tensor:
    """Twice the mean around each chroma sample along `dim`: taps 1 1 between two samples, or ½ 1 ½ upon the first."""
    even, odd = planes.unflatten(dim, (-1, 2)).unbind(dim)
    if siting:
        return even + odd
    total = torch.add(even, odd, alpha=0.5)
    rest = total.shape[dim] - 1
    total.narrow(dim, 1, rest).add_(odd.narrow(dim, 0, rest), alpha=0.5)
    total.narrow(dim, 0, 1).add_(even.narrow(dim, 0, 1), alpha=0.5)
    return total


def to_rgb(frame: av.VideoFrame, coding: Coding, device: torch.device | str) -> Tensor:
    """(C, H, W) with 0 for black and 1 for white, not clamped: grey, RGB or RGBA."""
    layout = coding.layout
    planes = [uploaded(plane, torch.device(device)).float() for plane in planes_of(frame)]
    matrix, offsets = _from_rgb(coding)
    if layout.sampling == "grey":
        return planes[0].sub_(offsets[0]).div_(matrix.max())[None]
    chroma = torch.stack(planes[1:3])
    for dim in reversed(layout.halved):
        chroma = _doubled(chroma, dim, SITINGS[coding.siting][dim], planes[0].shape[dim])
    inverse = np.linalg.inv(matrix)
    image = planes[0].new_empty(len(planes), *planes[0].shape)
    for channel, weights in enumerate(inverse):
        _mixed([planes[0], *chroma], weights, -weights @ offsets, out=image[channel])
    if layout.alpha:
        torch.div(planes[3], 2**layout.depth - 1, out=image[3])
    return image


def to_planes(image: Tensor, coding: Coding) -> list[Tensor]:
    """The planes of a frame, from grey, RGB or RGBA. Halved sides must be even."""
    layout = coding.layout
    peak = 2**layout.depth - 1
    matrix, offsets = _from_rgb(coding)
    colour = image[:3].expand(3, -1, -1)
    planes = [_mixed(list(colour), matrix[0], offsets[0] + 0.5)]
    for dim in layout.halved:
        colour = _summed_pairs(colour, dim, SITINGS[coding.siting][dim])
    planes += [_mixed(list(colour), matrix[row] / 2 ** len(layout.halved), offsets[row] + 0.5) for row in (1, 2)]
    if layout.alpha:
        planes.append(image[3] * peak + 0.5 if len(image) == 4 else torch.full_like(image[0], peak))
    dtype = torch.uint8 if layout.depth == 8 else torch.uint16
    return [plane.clamp_(0, peak).to(dtype) for plane in planes]

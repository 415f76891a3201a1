"""Training clips: stills that move by known sub-pixel flows, crops of footage, and what goes wrong between frames.

Places and shifts are in low-resolution pixels. The stills are MASTER times finer, whatever the scale.
"""

import math
from fractions import Fraction
from functools import cache
from typing import NamedTuple

import av
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from himamba_cli.evaluation.bicubic import reduce, resize
from himamba_cli.models.flow import pixel_grid, sample, smooth, warp
from himamba_cli.training.drawings import log_uniform
from himamba_cli.video import pixels

MASTER = 4
MARGIN = 8  # of the stills around the crop; what moves in from further out is the still's edge, drawn out
RIM = 2  # of footage around the crop, which the reduction reads
CODING = pixels.Coding(pixels.Layout("420"), pixels.BT709, full_range=False)


class Clip(NamedTuple):
    low: Tensor  # (frames, 3, crop, crop), in [0, 1]
    high: Tensor  # (kept frames, 3, crop * scale, crop * scale)
    flows: Tensor  # (frames - 1, 2, crop, crop), from each frame to the next; NaN where unknown


def normal(rng: np.random.Generator, *shape: int) -> Tensor:
    return torch.from_numpy(rng.standard_normal(shape, dtype=np.float32))


def turned(pictures: Tensor, rng: np.random.Generator) -> Tensor:
    pictures = pictures.flip([axis for axis in (-2, -1) if rng.random() < 0.5])
    return pictures.mT.contiguous() if rng.random() < 0.5 else pictures


def camera_path(rng: np.random.Generator, frames: int, fastest: float = 1.5) -> Tensor:
    """(frames, 2) shifts, zero in the middle frame: a steady drift and a shake, or now and then a tripod."""
    speed = log_uniform(rng, 0.08, fastest) * (rng.random() > 0.08)
    path = (speed * (normal(rng, 2) + log_uniform(rng, 0.03, 0.6) * normal(rng, frames, 2))).cumsum(0)
    return path - path[frames // 2]


def _field(rng: np.random.Generator, count: int, knots: int, side: int) -> Tensor:
    return F.interpolate(normal(rng, count, 2, knots, knots), (side, side), mode="bicubic")


def _shifts(rng: np.random.Generator, frames: int, crop: int, fastest: float) -> Tensor:
    """(frames, 2, crop, crop): the camera's path, a steady bending, and sometimes a flutter as of leaves."""
    time = (torch.arange(frames) - frames // 2)[:, None, None, None]
    bending = time * log_uniform(rng, 0.002, 0.1) * _field(rng, 1, int(rng.integers(2, 5)), crop)
    flutter = log_uniform(rng, 0.005, 0.08) * (rng.random() < 0.3) * _field(rng, frames, crop // 4, crop).cumsum(0)
    return camera_path(rng, frames, fastest)[..., None, None] + bending + flutter - flutter[frames // 2]


@cache
def _reduction_taps(scale: int) -> Tensor:
    """What one low-resolution pixel takes from a line of the still, through the truth at that scale."""
    line = torch.eye(9 * MASTER)
    return resize(resize(line, (9 * scale, len(line))), (9, len(line)))[4, MASTER:-MASTER]


def _blurred(layer: Tensor, scale: int) -> Tensor:
    """The reduction at every phase, so that a frame costs one reading a pixel and not a warp of the whole still."""
    taps = _reduction_taps(scale)
    side = layer.shape[-1]
    rows = F.pad(taps, (side - len(taps) // 2, side)).unfold(0, side, 1).flip(0)[-side - 1 : -1]
    rows = rows / rows.sum(1, keepdim=True)
    return rows @ layer @ rows.T


def _stacked(layers: list[Tensor], points: list[Tensor]) -> Tensor:
    """Premultiplied layers, back to front, each read at its own (frames, 2, height, width) points."""
    back, *fronts = (
        sample(layer.expand(len(at), -1, -1, -1), at, "bicubic") for layer, at in zip(layers, points, strict=True)
    )
    for front in fronts:
        back = back * (1 - front[:, 3:]) + front[:, :3]
    return back


def moved_stills(stills: list[Tensor], frames: int, keep: slice, scale: int, rng: np.random.Generator) -> Clip:
    """From one or two stills of (3, side, side), where side is MASTER * (crop + 2 * MARGIN)."""
    side = stills[0].shape[-1]
    crop = side // MASTER - 2 * MARGIN
    layers, shifts = stills[:1], [_shifts(rng, frames, crop, 1.5)]
    for still in stills[1:]:
        blobs = _field(rng, 1, int(rng.integers(3, 9)), side)[0, :1]
        alpha = ((blobs - rng.uniform(0, 1)) * log_uniform(rng, 4, 40)).clamp(0, 1)
        layers.append(torch.cat([still * alpha, alpha]))
        shifts.append(_shifts(rng, frames, crop, 3))

    def corners(shift: Tensor) -> Tensor:
        """The top left of each low-resolution pixel, in the still."""
        return (pixel_grid(shift) + shift + MARGIN) * MASTER

    low = _stacked([_blurred(layer, scale) for layer in layers], [corners(shift) + MASTER // 2 for shift in shifts])
    fine = [F.interpolate(shift[keep], scale_factor=MASTER, mode="bilinear") for shift in shifts]
    high = _stacked(layers, [pixel_grid(shift) + (shift + MARGIN) * MASTER for shift in fine])
    if scale != MASTER:
        high = resize(high, (crop * scale, crop * scale))

    flows = [shift[:-1] - warp(shift[1:], shift[:-1] - shift[1:]) for shift in shifts]
    for layer, shift, flow in zip(layers[1:], shifts[1:], flows[1:], strict=True):
        alpha = sample(layer[3:].expand(frames - 1, -1, -1, -1), corners(shift[:-1]) + (MASTER - 1) / 2)
        flows[0] = torch.where(alpha > 0.5, flow, flows[0])
    return Clip(low, high, flows[0])


def filmed(frames: list[np.ndarray], crop: int, keep: slice, scale: int, shake: bool, rng: np.random.Generator) -> Clip:
    """A crop of real frames (3, height, width), turned at random. With `shake` it wanders by whole pixels."""
    side = (crop + 2 * RIM) * scale
    room = np.array(frames[0].shape[1:]) - side
    places = rng.integers(room + 1, size=(4 if shake else 1, 2))
    middle = frames[len(frames) // 2][1]
    place = max(places, key=lambda at: np.diff(middle[at[0] :, at[1] :][:side:2, :side:2].astype(np.float32)).std())
    path = (camera_path(rng, len(frames)).numpy() * scale * shake).round().astype(int)
    corners = (place + path).clip(0, room)
    crops = np.stack([frame[:, y : y + side, x : x + side] for frame, (y, x) in zip(frames, corners, strict=True)])
    high = turned(torch.from_numpy(crops), rng) / 255
    low = reduce(high, scale)[..., RIM:-RIM, RIM:-RIM]
    inner = slice(RIM * scale, -RIM * scale)
    return Clip(low, high[keep, :, inner, inner], torch.full((len(frames) - 1, 2, crop, crop), math.nan))


def with_cut(clip: Clip, keep: slice, rng: np.random.Generator) -> Clip:
    """One end of the clip becomes another scene: itself, turned."""
    frames = len(clip.low)
    cut = int(rng.integers(1, frames))
    other = ((torch.arange(frames) < cut) ^ (frames // 2 < cut))[:, None, None, None]
    return Clip(
        torch.where(other, clip.low.rot90(1, (2, 3)), clip.low),
        torch.where(other[keep], clip.high.rot90(1, (2, 3)), clip.high),
        torch.where(other[1:] | other[:-1], math.nan, clip.flows),
    )


def unsteady(low: Tensor, rng: np.random.Generator) -> Tensor:
    """Frames whose exposure, focus and grain differ a little from those of the middle one, as a camera's do."""
    frames = len(low)
    exposure, focus = (normal(rng, frames, 1, 1, 1) * log_uniform(rng, most / 30, most) for most in (0.01, 0.15))
    grain = normal(rng, frames, 1, *low.shape[-2:]) * log_uniform(rng, 0.1, 1.5) / 255
    change = exposure * low + focus * (smooth(low) - low) + grain
    change[frames // 2] = 0
    return low + change


def blurred(low: Tensor, sigma: float) -> Tensor:
    for done in range(math.ceil(2 * sigma**2)):
        low = low.lerp(smooth(low), min(2 * sigma**2 - done, 1))
    return low


def through_h264(low: Tensor, crf: int) -> Tensor:
    """(frames, 3, height, width) with even sides, as x264 stores them and `himamba video` reads them."""
    encoder, decoder = av.CodecContext.create("libx264", "w"), av.CodecContext.create("h264", "r")
    encoder.height, encoder.width = low.shape[-2:]
    encoder.pix_fmt, encoder.time_base, encoder.framerate = "yuv420p", Fraction(1, 25), Fraction(25)
    encoder.options = {"crf": str(crf)}
    encoder.thread_count = decoder.thread_count = 1
    packets = []
    for number, picture in enumerate(low):
        frame = av.VideoFrame(encoder.width, encoder.height, "yuv420p")
        for plane, levels in zip(pixels.planes_of(frame), pixels.to_planes(picture, CODING), strict=True):
            plane[:] = levels
        frame.pts = number
        packets += encoder.encode(frame)
    decoded = (frame for packet in (*packets, *encoder.encode(None), None) for frame in decoder.decode(packet))
    return torch.stack([pixels.to_rgb(frame, CODING, "cpu") for frame in decoded])

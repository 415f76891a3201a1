"""What JPEG and WebP lose, in tensor operations. Pictures are (n, 3, height, width) in levels of 0 to 255.

`quality` is (n, 1, 1, 1), and `shift` (2, n, 1, 1, 1) moves the grid of blocks by 0 to 15 pixels, as cropping does.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

# fmt: off
LUMA_STEPS = [  # ITU-T T.81, table K.1
    16, 11, 10, 16, 24, 40, 51, 61, 12, 12, 14, 19, 26, 58, 60, 55, 14, 13, 16, 24, 40, 57, 69, 56,
    14, 17, 22, 29, 51, 87, 80, 62, 18, 22, 37, 56, 68, 109, 103, 77, 24, 35, 55, 64, 81, 104, 113, 92,
    49, 64, 78, 87, 103, 121, 120, 101, 72, 92, 95, 98, 112, 100, 103, 99,
]
CHROMA_STEPS = [  # table K.2
    17, 18, 24, 47, 99, 99, 99, 99, 18, 21, 26, 66, 99, 99, 99, 99, 24, 26, 56, 99, 99, 99, 99, 99, 47, 66, *[99] * 38,
]
# fmt: on
TO_YCC = [[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]]


class Codecs:
    def __init__(self, device: torch.device | str):
        self._transforms = {side: _block_transform(side).to(device) for side in (4, 8)}
        self._jpeg_steps = torch.tensor([LUMA_STEPS, CHROMA_STEPS, CHROMA_STEPS], device=device)[:, None].float()
        self._webp_steps = torch.tensor([0.5] + [1.0] * 15, device=device)
        self._to_ycc, self._to_rgb = torch.tensor(TO_YCC).to(device), torch.tensor(TO_YCC).inverse().to(device)

    def jpeg(self, pictures: Tensor, quality: Tensor, subsampled: Tensor, shift: Tensor) -> Tensor:
        """Baseline JPEG with libjpeg's tables, in 4:2:0 where `subsampled`."""
        percent = torch.where(quality < 50, 5000 / quality, 200 - 2 * quality)
        steps = ((self._jpeg_steps * percent + 50) / 100).floor().clamp(1, 255)
        planes = self._encoded(pictures, shift)
        full = self._quantised(planes, steps, 8)
        halved = _doubled(self._quantised(F.avg_pool2d(planes[:, 1:], 2), steps[:, 1:], 8))
        return self._decoded(full[:, :1], torch.where(subsampled, halved, full[:, 1:]), shift, pictures)

    def webp(self, pictures: Tensor, quality: Tensor, shift: Tensor) -> Tensor:
        """A likeness of lossy WebP: 4:2:0, blocks of 4 with a dead zone, and a filter that hides their edges.

        It leaves out intra prediction, which goes block by block. The steps are fitted to libwebp's errors.
        """
        step = 3 + (100 - quality) / 2
        planes = self._encoded(pictures, shift)
        luma, chroma = (
            _deblocked(self._quantised(x, size * self._webp_steps, 4, dead_zone=0.1), size)
            for x, size in ((planes[:, :1], step), (F.avg_pool2d(planes[:, 1:], 2), 0.9 * step))
        )
        return self._decoded(luma, _doubled(chroma), shift, pictures)

    def _encoded(self, pictures: Tensor, shift: Tensor) -> Tensor:
        height, width = (-(-length // 16) * 16 + 16 for length in pictures.shape[2:])
        return _mixed(self._to_ycc, _window(pictures, -shift, height, width) - 128)

    def _decoded(self, luma: Tensor, chroma: Tensor, shift: Tensor, like: Tensor) -> Tensor:
        return _mixed(self._to_rgb, _window(torch.cat([luma, chroma], 1), shift, *like.shape[2:])) + 128

    def _quantised(self, planes: Tensor, steps: Tensor, side: int, dead_zone: float = 0) -> Tensor:
        n, channels, height, width = planes.shape
        blocks = planes.reshape(n, channels, height // side, side, width // side, side).transpose(3, 4)
        levels = blocks.reshape(n, channels, -1, side * side) @ self._transforms[side].T / steps
        kept = (F.softshrink(levels, dead_zone) if dead_zone else levels).round() * steps
        return (kept @ self._transforms[side]).reshape(blocks.shape).transpose(3, 4).reshape(planes.shape)


def _block_transform(side: int) -> Tensor:
    """The orthonormal two-dimensional DCT of a flattened block."""
    k = torch.arange(side)
    dct = torch.cos((2 * k + 1) * k[:, None] * math.pi / (2 * side)) * math.sqrt(2 / side)
    dct[0] /= math.sqrt(2)
    return torch.kron(dct, dct)


def _mixed(matrix: Tensor, planes: Tensor) -> Tensor:
    return (matrix @ planes.flatten(2)).reshape(planes.shape)


def _doubled(planes: Tensor) -> Tensor:
    return F.interpolate(planes, scale_factor=2, mode="bilinear")


def _deblocked(planes: Tensor, step: Tensor) -> Tensor:
    """Smooth what is small enough to be the quantiser's doing, and leave real edges."""
    change = F.avg_pool2d(F.pad(planes, (1, 1, 1, 1), "replicate"), 3, 1) - planes
    return planes + change * (1 - change.abs() / (0.25 * step)).clamp(min=0)


def _window(planes: Tensor, corner: Tensor, height: int, width: int) -> Tensor:
    """Each picture from its own corner on, with its edge repeated."""
    rows = (torch.arange(height, device=planes.device)[:, None] + corner[0]).clamp(0, planes.shape[2] - 1)
    columns = (torch.arange(width, device=planes.device) + corner[1]).clamp(0, planes.shape[3] - 1)
    places = (rows * planes.shape[3] + columns).flatten(2).expand(-1, 3, -1)
    return planes.flatten(2).gather(2, places).unflatten(2, (height, width))

"""The `triton` backend: a mixer is five kernels, and an FFN is one.

Features and products are float16, or float32 if `precise`. Norms, long sums and the scan's states are float32.
Kernels are compiled for a layer's widths, and take any size of picture and batch.
Triton launches on the current device, so each operation first makes that its input's.
"""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from himamba_cli.kernels.gpu.aside import run_aside
from himamba_cli.kernels.gpu.convolution import run_convolution
from himamba_cli.kernels.gpu.features import dense, exposed, origin, packed
from himamba_cli.kernels.gpu.ffn import run_ffn
from himamba_cli.kernels.gpu.folding import FoldCache
from himamba_cli.kernels.gpu.launch import padded
from himamba_cli.kernels.gpu.mixer import run_mixer
from himamba_cli.kernels.gpu.pooling import run_regions
from himamba_cli.kernels.gpu.scan import ScanFunction
from himamba_cli.kernels.layers import Direction, Fusion, GatedFFN, Mixer
from himamba_cli.kernels.reference import Backend


class TritonBackend(Backend):
    name = "triton"

    def __init__(self, precise: bool = False):
        super().__init__(precise)
        self._dtype = torch.float32 if precise else torch.float16
        self._folds = FoldCache()

    def bytes_per_pixel(self, channels: int) -> int:
        return (44 if self.precise else 24) * padded(channels)

    def scan(self, u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, direction: Direction) -> Tensor:
        channels, width = u.shape[3], padded(u.shape[3])
        dtype = torch.float16 if u.dtype == delta.dtype == torch.float16 else torch.float32
        bc = dense(torch.cat([B, C], 3), 2 * A.shape[1], torch.float32)
        rates = dense(F.pad(A.T * math.log2(math.e), (0, 0, 0, 1)), width, torch.float32)
        with torch.cuda.device_of(u):
            y = ScanFunction.apply(dense(u, width, dtype), dense(delta, width, dtype), bc, rates, direction)
        return y[..., :channels]

    def mixer(
        self, x: Tensor, layer: Mixer, direction: Direction, skip: Tensor | None = None, fusion: Fusion | None = None
    ) -> Tensor:
        run = partial(run_mixer, layer=layer, direction=direction, skip=skip, fusion=fusion, cache=self._folds)
        with torch.cuda.device_of(x):
            source = origin(x)
            if source and source.coarse and x.is_cuda and x.dtype == self._dtype and skip is None and fusion is None:
                return run_aside(run, source, x.shape[3])
            return exposed(run(packed(x, self._dtype)), x.shape[3])

    def gated_ffn(self, x: Tensor, layer: GatedFFN, skip: Tensor | None = None) -> Tensor:
        with torch.cuda.device_of(x):
            return exposed(run_ffn(packed(x, self._dtype), layer, skip, self._folds), x.shape[3])

    def regions(self, x: Tensor, layer: nn.Linear, size: int) -> Tensor:
        with torch.cuda.device_of(x):
            return exposed(run_regions(packed(x, self._dtype), layer, size, self._folds), layer.out_features, True)

    def conv(self, x: Tensor, layer: nn.Conv2d, residual: Tensor | None = None) -> Tensor:
        exact = residual is not None and residual.dtype != self._dtype
        with torch.cuda.device_of(x):
            added = None if residual is None else packed(residual, torch.float32 if exact else self._dtype)
            y = run_convolution(packed(x, self._dtype), layer, added, self._folds, exact)
        return exposed(y, layer.out_channels)

    def stem(self, image: Tensor, layer: nn.Conv2d) -> Tensor:
        return self.conv(image.permute(0, 2, 3, 1) - 0.5, layer)

    def head(self, x: Tensor, layer: nn.Conv2d, scale: int) -> Tensor:
        with torch.cuda.device_of(x):
            y = run_convolution(packed(x, self._dtype), layer, None, self._folds, exact=True, offset=0.5)
        squares = y[..., : layer.out_channels].unflatten(3, (-1, scale, scale))
        return squares.permute(0, 3, 1, 4, 2, 5).reshape(len(x), -1, x.shape[1] * scale, x.shape[2] * scale)

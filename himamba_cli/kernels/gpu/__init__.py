"""The `triton` backend: everything between two convolutions or scans is one kernel each way.

Features and products are float16, or float32 if `precise`. Sums, norms, and the scan's states and output are float32.
Kernels are compiled for a layer's widths, and take any size of picture and batch.
Triton launches on the current device, so each operation first makes that its input's.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from himamba_cli.kernels.gpu.features import dense, feature_width, packed, padded_values
from himamba_cli.kernels.gpu.ffn import run_ffn
from himamba_cli.kernels.gpu.folding import FoldCache
from himamba_cli.kernels.gpu.launch import padded
from himamba_cli.kernels.gpu.mixer import run_mixer
from himamba_cli.kernels.gpu.products import convolve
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
        return (52 if self.precise else 36) * feature_width(channels)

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
        with torch.cuda.device_of(x):
            return run_mixer(packed(x, self._dtype), layer, direction, skip, fusion, self._folds).exposed(x.shape[3])

    def gated_ffn(self, x: Tensor, layer: GatedFFN, skip: Tensor | None = None) -> Tensor:
        with torch.cuda.device_of(x):
            return run_ffn(packed(x, self._dtype), layer, skip, self._folds).exposed(x.shape[3])

    def regions(self, x: Tensor, layer: nn.Linear, size: int) -> Tensor:
        return super().regions(x.float(), layer, size)

    def conv(self, x: Tensor, layer: nn.Conv2d, residual: Tensor | None = None) -> Tensor:
        def fold() -> tuple[Tensor, Tensor | None]:
            outputs = padded(layer.out_channels)
            weight = F.pad(layer.weight.permute(0, 2, 3, 1), (0, 0, 0, 0, 0, 0, 0, outputs - layer.out_channels))
            bias = None if layer.bias is None else dense(layer.bias, outputs, self._dtype)
            return dense(weight, feature_width(layer.in_channels), self._dtype), bias

        with torch.cuda.device_of(x):
            folded = self._folds.get(layer, (layer.weight, layer.bias), fold)
            y = convolve(padded_values(x, self._dtype), *folded)[..., : layer.out_channels]
        return y if residual is None else (residual + y).to(residual.dtype)

    def stem(self, image: Tensor, layer: nn.Conv2d) -> Tensor:
        return super().stem(image.contiguous(memory_format=torch.channels_last), layer)

    def head(self, x: Tensor, layer: nn.Conv2d, scale: int) -> Tensor:
        return super().head(x.float(), layer, scale)

"""Features as the kernels keep them: padded, and beside their layer norm, which every layer starts with.

Padding is zero, except that the norm has 1 in its first padding channel.
"""

# mypy: allow-untyped-defs
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from himamba_cli.kernels.gpu.launch import over_pixels, padded, span
from himamba_cli.kernels.gpu.tiles import load, normalise, normalise_backward, own_rows, store, with_one

pixel_kernel = triton.jit(do_not_specialize=["pixels"])


def feature_width(channels: int) -> int:
    return padded(channels + 1)


def feature_sizes(channels: int) -> dict[str, int]:
    """C channels are stored WIDTH wide, and a tile of them is SPAN wide."""
    return {"C": channels, "WIDTH": feature_width(channels), "SPAN": span(feature_width(channels))}


def _tiling(channels: int) -> dict[str, int]:
    sizes = feature_sizes(channels)
    return sizes | {"ROWS": max(2048 // sizes["SPAN"], 1)}


@triton.jit
def store_features(Values, Normal, rows, pixels, x, C: tl.constexpr, WIDTH: tl.constexpr):
    c = tl.arange(0, x.shape[1])
    store(Values, rows, pixels, c, WIDTH, x)
    store(Normal, rows, pixels, c, WIDTH, with_one(normalise(x, C)[0], C))


@pixel_kernel
def _pack(X, Values, Normal, pixels, C: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr, ROWS: tl.constexpr):
    rows = own_rows(ROWS)
    store_features(Values, Normal, rows, pixels, load(X, rows, pixels, tl.arange(0, SPAN), C), C, WIDTH)


@pixel_kernel
def _join_gradients(
    Values, DValues, DNormal, DX, pixels, C: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr, ROWS: tl.constexpr
):
    rows, c = own_rows(ROWS), tl.arange(0, SPAN)
    normal, scale = normalise(load(Values, rows, pixels, c, WIDTH), C)
    dx = normalise_backward(load(DNormal, rows, pixels, c, WIDTH), normal, scale, C)
    store(DX, rows, pixels, c, WIDTH, dx + load(DValues, rows, pixels, c, WIDTH))


def join_gradients(values: Tensor, dvalues: Tensor, dnormal: Tensor, channels: int) -> Tensor:
    """The gradient of features, from those of their two forms."""
    dx = torch.empty_like(values)
    over_pixels(_join_gradients, values, dvalues.contiguous(), dnormal.contiguous(), dx, **_tiling(channels))
    return dx


class Features(NamedTuple):
    values: Tensor
    normal: Tensor

    @classmethod
    def empty(cls, grid: torch.Size, channels: int, dtype: torch.dtype, device: torch.device) -> "Features":
        with torch.inference_mode(False):  # so that it counts changes made in place
            values = torch.empty(*grid, feature_width(channels), dtype=dtype, device=device)
        return cls(values, torch.empty_like(values))

    def exposed(self, channels: int) -> Tensor:
        """What a model sees: a plain view, which leads the next operation back here."""
        view = self.values[..., :channels]
        view.__dict__["packed"] = self, view._version
        return view


class _Pack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        ctx.channels = x.shape[3]
        values, normal = Features.empty(x.shape[:3], ctx.channels, dtype, x.device)
        over_pixels(_pack, x, values, normal, **_tiling(ctx.channels))
        ctx.save_for_backward(values)
        return values, normal

    @staticmethod
    def backward(ctx: Any, dvalues: Tensor, dnormal: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return join_gradients(ctx.saved_tensors[0], dvalues, dnormal, ctx.channels)[..., : ctx.channels], None


def _behind(x: Tensor, dtype: torch.dtype) -> Features | None:
    features, version = x.__dict__.get("packed", (None, None))
    if features is None or x.dtype != dtype or x._version != version:
        return None
    return features if features.values.requires_grad == x.requires_grad else None


def dense(x: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """x with rows of `width`, contiguous and aligned to 16 bytes: any other form would compile kernels anew."""
    x = (F.pad(x, (0, width - x.shape[-1])) if width != x.shape[-1] else x).to(dtype).contiguous()
    return x.clone() if x.data_ptr() % 16 else x


def packed(x: Tensor, dtype: torch.dtype) -> Features:
    return _behind(x, dtype) or Features(*_Pack.apply(dense(x, x.shape[3], x.dtype), dtype))


def padded_values(x: Tensor, dtype: torch.dtype) -> Tensor:
    features = _behind(x, dtype)
    return features.values if features else dense(x.to(dtype), feature_width(x.shape[3]), dtype)

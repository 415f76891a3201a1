"""Features as the kernels keep them, padded with zeros, and their layer norm, which every layer starts with."""

# mypy: allow-untyped-defs
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from himamba_cli.kernels.gpu.launch import ceil_div, launch, machine, over_pixels, padded, span
from himamba_cli.kernels.gpu.tiles import (
    add_row,
    lifted,
    load,
    load_row,
    normalise,
    normalise_backward,
    own_rows,
    store,
)

pixel_kernel = triton.jit(do_not_specialize=["pixels"])


def feature_sizes(channels: int) -> dict[str, int]:
    """C channels are stored WIDTH wide, and a tile of them is SPAN wide."""
    return {"C": channels, "WIDTH": padded(channels), "SPAN": span(channels)}


def _tiling(channels: int) -> dict[str, int]:
    return feature_sizes(channels) | {"ROWS": max(2048 // span(channels), 1)}


@pixel_kernel
def _norm(X, Normal, pixels, C: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr, ROWS: tl.constexpr):
    rows, c = own_rows(ROWS), tl.arange(0, SPAN)
    store(Normal, rows, pixels, c, WIDTH, lifted(load(X, rows, pixels, c, WIDTH), C, True))


@pixel_kernel
def _norm_backward(
    X, dnormals, DResult, Skip, DX, DSkip, pixels, PARTS: tl.constexpr, C: tl.constexpr, WIDTH: tl.constexpr,
    SPAN: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    c, dskip = tl.arange(0, SPAN), tl.full([ROWS, SPAN], 0.0, tl.float32)
    for first in range(tl.program_id(0) * ROWS, pixels, tl.num_programs(0) * ROWS):
        rows, dnormal = first + tl.arange(0, ROWS), tl.full([ROWS, SPAN], 0.0, tl.float32)
        x = load(X, rows, pixels, c, WIDTH)
        for part in tl.static_range(PARTS):
            dnormal += load(dnormals[part], rows, pixels, c, WIDTH)
        normal, scale = normalise(x, C)
        dx = normalise_backward(dnormal, normal, scale, C)
        if Skip is not None:
            dresult = load(DResult, rows, pixels, c, WIDTH).to(tl.float32)
            dx += load_row(Skip, c, C) * dresult
            dskip += x * dresult
        store(DX, rows, pixels, c, WIDTH, dx)
    if Skip is not None:
        add_row(DSkip, c, C, tl.sum(dskip, 0))


def norm(x: Tensor, channels: int) -> Tensor:
    normal = torch.empty_like(x)
    over_pixels(_norm, x, normal, **_tiling(channels))
    return normal


def norm_backward(
    x: Tensor, dnormals: Sequence[Tensor], channels: int, dresult: Tensor | None = None, skip: Tensor | None = None,
    dskip: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """The gradient of x, from the parts of its norm's and from a result that has `skip * x` in it. Adds to `dskip`."""
    dx, sizes, pixels = torch.empty_like(x), _tiling(channels), x.numel() // x.shape[3]
    programs = min(ceil_div(pixels, sizes["ROWS"]), 5 * machine(x.device).multiprocessors)
    launch(_norm_backward, (programs,), x, tuple(dnormals), dresult, skip, dx, dskip, pixels, len(dnormals), **sizes)
    return dx


def new_features(like: Tensor, grid: tuple[int, ...], channels: int) -> Tensor:
    with torch.inference_mode(False):  # so that it counts changes made in place
        return torch.empty(*grid, padded(channels), dtype=like.dtype, device=like.device)


class Origin(NamedTuple):
    """What stands behind a view that a model was given."""

    features: Tensor
    version: int
    coarse: bool  # regions, or what mixers have made of them
    stream: torch.cuda.Stream | None  # that wrote it, if not the caller's


def exposed(features: Tensor, channels: int, coarse: bool = False, stream: torch.cuda.Stream | None = None) -> Tensor:
    """What a model sees: a plain view, which leads the next operation back here."""
    view = features[..., :channels]
    view.__dict__["origin"] = Origin(features, view._version, coarse, stream)
    return view


def origin(x: Tensor) -> Origin | None:
    found = x.__dict__.get("origin")
    return found if found and x._version == found.version and found.features.requires_grad == x.requires_grad else None


def dense(x: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """x with rows of `width`, contiguous and aligned to 16 bytes: any other form would compile kernels anew."""
    x = (F.pad(x, (0, width - x.shape[-1])) if width != x.shape[-1] else x).to(dtype).contiguous()
    return x.clone() if x.data_ptr() % 16 else x


def packed(x: Tensor, dtype: torch.dtype) -> Tensor:
    found = origin(x)
    return found.features if found and x.dtype == dtype else dense(x.to(dtype), padded(x.shape[3]), dtype)

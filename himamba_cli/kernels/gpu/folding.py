"""From parameters to the padded, folded matrices that kernels take, and from their gradients back.

A layer's fold is one launch, in which each program takes STRIP inner channels of every matrix. With BACKWARD the same
kernel reads the gradient of each folded matrix in its place, and writes the gradients of the parameters.
"""

# mypy: allow-untyped-defs
from collections.abc import Callable, Sequence
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from himamba_cli.kernels.gpu.launch import padded
from himamba_cli.kernels.gpu.tiles import LIFT, add_row, load, load_row, store

STRIP = tl.constexpr(16)
Folded = TypeVar("Folded")


@triton.jit
def fold_matrix(
    Raw, DRaw, rows, columns, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, scale, Folded, to_rows, to_columns,
    PADDED_HEIGHT: tl.constexpr, PADDED_WIDTH: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    """Moves `scale * Raw` into a padded matrix. With BACKWARD, returns the gradient of `scale`, not yet summed."""
    raw = load(Raw, rows, HEIGHT, columns, WIDTH)
    if BACKWARD:
        gradient = load(Folded, to_rows, PADDED_HEIGHT, to_columns, PADDED_WIDTH)
        store(DRaw, rows, HEIGHT, columns, WIDTH, scale * gradient)
        raw *= gradient
    else:
        store(Folded, to_rows, PADDED_HEIGHT, to_columns, PADDED_WIDTH, scale * raw)
    return raw


@triton.jit
def fold_input(
    raw, draw, Linear, Taps, Dense, half, first, INNER: tl.constexpr, D: tl.constexpr, C: tl.constexpr,
    WIDTH: tl.constexpr, SPAN: tl.constexpr, BIASED: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    """The norm's gain and shift and one half of `in_proj`, for a lifted norm, into D rows from `first`.

    They go to Linear (rows, WIDTH) and any depthwise 3x3 after them to Taps (rows, 10), or else the product of the two
    goes to Dense (rows, 9, WIDTH), which is for cuDNN.
    """
    d, c = tl.program_id(0) * STRIP + tl.arange(0, STRIP), tl.arange(0, SPAN)
    real, used, row, end = d < INNER, c[None, :] < C, first + d, first + D
    source = tl.where(real, half * INNER + d, 2 * INNER)
    weight = load(raw.in_proj, source, 2 * INNER, c, C)
    gain, shift = load_row(raw.gain, c, C), load_row(raw.shift, c, C)
    bias = tl.sum(weight * shift, 1)
    if BIASED:
        bias += tl.load(raw.in_bias + source, real, 0.0)
    linear = tl.where(used, weight * gain + ((bias / LIFT - tl.sum(weight * gain, 1)) / C)[:, None], 0.0)
    dlinear = tl.full([STRIP, SPAN], 0.0, tl.float32)
    if Linear is not None:
        if BACKWARD:
            dlinear = tl.where(used, load(Linear, row, end, c, WIDTH), 0.0)
        else:
            store(Linear, row, end, c, WIDTH, linear)
    if Taps is not None:
        k = tl.arange(0, 16)
        if BACKWARD:
            store(draw.taps, source, 2 * INNER, k, 9, load(Taps, row, end, k, 10))
            tl.store(draw.taps_bias + source, tl.load(Taps + row * 10 + 9), real)
        else:
            offsets = tl.load(raw.taps_bias + source, real, 0.0)[:, None]
            store(Taps, row, end, k, 10, tl.where(k[None, :] == 9, offsets, load(raw.taps, source, 2 * INNER, k, 9)))
    if Dense is not None:
        for tap in tl.static_range(9):
            factor = tl.load(raw.taps + source * 9 + tap, real, 0.0)[:, None]
            if BACKWARD:
                gradient = tl.where(used, load(Dense, row * 9 + tap, end * 9, c, WIDTH).to(tl.float32), 0.0)
                dlinear += factor * gradient
                tl.store(draw.taps + source * 9 + tap, tl.sum(gradient * linear, 1), real)
                if tap == 4:
                    tl.store(draw.taps_bias + source, tl.sum(gradient, 1) / (C * LIFT), real)
            else:
                product = factor * linear
                if tap == 4:
                    product += tl.where(used, tl.load(raw.taps_bias + source, real, 0.0)[:, None] / (C * LIFT), 0.0)
                store(Dense, row * 9 + tap, end * 9, c, WIDTH, product)
    if BACKWARD:
        level = tl.sum(dlinear, 1) / C
        dlinear, dbias = dlinear - level[:, None], level / LIFT
        store(draw.in_proj, source, 2 * INNER, c, C, dlinear * gain + dbias[:, None] * shift)
        add_row(draw.gain, c, C, tl.sum(dlinear * weight, 0))
        add_row(draw.shift, c, C, tl.sum(dbias[:, None] * weight, 0))
        if BIASED:
            tl.store(draw.in_bias + source, dbias, real)


def zeros_like_each(tensors: Sequence[Tensor | None]) -> list[Any]:
    """Float32 zeros in the shape of each tensor that is not None, all filled by one launch."""
    sizes = [0 if x is None else padded(x.numel()) for x in tensors]
    device = next(x.device for x in tensors if x is not None)
    parts = torch.zeros(sum(sizes), dtype=torch.float32, device=device).split(sizes)
    return [None if x is None else part[: x.numel()].view(x.shape) for x, part in zip(tensors, parts, strict=True)]


class FoldCache:
    """Keeps each layer's folded weights until a parameter is replaced or changed in place.

    Replayed CUDA graphs and fused optimisers change parameters without torch counting it. So a process that has
    trained folds every time. In any other, a captured graph holds the weights as they were.
    """

    has_trained = False

    def __init__(self) -> None:
        self._entries: WeakKeyDictionary[nn.Module, tuple[list[tuple[int, int]], list[Tensor], Any]] = (
            WeakKeyDictionary()
        )

    def get(self, layer: nn.Module, parameters: Sequence[Tensor | None], fold: Callable[[], Folded]) -> Folded:
        sources = [x for x in parameters if x is not None]
        FoldCache.has_trained |= torch.is_grad_enabled() and any(x.requires_grad for x in sources)
        if FoldCache.has_trained or any(x.is_inference() for x in sources):
            return fold()
        stamp = [(x.data_ptr(), x._version) for x in sources]
        if layer not in self._entries or self._entries[layer][0] != stamp:
            with torch.inference_mode(False), torch.no_grad():  # the next caller may want gradients of its input
                # holding the sources keeps their addresses from being used again
                self._entries[layer] = stamp, [x.detach() for x in sources], fold()
        return self._entries[layer][2]

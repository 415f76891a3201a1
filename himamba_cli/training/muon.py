"""Muon's orthogonalisation of every matrix of a network at once."""

import math
from collections import defaultdict

import torch
from torch import Tensor

from himamba_cli.training.precision import has_bfloat16


class Orthogonaliser:
    """Takes and gives matrices of these shapes, flattened and end to end.

    They are laid on their long side and padded with zeros, which changes no result, into a few stacks: a small
    product costs little more than its launch, and tensor cores want round sizes.
    """

    def __init__(self, shapes: list[tuple[int, ...]], device: torch.device):
        members = defaultdict(list)
        for index, shape in enumerate(shapes):
            members[math.ceil(min(shape) / 32) * 32, math.ceil(max(shape) / 128) * 128].append(index)
        self._stacks = [(len(indices), *padded) for padded, indices in members.items()]
        self._sizes = [math.prod(stack) for stack in self._stacks]
        numbers, slots = torch.arange(sum(self._sizes), dtype=torch.int32).split(self._sizes), {}
        for stack, indices, numbered in zip(self._stacks, members.values(), numbers, strict=True):
            for index, matrix in zip(indices, numbered.view(stack), strict=True):
                rows, columns = shapes[index]
                slots[index] = (matrix.T if rows > columns else matrix)[:rows, :columns].flatten()
        self._slots = torch.cat([slots[index] for index in range(len(shapes))]).to(device)
        self._dtype = torch.bfloat16 if device.type == "cuda" and has_bfloat16(device) else torch.float32

    def __call__(self, matrices: Tensor) -> Tensor:
        padded = matrices.new_zeros(sum(self._sizes)).index_put_((self._slots,), matrices)
        for stack, part in zip(self._stacks, padded.split(self._sizes), strict=True):
            part.copy_(newton_schulz(part.view(stack), self._dtype).flatten())
        return padded.index_select(0, self._slots)


def newton_schulz(wide: Tensor, dtype: torch.dtype) -> Tensor:
    """Five steps that bring the singular values of each matrix of a stack near 1."""
    x = (wide / (wide.norm(dim=(1, 2), keepdim=True) + 1e-12)).to(dtype)
    for _ in range(5):
        square = torch.bmm(x, x.mT)
        x = torch.baddbmm(x, torch.baddbmm(square, square, square, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x

"""Running an operation: under autograd, or with the packed weights that earlier calls left."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from himamba_cli.kernels.cpu.memory import Memory, dense

MOST_KEPT = 2**19  # bytes of a layer; keeping a larger one would triple its memory to save little of its time
Fold = Callable[[], Sequence[Tensor]]


class Packer(Protocol):
    def pack(self, memory: Memory, weights: Sequence[Tensor]) -> Any:
        """The weights as the kernels read them."""


class Operation(Packer, Protocol):
    def forward(self, packed: Any, recording: bool, /, *inputs: Any) -> Tensor: ...

    def backward(self, packed: Any, weights: Sequence[Tensor], d_out: Tensor, /, *inputs: Any) -> Sequence[Any]:
        """The gradient of each input, and then of each weight."""


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operation: Operation, inputs: int, *tensors: Tensor) -> Tensor:
        ctx.operation, ctx.inputs, ctx.memory = operation, inputs, Memory()
        ctx.packed = operation.pack(ctx.memory, tensors[inputs:])
        ctx.save_for_backward(*tensors)
        return operation.forward(ctx.packed, True, *tensors[:inputs])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        inputs, weights = tensors[: ctx.inputs], tensors[ctx.inputs :]
        return None, None, *ctx.operation.backward(ctx.packed, weights, dense(d_out), *inputs)


def run(operation: Operation, inputs: Sequence[Tensor | None], weights: Sequence[Tensor]) -> Tensor:
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (*inputs, *weights)):
        return _Differentiated.apply(operation, len(inputs), *inputs, *weights)
    memory = Memory()
    return operation.forward(operation.pack(memory, weights), False, *inputs)


def _parameters(layer: nn.Module) -> list[Tensor | None]:
    """`layer.parameters()` takes as long as a kernel does on an icon."""
    return [
        *layer._parameters.values(),
        *(x for part in layer._modules.values() if part is not None for x in _parameters(part)),
    ]


class Kept(NamedTuple):
    """Whoever uses `packed` holds this, since another thread may replace it meanwhile."""

    stamp: list[Hashable]
    memory: Memory
    packed: Any


def _packed(packer: Packer, fold: Fold, stamp: list[Hashable]) -> Kept:
    memory = Memory()
    return Kept(stamp, memory, packer.pack(memory, fold()))


class PackedWeights:
    """Keeps each layer's packed weights for as long as its parameters hold the same bytes.

    Torch's own count of changes misses fused optimisers, `.data` and inference mode. Comparing takes microseconds.
    """

    def __init__(self) -> None:
        self._kept: WeakKeyDictionary[nn.Module, Kept] = WeakKeyDictionary()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy starts empty, because packed weights are addresses."""
        return PackedWeights, ()

    def get(self, packer: Packer, fold: Fold, layer: nn.Module, *settings: Tensor | Hashable) -> Kept:
        """Where gradients are off. `fold` makes the weights, from nothing but `layer` and `settings`."""
        sources, kept = (*_parameters(layer), *settings), self._kept.get(layer)
        if kept is None and sum(x.nbytes for x in sources if isinstance(x, Tensor)) > MOST_KEPT:
            return _packed(packer, fold, [])
        stamp = [x.numpy().tobytes() if isinstance(x, Tensor) else x for x in sources]
        if kept is None or kept.stamp != stamp:
            kept = self._kept[layer] = _packed(packer, fold, stamp)
        return kept

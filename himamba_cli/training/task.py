"""What the training loop asks of a kind of data, and how both tell the user what is going on."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from himamba_cli.kernels.reference import Backend


class Prediction(NamedTuple):
    """Outputs and targets for each scale, as (pictures, 3, height, width) in [0, 1], and any loss of the task's own."""

    outputs: list[Tensor]
    targets: list[Tensor]
    scales: list[int]
    own_loss: Tensor | float = 0.0


class Example(NamedTuple):
    """One held-out picture or frame. Each tensor is (3, height, width) in [0, 1]."""

    scale: int
    low: Tensor
    output: Tensor
    target: Tensor


class Task(Protocol):
    description: str  # of the data, for the model card: no path and no file name
    fingerprint: str  # changes when the data does

    def draw(self, rng: np.random.Generator) -> dict[str, Tensor]:
        """A batch on the host, which depends on `rng` alone and always has the same keys and shapes."""

    def predict(self, network: Any, batch: dict[str, Tensor], ops: Backend) -> Prediction:
        """Degrade the batch, now on the device, and run the network. It reads no value: a CUDA graph records it."""

    def examples(self, network: Any, ops: Backend) -> Iterator[Example]:
        """The network's results on the held-out data, whose inputs are the same at every call."""


class Messages(Protocol):
    def say(self, text: str) -> None: ...

    def working(self, title: str, total: int) -> AbstractContextManager[Callable[[int], None]]:
        """A progress bar, and the function that advances it."""

"""One step of training, and everything that a step changes."""

import copy
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

import numpy as np
import torch
from torch import Tensor, nn

from himamba_cli.kernels.reference import Backend
from himamba_cli.models.network import Network
from himamba_cli.training.adversarial import Discriminator
from himamba_cli.training.decoding import WORKERS
from himamba_cli.training.losses import Loss
from himamba_cli.training.optimiser import AVERAGE, Optimiser
from himamba_cli.training.processes import Processes
from himamba_cli.training.recipe import OptimiserSettings, Recipe
from himamba_cli.training.task import Task

# A GPU's float16 gradients need a loss scale. It halves when they overflow, and otherwise doubles in 500 steps.
FIRST_LOSS_SCALE, GREATEST_LOSS_SCALE = 2.0**16, 2.0**20
Snapshot = dict[str, tuple[Tensor, Tensor]]  # each optimiser's state and count of steps


class Learner:
    """`recipe.batch.size` is that of one of the `parts` whose gradients each process adds up in a step."""

    def __init__(
        self, recipe: Recipe, network: Network, ops: Backend, task: Task, loss: Loss, parts: int, processes: Processes
    ):
        self.network, self._ops, self._task, self._loss = network, ops, task, loss
        self._recipe, self._parts, self._processes = recipe, parts, processes
        self._device = device = next(network.parameters()).device
        self._modules: dict[str, nn.Module] = {"network": network}
        self._optimisers = {"network": Optimiser(network, recipe.optimiser)}
        self._discriminator = None
        if recipe.loss.adversarial:
            torch.manual_seed(recipe.seed)
            self._discriminator = Discriminator(recipe.loss.discriminator_channels).to(device)
            self._modules["discriminator"] = self._discriminator
            settings = OptimiserSettings(adam=recipe.loss.discriminator_rate)
            self._optimisers["discriminator"] = Optimiser(self._discriminator, settings)
        self._sizes = [optimiser.state.shape[1] for optimiser in self._optimisers.values()]
        self._sums = torch.zeros(sum(self._sizes) + 1, device=device)  # the gradients, then the loss
        self._pace, self._outcome = torch.zeros((), device=device), torch.zeros(2, device=device)
        self._loss_scale = torch.ones((), device=device)
        self._batch: dict[str, Tensor] = {}
        self._drawers, self._drawn = ThreadPoolExecutor(WORKERS), dict[int, Future[list[dict[str, Tensor]]]]()
        self._accumulate, self._update = self._accumulate_eagerly, self._update_eagerly
        self.good = self.snapshot()

    def step(self, number: int, pace: float) -> tuple[float, bool]:
        """The loss, and whether the step was taken. What it learns from depends on the seed and `number` alone."""
        batches = self._draw(number) if self._device.type == "cpu" else self._drawn_ahead(number)
        if not self._batch:
            self._batch = {name: tensor.to(self._device, copy=True) for name, tensor in batches[0].items()}
            if self._device.type == "cuda":
                self._record(number)
        self._pace.fill_(pace)
        self._sums.zero_()
        for part, batch in enumerate(batches):
            if self._device.type == "cpu":
                torch.default_generator.manual_seed(int(self._rng(number, part).integers(2**63)))
            for name, tensor in batch.items():
                self._batch[name].copy_(tensor, non_blocking=True)
            self._accumulate()
        self._processes.average(self._sums)
        self._update()
        loss, sound = self._outcome.tolist()
        return loss, bool(sound)

    def averaged(self, last_good: bool = False) -> Network:
        """A copy of the network with the average of its weights, as it is now or as it was in the last good state."""
        network, optimiser = copy.deepcopy(self.network), self._optimisers["network"]
        state = self.good["network"][0] if last_good else optimiser.state
        network.load_state_dict(optimiser.by_name(state[AVERAGE]), strict=False)
        return network.eval()

    def snapshot(self) -> Snapshot:
        return {key: (each.state.clone(), each.steps.clone()) for key, each in self._optimisers.items()}

    def go_back(self) -> None:
        for key, optimiser in self._optimisers.items():
            torch._foreach_copy_([optimiser.state, optimiser.steps], self.good[key])
            optimiser.publish()

    def tensors(self) -> dict[str, Tensor]:
        """Views of all that a checkpoint holds, by name."""
        tensors: dict[str, Tensor] = {}
        for key, optimiser in self._optimisers.items():
            for when, (state, steps) in (("now", (optimiser.state, optimiser.steps)), ("good", self.good[key])):
                tensors |= {f"{key}/{when}/{name}": view for name, view in optimiser.by_name(state).items()}
                tensors[f"{key}/{when}"] = steps
            fixed = self._modules[key].state_dict()
            tensors |= {f"{key}/fixed/{name}": fixed[name] for name in fixed.keys() - set(optimiser.names)}
        return tensors

    def restore(self, tensors: dict[str, Tensor]) -> None:
        for name, view in self.tensors().items():
            view.copy_(tensors[name])
        for optimiser in self._optimisers.values():
            optimiser.publish()

    def _rng(self, number: int, part: int) -> np.random.Generator:
        return np.random.default_rng([self._recipe.seed, number, self._processes.rank * self._parts + part])

    def _draw(self, number: int) -> list[dict[str, Tensor]]:
        batches = [self._task.draw(self._rng(number, part)) for part in range(self._parts)]
        if self._device.type != "cuda":
            return batches
        with torch.cuda.device(self._device):
            return [{name: tensor.pin_memory() for name, tensor in batch.items()} for batch in batches]

    def _drawn_ahead(self, number: int) -> list[dict[str, Tensor]]:
        """A GPU takes a small network's step faster than one core cuts its crops."""
        coming = range(number, number + WORKERS + 1)
        self._drawn = {step: self._drawn.get(step) or self._drawers.submit(self._draw, step) for step in coming}
        return self._drawn.pop(number).result()

    def _accumulate_eagerly(self) -> None:
        prediction = self._task.predict(self.network, self._batch, self._ops)
        total = loss = self._loss(prediction)
        judged = []
        if self._discriminator:
            fooling, judging = self._discriminator.losses(prediction)
            total = loss + self._recipe.loss.adversarial * fooling
            judged.append(self._optimisers["discriminator"].gradient(judging, retain_graph=True))
        gradient = self._optimisers["network"].gradient(total * self._loss_scale) / self._loss_scale
        self._sums.add_(torch.cat([gradient, *judged, loss.detach()[None]]), alpha=1 / self._parts)

    def _update_eagerly(self) -> None:
        sound = self._sums.norm().isfinite()
        for optimiser, gradient in zip(self._optimisers.values(), self._sums[:-1].split(self._sizes), strict=True):
            optimiser.step(gradient, self._pace, sound)
        self._outcome.copy_(torch.stack([self._sums[-1], sound.float()]))
        if self._device.type == "cuda":
            self._loss_scale.mul_(torch.where(sound, 2 ** (1 / 500), 0.5)).clamp_(1, GREATEST_LOSS_SCALE)

    def _record(self, number: int) -> None:
        """Two CUDA graphs, so that parts can add up and processes can exchange gradients between them."""
        wait(self._drawn.values())  # pinning memory could break into the recording
        torch.backends.cudnn.benchmark = True
        torch.cuda.manual_seed(int(self._rng(number, 0).integers(2**63)))
        self._accumulate = _graphed(self._accumulate_eagerly)
        self._sums.fill_(torch.nan)  # so the steps that warm up are skipped
        self._update = _graphed(self._update_eagerly)
        self._loss_scale.fill_(FIRST_LOSS_SCALE)


def _graphed(function: Callable[[], None]) -> Callable[[], None]:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(2):
            function()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        function()
    return graph.replay

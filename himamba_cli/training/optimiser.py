"""Muon for matrices, Adam for the rest, and an average of the weights.

All parameters lie end to end in one vector, so that a step is a few dozen operations however many there are.
A step reads no value back: one that is skipped multiplies every change by zero.
"""

import math
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from himamba_cli.training.muon import Orthogonaliser
from himamba_cli.training.recipe import OptimiserSettings

WEIGHTS, AVERAGE, MOMENTUM, VARIANCE = range(4)  # the rows of `Optimiser.state`
MUON_MOMENTUM = 0.95


class Optimiser:
    def __init__(self, network: nn.Module, settings: OptimiserSettings):
        self._settings = settings
        trained = {name: value for name, value in network.named_parameters() if value.requires_grad}
        shapes = {name: self._matrix_shape(name, value) for name, value in trained.items()}
        self.names = sorted(trained, key=lambda name: bool(shapes[name]))  # Adam's come first
        self.parameters = [trained[name] for name in self.names]
        self._sizes = [value.numel() for value in self.parameters]
        self._adam = sum(trained[name].numel() for name in self.names if not shapes[name])

        weights = torch.cat([value.detach().flatten() for value in self.parameters])
        self.state = torch.stack([weights, weights, torch.zeros_like(weights), torch.zeros_like(weights)])
        self.steps = weights.new_zeros(())  # those not skipped
        self._weights = list(self.by_name(self.state[WEIGHTS]).values())
        matrices = [shapes[name] for name in self.names if shapes[name]]
        self._orthogonalised = Orthogonaliser(matrices, weights.device) if matrices else None
        rules = torch.tensor([self._rules(name, trained[name], shapes[name]) for name in self.names])
        self._rates, self._decays = rules.T.repeat_interleave(torch.tensor(self._sizes), 1).to(weights)

    def by_name(self, vectors: Tensor) -> dict[str, Tensor]:
        """Views of each parameter's part of the last dimension."""
        parts = zip(self.names, self.parameters, vectors.split(self._sizes, -1), strict=True)
        return {name: part.view(*vectors.shape[:-1], *value.shape) for name, value, part in parts}

    def gradient(self, loss: Tensor, retain_graph: bool = False) -> Tensor:
        parts = torch.autograd.grad(loss, self.parameters, retain_graph=retain_graph, materialize_grads=True)
        return torch.cat([part.reshape(-1) for part in parts])

    @torch.no_grad()
    def step(self, gradient: Tensor, pace: Tensor, sound: Tensor) -> None:
        """`pace` multiplies the rates. Unless `sound` is true, nothing changes."""
        settings, adam, on = self._settings, self._adam, sound.float()
        weights, average, momentum, variance = self.state
        if settings.clip:
            gradient = gradient * (settings.clip / gradient.norm()).clamp(max=1)
        gradient = torch.where(sound, gradient, 0)
        self.steps += on
        steps, (first, second) = self.steps.clamp(min=1), settings.betas
        mean = momentum[:adam].lerp_(gradient[:adam], (1 - first) * on) / (1 - first**steps)
        square = variance[:adam].lerp_(gradient[:adam].square(), (1 - second) * on) / (1 - second**steps)
        update = mean / (square.sqrt_() + 1e-10)
        if self._orthogonalised:
            velocity = momentum[adam:].lerp_(gradient[adam:], (1 - MUON_MOMENTUM) * on)
            update = torch.cat([update, self._orthogonalised(gradient[adam:].lerp(velocity, MUON_MOMENTUM))])
        change = update.mul_(self._rates).addcmul_(weights, self._decays)
        weights.addcmul_(change, -pace * on)
        # Early on the average forgets faster, or it would stay near the start for a whole short run.
        average.lerp_(weights, (1 - ((1 + steps) / (10 + steps)).clamp(max=settings.average)) * on)
        self.publish()

    @torch.no_grad()
    def publish(self) -> None:
        """Give the network the weights that `state` holds."""
        torch._foreach_copy_(list(self.parameters), self._weights)

    def _is_slow(self, name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in self._settings.slow)

    def _matrix_shape(self, name: str, value: Tensor) -> tuple[int, ...]:
        """Rows and columns if Muon takes it: a dense layer's weight, but not the one that sets a scan's step."""
        dense = name.endswith("weight") and value.ndim > 1 and min(value.shape[:2]) > 1 and "dt_proj" not in name
        return (len(value), value[0].numel()) if self._settings.muon and dense and not self._is_slow(name) else ()

    def _rules(self, name: str, value: Tensor, matrix: tuple[int, ...]) -> tuple[float, float]:
        """A parameter's rate, and its decay in a step."""
        settings = self._settings
        if not matrix:
            return settings.adam * (settings.slow_share if self._is_slow(name) else 1), 0
        rate = settings.muon * (0.3 if value[0, 0].numel() > 1 else 1)  # convolutions go slower
        return rate * 0.2 * math.sqrt(max(matrix)), rate * settings.decay  # as large a step as Adam's


def scheduled(settings: OptimiserSettings, step: int, spent: float) -> float:
    """The share of the full rates for a step, when `spent` of the budget is gone."""
    share = {
        "linear": min((1 - spent) / 0.8, 1),
        "cosine": 0.0005 + 0.9995 * (1 + math.cos(math.pi * spent)) / 2,
        "halving": 0.5 ** sum(spent >= milestone for milestone in (0.5, 0.8, 0.9, 0.95)),
        "constant": 1,
    }[settings.schedule]
    return min(share, (step + 1) / max(settings.warm_up, 1))

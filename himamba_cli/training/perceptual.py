"""The distance between two pictures' features in a pretrained VGG or ResNet, run straight from its weights file."""

from itertools import count, takewhile
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from himamba_cli.errors import HimambaError
from himamba_cli.models import hub
from himamba_cli.training.precision import autocast

KNOWN_MODELS = ("timm/vgg16.tv_in1k", "timm/resnet50.a1_in1k")
STAGES = 4  # a ResNet's stem is one; the fifth sees objects, not texture
TEXTURE_CELL = 16  # output pixels
IMAGENET_MEAN, IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Perceptual:
    """`model` is a safetensors file or a Hub repository, with a plain VGG or ResNet under timm's names."""

    def __init__(self, model: str, device: torch.device):
        address = None if Path(model).exists() else hub.parse(model)
        self._mean, self._deviation = torch.tensor([IMAGENET_MEAN, IMAGENET_DEVIATION], device=device)[..., None, None]
        try:
            state = load_file(hub.download(address) if address else model)
            self._network = Vgg(state, device) if "features.0.weight" in state else ResNet(state, device)
            self._features(torch.zeros(1, 3, 8, 8, device=device))
        except (OSError, SafetensorError, KeyError, RuntimeError) as error:
            raise HimambaError(
                f"{model}: not the safetensors of a plain VGG or ResNet; set loss.perceptual_model to one, "
                f"such as {KNOWN_MODELS[0]}"
            ) from error

    def __call__(self, output: Tensor, target: Tensor, in_place: float, in_cells: float) -> Tensor:
        """The weighted sum of two distances: between the features, and between how strong they are in each cell.

        The first gains little from texture that cannot be placed exactly. The second asks for it anywhere near.
        """
        with autocast(output.device):
            with torch.no_grad():
                wanted = self._features(target)
            made = self._features(output)
        distance = in_place * _distance(made, wanted)
        if in_cells:
            distance = distance + in_cells * _distance(_in_cells(made, output), _in_cells(wanted, target))
        return distance

    def _features(self, pictures: Tensor) -> list[Tensor]:
        """Each stage's, before the ReLU, which would hide most of them."""
        return self._network(((pictures - self._mean) / self._deviation).contiguous(memory_format=torch.channels_last))


class Vgg:
    """Its layers are numbered in order: a convolution, a ReLU and, at the end of a stage, a pooling."""

    def __init__(self, state: dict[str, Tensor], device: torch.device):
        self._stages: list[list[tuple[Tensor, Tensor]]] = []
        number = 0
        for _ in range(STAGES):
            self._stages.append([])
            while not self._stages[-1] or f"features.{number}.weight" in state:
                weight, bias = (state[f"features.{number}.{part}"].float().to(device) for part in ("weight", "bias"))
                self._stages[-1].append((weight.contiguous(memory_format=torch.channels_last), bias))
                number += 2
            number += 1

    def __call__(self, x: Tensor) -> list[Tensor]:
        features: list[Tensor] = []
        for first, *others in self._stages:
            x = F.conv2d(F.relu(F.max_pool2d(x, 2)) if features else x, *first, padding=1)
            for weight, bias in others:
                x = F.conv2d(F.relu(x), weight, bias, padding=1)
            features.append(x)
        return features


class ResNet:
    def __init__(self, state: dict[str, Tensor], device: torch.device):
        self._layers = _folded(state, device)

    def __call__(self, x: Tensor) -> list[Tensor]:
        features = [self._conv(x, "conv1", 2)]
        x = F.max_pool2d(features[0], 3, 2, 1)
        for stage in range(1, STAGES):
            names = (f"layer{stage}.{index}" for index in count(1))
            x = self._block(F.relu(x), f"layer{stage}.0", 1 if stage == 1 else 2)
            for name in takewhile(lambda name: f"{name}.conv1" in self._layers, names):
                x = self._block(F.relu(x), name, 1)
            features.append(x)
        return features

    def _block(self, x: Tensor, name: str, stride: int) -> Tensor:
        bottleneck = f"{name}.conv3" in self._layers
        y = F.relu(self._conv(x, f"{name}.conv1", 1 if bottleneck else stride))
        y = self._conv(y, f"{name}.conv2", stride if bottleneck else 1)
        if bottleneck:
            y = self._conv(F.relu(y), f"{name}.conv3", 1)
        shortcut = f"{name}.downsample.0"
        return y + (self._conv(x, shortcut, stride) if shortcut in self._layers else x)

    def _conv(self, x: Tensor, name: str, stride: int) -> Tensor:
        weight, bias = self._layers[name]
        return F.conv2d(x, weight, bias, stride, weight.shape[-1] // 2)


def _distance(made: list[Tensor], wanted: list[Tensor]) -> Tensor:
    """The mean L1 distance over the stages, each relative to the size of the target's features."""
    return torch.stack([_size(x - y) / (_size(y) + 1e-6) for x, y in zip(made, wanted, strict=True)]).mean()


def _in_cells(features: list[Tensor], pictures: Tensor) -> list[Tensor]:
    sides = (max(round(TEXTURE_CELL * x.shape[-1] / pictures.shape[-1]), 1) for x in features)
    return [F.avg_pool2d(F.relu(x), side, ceil_mode=True) for x, side in zip(features, sides, strict=True)]


def _size(features: Tensor) -> Tensor:
    return features.abs().mean(dtype=torch.float32)


def _folded(state: dict[str, Tensor], device: torch.device) -> dict[str, tuple[Tensor, Tensor]]:
    """Each convolution with its batch norm inside it."""
    layers = {}
    for key, weight in state.items():
        if weight.ndim == 4:
            name = key.removesuffix(".weight")
            norm = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
            gain = state[f"{norm}.weight"].float() / (state[f"{norm}.running_var"].float() + 1e-5).sqrt()
            bias = state[f"{norm}.bias"] - state[f"{norm}.running_mean"] * gain
            layers[name] = (weight * gain[:, None, None, None]).to(device), bias.to(device)
    return layers

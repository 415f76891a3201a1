"""The network that a run starts from."""

import math
from dataclasses import asdict
from fnmatch import fnmatchcase
from typing import Any

import torch
from pydantic import ValidationError
from torch import nn

from himamba_cli.errors import UsageError
from himamba_cli.kernels.layers import Mixer
from himamba_cli.models.catalogue import load_model
from himamba_cli.models.himamba import SIZES, Block, HiMamba
from himamba_cli.models.network import Network, build
from himamba_cli.training.recipe import ModelSettings, Recipe
from himamba_cli.training.recipe_files import nearest


def new_network(recipe: Recipe) -> Network:
    torch.manual_seed(recipe.seed)
    network: Network
    if recipe.model.architecture == "vsrm":
        from himamba_cli.training import clips

        network = clips.new_network(recipe)
    else:
        network = _new_himamba(recipe)
    for pattern in recipe.model.frozen:
        matches = [value for name, value in network.named_parameters() if fnmatchcase(name, pattern)]
        if not matches:
            raise UsageError(f"model.frozen: no parameter is named like {pattern}; an example is groups.0.*")
        for value in matches:
            value.requires_grad_(False)
    if not any(value.requires_grad for value in network.parameters()):
        raise UsageError("model.frozen leaves nothing to train")
    return network


def configured(architecture: str, base: Any, recipe: Recipe) -> Network:
    """An untrained network: the config `base`, with the recipe's scales and the other keys of its [model]."""
    config, settings = asdict(base), recipe.model.settings
    for key in settings.keys() - config.keys():
        raise UsageError(f"unknown key model.{key}; {nearest(key, [*ModelSettings.model_fields, *config])}")
    scales = sorted(recipe.batch.scales)
    if settings.get("scales", scales) != scales:
        raise UsageError("model.scales follows from batch.scales; set that instead")
    try:
        return build(architecture, config | settings | {"scales": scales})
    except ValidationError as error:
        fault = error.errors()[0]
        raise UsageError(f"model.{fault['loc'][0] if fault['loc'] else 'size'}: {fault['msg']}") from error
    except (ValueError, RuntimeError) as error:
        raise UsageError(f"[model] describes no network: {error}") from error


def take_weights(network: nn.Module, source: nn.Module, name: str) -> None:
    """Copy the weights of `source`, whose heads alone may differ from those of `network`."""
    ours, theirs = network.state_dict(), source.state_dict()
    for key, value in ours.items():
        if key in theirs and theirs[key].shape == value.shape:
            value.copy_(theirs[key])
        elif "heads." not in key or key in theirs:
            raise UsageError(f'{name}: its {key} does not fit this [model]; drop the size, or --set model.start=""')


def _new_himamba(recipe: Recipe) -> HiMamba:
    settings = recipe.model
    source = load_model(settings.start) if settings.start else None
    if source is not None and not isinstance(source, HiMamba):
        raise UsageError(f'{settings.start}: it is a model for video; set model.architecture = "vsrm"')
    size = (settings.size or "S").upper()
    if size not in SIZES:
        raise UsageError(f"model.size = {settings.size}: choose from {', '.join(SIZES)}")
    for key, value in settings.settings.items():
        if any(type(number) in (int, float) and number <= 0 for number in (value if type(value) is list else [value])):
            raise UsageError(f"model.{key} = {value}: it should be greater than 0")
    network = configured("hi-mamba", source.config if source and not settings.size else SIZES[size], recipe)
    assert isinstance(network, HiMamba)
    if network.config.channels < 3:
        raise UsageError("model.channels: the three colours need at least 3")
    _start_as_bilinear(network)
    if source is not None:
        take_weights(network, source, str(settings.start))
    return network


@torch.no_grad()
def _start_as_bilinear(network: HiMamba) -> None:
    """The first three channels carry the picture to the heads, which interpolate it; residual branches start small."""
    for module in network.modules():
        if isinstance(module, Mixer):
            steps = torch.empty_like(module.D).uniform_(math.log(0.005), math.log(0.2)).exp()
            module.dt_proj.bias.copy_(steps.expm1().log())
        elif isinstance(module, Block):
            for name, value in module.named_parameters():
                if name in ("local.out_proj.weight", "ffn.out_proj.weight", "ffn.3.weight", "region_up.weight"):
                    value.mul_(0.1)
    for name, value in network.named_parameters():
        if (fnmatchcase(name, "groups.*.conv.*") and ".blocks." not in name) or name.startswith(("conv.", "heads.")):
            value.mul_(0.1 if name.endswith("weight") else 0)
    state = network.state_dict()
    state["stem.weight"][:3], state["stem.bias"][:3] = 0, 0
    state["stem.weight"][:3, :, 1, 1] = torch.eye(3)
    for scale in network.config.scales:
        centres = (torch.arange(scale) + 0.5) / scale - 0.5
        taps = (1 - (centres[:, None] - torch.arange(-1, 2)).abs()).clamp(min=0)
        bilinear = torch.einsum("oc,iy,jx->oijcyx", torch.eye(3), taps, taps)
        state[f"heads.x{scale}.weight"][:, :3] = bilinear.flatten(0, 2)

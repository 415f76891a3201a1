"""Weights files: safetensors whose metadata holds the format's version, the architecture and its config."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from safetensors.torch import load, save
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from himamba_cli.errors import HimambaError
from himamba_cli.files import written_whole
from himamba_cli.models.header import metadata, read_header
from himamba_cli.models.network import Network, architecture_of, build

LARGEST_REGION = 64
MISMATCH = "the tensors do not match it"


def tensors_of(network: Network, dtype: torch.dtype) -> dict[str, Tensor]:
    return {name: x.detach().to("cpu", dtype).contiguous() for name, x in network.state_dict().items()}


def contents(network: Network) -> bytes:
    """Equal for equal networks."""
    return repr(network.config).encode() + save(tensors_of(network, torch.float32))


def save_weights(network: Network, path: str | Path, dtype: torch.dtype = torch.float32) -> None:
    tensors = tensors_of(network, dtype)
    if not all_finite(tensors):
        raise HimambaError(f"{path}: not written, because the weights hold NaN or are too large for {dtype}")
    with written_whole(Path(path)) as partial:
        partial.write_bytes(save(tensors, metadata(architecture_of(network), asdict(network.config))))


def load_weights(path: str | Path) -> Network:
    header = read_header(Path(path))
    try:
        with at_most(header.parameters), torch.random.fork_rng(devices=[]):
            network = build(header.architecture, header.config)
        check_limits(network.config)
        tensors = load(Path(path).read_bytes())
        if shapes(tensors) != shapes(network.state_dict()):
            raise ValueError(MISMATCH)
    except (ValueError, RuntimeError, ArithmeticError, TypeError) as error:
        advice = "get the file again, or upgrade himamba"
        raise HimambaError(f"{path}: cannot use the config in these weights ({reason(error)}); {advice}") from error
    network.load_state_dict(tensors)
    if not all_finite(network.state_dict()):
        raise HimambaError(f"{path}: the weights hold NaN or infinity; get the file again, or use another model")
    return network


@torch.no_grad()
def blend(network: Network, other: Network, share: float) -> None:
    """Move the weights that share of the way to those of `other`, which must have been fine-tuned from them."""
    for ours, theirs in zip(network.parameters(), other.parameters(), strict=True):
        ours.lerp_(theirs, share)


def check_limits(config: Any) -> None:
    """The parts of a config that no tensor's shape vouches for."""
    if not config.scales or min(config.scales) < 1:
        raise ValueError("scales: there must be some, each 1 or more")
    if not 1 <= getattr(config, "region", 1) <= LARGEST_REGION:
        raise ValueError(f"region: must be from 1 to {LARGEST_REGION}")


def all_finite(tensors: dict[str, Tensor]) -> bool:
    return all(x.sum(dtype=torch.float32).isfinite() for x in tensors.values())


def shapes(tensors: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {name: x.shape for name, x in tensors.items()}


def reason(error: Exception) -> str:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
    return str(error).partition("\n")[0]


@contextmanager
def at_most(parameters: int) -> Iterator[None]:
    """Stops this thread building a network larger than its file, before an absurd config fills the memory."""
    builder, made = threading.get_ident(), 0

    def count(_module: nn.Module, _name: str, parameter: nn.Parameter) -> None:
        nonlocal made
        if threading.get_ident() == builder:
            made += parameter.numel()
            if not parameter.numel():
                raise ValueError("a layer has no width")
            if made > 2 * parameters:  # a constructor may replace some of its own
                raise ValueError(MISMATCH)

    with register_module_parameter_registration_hook(count):
        yield

"""Weights files: safetensors whose metadata holds the format's version, the architecture and its config."""

import json
from dataclasses import asdict
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save

from himamba_cli.files import written_whole
from himamba_cli.models.network import Network, architecture_of, build


def save_weights(network: Network, path: str | Path, dtype: torch.dtype = torch.float32) -> None:
    metadata = {"format": "1", "architecture": architecture_of(network), "config": json.dumps(asdict(network.config))}
    tensors = {name: x.detach().to("cpu", dtype).contiguous() for name, x in network.state_dict().items()}
    with written_whole(Path(path)) as partial:
        partial.write_bytes(save(tensors, metadata))


def load_weights(path: str | Path) -> Network:
    with safe_open(path, "pt") as file:
        metadata, tensors = file.metadata(), {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    network = build(metadata["architecture"], json.loads(metadata["config"]))
    network.load_state_dict(tensors)
    return network

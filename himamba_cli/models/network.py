"""Every architecture behind one type, so that callers never ask which they hold."""

import json
from typing import Any

from pydantic import TypeAdapter

from himamba_cli.models.himamba import SIZES, HiMamba, HiMambaConfig
from himamba_cli.models.vsrm import VSRM, VSRMConfig
from himamba_cli.models.vsrm_small import SmallVSRM, SmallVSRMConfig

TemporalNetwork = VSRM | SmallVSRM
Network = HiMamba | TemporalNetwork
ARCHITECTURES: dict[str, tuple[Any, Any]] = {
    "hi-mamba": (HiMamba, HiMambaConfig),
    "vsrm": (VSRM, VSRMConfig),
    "vsrm-small": (SmallVSRM, SmallVSRMConfig),
}
TEMPORAL_SIZES: dict[str, Any] = {"VSRM": VSRM, "VSRM-S": SmallVSRM}


def build(architecture: str, config: dict[str, Any]) -> Network:
    """An untrained network. A bad architecture or config is a ValueError."""
    if architecture not in ARCHITECTURES:
        raise ValueError(f"unknown architecture {architecture}")
    network, schema = ARCHITECTURES[architecture]
    return network(TypeAdapter(schema).validate_json(json.dumps(config), extra="forbid"))


def architecture_of(network: Network) -> str:
    return next(name for name, (kind, _) in ARCHITECTURES.items() if isinstance(network, kind))


def is_size(name: str) -> bool:
    return name in SIZES or name in TEMPORAL_SIZES


def build_size(name: str) -> Network:
    return HiMamba(SIZES[name]) if name in SIZES else TEMPORAL_SIZES[name]()

"""What a weights file says of itself. Reading it needs no torch."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from himamba_cli.errors import HimambaError

FORMAT = 1
PICKLE_STARTS = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")


@dataclass(frozen=True)
class Header:
    architecture: str
    config: dict[str, Any]
    parameters: int


def metadata(architecture: str, config: dict[str, Any]) -> dict[str, str]:
    return {"format": str(FORMAT), "architecture": architecture, "config": json.dumps(config)}


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            start = file.read(32)
    except OSError as error:
        raise HimambaError(f"{path}: cannot read the weights ({error.strerror})") from error
    try:
        with safe_open(path, "numpy") as weights:
            fields, names = weights.metadata() or {}, weights.keys()
            parameters = sum(math.prod(weights.get_slice(name).get_shape()) for name in names)
    except SafetensorError as error:
        raise HimambaError(f"{path}: {diagnosis(start)}") from error
    check_ours(path, fields)
    try:
        return Header(fields["architecture"], dict(json.loads(fields["config"])), parameters)
    except (ValueError, TypeError) as error:
        raise HimambaError(f"{path}: the config in these weights is damaged; get the file again") from error


def check_ours(name: str | Path, fields: dict[str, str]) -> None:
    """From the metadata of a safetensors file."""
    version = fields.get("format", "")
    if version.isdecimal() and int(version) > FORMAT:
        raise HimambaError(f"{name}: these weights have format {version}, from a newer himamba; upgrade himamba")
    if version != str(FORMAT) or not {"architecture", "config"} <= fields.keys():
        raise HimambaError(f"{name}: these are another program's weights; see `himamba models`")


def diagnosis(start: bytes) -> str:
    """Why a file that begins like this is not readable as safetensors."""
    if start[8:9] == b"{":
        return "the weights are damaged or cut short; get the file again"
    if start.startswith(PICKLE_STARTS):
        return "this is a pickle (.pth), which could run any code and is never opened; use himamba's .safetensors"
    if start.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not the weights; run `git lfs pull`"
    return "this is not a weights file; use himamba's .safetensors"

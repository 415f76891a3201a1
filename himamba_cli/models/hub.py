"""Weights from the Hugging Face Hub."""

import re
from pathlib import Path
from typing import NamedTuple

ADDRESS = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([^@]+))?(?:@(.+))?", re.ASCII)


class Address(NamedTuple):
    repository: str
    file: str | None
    revision: str | None


def parse(spec: str) -> Address | None:
    match = ADDRESS.fullmatch(spec)
    return Address(*match.groups()) if match and not match[1].endswith(".safetensors") else None


def download(address: Address) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(address.repository, address.file or "model.safetensors", revision=address.revision))

"""The mark by which an output is known: digests of the input's bytes and of the settings, and no path."""

import hashlib
import json
import os
import re
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

from himamba_cli.pictures.picture import Source

PATTERN = re.compile(rb"himamba/1 input=([0-9a-f]{24}) settings=([0-9a-f]{16})")
# Every format has it near one end; JPEG has it after EXIF, which is at most 64 KB.
HEAD_BYTES, TAIL_BYTES = 2**17, 256


class Stamp(NamedTuple):
    input: str
    settings: str

    def __bytes__(self) -> bytes:
        return f"himamba/1 input={self.input} settings={self.settings}".encode()


def make_stamp(digest: str, settings: object) -> Stamp:
    return Stamp(digest, hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:16])


def digest_of(source: Source) -> str:
    with BytesIO(source) if isinstance(source, bytes) else source.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:24]


def read_stamp(path: Path) -> Stamp | None:
    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            ends = file.read(HEAD_BYTES)
            file.seek(max(0, os.fstat(file.fileno()).st_size - TAIL_BYTES))
            match = PATTERN.search(ends + file.read())
    except OSError:
        return None
    return Stamp(match[1].decode(), match[2].decode()) if match else None

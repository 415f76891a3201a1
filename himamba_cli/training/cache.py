"""Decoded pictures on disk, mapped into memory, so that a data set may be larger than the memory is.

A cache file holds each picture's rows (a row of red, of green, then of blue), a JSON index, and the index's length.
"""

import hashlib
import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from himamba_cli.errors import HimambaError
from himamba_cli.evaluation.downloads import cache_folder
from himamba_cli.files import written_whole

FORMAT = 1
Entry = tuple[dict[str, Any], np.ndarray]  # notes that JSON can hold, and uint8 pixels (channels, height, width)


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, default=str).encode()).hexdigest()[:16]


def cached(kind: str, key: object, make: Callable[[], Iterable[Entry]], version: object = None) -> list[Entry]:
    """What `make` yields, from the disk if it has been made before. A new `version` of a `key` replaces the old."""
    folder = cache_folder() / "training" / f"{kind}-{digest(key)}"
    path = folder / digest(FORMAT, version)
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        with suppress(FileNotFoundError, ValueError):
            return _read(path)
        for stale in folder.iterdir():
            with suppress(OSError):
                stale.unlink()
        try:
            _write(path, make())
        except OSError as error:
            raise HimambaError(f"{folder}: cannot fill the cache ({error.strerror}); HIMAMBA_CACHE moves it") from error
        return _read(path)


def _write(path: Path, entries: Iterable[Entry]) -> None:
    index = []
    with written_whole(path) as partial, partial.open("wb") as file:
        for notes, pixels in entries:
            index.append((notes, file.tell(), pixels.shape))
            file.write(pixels.transpose(1, 0, 2).tobytes())
        length = file.write(json.dumps(index).encode())
        file.write(length.to_bytes(8, "little"))


def _read(path: Path) -> list[Entry]:
    data = np.asarray(np.memmap(path, np.uint8, "r"))
    length = int.from_bytes(data[-8:].tobytes(), "little")
    if length + 8 > len(data):
        raise ValueError("cut short")
    return [
        (notes, data[start : start + channels * height * width].reshape(height, channels, width).transpose(1, 0, 2))
        for notes, start, (channels, height, width) in json.loads(data[-8 - length : -8].tobytes())
    ]

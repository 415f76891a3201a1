"""Finding the pictures in a folder."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from himamba_cli.errors import HimambaError
from himamba_cli.pictures.formats import BY_SUFFIX, identify_file


def find_pictures(folder: Path, recursive: bool = True) -> list[Path]:
    """The pictures in a folder, sorted by path."""
    return [path for path in find_files(folder, recursive) if is_picture(path)]


def find_files(folder: Path, recursive: bool, report: Callable[[HimambaError], object] | None = None) -> Iterator[Path]:
    """The files that are not hidden, sorted by path. A folder that links lead back to is visited once."""
    visited = set()

    def walk(folder: Path) -> Iterator[Path]:
        visited.add(folder.resolve())
        try:
            paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
        except OSError as error:
            failure = HimambaError(f"{folder}: cannot list the folder ({error.strerror})")
            if report is None:
                raise failure from error
            report(failure)
            return
        for path in paths:
            # Unlike Path's, these raise nothing for what is out of reach. Such a file is reported when it is read.
            if os.path.isfile(path) or not os.path.exists(path):
                yield path
            elif recursive and os.path.isdir(path) and path.resolve() not in visited:
                yield from walk(path)

    return walk(folder)


def in_number_order(name: str | Path) -> list[str | int]:
    """A key that sorts frame9.png before frame10.png."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", os.path.splitext(name)[0]))]


def is_picture(path: Path) -> bool:
    """Whether a file holds a picture or is named as one, so that a damaged picture is reported and not passed over."""
    try:
        return path.suffix.lower() in BY_SUFFIX or identify_file(path) is not None
    except OSError:
        return False

"""Files that ship with the package, and writing files whole or not at all."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from himamba_cli.errors import HimambaError

PACKAGE = Path(__file__).parent


def bundled(folder: str) -> Path:
    """`weights`, `recipes` or `samples`: inside the package in a wheel, beside it in a checkout."""
    return PACKAGE / folder if (PACKAGE / folder).is_dir() else PACKAGE.parent / folder


@contextmanager
def written_whole(path: Path) -> Iterator[Path]:
    """A hidden file to write to, which becomes `path` only if the block ends well.

    It is made at once, so an unwritable folder is reported before any work.
    """
    partial = path.with_name(f".himamba-{secrets.token_hex(6)}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()
    except OSError as error:
        raise HimambaError(f"{path}: cannot write there ({error.strerror}); choose another folder") from error
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)

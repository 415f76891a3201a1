"""Data sets, downloaded once into a cache. An interrupted download goes on where it stopped."""

import hashlib
import os
import shutil
from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

from filelock import FileLock

from himamba_cli.errors import HimambaError

# Hears the size in bytes, if the server says, and gives the function that hears of more bytes as they come.
Progress = Callable[[int | None], Callable[[int], object]]
TIMEOUT_SECONDS = 30
ARCHIVES = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z", ".rar")


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "himamba"
    return Path(os.environ.get("HIMAMBA_CACHE") or default).expanduser()


def cached_path(url: str) -> Path:
    """Where `download` keeps that address. The file exists only once it is whole."""
    name = PurePosixPath(urlsplit(url).path).name
    return cache_folder() / "downloads" / f"{hashlib.sha256(url.encode()).hexdigest()[:8]}-{name}"


def download(url: str, progress: Progress = lambda total: lambda more: None, advice: str = "try again") -> Path:
    """The cached copy of `url`. `advice` ends an error's message."""
    path = cached_path(url)
    if path.exists():
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            if not path.exists():
                _fetch(url, path, progress)
    except (OSError, HTTPException, ValueError) as error:
        cause = error if isinstance(error, HTTPError) else getattr(error, "reason", error)
        raise HimambaError(f"{url}: cannot download it ({cause}); {advice}") from error
    return path


def _fetch(url: str, path: Path, progress: Progress) -> None:
    partial, version = Path(f"{path}.part"), Path(f"{path}.version")
    headers, start = {"User-Agent": "himamba"}, 0
    if partial.exists() and version.exists():
        # From the last byte that we have, since a range that starts at the end of a file is an error.
        start = max(partial.stat().st_size - 1, 0)
        headers["Range"] = f"bytes={start}-"
        if stamp := version.read_text():
            headers["If-Range"] = stamp  # so that a file that has changed is sent whole
    with urlopen(Request(url, headers=headers), timeout=TIMEOUT_SECONDS) as response:
        if response.headers.get_content_type() == "text/html":
            raise OSError("a web page came in its place")
        done = start if response.status == 206 else 0
        total = None if response.length is None else done + response.length
        if (response.length or 0) > shutil.disk_usage(path.parent).free:
            raise OSError(f"{path.parent} has no room for {response.length / 1e9:.1f} GB; HIMAMBA_CACHE moves it")
        with partial.open("ab") as file:
            file.truncate(done)
            version.write_text(response.headers["ETag"] or response.headers["Last-Modified"] or "")
            advance = progress(total)
            advance(done)
            while block := response.read1(1 << 20):
                done += file.write(block)
                advance(len(block))
    if total is not None and done < total:
        raise OSError(f"the connection broke at {done / total:.0%}, and the same command goes on from there")
    partial.replace(path)
    version.unlink()

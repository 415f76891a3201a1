"""Where training pictures come from: folders, archives, the bundled samples and the papers' data sets."""

import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from himamba_cli.errors import HimambaError
from himamba_cli.evaluation.downloads import ARCHIVES, cached_path, download
from himamba_cli.files import bundled
from himamba_cli.pictures.finding import find_files, is_picture
from himamba_cli.pictures.formats import BY_SUFFIX
from himamba_cli.training.folder import is_report
from himamba_cli.training.task import Messages

DAMAGE = (OSError, EOFError, RuntimeError, zipfile.BadZipFile, tarfile.TarError, zlib.error)


class DataSet(NamedTuple):
    name: str
    site: str
    file: str
    gigabytes: float
    folder: str  # of the sharp pictures, in the archive


DATA_SETS = {
    "div2k": DataSet("DIV2K", "https://data.vision.ee.ethz.ch/cvl/DIV2K", "DIV2K_train_HR.zip", 3.5, "DIV2K_train_HR"),
    "flickr2k": DataSet("Flickr2K", "https://cv.snu.ac.kr/research/EDSR", "Flickr2K.tar", 22, "Flickr2K_HR"),
}


class File(NamedTuple):
    name: str  # the path, through its archive if it is in one
    stamp: tuple[float, ...]  # changes when the contents do
    read: Callable[[], bytes | Path]


def files_of(source: str, archives: ExitStack, messages: Messages) -> list[File]:
    """The pictures of one entry of `data.pictures`. Archives stay open as long as `archives` does."""
    if data_set := DATA_SETS.get(source.lower()):
        archive = _downloaded(data_set, messages)
        try:
            found = _members(archive, archives)
        except HimambaError as error:
            raise HimambaError(f"{error}; delete it, and the same command downloads it anew") from error
        return [file for file in found if data_set.folder in PurePosixPath(file.name).parts]
    path = bundled("samples") if source.lower() == "samples" else Path(source)
    if not path.exists():
        raise HimambaError(f"{source}: no such folder or file; name your pictures with --data FOLDER")
    files = []
    for inner in find_files(path, recursive=True) if path.is_dir() else [path]:
        if inner.suffix.lower() in ARCHIVES:
            try:
                files += _members(inner, archives)
            except HimambaError as error:
                if inner == path:
                    raise
                messages.say(f"Skipped {error}")
        elif is_picture(inner) and not is_report(inner):
            status = inner.stat()
            files.append(
                File(inner.as_posix(), (status.st_size, status.st_mtime_ns, status.st_mode), partial(Path, inner))
            )
    return files


def _downloaded(data_set: DataSet, messages: Messages) -> Path:
    url = f"{os.environ.get('HIMAMBA_MIRROR', data_set.site).rstrip('/')}/{data_set.file}"
    if not cached_path(url).exists():
        messages.say(
            f"Downloading {data_set.name} (about {data_set.gigabytes:g} GB, for academic research only) "
            f"to {cached_path(url).parent}"
        )
    with ExitStack() as bar:

        def progress(total: int | None) -> Callable[[int], None]:
            size = total or round(data_set.gigabytes * 1e9)
            return bar.enter_context(messages.working(f"Downloading {data_set.name}", size))

        return download(url, progress, "train on your own pictures with --data FOLDER")


def _members(path: Path, archives: ExitStack) -> list[File]:
    reader = {".zip": _zipped, ".tar": _tarred}.get(path.suffix.lower())
    if reader is None:
        raise HimambaError(f"{path}: only zip and plain tar archives are read in place; unpack it first")
    try:
        found = list(reader(path, archives))
    except DAMAGE as error:
        cause = getattr(error, "strerror", None) or "it is damaged, or not an archive"
        raise HimambaError(f"{path}: cannot open it ({cause})") from error
    names = (PurePosixPath(file.name.replace("\\", "/")) for file in found)
    return sorted(
        (
            file._replace(name=f"{path.as_posix()}/{name}")
            for file, name in zip(found, names, strict=True)
            if name.suffix.lower() in BY_SUFFIX and not any(part.startswith((".", "__MACOSX")) for part in name.parts)
        ),
        key=lambda file: file.name,
    )


def _zipped(path: Path, archives: ExitStack) -> Iterator[File]:
    archive = archives.enter_context(zipfile.ZipFile(path))
    for member in archive.infolist():
        if not member.is_dir():
            yield File(member.filename, (member.file_size, member.CRC), partial(archive.read, member))


def _tarred(path: Path, archives: ExitStack) -> Iterator[File]:
    archive = archives.enter_context(tarfile.open(path))  # noqa: SIM115
    for member in archive:
        if member.isfile() and (contents := archive.extractfile(member)):
            yield File(member.name, (member.size, member.mtime), contents.read)

"""The papers' test sets: where each comes from, and how the papers score it."""

import re
import shutil
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path

from himamba_cli.errors import HimambaError
from himamba_cli.evaluation.downloads import Progress, cache_folder, download

EDSR = "https://cv.snu.ac.kr/research/EDSR/benchmark.tar"
VRT = "https://github.com/JingyunLiang/VRT/releases/download/v0.0"


@dataclass(frozen=True)
class Protocol:
    luma: bool = True
    border: bool = True  # of `scale` pixels
    middle_frame: bool = False  # the only one of a clip that is scored


@dataclass(frozen=True)
class StandardSet:
    name: str
    pictures: int
    terms: str
    archive: str | None = None
    by_hand: str = ""  # how to get a set that we may not, or should not, download
    video: bool = False
    protocol: Protocol = Protocol()
    aliases: tuple[str, ...] = ()


RESEARCH = "offered for evaluation, with no licence stated"
STANDARD_SETS = (
    StandardSet("Set5", 5, RESEARCH, EDSR),
    StandardSet("Set14", 14, RESEARCH, EDSR),
    StandardSet("B100", 100, RESEARCH, EDSR, aliases=("BSD100", "BSDS100")),
    StandardSet("Urban100", 100, RESEARCH, EDSR),
    StandardSet(
        "Manga109", 109, "not to be redistributed", by_hand="apply at http://www.manga109.org/en/download.html"
    ),
    StandardSet("Vid4", 171, RESEARCH, f"{VRT}/testset_Vid4.tar.gz", video=True, protocol=Protocol(border=False)),
    StandardSet(
        "REDS4",
        400,
        "CC BY 4.0",
        f"{VRT}/testset_REDS4.tar.gz",
        video=True,
        protocol=Protocol(luma=False, border=False),
    ),
    StandardSet(
        "Vimeo-90K-T",
        7 * 7824,
        "15 GB of other people's videos",
        by_hand="get http://data.csail.mit.edu/tofu/testset/vimeo_test_clean.zip",
        video=True,
        protocol=Protocol(border=False, middle_frame=True),
        aliases=("Vimeo-90K", "vimeo_test_clean"),
    ),
)


def standard_set(name: str) -> StandardSet | None:
    def plain(name: str) -> str:
        return re.sub(r"[-_ ]", "", name).casefold()

    return next((each for each in STANDARD_SETS if plain(name) in map(plain, (each.name, *each.aliases))), None)


def fetch(wanted: StandardSet, progress: Progress) -> Path:
    """The set's folder in the cache, downloaded if need be."""
    folder = cache_folder() / "test-sets" / wanted.name
    if folder.is_dir():
        return folder
    if wanted.archive is None:
        raise HimambaError(
            f"{wanted.name}: {wanted.terms}, so himamba does not download it; {wanted.by_hand}, "
            f"and put its ground truth in {folder}"
        )
    archive = download(wanted.archive, progress, f"try again, or give --data a folder of {wanted.name}'s ground truth")
    folder.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as scratch:
        try:
            _unpack(archive, Path(scratch))
        except (tarfile.TarError, EOFError) as error:
            archive.unlink()
            raise HimambaError(f"{wanted.archive}: the download is damaged; run this again to fetch it anew") from error
        # One archive may hold several sets.
        for name in {each.name for each in STANDARD_SETS if each.archive == wanted.archive}:
            found = next(Path(scratch).rglob(name), None)
            if found and not (folder.parent / name).exists():
                found.rename(folder.parent / name)
    archive.unlink()
    if not folder.is_dir():
        raise HimambaError(f"{wanted.archive}: holds no folder {wanted.name}; give --data a folder of its ground truth")
    return folder


def _unpack(archive: Path, folder: Path) -> None:
    """Plain files, and only inside `folder`. Debian 12's Python has no filter for `extractall` that would see to it."""
    with tarfile.open(archive) as tar:
        for member in tar:
            path = (folder / member.name).resolve()
            if not path.is_relative_to(folder.resolve()):
                raise tarfile.TarError(f"{member.name} leads out of the folder")
            if member.isfile() and (contents := tar.extractfile(member)):
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as file:
                    shutil.copyfileobj(contents, file)

"""The models that ship with the package, and what else a model's name can mean. Listing them needs no torch."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from himamba_cli.errors import HimambaError, UsageError
from himamba_cli.files import bundled
from himamba_cli.models import hub
from himamba_cli.models.header import read_header

if TYPE_CHECKING:
    from himamba_cli.models.network import Network

DEFAULT, DETAILED, FASTEST = "S-photo", "S-detail", "N-photo"
BLENDS_ONLY = f"detail blends {DEFAULT} with {DETAILED}, and no other model; leave out the detail or the model"
EXPORT = Path("export", "model.safetensors")  # in a training folder


@dataclass(frozen=True)
class Entry:
    name: str
    file: str  # in weights/
    purpose: str
    slowness: float  # its time over the fastest model's, as measured on a CPU

    @property
    def path(self) -> Path:
        return bundled("weights") / self.file


CATALOGUE = (
    Entry("S-photo", "himamba-s-photo.safetensors", "Pictures with blur, noise or JPEG", 8),
    Entry("S-detail", "himamba-s-detail.safetensors", "As S-photo, but sharper: it invents texture", 8),
    Entry("S", "himamba-s.safetensors", "Clean pictures, and the papers' benchmarks", 8),
    Entry("N-photo", "himamba-n-photo.safetensors", "As S-photo, but much faster and a little softer", 1),
    Entry("N", "himamba-n.safetensors", "Clean pictures, when time matters", 1),
    Entry("VSRM-S", "vsrm-s.safetensors", "Clean video: adds detail from neighbouring frames", 15),
    Entry("VSRM-S-photo", "vsrm-s-photo.safetensors", "Compressed video: a little better than S-photo", 14),
)
UNTRAINED = ("T", "L", "VSRM")  # the papers' other sizes, which can be trained and timed


def listed(spec: str | Path) -> Entry | None:
    """Only a string can be a catalogue name; `./S` or a Path is the file."""
    matches = (entry for entry in CATALOGUE if isinstance(spec, str) and entry.name.casefold() == spec.casefold())
    return next(matches, None)


def display_name(spec: str | Path) -> str:
    if entry := listed(spec):
        return entry.name
    return Path(spec).absolute().name if Path(spec).exists() else str(spec)


def find_weights(spec: str | Path) -> Path:
    """The file behind a catalogue name, a path, a training folder or a Hub repository, which is downloaded."""
    if entry := listed(spec):
        return entry.path
    path = Path(spec)
    if spec and path.is_dir():
        if found := next((file for file in (path / EXPORT, path / EXPORT.name) if file.is_file()), None):
            return found
        raise HimambaError(f"{spec}: this folder has no {EXPORT}; name a weights file or a training folder")
    if path.is_file():
        return path
    if isinstance(spec, str) and (address := hub.parse(spec)):
        return hub.download(address, only_ours=True)
    cause = "no trained weights of this size come with himamba" if spec in UNTRAINED else "no such model or file"
    names = ", ".join(entry.name for entry in CATALOGUE)
    raise HimambaError(f"{spec}: {cause}; choose from {names}, or name a weights file or a Hub repository")


def ingredients(spec: str | Path, detail: float | None) -> dict[Path, float]:
    """The file of a model or, with `detail`, the files that it lies between, each with its share."""
    if detail is None:
        return {find_weights(spec): 1}
    if not 0 <= detail <= 1:
        raise UsageError(f"detail {detail:g}: give a share from 0 ({DEFAULT}) to 1 ({DETAILED})")
    shares = {find_weights(DEFAULT): 1 - detail, find_weights(DETAILED): detail}
    if find_weights(spec) not in shares:
        raise UsageError(BLENDS_ONLY)
    return {path: share for path, share in shares.items() if share}


def load_model(spec: str | Path, *, detail: float | None = None, allow_untrained: bool = False) -> "Network":
    """With `allow_untrained`, a size that has no weights, such as L, is built with random ones, to be timed."""
    from himamba_cli.models.network import build_size, is_size
    from himamba_cli.models.weights import blend, load_weights

    if allow_untrained and isinstance(spec, str) and is_size(spec) and not listed(spec) and not Path(spec).exists():
        return build_size(spec)
    (first, _), *others = ingredients(spec, detail).items()
    network = load_weights(first)
    for path, share in others:
        blend(network, load_weights(path), share)
    return network


def fingerprint(spec: str | Path, ensemble: bool = False, detail: float | None = None) -> str:
    """The `fingerprint` of an engine with this model, without waiting for torch."""
    (first, _), *others = ingredients(spec, detail).items()
    read_header(first)  # a large file of another kind is refused, not read
    blended = b"".join(path.read_bytes() + f"{share:.6f}".encode() for path, share in others)
    return digest(first.read_bytes() + blended, ensemble)


def earlier(name: str, ensemble: bool = False) -> dict[str, Path]:
    """The weights that earlier releases shipped under this name, by their fingerprints."""
    entry = listed(name)
    files = (bundled("weights") / "earlier").glob(f"{entry.path.stem}.*.safetensors") if entry else ()
    return {fingerprint(file, ensemble): file for file in files}


def digest(weights: bytes, ensemble: bool) -> str:
    return hashlib.sha256(weights + bytes([ensemble])).hexdigest()[:16]

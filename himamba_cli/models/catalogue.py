"""The models that ship with the package, and what else a model's name can mean. Listing them needs no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from himamba_cli.errors import HimambaError
from himamba_cli.files import bundled
from himamba_cli.models import hub

if TYPE_CHECKING:
    from himamba_cli.models.network import Network

DEFAULT = "S-photo"
EXPORT = Path("export", "model.safetensors")  # in a training folder


@dataclass(frozen=True)
class Entry:
    name: str
    file: str  # in weights/
    purpose: str

    @property
    def path(self) -> Path:
        return bundled("weights") / self.file


CATALOGUE = (
    Entry("S-photo", "himamba-s-photo.safetensors", "Photographs and video as they come, with blur, noise or JPEG"),
    Entry("S", "himamba-s.safetensors", "Clean pictures, and the papers' benchmarks"),
)


def find_weights(spec: str | Path) -> Path:
    """The file behind a catalogue name, a path, a training folder or a Hub repository, which is downloaded."""
    path = Path(spec)
    if isinstance(spec, str):
        for entry in CATALOGUE:
            if entry.name.casefold() == spec.casefold():
                return entry.path
    if path.is_dir():
        if not (path / EXPORT).is_file():
            raise HimambaError(f"{spec}: this folder has no {EXPORT}; name a weights file or a training folder")
        return path / EXPORT
    if path.exists():
        return path
    if isinstance(spec, str) and (address := hub.parse(spec)):
        return hub.download(address)
    names = ", ".join(entry.name for entry in CATALOGUE)
    raise HimambaError(f"{spec}: no such model or file; choose from {names}, or name a file or a Hub repository")


def load_model(spec: str | Path, *, allow_untrained: bool = False) -> "Network":
    """With `allow_untrained`, a size that has no weights, such as L, is built with random ones, to be timed."""
    from himamba_cli.models.network import build_size, is_size
    from himamba_cli.models.weights import load_weights

    listed = any(entry.name.casefold() == str(spec).casefold() for entry in CATALOGUE)
    if isinstance(spec, str) and not listed and is_size(spec) and not Path(spec).exists():
        if allow_untrained:
            return build_size(spec)
        raise HimambaError(f"{spec}: no trained weights of this size come with himamba; see `himamba models`")
    return load_weights(find_weights(spec))

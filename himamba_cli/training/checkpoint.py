"""Checkpoints: safetensors, with the format's version, the recipe and the progress as metadata."""

import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from himamba_cli.errors import HimambaError
from himamba_cli.files import written_whole
from himamba_cli.models.catalogue import EXPORT
from himamba_cli.training.folder import CHECKPOINT, CURVES, METRICS, SAMPLES, SPARE_CARD, as_model
from himamba_cli.training.progress import Progress
from himamba_cli.training.recipe import Recipe
from himamba_cli.training.recipe_files import as_toml

FORMAT = "1"
MAY_CHANGE = ("budget.", "report.", "batch.parts", "data.pictures")  # the pictures may move, if they stay the same


class Checkpoint(NamedTuple):
    recipe: Recipe
    fingerprint: str  # of the data
    progress: Progress
    tensors: dict[str, Tensor]


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Keep other runs out of the folder, and clear away what a killed one left half-written."""
    try:
        new = [path for path in (folder, *folder.parents) if not path.exists()]
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout as error:
        raise HimambaError(f"{folder}: another run is training there; choose another --out") from error
    except OSError as error:
        raise HimambaError(f"{folder}: cannot write there ({error.strerror}); choose another --out") from error
    try:
        with lock:
            if (folder / CHECKPOINT).exists():
                for partial in [*folder.glob(".himamba-*.part"), *(folder / EXPORT).parent.glob(".himamba-*.part")]:
                    partial.unlink()
            yield
    finally:
        if not (folder / CHECKPOINT).exists():  # a run that never began leaves nothing
            with suppress(OSError):
                (folder / ".lock").unlink(missing_ok=True)
                for path in new:
                    path.rmdir()


def save_checkpoint(checkpoint: Checkpoint, folder: Path) -> None:
    metadata = {
        "checkpoint_format": FORMAT,
        "recipe": json.dumps(checkpoint.recipe.model_dump()),
        "fingerprint": checkpoint.fingerprint,
        "progress": json.dumps(checkpoint.progress.model_dump()),
    }
    tensors = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in checkpoint.tensors.items()}
    with written_whole(folder / CHECKPOINT) as partial:
        partial.write_bytes(save(tensors, metadata))


def load_checkpoint(folder: Path, recipe: Recipe) -> Checkpoint | None:
    """The checkpoint of an earlier run of this recipe, or None if the folder is free for a new one."""
    path = folder / CHECKPOINT
    if not path.exists():
        exported = folder / EXPORT.parent
        if exported.is_file() or any(exported.glob("[!.]*")):
            raise HimambaError(
                f"{exported}: it is in use, and a run needs it for what you upload; choose another --out"
            )
        for name in (SPARE_CARD, METRICS, CURVES, SAMPLES):
            if (folder / name).exists():
                raise HimambaError(f"{folder / name}: a new run would replace it; choose another --out")
        return None
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata["checkpoint_format"] != FORMAT:
                raise HimambaError(f"{path}: a newer release wrote it; upgrade himamba")
            checkpoint = Checkpoint(
                Recipe.model_validate(json.loads(metadata["recipe"])),
                metadata["fingerprint"],
                Progress.model_validate(json.loads(metadata["progress"])),
                {name: file.get_tensor(name).clone() for name in file.keys()},  # noqa: SIM118
            )
    except (SafetensorError, KeyError, ValueError) as error:
        raise HimambaError(f"{path}: it is damaged, or not a checkpoint; choose another --out") from error
    before, now = _keys(checkpoint.recipe), _keys(recipe)
    keys = sorted(key for key in before.keys() | now.keys() if not key.startswith(MAY_CHANGE))
    if changed := [key for key in keys if before.get(key) != now.get(key)]:
        key, settings = changed[0], (f"{key}={as_toml(before.get(key))}" for key in changed)
        raise HimambaError(
            f"{folder}: it holds a run with {key} = {as_toml(before.get(key))}, not {as_toml(now.get(key))}; "
            f"go on with it by adding {' '.join(f'--set {shlex.quote(setting)}' for setting in settings)}, or "
            f"choose another --out (--set model.start={as_model(folder)} builds on these weights)"
        )
    return checkpoint


def _keys(recipe: Recipe) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    for name, table in recipe.model_dump().items():
        keys |= {f"{name}.{key}": value for key, value in table.items()} if isinstance(table, dict) else {name: table}
    return keys

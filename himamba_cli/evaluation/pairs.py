"""Matching inputs with their ground truth."""

import re
from pathlib import Path

from himamba_cli.errors import HimambaError
from himamba_cli.pictures.finding import find_pictures

TRUTH_NAMES = ("gt", "gtmod12", "groundtruth", "high", "hr", "hq", "sharp", "target", "targets", "truth")
INPUT_NAMES = ("low", "lq", "lr", "blur", "blurry", "input", "inputs")
MARK = re.compile(rf"([-_. ]?x\d+|[-_. ]({'|'.join(TRUTH_NAMES + INPUT_NAMES)}))$")  # babyx4, baby_x4, baby_LR


def pair_files(inputs: Path, truths: Path) -> list[tuple[Path, Path]]:
    """(input, truth) for every picture under the two folders, by name, whatever the format, case or scale mark."""
    given, wanted = _by_name(inputs), _by_name(truths)
    unmarked = {MARK.sub("", name): path for name, path in wanted.items()} | wanted
    input_of: dict[Path, Path] = {}
    for name, path in given.items():
        truth = wanted.get(name) or unmarked.get(MARK.sub("", name))
        if truth is None:
            raise HimambaError(f"{path}: no ground truth of that name in {truths}; add it, or remove this input")
        if input_of.setdefault(truth, path) != path:
            raise HimambaError(f"{path}: {input_of[truth].name} is already the input for {truth}; keep only one")
    for truth in wanted.values():
        if truth not in input_of:
            raise HimambaError(f"{truth}: no input of that name in {inputs}; add it, or remove this picture")
    return [(input_of[truth], truth) for truth in wanted.values()]


def _by_name(folder: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in find_pictures(folder):
        first = found.setdefault(path.relative_to(folder).with_suffix("").as_posix().casefold(), path)
        if first != path:
            raise HimambaError(f"{path}: {first.name} has the same name, so its pair is in doubt; keep only one")
    if not found:
        raise HimambaError(f"{folder}: no pictures in this folder")
    return found

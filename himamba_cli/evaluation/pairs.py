"""Matching inputs with their ground truth."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

from himamba_cli.errors import HimambaError
from himamba_cli.pictures.finding import find_pictures

TRUTH_NAMES = ("gt", "gtmod12", "groundtruth", "high", "hr", "hq", "sharp", "target", "targets", "truth")
INPUT_NAMES = ("low", "lq", "lr", "blur", "blurry", "input", "inputs")
MARK = re.compile(rf"([-_. ]?x\d+|[-_. ]({'|'.join(TRUTH_NAMES + INPUT_NAMES)}))$")  # babyx4, baby_x4, baby_LR


def truth_of_each(inputs: Iterable[str], truths: Collection[str]) -> dict[str, str | None]:
    """For names in lower case with no suffix: the truth of the same name, or else of that name but for a mark."""
    named = {MARK.sub("", name): name for name in truths} | {name: name for name in truths}
    return {name: name if name in truths else named.get(MARK.sub("", name)) for name in inputs}


def pair_files(inputs: Path, truths: Path) -> list[tuple[Path, Path]]:
    """(input, truth) for every picture under the two folders, by name, whatever the format, case or scale mark."""
    given, wanted = _by_name(inputs), _by_name(truths)
    input_of: dict[str, Path] = {}
    for name, truth in truth_of_each(given, wanted).items():
        path = given[name]
        if truth is None:
            raise HimambaError(f"{path}: no ground truth of that name in {truths}; add it, or remove this input")
        if (first := input_of.setdefault(truth, path)) != path:
            raise HimambaError(f"{path}: {first.name} is already the input for {wanted[truth]}; keep only one")
    for name, path in wanted.items():
        if name not in input_of:
            raise HimambaError(f"{path}: no input of that name in {inputs}; add it, or remove this picture")
    return [(input_of[name], path) for name, path in wanted.items()]


def _by_name(folder: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for path in find_pictures(folder):
        first = found.setdefault(path.relative_to(folder).with_suffix("").as_posix().casefold(), path)
        if first != path:
            raise HimambaError(f"{path}: {first.name} has the same name, so its pair is in doubt; keep only one")
    if not found:
        raise HimambaError(f"{folder}: no pictures in this folder")
    return found

"""Matching targets with ready-made inputs, in folders that may repeat at any depth, as GoPro's do."""

import re
from collections import defaultdict

from himamba_cli.errors import HimambaError
from himamba_cli.evaluation.pairs import truth_of_each
from himamba_cli.training.decoding import Still, within
from himamba_cli.training.task import Messages


def paired(stills: list[Still], folders: tuple[str, str], scale: int, where: str, messages: Messages) -> list[Still]:
    """The targets, each with its input. Those that have none, or more than one, are named and left out."""
    inputs, targets = folders
    given = [(key, still) for still in stills if (key := _key(still.name, inputs, targets))]
    wanted = [(key, still) for still in stills if (key := _key(still.name, targets, inputs))]
    truth_of, inputs_of = truth_of_each(dict(given), dict(wanted)), defaultdict(list)
    for key, still in given:
        inputs_of[truth_of[key]].append(still)
    pairs, faults = [], []
    for key, still in wanted:
        named = inputs_of[key]
        height, width = (length // scale for length in still.high.shape[1:])
        fitting = [low for low in named if low.high.shape[1:] == (height, width)]
        if len(fitting) == 1:
            pairs.append(still._replace(high=still.high[:, : height * scale, : width * scale], low=fitting[0].high))
        elif fitting:
            faults.append(f"{still.name}: its input could be {fitting[0].name} or {fitting[1].name}")
        elif named:
            faults.append(
                f"{still.name}: it is {still.size} and its input {named[0].size}, but batch.scales is {scale}"
            )
        else:
            faults.append(f"{still.name}: it has no partner in {inputs}")
    faults += [f"{still.name}: it has no partner in {targets}" for still in inputs_of[None]]
    if not pairs:
        no_folders = f"{where}: no pictures in folders named {inputs} and {targets}; set data.pairs to your names"
        raise HimambaError(faults[0] if faults else no_folders)
    for fault in faults:
        messages.say(f"Skipped {fault}")
    return pairs


def _key(name: str, folder: str, other: str) -> str | None:
    """What a picture in `folder` has in common with its partner: its path, less that folder, archives and its type."""
    above, found, below = name.lower().rpartition(within(folder))
    if not found or within(other) in f"/{below}":
        return None
    return re.sub(r"/[^/]*\.(zip|tar)(?=/)|\.[^./]*$", "", f"{above}/{below}")

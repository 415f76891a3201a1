"""A folder to upload to the Hub: the weights and their card, with no picture, file name or local path."""

from pathlib import Path
from typing import Any

from himamba_cli.files import written_whole
from himamba_cli.models.catalogue import CATALOGUE, EXPORT
from himamba_cli.models.network import Network
from himamba_cli.models.weights import save_weights
from himamba_cli.training.cache import digest
from himamba_cli.training.folder import SPARE_CARD
from himamba_cli.training.perceptual import KNOWN_MODELS
from himamba_cli.training.progress import Progress
from himamba_cli.training.recipe import Recipe
from himamba_cli.training.recipe_files import PLACES, as_toml
from himamba_cli.training.sources import DATA_SETS

PRIVATE = (*PLACES, "data.pairs", "clips.listed", "clips.without")
SEAL = "\n<!-- generated "
CARD = """\
---
library_name: himamba
pipeline_tag: {pipeline}
tags:
- super-resolution
- {architecture}
---

# {title} {scales}

Weights for himamba, with {parameters:,} parameters. Give it this repository's name, or the weights file:

```
himamba {command} -s {scale} -m OWNER/NAME
```

## Scores

PSNR in dB on the middle of held-out pictures, degraded as in training.

| Scale | Bicubic | These weights |
|---|---|---|
{scores}

## Training

{steps:,} steps in {minutes:,.1f} minutes{unfinished}, on {data}.
The terms of that data, and of any model that these weights started or learnt from, may limit how they can be used.

```toml
{recipe}
```
"""


def export(network: Network, recipe: Recipe, data: str, progress: Progress, folder: Path) -> Path:
    """Gives the place of the new card, which never replaces one that has been edited."""
    save_weights(network, folder / EXPORT)
    spent, latest = recipe.budget.spent(progress.step, progress.seconds), progress.rows[-1].psnr
    card = CARD.format(
        pipeline="video-to-video" if network.temporal else "image-to-image",
        architecture=recipe.model.architecture,
        title="VSRM" if network.temporal else "Hi-Mamba",
        scales=", ".join(f"x{scale}" for scale in network.config.scales),
        parameters=sum(value.numel() for value in network.parameters()),
        command="video clip.mp4" if network.temporal else "upscale photo.png",
        scale=max(network.config.scales),
        scores="\n".join(f"| x{scale} | {progress.bicubic[scale]:.2f} | {latest[scale]:.2f} |" for scale in latest),
        steps=progress.step,
        minutes=progress.seconds / 60,
        unfinished=f" ({spent:.0%} of the budget)" if spent < 1 else "",
        data=data,
        recipe=public_recipe(recipe),
    )
    path = (folder / EXPORT).with_name("README.md")
    if path.exists() and (present := path.read_text("utf-8", "replace")) != _sealed(present.rpartition(SEAL)[0]):
        path = folder / SPARE_CARD
    with written_whole(path) as partial:
        partial.write_text(_sealed(card), "utf-8")
    return path


def _sealed(card: str) -> str:
    return f"{card}{SEAL}{digest(card)} -->\n"


def public_recipe(recipe: Recipe) -> str:
    """The recipe as TOML, with "private" for whatever names something other than ours or a public data set."""
    public = {"samples", *DATA_SETS, *KNOWN_MODELS, *(entry.name.lower() for entry in CATALOGUE)}

    def hidden(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [hidden(item) for item in value]
        return value if value.lower() in public else "private"

    tables = recipe.model_dump(exclude_defaults=True, exclude_none=True)
    lines = [f"{key} = {value}" for key, value in tables.items() if not isinstance(value, dict)]
    for name, table in tables.items():
        if isinstance(table, dict) and table:
            lines += ["", f"[{name}]"]
            lines += [f"{key} = {as_toml(hidden(x) if f'{name}.{key}' in PRIVATE else x)}" for key, x in table.items()]
    return "\n".join(lines).strip()

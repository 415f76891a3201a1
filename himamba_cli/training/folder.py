"""The files of a training folder."""

import shlex
from pathlib import Path

from himamba_cli.models.catalogue import listed

CHECKPOINT = "checkpoint.safetensors"
METRICS = "metrics.csv"
SPARE_CARD = "card.md"  # the generated one, once the exported one has been edited
CURVES = "curves.png"
SAMPLES = "samples.png"


def is_report(picture: Path) -> bool:
    """Whether a run drew this picture, which then is no training data even if it lies among some."""
    return picture.name in (CURVES, SAMPLES) and picture.with_name(CHECKPOINT).exists()


def as_model(folder: Path) -> str:
    """What to type for the weights in this folder, even if it has the name of a bundled model."""
    return f"./{folder}" if listed(str(folder)) else shlex.quote(str(folder))

"""The files of a training folder."""

from pathlib import Path

CHECKPOINT = "checkpoint.safetensors"
METRICS = "metrics.csv"
SPARE_CARD = "card.md"  # the generated one, once the exported one has been edited
CURVES = "curves.png"
SAMPLES = "samples.png"


def is_report(picture: Path) -> bool:
    """Whether a run drew this picture, which then is no training data even if it lies among some."""
    return picture.name in (CURVES, SAMPLES) and picture.with_name(CHECKPOINT).exists()

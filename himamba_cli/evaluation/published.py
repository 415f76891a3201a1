"""Other people's figures, as their papers give them. None was measured here."""

import csv
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Published:
    model: str
    parameters: int | None
    dataset: str
    scale: int
    psnr: float
    ssim: float | None
    source: str


def published(dataset: str, scale: int) -> list[Published]:
    """A cell of the file is "PSNR" or "PSNR/SSIM"."""
    with Path(__file__).with_suffix(".csv").open(newline="", encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if int(row["scale"]) == scale and row.get(dataset)]
    found = []
    for row in rows:
        psnr, _, ssim = row[dataset].partition("/")
        parameters = round(float(row["million_parameters"]) * 1e6) if row["million_parameters"] else None
        found.append(
            Published(
                row["model"], parameters, dataset, scale, float(psnr), float(ssim) if ssim else None, row["source"]
            )
        )
    return found

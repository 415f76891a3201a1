"""Validation, and what a person looks at: the metrics file, the curves and the sample pictures."""

import csv
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

from PIL import Image, ImageDraw
from torch import Tensor

from himamba_cli.evaluation.bicubic import enlarge
from himamba_cli.evaluation.metrics import PERFECT, psnr, to_levels
from himamba_cli.files import written_whole
from himamba_cli.training.folder import CURVES, METRICS, SAMPLES
from himamba_cli.training.progress import Progress
from himamba_cli.training.task import Example

SAMPLE_SIDE, SAMPLE_ROWS = 288, 4


def bicubic(example: Example) -> Tensor:
    return enlarge(example.low, example.scale)


def scores(examples: list[Example], result: Callable[[Example], Tensor] = lambda e: e.output) -> dict[int, float]:
    """The mean PSNR at each scale, by the papers' protocol: on luma less a border, or on RGB at scale 1."""
    found = defaultdict(list)
    for example in examples:
        enlarges = example.scale > 1
        score = psnr(result(example), example.target, border=example.scale * enlarges, luma=enlarges)
        found[example.scale].append(min(score.item(), PERFECT))
    return {scale: fmean(values) for scale, values in sorted(found.items())}


def write_metrics(progress: Progress, folder: Path) -> None:
    with written_whole(folder / METRICS) as partial, partial.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["step", "seconds", "loss", "share_of_rate", *(f"psnr_x{scale}" for scale in progress.bicubic)])
        for row in progress.rows:
            loss = "" if row.loss is None else f"{row.loss:.6f}"
            psnrs = (f"{row.psnr[scale]:.4f}" if row.psnr else "" for scale in progress.bicubic)
            table.writerow([row.step, f"{row.seconds:.1f}", loss, f"{row.pace:.4f}", *psnrs])


def draw_curves(progress: Progress, folder: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.8))
    figure.subplots_adjust(left=0.08, right=0.98, bottom=0.14, top=0.91, wspace=0.2)
    losses, gains = figure.subplots(1, 2, sharex=True)
    rows, trained = progress.scored, [row for row in progress.rows if row.loss is not None]
    losses.plot([row.step for row in trained], [row.loss or 0 for row in trained], ".-", color="0.25")
    for scale, baseline in progress.bicubic.items():
        label = f"x{scale}: {rows[-1].psnr[scale]:.2f} dB"
        gains.plot([row.step for row in rows], [row.psnr[scale] - baseline for row in rows], ".-", label=label)
    gains.legend(loc="lower right")
    for axes, title in ((losses, "Training loss"), (gains, "Held-out PSNR above bicubic, in dB")):
        axes.set(title=title, xlabel="step")
        axes.grid(alpha=0.3)
    with written_whole(folder / CURVES) as partial:
        figure.savefig(partial, format="png")


def draw_samples(examples: list[Example], folder: Path) -> None:
    """Bicubic, the model and the truth side by side, for a few held-out pictures at the largest scale."""
    scale = max(example.scale for example in examples)
    shown = [example for example in examples if example.scale == scale]
    shown = shown[:: max(len(shown) // SAMPLE_ROWS, 1)][:SAMPLE_ROWS]
    heights = [min(example.target.shape[1], SAMPLE_SIDE) + 4 for example in shown]
    pitch, top = min(max(example.target.shape[2] for example in shown), SAMPLE_SIDE) + 4, 24
    sheet = Image.new("RGB", (3 * pitch - 4, top + sum(heights) - 4), "white")
    for column, title in enumerate((f"Bicubic x{scale}" if scale > 1 else "Input", "Model", "Truth")):
        ImageDraw.Draw(sheet).text((column * pitch + 2, 3), title, "black", font_size=15)
    for example, height in zip(shown, heights, strict=True):
        y, x = (max(length - SAMPLE_SIDE, 0) // 2 for length in example.target.shape[1:])
        for column, picture in enumerate((bicubic(example), example.output, example.target)):
            pixels = to_levels(picture[:, y : y + SAMPLE_SIDE, x : x + SAMPLE_SIDE]).permute(1, 2, 0).cpu().numpy()
            sheet.paste(Image.fromarray(pixels), (column * pitch, top))
        top += height
    with written_whole(folder / SAMPLES) as partial:
        sheet.save(partial, "PNG", compress_level=1)

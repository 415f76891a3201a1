"""The figures of `himamba bench`."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import torch
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter
from torch import Tensor

from himamba_cli.errors import UsageError
from himamba_cli.evaluation.attribution import PATCH, Attribution, Scene
from himamba_cli.evaluation.environment import hardware
from himamba_cli.evaluation.quality import Quality, baseline_name
from himamba_cli.evaluation.report import Report

# Names are users' text, in which a dollar sign must not start a formula.
STYLE: dict[Any, Any] = {"text.parse_math": False, "font.size": 9, "axes.titlesize": 9}
INCHES = 1.9  # of a crop


def plot_format(path: Path) -> str:
    suffix = path.suffix[1:].lower()
    if suffix not in FigureCanvasBase.get_supported_filetypes():
        raise UsageError(f"{path}: cannot draw to this kind of file; end its name in .png, .svg or .pdf")
    return suffix


def draw_comparison(report: Report, path: Path, format: str) -> None:
    """For each data set and scale: quality against time, and the same crops from every model."""
    groups: dict[tuple[str, int], list[Quality]] = {}
    for quality in report.quality:
        groups.setdefault((quality.dataset.name, quality.scale), []).append(quality)
    widths = [5.5] * bool(report.speed) + [INCHES * (1 + max(map(len, groups.values())))]
    with _drawing((sum(widths), (2 * INCHES + 0.7) * len(groups)), path, format) as figure:
        rows = figure.subfigures(len(groups), len(widths), squeeze=False, width_ratios=widths)
        for panels, ((dataset, scale), group) in zip(rows, groups.items(), strict=True):
            panels[0].suptitle(f"{dataset} at x{scale}", fontweight="bold")
            if report.speed:
                _quality_against_time(panels[0].subplots(), group, report)
            _crops(panels[-1].subplots(len(group[0].crops), len(group) + 1, squeeze=False), group)


def draw_attributions(scene: Scene, attributions: Sequence[Attribution], path: Path, format: str) -> None:
    height, width = scene.truth.shape[1:]
    with _drawing((12, 3.3 * len(attributions)), path, format) as figure:
        for axes, each in zip(figure.subplots(len(attributions), 4, squeeze=False), attributions, strict=True):
            _show(axes[0], scene.truth, "ground truth, and the patch")
            _show(axes[1], torch.ones(3, height, width), f"{each.model}: diffusion index {each.diffusion_index:.2f}")
            _show(axes[2], (scene.truth / 255).mean(0).expand(3, -1, -1) / 2 + 0.5, "the pixels that count")
            _show(axes[3], each.result, f"{each.model} at x{scene.scale}")
            weights = each.weights.numpy()
            place: dict[str, Any] = {"extent": (0, width, height, 0), "interpolation": "nearest"}
            axes[1].imshow(weights, cmap="Reds", norm=PowerNorm(0.5, 0, 1), **place)
            axes[2].imshow(weights, cmap="Reds", vmin=-2, vmax=1, alpha=weights**0.5, **place)
            for panel in axes:
                panel.add_patch(Rectangle((scene.left, scene.top), PATCH, PATCH, fill=False, color="dodgerblue"))


@contextmanager
def _drawing(inches: tuple[float, float], path: Path, format: str) -> Iterator[Figure]:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")  # drawn as boxes
        figure = Figure(inches, layout="constrained")
        yield figure
        figure.savefig(path, format=format, dpi=150)


def _quality_against_time(axes: Axes, group: Sequence[Quality], report: Report) -> None:
    for index, quality in enumerate(group):
        if quality.model == baseline_name(quality.scale):
            axes.axhline(quality.mean.psnr, color="grey", linestyle="--", linewidth=1, label=quality.model)
        own = [x for x in report.speed if (x.job.model, x.job.scale) == (quality.model, quality.scale)]
        largest = {x.job.backend: x for x in sorted(own, key=lambda x: x.job.width * x.job.height)}
        for marker, (backend, speed) in zip("osD^vP", largest.items(), strict=False):
            label = f"{Path(quality.model).name} on {backend}, {speed.job.width}x{speed.job.height}"
            axes.plot(1000 / speed.megapixels_per_second, quality.mean.psnr, marker, color=f"C{index}", label=label)
    axes.set(xscale="log", xlabel="milliseconds for a megapixel of output", ylabel="PSNR, dB")
    axes.set_title(hardware(report.environment))
    low, high = axes.get_xlim()
    axes.set_xlim(low / 2, high * 2)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 30 * low else (1,)))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.margins(y=0.15)
    axes.grid(alpha=0.3)
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.16), ncols=2, frameon=False, fontsize=8)


def _crops(grid: Iterable[Sequence[Axes]], group: Sequence[Quality]) -> None:
    """From the baseline, which is the last of the group, to the truth."""
    for index, (row, name) in enumerate(zip(grid, group[0].items, strict=False)):
        for axes, quality in zip(row, [group[-1], *group[:-1]], strict=False):
            _show(axes, quality.crops[index][0], f"{Path(quality.model).name}\n{quality.items[name].psnr:.2f} dB")
        _show(row[-1], group[0].crops[index][1], f"ground truth\n{name}")


def _show(axes: Axes, image: Tensor, title: str) -> None:
    height, width = image.shape[1:]
    axes.imshow(image.permute(1, 2, 0).numpy(), interpolation="nearest", extent=(0, width, height, 0))
    axes.set_title(title)
    axes.set_axis_off()

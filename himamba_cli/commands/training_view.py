"""What a training run shows: a live view on a terminal, and a line for each validation in a log."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING

from rich.console import Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from himamba_cli.commands.console import console, progress_bar, say

if TYPE_CHECKING:
    from himamba_cli.training.progress import Progress
    from himamba_cli.training.run import Status

BARS = "▁▂▃▄▅▆▇█"


class TrainingView:
    def __init__(self, silent: bool = False):
        self._silent = silent

    def say(self, text: str) -> None:
        if not self._silent:
            say(text)

    @contextmanager
    def working(self, title: str, total: int) -> Iterator[Callable[[int], None]]:
        bar = progress_bar()
        bar.disable |= self._silent
        if not console.is_terminal:
            self.say(f"{title}...")
        with bar:
            yield partial(bar.advance, bar.add_task(title, total=total))

    @contextmanager
    def watching(self) -> Iterator[Callable[["Status"], None]]:
        latest: list[Status] = []

        def show(status: "Status") -> None:
            progress = status.progress
            if not console.is_terminal and progress.rows and progress.rows[-1].step == progress.step:
                self.say(f"{_pace(status)}, loss {progress.loss or float('nan'):.5f}, {_scores(progress)}")
            latest[:] = [status]

        if self._silent or not console.is_terminal:
            yield show
            return
        with Live(
            console=console,
            get_renderable=lambda: _panel(latest[0]) if latest else "Warming up...",
            refresh_per_second=2,
            transient=True,
            redirect_stdout=False,
        ):
            yield show


def _scores(progress: "Progress") -> str:
    latest = progress.rows[-1].psnr
    return "held out " + ", ".join(f"x{scale} {value:.2f} dB" for scale, value in latest.items())


def _pace(status: "Status") -> str:
    speed = status.steps_per_second
    rate = f"{speed:.1f} steps/s" if speed >= 1 else f"{1 / speed:.1f} s/step"
    return f"step {status.progress.step:,}, {rate}, {timedelta(seconds=round(status.seconds_left))} left"


def _panel(status: "Status") -> Group:
    progress, rows = status.progress, status.progress.rows
    heading, figures = Table.grid(padding=(0, 2)), Table.grid(padding=(0, 2))
    heading.add_row(ProgressBar(1, status.spent, width=24), f"{status.spent:.0%}", _pace(status))
    skipped = f"{progress.skipped:,} steps skipped" if progress.skipped else ""
    losses = [row.loss for row in rows if row.loss is not None]
    figures.add_row("loss", f"{progress.loss or float('nan'):.5f}", _sparkline(losses), skipped)
    for scale, baseline in progress.bicubic.items():
        values = [row.psnr[scale] for row in progress.scored]
        gain = f"{values[-1] - baseline:+.2f} on bicubic"
        figures.add_row(f"held-out x{scale}", f"{values[-1]:.2f} dB", _sparkline(values), gain)
    return Group(heading, figures)


def _sparkline(values: list[float], width: int = 24) -> str:
    values = values[::-1][:: -(-len(values) // width) or 1][::-1]
    low, high = min(values, default=0), max(values, default=0)
    return "".join(BARS[round((value - low) / ((high - low) or 1) * (len(BARS) - 1))] for value in values).ljust(width)

"""`himamba video`."""

import re
from collections import deque
from datetime import timedelta
from fractions import Fraction
from pathlib import Path
from threading import Lock
from time import monotonic
from typing import Annotated

from rich.progress import Progress
from typer import Argument, Option

from himamba_cli.commands import options
from himamba_cli.commands.advice import LongJobAdvice
from himamba_cli.commands.console import console, printable, progress_bar, results, say
from himamba_cli.errors import UsageError
from himamba_cli.models import catalogue
from himamba_cli.video.request import CODECS, DEFAULT_SCALE, Request, Watcher

ENCODING, PART = "Encoding", "A part of the film"
FIRST_LOG_LINE, BETWEEN_LOG_LINES = 2, 60  # seconds
RATE_WINDOW = 1200  # reports, of which a frame makes two or more


def video(
    source: Annotated[Path, Argument(metavar="INPUT", help="The film.", show_default=False)],
    output: Annotated[
        Path | None,
        Option(
            "--output", "-o", metavar="PATH", help="A file or a folder.", show_default="NAME_x2.EXT beside the input"
        ),
    ] = None,
    scale: Annotated[
        float | None, Option("--scale", "-s", metavar="FACTOR", help="Any factor.", show_default=str(DEFAULT_SCALE))
    ] = None,
    width: Annotated[int | None, Option(min=1, metavar="PIXELS", help="Scale to this width.")] = None,
    height: Annotated[
        int | None, Option(min=1, metavar="PIXELS", help="Scale to this height; with --width, to that size.")
    ] = None,
    model: options.Model = catalogue.DEFAULT,
    detail: options.Detail = None,
    strip: Annotated[bool, Option("--strip", help="Leave out tags and telemetry, such as place and date.")] = False,
    salvage: Annotated[bool, Option("--salvage", help="Upscale what can be read of a damaged file.")] = False,
    overwrite: options.Overwrite = False,
    codec: Annotated[
        str | None,
        Option(
            "--codec",
            metavar="CODEC",
            help=", ".join(CODECS),
            autocompletion=lambda: list(CODECS),
            show_default="h264; hevc for 10 bits and above 4K",
            rich_help_panel=ENCODING,
        ),
    ] = None,
    crf: Annotated[
        float | None,
        Option(metavar="N", help="Lower is better and larger; 0 is lossless.", rich_help_panel=ENCODING),
    ] = None,
    encoder_options: Annotated[
        list[str] | None,
        Option(
            "--encoder-option",
            "-x",
            metavar="KEY=VALUE",
            help="An option of FFmpeg's encoder, such as preset=slow. May be repeated.",
            rich_help_panel=ENCODING,
        ),
    ] = None,
    start: Annotated[
        str | None, Option(metavar="TIME", help="Begin here: 90, 1:30 or 0:01:30.5.", rich_help_panel=PART)
    ] = None,
    duration: Annotated[str | None, Option(metavar="TIME", help="Stop after this long.", rich_help_panel=PART)] = None,
    device: options.Device = None,
    backend: options.Backend = "auto",
    tile: options.Tile = None,
) -> None:
    """Upscale a film, with its sound, subtitles and timing. The same command goes on after a crash.

    Several devices share the work: --device cuda:0,cuda:1.
    """
    request = Request(
        scale=scale,
        width=width,
        height=height,
        codec=codec,
        crf=crf,
        encoder_options=dict(map(key_and_value, encoder_options or [])),
        start=None if start is None else seconds("--start", start),
        duration=None if duration is None else seconds("--duration", duration),
        strip=strip,
        salvage=salvage,
        overwrite=overwrite,
    )

    from himamba_cli.engine import Engine
    from himamba_cli.video.upscaling import upscale_video

    devices = [name.strip() for name in device.split(",")] if device else [None]
    engines = [Engine(model, device=name, backend=backend, tile=tile, detail=detail) for name in devices]
    with progress_bar() as bar:
        report = Report(source, bar, LongJobAdvice(model))
        written = upscale_video(engines, source, output, request, report)
    report.summarise()
    results.print(printable(written), soft_wrap=True)


def key_and_value(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise UsageError(f"--encoder-option {text}: write it as KEY=VALUE, such as preset=slow")
    return key.lstrip("-").removesuffix(":v"), value


def seconds(option: str, text: str) -> Fraction:
    if not re.fullmatch(r"(\d+:){0,2}(\d+\.?\d*|\.\d+)", text):
        raise UsageError(f"{option} {text}: give seconds, MM:SS or HH:MM:SS")
    return sum((Fraction(part) * 60**place for place, part in enumerate(reversed(text.split(":")))), Fraction(0))


class Report(Watcher):
    """A bar on a terminal; a line now and then in a log."""

    def __init__(self, source: Path, bar: Progress, advice: LongJobAdvice):
        self.source, self.bar, self.advice = source, bar, advice
        self.task = bar.add_task("Checking the file", total=1)
        self.lock = Lock()
        self.target = ""
        self.made = self.done = self.total = 0
        self.began = self.next_line = self.coming = 0.0
        self.recent: deque[tuple[float, float]] = deque(maxlen=RATE_WINDOW)  # times, and the frames reached

    def checking(self, share: float) -> None:
        self.bar.update(self.task, completed=min(share, 0.99))

    def note(self, text: str) -> None:
        say(f"{self.source}: {text}", "yellow")

    def upscaling(self, target: str, done: int, total: int) -> None:
        if done:
            say(f"{self.source}: going on after frame {done}")
        self.target, self.done, self.total, self.began = target, done, total, monotonic()
        self.next_line = self.began + FIRST_LOG_LINE
        self.recent.append((self.began, done))
        self.bar.reset(self.task, description=target, completed=done, total=total + 1)
        self.bar.advance(self.task, 0)  # which starts the clock for the time left

    def computed(self, frames: float) -> None:
        with self.lock:
            self.coming = max(self.coming + frames, 0)
            if frames > 0:
                self.show()

    def advance(self) -> None:
        with self.lock:
            self.made, self.done, self.coming = self.made + 1, self.done + 1, max(self.coming - 1, 0)
            self.total = max(self.total, self.done)
            self.show()

    def show(self) -> None:
        now, reached = monotonic(), min(self.done + self.coming, self.total)
        since, then = self.recent[0]
        if reached <= then:
            return
        self.recent.append((now, reached))
        rate = (reached - then) / max(now - since, 1e-3)
        state = f"frame {reached:.0f}/{self.total}, {rate:.{2 if rate < 10 else 0}f} fps"
        self.bar.update(self.task, description=state, completed=reached, total=self.total + 1)
        self.advice.consider(self.bar.tasks[0])
        if not console.is_terminal and now >= self.next_line:
            self.next_line = now + BETWEEN_LOG_LINES
            say(f"{state}, {timedelta(seconds=round((self.total - reached) / rate))} left")

    def assembling(self) -> None:
        self.bar.update(self.task, description="Joining picture and sound")

    def summarise(self) -> None:
        if self.made:
            took = monotonic() - self.began
            frames = f"{self.done} frame{'s' * (self.done != 1)}"
            say(f"{frames} of {self.target} in {timedelta(seconds=round(took))}, {self.made / took:.3g} fps")

"""`himamba upscale`."""

import os
import shutil
import sys
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal
from typer import Argument, Option

from himamba_cli.commands import options
from himamba_cli.commands.advice import LongJobAdvice
from himamba_cli.commands.console import complain, printable, progress_bar, results, say
from himamba_cli.errors import HimambaError, UsageError
from himamba_cli.models import catalogue
from himamba_cli.pictures.formats import FORMATS, format_named
from himamba_cli.pictures.settings import DEFAULT_SCALE, MAX_GIGAPIXELS, Settings

if TYPE_CHECKING:
    from himamba_cli.engine import Engine
    from himamba_cli.pictures.plan import Job, Plan
    from himamba_cli.pictures.writer import Finished, Outcome

STREAM = "-"
FILES = "The output file"


def upscale(
    inputs: Annotated[list[str], Argument(metavar="INPUT", help="Pictures or folders; - is standard input.")],
    output: Annotated[
        str | None,
        Option(
            "--output",
            "-o",
            metavar="PATH",
            help="A file, a folder, or - for standard output.",
            show_default="NAME_x4.EXT beside the input",
        ),
    ] = None,
    scale: Annotated[
        float | None,
        Option(
            "--scale", "-s", metavar="FACTOR", help="Any factor; 1 only cleans up.", show_default=str(DEFAULT_SCALE)
        ),
    ] = None,
    width: Annotated[int | None, Option(metavar="PIXELS", help="The output's width, in place of a scale.")] = None,
    height: Annotated[int | None, Option(metavar="PIXELS", help="The output's height, in place of a scale.")] = None,
    model: options.Model = catalogue.DEFAULT,
    detail: options.Detail = None,
    recursive: Annotated[bool, Option("--recursive", "-r", help="Go into the folders inside a folder.")] = False,
    wrap: Annotated[bool, Option("--wrap", help="The picture is a texture that tiles: keep it seamless.")] = False,
    compare: Annotated[bool, Option("--compare", help="Also write a web page with a before and after slider.")] = False,
    ensemble: options.Ensemble = False,
    overwrite: options.Overwrite = False,
    format: Annotated[
        str | None,
        Option(
            metavar="EXT",
            autocompletion=lambda: [format.suffixes[0][1:] for format in FORMATS],
            help="png, jpg, webp, tif, avif, heic, gif, bmp, tga or jxl.",
            show_default="the input's",
            rich_help_panel=FILES,
        ),
    ] = None,
    quality: Annotated[
        int | None,
        Option(
            metavar="1-100",
            help="For lossy output.",
            show_default="lossless stays lossless; JPEG 95",
            rich_help_panel=FILES,
        ),
    ] = None,
    depth: Annotated[
        int | None,
        Option(
            metavar="BITS", help="Bits a channel: 8, 10, 12 or 16.", show_default="the input's", rich_help_panel=FILES
        ),
    ] = None,
    strip: Annotated[
        bool, Option("--strip", help="Remove metadata, location too. The colour profile stays.", rich_help_panel=FILES)
    ] = False,
    max_gigapixels: Annotated[
        float, Option(metavar="N", help="Refuse a file with more pixels than this.", rich_help_panel=FILES)
    ] = MAX_GIGAPIXELS,
    tile: options.Tile = None,
    device: options.Device = None,
    backend: options.Backend = "auto",
) -> None:
    """Upscale pictures, keeping their depth, transparency, colours, frames and metadata."""
    from himamba_cli.pictures.plan import make_plan

    if "" in (*inputs, output):  # as an unset shell variable gives; it would mean the whole current folder
        raise UsageError("a name is empty; write . for the current folder")
    chosen = format_named(format) if format else None
    settings = Settings(scale, width, height, chosen, quality, depth, wrap, strip, overwrite, max_gigapixels)
    piped = output == STREAM or (output is None and STREAM in inputs)
    if piped and (len(inputs) > 1 or Path(inputs[0]).is_dir() or compare):
        raise UsageError("standard output takes one picture and no --compare; name a file or folder with -o")
    if piped and sys.stdout.isatty():
        raise UsageError("standard output is a terminal; redirect it, or name a file with -o")
    fingerprints = [catalogue.fingerprint(model, ensemble, detail), *catalogue.earlier(model, ensemble)]

    @cache
    def get_engine() -> "Engine":
        from himamba_cli.engine import Engine

        return Engine(model, device=device, backend=backend, tile=tile, ensemble=ensemble, detail=detail)

    with TemporaryDirectory(prefix="himamba-") if piped else nullcontext(output) as destination:
        plan = make_plan(list(map(source_of, inputs)), destination, settings, fingerprints, recursive)
        if not (plan.jobs or plan.done or plan.failures or plan.own_outputs):
            advice = "" if recursive or not any(Path(name).is_dir() for name in inputs) else "; -r goes into folders"
            raise HimambaError(f"{inputs[0]}{' and the rest' * (len(inputs) > 1)}: no pictures found{advice}")
        if not Session(plan, settings, get_engine, piped).run(compare, LongJobAdvice(model)):
            raise typer.Exit(1)


def source_of(name: str) -> Path | bytes:
    if name == STREAM:
        return sys.stdin.buffer.read()
    return Path(name).read_bytes() if os.path.exists(name) and Path(name).is_fifo() else Path(name)


class Session:
    """Carries out a plan, with a line for each file and a count at the end."""

    def __init__(self, plan: "Plan", settings: Settings, get_engine: Callable[[], "Engine"], piped: bool):
        self.plan, self.settings, self.get_engine, self.piped = plan, settings, get_engine, piped
        self.finished: list[Job] = []
        self.failed = 0
        self.lock = threading.Lock()
        self.bar = progress_bar()

    def run(self, compare: bool, advice: LongJobAdvice) -> bool:
        from himamba_cli.pictures.upscaling import run

        plan, started = self.plan, time.perf_counter()
        for failure in plan.failures:
            self.report(failure)
        if plan.jobs:
            task = self.bar.add_task("starting", total=sum(job.pixels for job in plan.jobs))

            def advance(job: "Job", pixels: int) -> None:
                self.bar.update(task, description=printable(Path(job.name).name))
                self.bar.advance(task, pixels)  # even by 0, which starts the clock for the time left
                advice.consider(self.bar.tasks[0])

            with self.bar:
                run(plan.jobs, self.settings, self.get_engine, self.report, advance)
        if compare:
            self.write_pages()
        if self.piped and self.finished:
            with self.finished[0].output.open("rb") as file:
                shutil.copyfileobj(file, sys.stdout.buffer)
            sys.stdout.buffer.flush()
        self.sum_up(time.perf_counter() - started)
        return not self.failed

    def report(self, outcome: "Outcome") -> None:
        with self.lock:
            if isinstance(outcome, Exception):
                self.failed += 1
                complain(outcome)
            else:
                self.finished.append(outcome.job)
                self.tell(self.closing_line(outcome))

    def tell(self, line: str) -> None:
        """A result. On a terminal it goes through the bar's console, which keeps the bar below it."""
        if self.piped or (results.is_terminal and self.bar.console.is_terminal):
            say(line)
        else:
            results.print(printable(line), soft_wrap=True)

    def closing_line(self, outcome: "Finished") -> str:
        pages, path = outcome.pages, outcome.job.output
        facts = [f"{pages[0].size[1]}x{pages[0].size[0]}"]
        facts += [f"{len(pages)} pages"] * (len(pages) > 1) + [f"{pages[0].frames} frames"] * (pages[0].frames > 1)
        facts += [decimal(path.stat().st_size), f"{outcome.seconds:.1f} s on {self.get_engine().device}"]
        dropped = sorted(set().union(*(page.metadata.dropped for page in pages)))
        note = f"; dropped: {', '.join(dropped)}" if dropped else ""
        return f"{'standard output' if self.piped else path}: {', '.join(facts)}{note}"

    def write_pages(self) -> None:
        from himamba_cli.pictures.compare import write_page

        for job in self.plan.done + self.finished:
            try:
                self.tell(f"{write_page(job, self.settings.overwrite)}: before and after")
            except (HimambaError, OSError) as error:
                self.report(error)

    def sum_up(self, seconds: float) -> None:
        plan = self.plan
        counts = {
            f"upscaled in {seconds:.1f} s": len(self.finished),
            "done already": len(plan.done),
            "skipped as earlier outputs": plan.own_outputs,
            "skipped as not pictures": plan.not_pictures,
            "failed": self.failed,
        }
        if sum(counts.values()) > 1 or plan.own_outputs:
            say(", ".join(f"{count} {words}" for words, count in counts.items() if count))
        elif plan.done:
            say(f"{plan.done[0].output}: done already")

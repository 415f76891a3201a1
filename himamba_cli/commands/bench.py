"""`himamba bench`."""

import re
from contextlib import ExitStack
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from rich.progress import Progress
from typer import Option

from himamba_cli.commands import options
from himamba_cli.commands.console import complain, printable, progress_bar, say
from himamba_cli.errors import HimambaError, UsageError
from himamba_cli.files import written_whole

QUALITY, SPEED, FIGURES = "Quality", "Speed", "Figures"
LONGEST_SIDE = 8192


class Part(StrEnum):
    quality = "quality"
    speed = "speed"


def set_names(incomplete: str) -> list[str]:
    """None until a letter is typed, so that the shell offers folders."""
    from himamba_cli.evaluation.standard_sets import STANDARD_SETS

    return [each.name for each in STANDARD_SETS if incomplete]


Models = Annotated[
    list[str] | None,
    Option(
        "--model",
        "-m",
        metavar="MODEL",
        help="As for upscale, or a size such as L. Repeatable.",
        show_default="S",
        autocompletion=options.model_names,
    ),
]
Scales = Annotated[
    list[int] | None,
    Option("--scale", "-s", min=1, max=8, metavar="N", help="A whole factor. Repeatable.", show_default="4"),
]
Only = Annotated[Part | None, Option("--only", help="Leave out the other half.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object in place of the tables.")]
Data = Annotated[
    list[str] | None,
    Option(
        "--data",
        metavar="NAME|DIR",
        help="A folder of ground truth, of pairs (blur/ and sharp/) or of frames; a video; or Set5, Set14, B100, "
        "Urban100, Manga109, Vid4, REDS4 or Vimeo-90K-T. Repeatable.",
        show_default="the bundled samples",
        autocompletion=set_names,
        rich_help_panel=QUALITY,
    ),
]
Inputs = Annotated[
    Path | None,
    Option("--inputs", metavar="DIR", help="Ready-made inputs for the pictures of --data.", rich_help_panel=QUALITY),
]
Jpeg = Annotated[
    int | None,
    Option("--jpeg", min=1, max=100, metavar="Q", help="Save each input as JPEG first.", rich_help_panel=QUALITY),
]
Sizes = Annotated[
    list[str] | None,
    Option(
        "--size",
        metavar="WxH",
        help="The size of the input to time. Repeatable.",
        show_default="outputs of up to 1280x720",
        rich_help_panel=SPEED,
    ),
]
Compare = Annotated[
    bool, Option("--compare", help="Time every installed backend, and the stock baseline.", rich_help_panel=SPEED)
]
Plot = Annotated[
    Path | None,
    Option(
        "--plot",
        metavar="FILE",
        help="Draw quality against time, and crops side by side; with --lam, the map goes here.",
        rich_help_panel=FIGURES,
    ),
]
Lam = Annotated[
    Path | None,
    Option(
        "--lam",
        metavar="PICTURE",
        help="Only draw the local attribution map of a patch of this picture, to ./NAME_lam.png.",
        rich_help_panel=FIGURES,
    ),
]
At = Annotated[
    str | None,
    Option(
        "--at", metavar="X,Y", help="The centre of that patch.", show_default="the busiest", rich_help_panel=FIGURES
    ),
]


class Terminal:
    """Shows how a benchmark is getting on."""

    def __init__(self, bar: Progress):
        self.bar, self.failures = bar, 0

    def begin(self, stage: str, total: int | None) -> None:
        for task in self.bar.task_ids:
            self.bar.remove_task(task)
        self.bar.add_task(printable(stage), total=total)

    def advance(self, steps: int = 1) -> None:
        self.bar.advance(self.bar.task_ids[0], steps)

    def note(self, message: str) -> None:
        say(message)

    def failed(self, error: HimambaError) -> None:
        complain(error)
        self.failures += 1


def bench(
    model: Models = None,
    scale: Scales = None,
    ensemble: options.Ensemble = False,
    only: Only = None,
    as_json: Json = False,
    data: Data = None,
    inputs: Inputs = None,
    jpeg: Jpeg = None,
    size: Sizes = None,
    compare: Compare = False,
    plot: Plot = None,
    lam: Lam = None,
    at: At = None,
    overwrite: options.Overwrite = False,
    device: options.Device = None,
    backend: options.Backend = "auto",
    tile: options.Tile = None,
) -> None:
    """Measure quality, by the papers' protocol, and speed on this machine."""
    sizes = [_size(text) for text in dict.fromkeys(size or [])]
    centre = _two_numbers("--at", at, ",", "120,80") if at else None
    scales = list(dict.fromkeys(scale or []))
    if inputs and len(data or []) != 1:
        raise UsageError("--inputs needs exactly one --data, the folder of their ground truth")
    if only == Part.speed and (data or jpeg or plot):
        raise UsageError("--data, --jpeg and --plot need quality, which --only speed leaves out")
    if only == Part.quality and (sizes or compare):
        raise UsageError("--size and --compare need speed, which --only quality leaves out")
    if at and not lam:
        raise UsageError("--at needs --lam")
    if lam and (data or jpeg or sizes or compare or ensemble or only or len(scales) > 1):
        raise UsageError("--lam takes one scale, and none of --data, --jpeg, --size, --compare, --ensemble or --only")
    figure = plot or (Path(f"{lam.stem}_lam.png") if lam else None)
    if figure and figure.exists() and (not overwrite or (lam and figure.samefile(lam))):
        raise HimambaError(f"{figure}: exists; {'give --plot another name' if overwrite else 'add --overwrite'}")

    from himamba_cli.commands.bench_tables import print_report
    from himamba_cli.evaluation.attribution import find_scene
    from himamba_cli.evaluation.benchmark import Benchmark

    with ExitStack() as outputs:
        if figure:
            from himamba_cli.evaluation import plots

            format, partial = plots.plot_format(figure), outputs.enter_context(written_whole(figure))
        with progress_bar() as bar:
            terminal = Terminal(bar)
            run = Benchmark(
                model or ["S"], terminal, device=device, backend=backend, tile=tile, ensemble=ensemble, jpeg=jpeg
            )
            if lam:
                scene = find_scene(lam, scales[0] if scales else run.usual_scale, centre)
                run.attribute(scene)
            elif only == Part.speed:
                run.time(scales or [run.usual_scale], sizes, compare)
            else:
                cases = run.cases(data or [], inputs, scales)
                run.score(cases)
                if only is None:
                    run.time(list(dict.fromkeys(scale for _, scale in cases)), sizes, compare)
        if as_json:
            print(run.report.to_json())
        else:
            print_report(run.report)
        if lam:
            plots.draw_attributions(scene, run.report.attribution, partial, format)
        elif figure and not run.report.quality:
            raise HimambaError(f"{figure}: not drawn, since no quality was measured")
        elif figure:
            plots.draw_comparison(run.report, partial, format)
    if figure:
        say(f"Drew {figure}")
    if terminal.failures:
        raise typer.Exit(1)


def _size(text: str) -> tuple[int, int]:
    size = _two_numbers("--size", text, "[xX\N{MULTIPLICATION SIGN}]", "640x360")
    if min(size) < 1 or max(size) > LONGEST_SIDE:
        raise UsageError(f"--size {text}: each side must be from 1 to {LONGEST_SIDE}")
    return size


def _two_numbers(option: str, text: str, between: str, example: str) -> tuple[int, int]:
    match = re.fullmatch(rf"\s*(\d{{1,9}})\s*{between}\s*(\d{{1,9}})\s*", text)
    if not match:
        raise UsageError(f"{option} {text}: write it as {example}")
    return int(match[1]), int(match[2])

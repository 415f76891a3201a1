"""The tables of `himamba bench`. Sent to a file or a pipe they are Markdown."""

from collections.abc import Mapping, Sequence

from rich import box
from rich.table import Table

from himamba_cli.commands.console import printable, results
from himamba_cli.evaluation.environment import hardware
from himamba_cli.evaluation.quality import Quality
from himamba_cli.evaluation.report import Report


def print_report(report: Report) -> None:
    tables: dict[tuple[str, int | None], list[Quality]] = {}
    for quality in report.quality:  # with flicker, there is no room for scales side by side
        apart = None if quality.mean.flicker is None else quality.scale
        tables.setdefault((quality.dataset.name, apart), []).append(quality)
    for qualities in tables.values():
        _print_quality(report, qualities)
    for model in dict.fromkeys(speed.job.model for speed in report.speed):
        _print_speed(report, model, last=model == report.speed[-1].job.model)
    if report.attribution:
        table = _table(["Model"], ["Diffusion index"])
        for each in report.attribution:
            table.add_row(printable(each.model), f"{each.diffusion_index:.2f}")
        _print("Local attribution", table, "The higher the index, the more of the input the patch draws on.")


def _print_quality(report: Report, qualities: Sequence[Quality]) -> None:
    dataset, scales = qualities[0].dataset, sorted({quality.scale for quality in qualities})
    clips = sum(item.moving for item in dataset.items)
    measures = ["PSNR", "SSIM", *["Flicker"] * bool(clips)]
    columns = [f"x{scale} {measure}" if measure == "PSNR" else measure for scale in scales for measure in measures]
    table = _table(["Model"], ["Params", *columns])

    def add(model: str, parameters: int | None, cells: Mapping[int, Sequence[float | None]], style: str = "") -> None:
        figures = [
            _figure(value, 4 if measure == "SSIM" else 2)
            for scale in scales
            for measure, value in zip(measures, cells.get(scale, [None] * 3), strict=False)
        ]
        table.add_row(printable(model), _count(parameters), *figures, style=style)

    for model in dict.fromkeys(quality.model for quality in qualities):
        own = {x.scale: (x.mean.psnr, x.mean.ssim, x.mean.flicker) for x in qualities if x.model == model}
        ours = model in report.parameters
        add(model + "+" * (ours and report.ensemble), report.parameters.get(model), own, "bold" if ours else "")
    published = [row for row in report.published() if row.dataset == dataset.name and row.scale in scales]
    for model, parameters in {row.model: row.parameters for row in published}.items():
        cells = {row.scale: (row.psnr, row.ssim, None) for row in published if row.model == model}
        add(f"{model} *", parameters, cells, "dim")

    counts = {"picture": len(dataset.items) - clips, "clip": clips}
    facts = [f"{count} {kind}{'s' * (count > 1)}" for kind, count in counts.items() if count]
    facts.append(" or ".join(dict.fromkeys("on luma" if dataset.protocol(s).luma else "on RGB" for s in scales)))
    facts += ["paired inputs"] * bool(dataset.scale) + [f"input saved as JPEG {report.jpeg}"] * bool(report.jpeg)
    notes = ["* As published, not measured here."] * bool(published)
    notes += ["Flicker is change between frames that the truth lacks; less is better."] * bool(clips)
    _print(f"Quality on {dataset.name}: {', '.join(facts)}", table, " ".join(notes))


def _print_speed(report: Report, model: str, last: bool) -> None:
    table = _table(["Backend", "Input"], ["GMACs", "ms", "Range", "MP/s", "Peak MB"])
    for speed in (speed for speed in report.speed if speed.job.model == model):
        job, multiply_adds, places = speed.job, report.multiply_adds(speed), int(speed.ms < 100)
        table.add_row(
            job.backend,
            f"{job.width}x{job.height} x{job.scale}",
            _figure(multiply_adds and multiply_adds / 1e9, 1),
            _figure(speed.ms, places),
            f"{min(speed.times):.{places}f}-{max(speed.times):.{places}f}",
            _figure(speed.megapixels_per_second, 2 if speed.megapixels_per_second >= 0.1 else 4),
            f"{speed.peak_mb:.0f}",
        )
    name = f"{model}{'+' * report.ensemble} ({_count(report.parameters[model])} parameters)"
    memory = "whole process" if report.environment["device"] == "cpu" else "on the GPU"
    note = f"ms: the median for a picture or frame. MP/s: of output. Peak: {memory}."
    _print(f"Speed of {name} on {hardware(report.environment)}", table, note if last else "")


def _table(words: Sequence[str], figures: Sequence[str]) -> Table:
    style = box.SIMPLE_HEAD if results.is_terminal else box.MARKDOWN
    table = Table(box=style, show_edge=not results.is_terminal, collapse_padding=results.is_terminal)
    for heading in words:
        table.add_column(heading, overflow="fold")
    for heading in figures:
        table.add_column(heading, justify="right", no_wrap=True)
    return table


def _print(title: str, table: Table, note: str) -> None:
    results.print(printable(title), style="bold cyan", soft_wrap=True)
    if not results.is_terminal:
        table.width = results.measure(table, options=results.options.update_width(10_000)).maximum
    results.print(table, crop=False)
    if note:
        results.print(note, style="dim", soft_wrap=not results.is_terminal)
    results.print()


def _figure(value: float | None, places: int) -> str:
    return "" if value is None else f"{value:.{places}f}"


def _count(count: int | None) -> str:
    if count is None:
        return ""
    return f"{count / 1e6:.2f}M" if count >= 100_000 else f"{count / 1e3:.1f}K"

"""Running jobs. The model keeps to the calling thread while others read the next pictures and write the last."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from himamba_cli.errors import HimambaError
from himamba_cli.models.catalogue import earlier
from himamba_cli.pictures.loading import Loaded
from himamba_cli.pictures.output import THREADS
from himamba_cli.pictures.plan import Job, make_plan
from himamba_cli.pictures.settings import Settings
from himamba_cli.pictures.writer import Finished, Outcome, Writer

if TYPE_CHECKING:
    from himamba_cli.engine import Engine

# Stills of up to SMALL pixels go to the model together, up to GROUP in all.
SMALL, GROUP, GROUP_FILES = 2**20, 2**22, 64
BEING_WRITTEN = 2**27  # pixels; some encoders hold their whole picture


def upscale_file(engine: "Engine", source: str | Path, output: str | Path | None = None, **options: Any) -> Path:
    """One file to another, as the command does it; `options` are the fields of Settings. Gives the output's path."""
    if Path(source).is_dir():
        raise HimambaError(f"{source}: this is a folder; name a picture")
    settings = Settings(**options)
    plan = make_plan([Path(source)], output, settings, [engine.fingerprint, *earlier(engine.name, engine.ensemble)])
    outcomes: list[Outcome] = [*plan.failures]
    run(plan.jobs, settings, lambda: engine, outcomes.append)
    for outcome in outcomes:
        if not isinstance(outcome, Finished):
            raise outcome
    return (plan.jobs + plan.done)[0].output


def run(
    jobs: Sequence[Job],
    settings: Settings,
    get_engine: Callable[[], "Engine"],
    report: Callable[[Outcome], object],
    progress: Callable[[Job, int], object] = lambda job, pixels: None,
) -> None:
    """`report` hears of each job once, from any thread. The engine is asked for only when a picture has decoded."""

    def load(group: list[Job]) -> list[Loaded]:
        loaded = []
        for job in group:
            try:
                loaded.append(Loaded(job, settings))
            except (HimambaError, OSError) as error:
                progress(job, job.pixels)
                report(error)
        return loaded

    writers: list[Writer] = []
    try:
        for group in filter(None, one_ahead(load, grouped(jobs))):
            from himamba_cli.pictures import enlarging

            engine = get_engine()
            progress(group[0].job, 0)
            while crowded(writers := [writer for writer in writers if writer.is_working()]):
                writers[0].join()
            writers.append(writer := Writer(report))
            if len(group) == 1:
                advance = partial(progress, group[0].job)
                writer.stream(group[0], enlarging.strips_of(engine, group[0], settings.wrap, advance))
                continue
            for loaded, samples in enlarging.together(engine, group, settings.wrap):
                writer.add(loaded, [samples])
                progress(loaded.job, loaded.job.pixels)
            writer.start()
        for writer in writers:
            while writer.is_working():
                writer.join()
    finally:
        for writer in writers:
            writer.abandon()


def crowded(writers: list[Writer]) -> bool:
    return len(writers) > THREADS or (len(writers) > 1 and sum(writer.pixels for writer in writers) > BEING_WRITTEN)


def one_ahead(load: Callable[[list[Job]], list[Loaded]], groups: Iterator[list[Job]]) -> Iterator[list[Loaded]]:
    with ThreadPoolExecutor(1, "read") as reader:
        coming = reader.submit(load, next(groups, []))
        for group in groups:
            loaded, coming = coming.result(), reader.submit(load, group)
            yield loaded
        yield coming.result()


def grouped(jobs: Iterable[Job]) -> Iterator[list[Job]]:
    group: list[Job] = []
    for job in jobs:
        if not job.single or max(job.pixels, job.output_pixels) > SMALL:
            yield [job]
            continue
        group.append(job)
        if len(group) == GROUP_FILES or sum(max(member.pixels, member.output_pixels) for member in group) > GROUP:
            yield group
            group = []
    if group:
        yield group

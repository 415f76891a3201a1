"""Running jobs. The model keeps to the calling thread while others read the next pictures and write the last."""

import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyvips

from himamba_cli.errors import HimambaError
from himamba_cli.files import written_whole
from himamba_cli.pictures import fitting
from himamba_cli.pictures.codecs import codec_for
from himamba_cli.pictures.output import THREADS, Output, Rows
from himamba_cli.pictures.picture import Page, Picture, Unsupported
from himamba_cli.pictures.plan import Job, make_plan
from himamba_cli.pictures.reading import decode_frames, open_picture
from himamba_cli.pictures.settings import Settings

if TYPE_CHECKING:
    from himamba_cli.engine import Engine

# In output pixels: stills up to the first go to the model together, up to the second in all.
SMALL, GROUP = 2**20, 2**23
GROUP_FILES = 128
STRIPS_AHEAD = 4

Failure = HimambaError | OSError


@dataclass
class Loaded:
    job: Job
    picture: Picture
    pages: list[Page]  # of the output
    first: list[pyvips.Image]  # the first page's frames; other pages are decoded again in their turn

    def frames(self, index: int) -> list[pyvips.Image]:
        return decode_for(self.job, self.picture, index) if index else self.first


@dataclass
class Finished:
    job: Job
    pages: list[Page]
    seconds: float


def upscale_file(engine: "Engine", source: str | Path, output: str | Path | None = None, **options: Any) -> Path:
    """One file to another, as the command does it; `options` are the fields of Settings. Gives the output's path."""
    if Path(source).is_dir():
        raise HimambaError(f"{source}: this is a folder; name a picture")
    settings = Settings(**options)
    plan = make_plan([Path(source)], output, settings, engine.fingerprint)
    outcomes: list[Finished | Failure] = [*plan.failures]
    run(plan.jobs, settings, lambda: engine, outcomes.append)
    for outcome in outcomes:
        if not isinstance(outcome, Finished):
            raise outcome
    return (plan.jobs + plan.done)[0].output


def run(
    jobs: Sequence[Job],
    settings: Settings,
    get_engine: Callable[[], "Engine"],
    report: Callable[[Finished | Failure], object],
    progress: Callable[[Job, int], object] = lambda job, pixels: None,
) -> None:
    """`report` hears of each job once, from any thread. The engine is asked for only when a picture has decoded."""
    groups = list(grouped(jobs))
    writers: list[Writer] = []

    def load_group(group: list[Job]) -> list[Loaded]:
        loaded = []
        for job in group:
            try:
                loaded.append(load(job, settings))
            except (HimambaError, OSError) as error:
                progress(job, job.pixels)
                report(error)
        return loaded

    try:
        with ThreadPoolExecutor(1, "read") as reader:
            ahead = [reader.submit(load_group, group) for group in groups[:1]]
            for index in range(len(groups)):
                group = ahead.pop().result()
                ahead += [reader.submit(load_group, following) for following in groups[index + 1 : index + 2]]
                if not group:
                    continue
                from himamba_cli.pictures.enlarging import enlarge

                engine = get_engine()
                started = time.perf_counter()
                for loaded, strips in zip(group, enlarge(engine, group, settings.wrap, progress), strict=True):
                    writers = [writer for writer in writers if writer.is_alive()]
                    if len(writers) >= (GROUP_FILES if loaded.job.output_pixels <= SMALL else THREADS):
                        writers[0].join()
                    writers.append(Writer(loaded, settings, started, report))
                    writers[-1].feed(strips)
        for writer in writers:
            writer.join()
    finally:
        for writer in writers:
            writer.abandon()


def grouped(jobs: Iterable[Job]) -> Iterator[list[Job]]:
    group: list[Job] = []
    for job in jobs:
        if not job.single or max(job.pixels, job.output_pixels) > SMALL:
            yield [job]
            continue
        group.append(job)
        if len(group) == GROUP_FILES or sum(member.output_pixels for member in group) > GROUP:
            yield group
            group = []
    if group:
        yield group


def load(job: Job, settings: Settings) -> Loaded:
    """Decodes every page, so that whatever is wrong with the input shows before the model starts."""
    picture = open_picture(job.source, job.name)
    pages = fitting.output_pages(picture, job.format, settings, job.name)
    for index in reversed(range(len(pages))):
        frames = decode_for(job, picture, index)
        fitting.check_alpha(frames, pages, job.format, job.name)
        pages[index].metadata.dropped |= picture.pages[index].metadata.dropped
    if not job.format.can("alpha") and frames[0].bands in (2, 4):
        frames = [frame[:-1] for frame in frames]
    return Loaded(job, picture, pages, frames[-pages[0].frames :])


def decode_for(job: Job, picture: Picture, index: int) -> list[pyvips.Image]:
    srgb = fitting.converts_to_srgb(picture.pages[index].metadata.colour, job.format)
    return decode_frames(picture, index, job.name, srgb)


class Abandoned(Exception):
    pass


class Writer(threading.Thread):
    """Writes one file from the strips that it is fed. A daemon, so that Ctrl-C does not wait for a slow encoder."""

    def __init__(
        self, loaded: Loaded, settings: Settings, started: float, report: Callable[[Finished | Failure], object]
    ):
        super().__init__(name="write", daemon=True)
        self.job, self.pages, self.started, self.report = loaded.job, loaded.pages, started, report
        self.quality = fitting.quality_for(loaded.picture, loaded.job.format, settings)
        self.queue: queue.Queue[np.ndarray] = queue.Queue(STRIPS_AHEAD)
        self.partial: Path | None = None
        self.opened, self.abandoned = threading.Event(), threading.Event()

    def feed(self, strips: Iterable[np.ndarray]) -> None:
        self.start()
        if self.job.output_pixels > SMALL:
            self.opened.wait()  # an unwritable folder is found before the model starts
        try:
            for strip in strips if self.partial or not self.opened.is_set() else ():
                while not self.offer(strip):
                    pass
        except Abandoned:
            pass
        except HimambaError as error:
            self.abandon()
            self.report(HimambaError(f"{self.job.name}: {error}"))

    def offer(self, strip: np.ndarray) -> bool:
        if not self.is_alive():
            raise Abandoned
        with suppress(queue.Full):
            self.queue.put(strip, timeout=0.1)
            return True
        return False

    def strips(self) -> Iterator[np.ndarray]:
        while not self.abandoned.is_set():
            with suppress(queue.Empty):
                yield self.queue.get(timeout=0.1)
        raise Abandoned

    def abandon(self) -> None:
        self.abandoned.set()
        if self.is_alive():
            self.opened.wait()
            self.join(0.3 if self.partial is None else 0.15)
        if self.partial:
            with suppress(OSError):
                self.partial.unlink()

    def run(self) -> None:
        job = self.job
        try:
            with written_whole(job.output) as self.partial, self.partial.open("wb") as file:
                self.opened.set()
                codec_for(job.format).write(
                    file, Output(self.pages, Rows(self.strips()), self.quality, bytes(job.stamp))
                )
        except Exception as error:
            self.opened.set()
            if not self.abandoned.is_set():
                self.report(error if isinstance(error, HimambaError) else cannot_write(job, error))
        else:
            self.report(Finished(job, self.pages, time.perf_counter() - self.started))


def cannot_write(job: Job, error: Exception) -> HimambaError:
    if isinstance(error, Unsupported):
        return HimambaError(f"{job.output}: {error}")
    cause = getattr(error, "strerror", None) or " ".join(str(error).split()) or "not enough memory"
    return HimambaError(f"{job.output}: cannot write this {job.format.name} file ({cause})")

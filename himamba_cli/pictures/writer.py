"""A thread that writes outputs while the model goes on."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue

import numpy as np

from himamba_cli.errors import HimambaError
from himamba_cli.files import written_whole
from himamba_cli.pictures.codecs import codec_for
from himamba_cli.pictures.loading import Loaded
from himamba_cli.pictures.output import Output, Rows
from himamba_cli.pictures.picture import Page
from himamba_cli.pictures.plan import Job

STRIPS_AHEAD = 4


@dataclass
class Finished:
    job: Job
    pages: list[Page]
    seconds: float


Outcome = Finished | HimambaError | OSError


class Writer(threading.Thread):
    """A daemon, so that Ctrl-C does not wait for a slow encoder."""

    def __init__(self, report: Callable[[Outcome], object]):
        super().__init__(name="write", daemon=True)
        self.report, self.started = report, time.perf_counter()
        self.waiting: list[tuple[Job, Output]] = []
        self.pixels = 0
        self.queue: SimpleQueue[np.ndarray | None] = SimpleQueue()
        self.room = threading.Semaphore(0)
        self.opening = threading.Lock()
        self.stopped = False
        self.partial: Path | None = None
        self.error: BaseException | None = None

    def add(self, loaded: Loaded, strips: Iterable[np.ndarray]) -> None:
        self.waiting.append((loaded.job, Output(loaded.pages, Rows(strips), loaded.quality, bytes(loaded.job.stamp))))
        self.pixels += loaded.job.output_pixels

    def stream(self, loaded: Loaded, strips: Iterator[np.ndarray]) -> None:
        """Draws the strips in the calling thread, a few ahead of the file, and none unless the file could be made."""
        self.add(loaded, self.received())
        self.start()
        try:
            while self.room.acquire() and not self.stopped and (strip := next(strips, None)) is not None:
                self.queue.put(strip)
        except (HimambaError, MemoryError) as error:
            self.abandon()
            self.report(HimambaError(f"{loaded.job.name}: {str(error) or 'not enough memory'}"))

    def received(self) -> Iterator[np.ndarray]:
        self.room.release(STRIPS_AHEAD)
        while (strip := self.queue.get()) is not None:
            self.room.release()
            yield strip
        raise InterruptedError

    def abandon(self) -> None:
        with self.opening:
            self.stopped = True
        self.queue.put(None)
        if self.is_alive():
            self.join(0.05)  # time to close the file, as Windows deletes no open one
        if self.partial:
            with suppress(OSError):
                self.partial.unlink()

    def is_working(self) -> bool:
        """Raises what stopped the thread early, so that files left unwritten never pass for success."""
        alive = self.is_alive()
        if self.error:
            raise self.error
        return alive

    def run(self) -> None:
        try:
            while self.waiting and not self.stopped:
                self.write(*self.waiting.pop(0))
        except BaseException as error:  # from `report`, as when standard output has closed
            self.error = error
        finally:
            self.stopped = True
            self.room.release()

    def write(self, job: Job, output: Output) -> None:
        try:
            with ExitStack() as stack:
                with self.opening:
                    if self.stopped:
                        return
                    self.partial = stack.enter_context(written_whole(job.output))
                    file = stack.enter_context(self.partial.open("wb"))
                codec_for(job.format).write(file, output)
        except HimambaError as error:
            self.report(error)
        except Exception as error:
            if not self.stopped:
                cause = getattr(error, "strerror", None) or " ".join(str(error).split()) or type(error).__name__
                self.report(HimambaError(f"{job.output}: cannot write this {job.format.name} file ({cause})"))
        else:
            self.report(Finished(job, output.pages, time.perf_counter() - self.started))

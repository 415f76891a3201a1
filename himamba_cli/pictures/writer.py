"""A thread that writes one output while the model goes on."""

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

    def __init__(self, loaded: Loaded, started: float, report: Callable[[Outcome], object]):
        super().__init__(name="write", daemon=True)
        self.job, self.started, self.report = loaded.job, started, report
        self.output = Output(loaded.pages, Rows(self.strips()), loaded.quality, bytes(loaded.job.stamp))
        self.queue: SimpleQueue[np.ndarray | None] = SimpleQueue()
        self.room = threading.Semaphore(STRIPS_AHEAD)
        self.stopped = False
        self.whole = ExitStack()
        self.partial: Path | None = None

    def feed(self, strips: Iterable[np.ndarray]) -> None:
        """Draws the strips in the calling thread, and none unless the file could be made."""
        try:
            self.partial = self.whole.enter_context(written_whole(self.job.output))
        except HimambaError as error:
            self.report(error)
            return
        self.start()
        try:
            for strip in strips:
                self.room.acquire()
                if self.stopped:
                    break
                self.queue.put(strip)
        except (HimambaError, MemoryError) as error:
            self.abandon()
            self.report(HimambaError(f"{self.job.name}: {str(error) or 'not enough memory'}"))

    def strips(self) -> Iterator[np.ndarray]:
        while (strip := self.queue.get()) is not None:
            self.room.release()
            yield strip
        raise InterruptedError

    def abandon(self) -> None:
        self.stopped = True
        self.queue.put(None)
        if self.is_alive():
            self.join(0.05)  # time to close the file, as Windows deletes no open one
        if self.partial:
            with suppress(OSError):
                self.partial.unlink()

    def run(self) -> None:
        job = self.job
        assert self.partial
        try:
            with self.whole, self.partial.open("wb") as file:
                codec_for(job.format).write(file, self.output)
        except Exception as error:
            if not self.stopped:
                cause = getattr(error, "strerror", None) or " ".join(str(error).split()) or type(error).__name__
                self.report(HimambaError(f"{job.output}: cannot write this {job.format.name} file ({cause})"))
        else:
            self.report(Finished(job, self.output.pages, time.perf_counter() - self.started))
        finally:
            self.stopped = True
            self.room.release()
            del self.output  # it refers back to this thread, and may hold a whole picture

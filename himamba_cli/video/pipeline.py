"""Decoding, upscaling and encoding side by side, a segment at a time, once for each device."""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from itertools import chain, groupby
from math import ceil
from threading import Event
from time import monotonic

from torch import Tensor
from torch.nn.functional import pad

from himamba_cli.engine import Engine
from himamba_cli.engine.transfer import Download
from himamba_cli.sizing import Size
from himamba_cli.video import pixels, reading
from himamba_cli.video.fields import Frame
from himamba_cli.video.headroom import take_excess, with_excess
from himamba_cli.video.job import BEGINNING, Job, Span
from himamba_cli.video.planning import Plan
from himamba_cli.video.request import Watcher
from himamba_cli.video.source import Source
from himamba_cli.video.stages import ahead, behind
from himamba_cli.video.writing import Abandoned, Cut, Upscaled, encode_segments

# A segment is as long as encoders' usual distance between keyframes, so cutting costs no quality.
# It ends early, at a multiple of the shortest, rather than hold more than a minute's work.
LONGEST_SEGMENT, SHORTEST_SEGMENT = 240, 24
SEGMENT_SECONDS = 60
DECODED_AHEAD, ENCODED_BEHIND = 8, 12  # frames


def upscale_segments(plan: Plan, job: Job, engines: Sequence[Engine], watcher: Watcher) -> None:
    """Make every segment that the job lacks. Each engine takes the next one when it is free."""
    source = plan.source
    share = SHORTEST_SEGMENT * ceil(source.frame_count / len(engines) / SHORTEST_SEGMENT)
    step = min(LONGEST_SEGMENT, share) // (2 if source.interlaced else 1)
    spans = deque(job.remaining(source.times[step::step].tolist()))
    failed = Event()

    def work(engine: Engine) -> None:
        try:
            with (
                suppress(Abandoned),
                closing(Reader(source, engine.context)) as reader,
                behind(partial(encode_segments, plan, job), ENCODED_BEHIND) as encode,
            ):
                for item in _upscaled(plan, engine, reader, spans, watcher):
                    if failed.is_set():
                        raise Abandoned
                    encode(item)
                    if isinstance(item, Upscaled):
                        watcher.advance()
        except BaseException:
            failed.set()
            raise

    # The first engine works in the calling thread, where Ctrl-C reaches it at once.
    with ThreadPoolExecutor(len(engines), "upscale") as threads:
        others = [threads.submit(work, engine) for engine in engines[1:]]
        try:
            work(engines[0])
            for other in others:
                other.result()
        finally:
            failed.set()


class Reader:
    """Decodes on from one segment to the next, and seeks only to pass over frames."""

    def __init__(self, source: Source, context: int):
        self.source, self.context = source, context
        self.recent: deque[Frame] = deque(maxlen=2 * context + 1)
        self.frames: Generator[Frame, None, None] | None = None

    def around(self, start: int) -> Iterator[Frame]:
        """The frames from `context` before `start` on."""
        since = None if start == BEGINNING else start
        entry = None if since is None else reading.entry_point(self.source, since, self.context)
        if self.frames is None or (entry is not None and self.recent and entry > self.recent[-1].start):
            self.close()
            self.recent.clear()
            self.frames = ahead(reading.frames(self.source, since, self.context), DECODED_AHEAD)
        before: deque[Frame] = deque(maxlen=self.context)
        for frame in chain(list(self.recent), map(self._remembered, self.frames)):
            if frame.start < start:
                before.append(frame)
            else:
                yield from (*before, frame)
                before.clear()

    def _remembered(self, frame: Frame) -> Frame:
        self.recent.append(frame)
        return frame

    def close(self) -> None:
        if self.frames:
            self.frames.close()


def _with_context(reader: Reader, cut: Cut) -> Iterator[Frame]:
    """A segment's frames, and the neighbours on both sides that a temporal model wants."""
    after = 0
    for frame in reader.around(cut.start):
        if cut.start <= frame.start < cut.end:
            if not cut.frames:
                cut.began = monotonic()
            elif cut.frames % SHORTEST_SEGMENT == 0:
                pace = max((monotonic() - cut.began) / cut.frames, cut.pace)
                if pace * (cut.frames + SHORTEST_SEGMENT) > SEGMENT_SECONDS:
                    cut.end = frame.start
            cut.frames += frame.start < cut.end
        after += frame.start >= cut.end
        if after <= reader.context:
            yield frame
        if after >= max(reader.context, 1):
            break


def _upscaled(
    plan: Plan, engine: Engine, reader: Reader, spans: deque[Span], watcher: Watcher
) -> Iterator[Upscaled | Cut]:
    """Each segment's frames, followed by its cut."""
    last, pace = None, 0.0
    while True:
        try:
            start, end = spans.popleft()
        except IndexError:
            return
        while start < end:
            cut = Cut(start, end, pace)
            for size, run in groupby(_with_context(reader, cut), plan.source.size_of):
                for frame, image in _enlarged(plan, engine, run, size, watcher):
                    if cut.start <= frame.start < cut.end:
                        if image is not last:  # the engine repeats its answer to a repeated frame
                            last, planes = image, Download(pixels.to_planes(image, plan.encoding.coding))
                        yield Upscaled(frame, planes)
                    else:
                        watcher.computed(-1)
            cut.seconds = monotonic() - cut.began
            yield cut
            start, pace = cut.end, cut.seconds / max(cut.frames, 1)


def _enlarged(
    plan: Plan, engine: Engine, frames: Iterator[Frame], size: Size, watcher: Watcher
) -> Iterator[tuple[Frame, Tensor]]:
    """Frames of one size. Where a film changes its shape midway, they get black bars."""
    source, (height, width) = plan.source, plan.encoding.size
    waiting: deque[tuple[Frame, Tensor | None]] = deque()

    def images() -> Iterator[Tensor]:
        before = None
        for frame in frames:
            image = reading.image_of(frame, source, engine.device)
            excess = take_excess(image)
            # A temporal model reads all of a still scene before it answers.
            before = before if before is not None and excess is not None and excess.equal(before) else excess
            waiting.append((frame, before))
            yield image

    def progress(finished_pixels: int) -> None:
        watcher.computed(finished_pixels / (size[0] * size[1]))

    wider = source.aspect_of(size) / source.aspect_of(source.size)
    wider = 1 if abs(wider - 1) < 0.03 else wider
    inner = max(round(height / max(wider, 1)), 1), max(round(width * min(wider, 1)), 1)
    top, left = (height - inner[0]) // 2, (width - inner[1]) // 2
    bars = left, width - inner[1] - left, top, height - inner[0] - top
    for image in engine.frames(images(), inner, precise=source.coding.layout.depth > 10, progress=progress):
        frame, excess = waiting.popleft()
        image = image if excess is None else with_excess(image, excess)
        yield frame, pad(image, bars) if any(bars) else image

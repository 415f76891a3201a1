"""From the paths on a command line to jobs: what is a picture, what is done already, and where each output goes."""

import os
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from pathlib import Path

from himamba_cli.errors import HimambaError, UsageError
from himamba_cli.pictures import fitting
from himamba_cli.pictures.finding import find_files, is_picture
from himamba_cli.pictures.formats import BY_SUFFIX, Format, format_named
from himamba_cli.pictures.picture import Source
from himamba_cli.pictures.reading import open_picture
from himamba_cli.pictures.settings import Settings
from himamba_cli.pictures.stamp import Stamp, digest_of, make_stamp, read_stamp

STANDARD_INPUT = "standard input"


@dataclass
class Job:
    source: Source
    output: Path
    format: Format
    stamp: Stamp
    earlier: list[Stamp]  # what it would have been with the weights of earlier releases
    pixels: int  # of the input, in all its frames and pages
    output_pixels: int
    single: bool  # one still

    @property
    def name(self) -> str:
        return str(self.source) if isinstance(self.source, Path) else STANDARD_INPUT


@dataclass
class Plan:
    jobs: list[Job] = field(default_factory=list)
    done: list[Job] = field(default_factory=list)
    failures: list[HimambaError | OSError] = field(default_factory=list)
    own_outputs: int = 0
    not_pictures: int = 0


@dataclass
class Input:
    source: Source
    folder: Path  # for its output
    named: bool  # and not found in a folder


def make_plan(
    inputs: Sequence[Source],
    output: str | Path | None,
    settings: Settings,
    fingerprints: Sequence[str],
    recursive: bool = False,
) -> Plan:
    """`fingerprints` stand for the model, now and in earlier releases. Only headers are read; nothing is written."""
    plan = Plan()
    file = output_file(inputs, output, settings)
    found = list(gather(inputs, None if file or output is None else Path(output), recursive, plan))
    jobs, protected = [], set()
    for item in without_own_outputs(found, plan):
        try:
            protected.add(identity(item.source))
            jobs.append(make_job(item, file, settings, fingerprints))
        except (HimambaError, OSError) as error:
            plan.failures.append(error)
    protected.discard(None)
    if not file:
        name_outputs(jobs, protected)
    for job in jobs:
        try:
            if identity(job.output) in protected:
                raise HimambaError(f"{job.output}: this is the input, which is never overwritten; choose another name")
            (plan.done if is_done(job, settings.overwrite) else plan.jobs).append(job)
        except (HimambaError, OSError) as error:
            plan.failures.append(error)
    return plan


def output_file(inputs: Sequence[Source], output: str | Path | None, settings: Settings) -> Path | None:
    """`-o` names a file if it has an extension and is no folder; otherwise it names a folder."""
    path = Path(output or "")
    one_file = len(inputs) == 1 and not (isinstance(inputs[0], Path) and inputs[0].is_dir())
    if path.is_dir() or str(output).endswith(("/", os.sep)) or not (path.suffix or (one_file and path.is_file())):
        return None
    known = path.suffix.lower() in BY_SUFFIX
    if not one_file:
        if known:
            raise UsageError(f"{output}: several pictures need a folder to go to, not a file")
        return None
    if (known or not settings.format) and settings.format not in (None, format_named(path.suffix or path.name)):
        raise UsageError(f"{output}: the extension and --format disagree; give one of them")
    return path


def gather(inputs: Sequence[Source], output: Path | None, recursive: bool, plan: Plan) -> Iterator[Input]:
    """Each picture once. One folder is mirrored under `output`; each of several keeps its name there."""
    seen = set()
    for source in inputs:
        if isinstance(source, bytes):
            yield Input(source, output or Path(), named=True)
            continue
        named = not os.path.isdir(source)
        root = source.parent if named else source
        mirror = output / source.resolve().name if output and not named and len(inputs) > 1 else output or root
        for path in [source] if named else find_files(source, recursive, plan.failures.append):
            if (place := (path.parent.resolve(), path.name)) in seen:
                continue
            seen.add(place)
            if is_picture(path) or (named and (len(inputs) == 1 or not os.path.exists(path))):
                yield Input(path, mirror / path.parent.relative_to(root), named)
            else:
                plan.not_pictures += 1


def without_own_outputs(found: list[Input], plan: Plan) -> Iterator[Input]:
    """An earlier output is upscaled again only if it is named, and without its input, which a shell's * would name."""
    paths = [item.source for item in found if isinstance(item.source, Path)]
    stems = {path.with_suffix("") for path in paths}
    digests = cache(lambda: {digest_of(path) for path in paths if os.path.isfile(path) and os.access(path, os.R_OK)})

    def comes_with_its_input(path: Path, stamp: Stamp) -> bool:
        """An input that was edited since has another digest, but the same name."""
        return path.parent / path.stem.rpartition("_")[0] in stems or stamp.input in digests()

    for item in found:
        path = item.source
        if (
            isinstance(path, Path)
            and (stamp := read_stamp(path))
            and (not item.named or comes_with_its_input(path, stamp))
        ):
            plan.own_outputs += 1
        else:
            yield item


def make_job(item: Input, file: Path | None, settings: Settings, fingerprints: Sequence[str]) -> Job:
    source = item.source
    name, path = (str(source), source) if isinstance(source, Path) else (STANDARD_INPUT, Path("stdin"))
    picture = open_picture(source, name)
    format = settings.format or (format_named(file.suffix or file.name) if file else picture.format)
    pages = fitting.output_pages(picture, format, settings, name)
    quality = fitting.quality_for(picture, format, settings)
    shapes = [(page.size, page.depth) for page in pages]
    digest, choices = digest_of(source), [format.name, shapes, quality, settings.wrap, settings.strip]
    stamp, *earlier = (make_stamp(digest, [fingerprint, *choices]) for fingerprint in fingerprints)
    suffix = path.suffix if path.suffix.lower() in format.suffixes else format.suffixes[0]
    output = file or item.folder / f"{path.stem}_{settings.label_for(pages[0].size)}{suffix}"
    before, after = (sum(page.pixels for page in some) for some in (picture.pages, pages))
    return Job(source, output, format, stamp, earlier, before, after, len(pages) == 1 and not pages[0].delays)


def name_outputs(jobs: list[Job], protected: set) -> None:
    """Where two outputs would have one name, or an input's, number them. Each keeps the name that it got before."""

    def names(job: Job) -> Iterator[Path]:
        yield job.output
        yield from (job.output.with_stem(f"{job.output.stem}_{number}") for number in count(2))

    @cache
    def key(path: Path) -> str:
        """Many disks ignore case, and how an accent is encoded."""
        return unicodedata.normalize("NFC", os.path.realpath(path.parent) + os.sep + path.name).casefold()

    taken, unnamed, stamp_at = set(), [], cache(read_stamp)
    for job in jobs:
        for path in (path for path in names(job) if key(path) not in taken):
            stamp = stamp_at(path)
            if stamp and stamp.input == job.stamp.input:
                job.output = path
                taken.add(key(path))
                break
            if not os.path.exists(path):
                unnamed.append(job)
                break
    for job in unnamed:
        job.output = next(path for path in names(job) if key(path) not in taken and identity(path) not in protected)
        taken.add(key(job.output))


def identity(source: Source) -> tuple[int, int] | None:
    """The same for every name and link that a file has."""
    if isinstance(source, bytes) or not os.path.exists(source):
        return None
    status = source.stat()
    return status.st_dev, status.st_ino


def is_done(job: Job, overwrite: bool) -> bool:
    if not job.output.exists() or (overwrite and job.output.is_file()):
        return False
    if not job.output.is_file():
        raise HimambaError(f"{job.output}: this is not a file; choose another name with -o")
    stamp = read_stamp(job.output)
    if stamp in (job.stamp, *job.earlier):
        return True
    origin = "" if not stamp else " from another input" if stamp.input != job.stamp.input else " with other settings"
    raise HimambaError(f"{job.output}: exists already{origin and ', made'}{origin}; use --overwrite to replace it")

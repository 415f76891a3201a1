"""From a film to its upscaled copy."""

import errno
from collections.abc import Sequence
from pathlib import Path

import av

from himamba_cli.engine import Engine
from himamba_cli.errors import HimambaError
from himamba_cli.files import written_whole
from himamba_cli.models import catalogue
from himamba_cli.video.assembly import assemble
from himamba_cli.video.job import Job
from himamba_cli.video.pipeline import upscale_segments
from himamba_cli.video.planning import Plan, make_plan
from himamba_cli.video.reading import without_unused_alpha
from himamba_cli.video.request import Request, Watcher
from himamba_cli.video.source import probe

NO_ROOM = {
    errno.ENOSPC: "the disk is full; make room",
    errno.EDQUOT: "the disk quota is used up; make room",
    errno.EFBIG: "too large a file for this disk; move the .unfinished folder and the output to another",
}


def upscale_video(
    engines: Engine | Sequence[Engine],
    path: Path | str,
    output: Path | str | None = None,
    request: Request | None = None,
    watcher: Watcher | None = None,
) -> Path:
    """Write the film, or go on with it, and give its path. Several engines share out the segments."""
    engines = [engines] if isinstance(engines, Engine) else engines
    path, request, watcher = Path(path), request or Request(), watcher or Watcher()
    stamp = _stamp(path)
    source = probe(path, request.start, request.duration, salvage=request.salvage, progress=watcher.checking)
    plan = make_plan(without_unused_alpha(source), request, None if output is None else Path(output))
    job = Job(plan.output)
    if plan.output.exists() and plan.output.samefile(path):
        raise HimambaError(f"{path}: the output would replace the input; choose another name")
    with job.held():
        if job.is_delivered and not request.overwrite:
            return plan.output
        if plan.output.exists() and not request.overwrite:
            raise HimambaError(f"{plan.output}: exists already; use --overwrite, or another name with -o")
        try:
            engines = _as_begun(engines, plan, job, watcher)
            job.begin(plan.settings | {"model": engines[0].fingerprint}, request.overwrite, watcher.note)
            _work(plan, job, engines, watcher)
        except (KeyboardInterrupt, SystemExit):
            if job.segments():
                watcher.note(f"stopped; the same command goes on from the work in {job.folder}")
            raise
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise
            raise HimambaError(f"{plan.output}: {NO_ROOM[error.errno]}, and the same command goes on") from error
        if _stamp(path) != stamp:
            raise HimambaError(f"{path}: it changed while it was read; run the command again")
        if plan.output.exists() and not request.overwrite:
            raise HimambaError(
                f"{plan.output}: appeared meanwhile; move it away or add --overwrite, and the same command goes on"
            )
        job.deliver()
    return plan.output


def _stamp(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.is_file() else None


def _as_begun(engines: Sequence[Engine], plan: Plan, job: Job, watcher: Watcher) -> Sequence[Engine]:
    """An upgrade may have replaced the bundled weights, and one film must not mix the old with the new."""
    stored, first = job.settings(), engines[0]
    goes_on = job.segments() and stored == stored | plan.settings
    weights = catalogue.earlier(first.name, first.ensemble).get(str(stored["model"])) if goes_on else None
    if not weights or first.fingerprint != catalogue.fingerprint(first.name, first.ensemble):
        return engines
    watcher.note(f"going on with the earlier {first.name} that this film began with")
    return [Engine(weights, device=e.device, backend=e.ops.name, tile=e.tile, ensemble=e.ensemble) for e in engines]


def _work(plan: Plan, job: Job, engines: Sequence[Engine], watcher: Watcher) -> None:
    source = plan.source
    for note in [*([source.survey.fault] if source.survey.fault else []), *plan.notes]:
        watcher.note(note)
    height, width = plan.shown_size
    done = sum(segment.frames for segment in job.segments())
    watcher.upscaling(f"{width}x{height} {plan.encoding.codec}", done, source.frame_count)
    upscale_segments(plan, job, engines, watcher)
    watcher.assembling()
    try:
        with written_whole(job.film) as partial:
            assemble(plan, job.segments(), partial)
    except av.FFmpegError as error:
        if isinstance(error, OSError):
            raise
        raise HimambaError(
            f"{plan.output}: its streams could not be put together ({error.strerror}); the new video is in {job.folder}"
        ) from error

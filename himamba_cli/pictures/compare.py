"""A page that shows a picture before and after, with a slider and zoom. It holds pixels and the output's name only."""

import base64
import html
from pathlib import Path
from string import Template

import pyvips

from himamba_cli.errors import HimambaError
from himamba_cli.files import written_whole
from himamba_cli.pictures import pixels
from himamba_cli.pictures.picture import Source
from himamba_cli.pictures.plan import Job
from himamba_cli.pictures.reading import decode_frames, open_picture
from himamba_cli.pictures.stamp import read_stamp

LONGEST_SIDE = 8192  # of a larger output the page shows the middle, as shrinking it would hide what is compared
LOSSLESS_PIXELS = 4_000_000


def write_page(job: Job, overwrite: bool) -> Path:
    """Beside the output, under its whole name. An earlier page is replaced, and any other file kept."""
    path = job.output.with_name(job.output.name + ".html")
    stamp = read_stamp(path)
    if stamp == job.stamp and not overwrite:
        return path
    if path.exists() and not (stamp or overwrite):
        raise HimambaError(f"{path}: exists already; use --overwrite to replace it")
    before, after = shown(job.source, job.name), shown(job.output, str(job.output))
    sizes = f"{before.width}×{before.height} → {after.width}×{after.height}"  # noqa: RUF001
    if max(after.width, after.height) > LONGEST_SIDE:
        before, after = middles(before, after)
        sizes += " (the middle is shown)"
    page = Template(Path(__file__).with_suffix(".html").read_text(encoding="utf-8")).substitute(
        stamp=bytes(job.stamp).decode(),
        title=html.escape(job.output.name),
        sizes=sizes,
        width=after.width,
        height=after.height,
        before=address(before),
        after=address(after),
    )
    with written_whole(path) as partial:
        partial.write_text(page, encoding="utf-8", errors="replace")
    return path


def shown(source: Source, name: str) -> pyvips.Image:
    picture = open_picture(source, name)
    image = decode_frames(picture, 0, name, srgb=True)[picture.pages[0].poster]
    if image.format != "uchar":
        image = (image * (255 / pixels.peak(image)) + 0.5).cast("uchar")
    return image.copy(interpretation="srgb" if image.bands > 2 else "b-w")


def middles(before: pyvips.Image, after: pyvips.Image) -> tuple[pyvips.Image, pyvips.Image]:
    across, down = after.width / before.width, after.height / before.height
    width = max(1, min(before.width, int(LONGEST_SIDE / across)))
    height = max(1, min(before.height, int(LONGEST_SIDE / down)))
    left, top = (before.width - width) // 2, (before.height - height) // 2
    box = (int(left * across), int(top * down), int(width * across), int(height * down))
    return before.crop(left, top, width, height), after.crop(*box)


def address(image: pyvips.Image) -> str:
    if image.width * image.height > LOSSLESS_PIXELS and not pixels.has_alpha(image):
        kind, coded = "jpeg", image.jpegsave_buffer(Q=95, subsample_mode="off", keep="none")
    else:
        kind, coded = "png", image.pngsave_buffer(compression=2, filter="up", keep="none")
    return f"data:image/{kind};base64,{base64.b64encode(coded).decode()}"

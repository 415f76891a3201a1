"""A job's input, decoded and checked."""

import pyvips

from himamba_cli.pictures import fitting, pixels
from himamba_cli.pictures.plan import Job
from himamba_cli.pictures.reading import decode_frames, open_picture
from himamba_cli.pictures.settings import Settings


class Loaded:
    """Every page is decoded here, so that whatever is wrong shows before the model starts. Only the first is held."""

    def __init__(self, job: Job, settings: Settings):
        self.job, self.picture = job, open_picture(job.source, job.name)
        self.pages = fitting.output_pages(self.picture, job.format, settings, job.name)
        self.quality = fitting.quality_for(self.picture, job.format, settings)
        for index in reversed(range(len(self.pages))):
            self.first = self.decode(index)
            self.pages[index].metadata.dropped |= self.picture.pages[index].metadata.dropped

    def frames(self, index: int) -> list[pyvips.Image]:
        return self.decode(index) if index else self.first

    def decode(self, index: int) -> list[pyvips.Image]:
        format, name = self.job.format, self.job.name
        srgb = fitting.converts_to_srgb(self.picture.pages[index].metadata.colour, format)
        frames = decode_frames(self.picture, index, name, srgb)[-self.pages[index].frames :]
        fitting.check_alpha(frames, self.pages, format, name)
        return [frame[:-1] if not format.can("alpha") and pixels.has_alpha(frame) else frame for frame in frames]

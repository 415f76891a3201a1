"""One module a format, each with `read(source, data) -> Picture` and `write(file, output)`.

Libraries code the pixels. The containers are read and written here, because that is where libraries lose things:
gamma, EXIF in TIFF, repeated frames, short delays, loop counts, pages of different sizes.
"""

from importlib import import_module
from types import ModuleType

from himamba_cli.pictures.formats import Format


def codec_for(format: Format) -> ModuleType:
    return import_module(f"{__name__}.{format.codec}")

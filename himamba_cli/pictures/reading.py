"""Opening a picture of any format."""

from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from himamba_cli.errors import HimambaError


def read_rgb(source: Path | str | bytes) -> np.ndarray:
    """The first frame, upright, as uint8 (height, width, 3)."""
    try:
        with Image.open(BytesIO(source) if isinstance(source, bytes) else source) as image:
            return np.array(ImageOps.exif_transpose(image).convert("RGB"))
    except OSError as error:
        raise HimambaError(f"{'picture' if isinstance(source, bytes) else source}: {error}") from error

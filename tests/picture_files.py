"""Pictures for tests, and decoders that share no code with the readers under test."""

import struct
import zlib

import av
import numpy as np
from PIL import Image, ImageOps, ImageSequence


def smooth(height=24, width=32, channels=3, dtype=np.uint8, seed=0):
    """Gentle waves, unlike under any turn or mirror."""
    y, x = np.mgrid[:height, :width][..., None]
    phase, across, down = np.random.default_rng(seed).uniform(
        [[0], [0.03], [0.03]], [[6], [0.12], [0.12]], (3, channels)
    )
    return ((0.5 + 0.4 * np.sin(phase + across * x + down * y)) * np.iinfo(dtype).max).astype(dtype)


def save(path, array=None, **options):
    array = smooth() if array is None else array
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(array[..., 0] if array.shape[2] == 1 else array).save(path, **options)
    return path


def png_chunk(kind, content):
    return struct.pack(">I4s", len(content), kind) + content + zlib.crc32(kind + content).to_bytes(4)


def png_bytes(array, *chunks, size=None):
    """Any depth and any chunks, which Pillow cannot write. `size` is what the header claims."""
    height, width, channels = array.shape
    header = struct.pack(">IIBB3x", *(size or (width, height)), 8 * array.itemsize, (0, 4, 2, 6)[channels - 1])
    rows = b"".join(b"\0" + row.astype(array.dtype.newbyteorder(">")).tobytes() for row in array)
    parts = [(b"IHDR", header), *chunks, (b"IDAT", zlib.compress(rows)), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(png_chunk(*part) for part in parts)


def by_pillow(path):
    """Every frame or page, upright, as RGBA from 0 to 1."""
    with Image.open(path) as image:
        return [
            np.asarray(ImageOps.exif_transpose(frame).convert("RGBA")) / 255 for frame in ImageSequence.Iterator(image)
        ]


def by_ffmpeg(path):
    """The first frame as RGBA from 0 to 1, with all of its depth."""
    with av.open(str(path)) as container:
        frame = next(container.decode(video=0))
    if frame.format.name in ("rgb48be", "rgb48le", "rgba64be", "rgba64le", "gray16be", "gray16le", "ya16be", "ya16le"):
        channels, plane = len(frame.format.components), frame.planes[0]
        rows = np.frombuffer(plane, ">u2" if frame.format.is_big_endian else "<u2").reshape(-1, plane.line_size // 2)
        array = rows[: frame.height, : frame.width * channels].reshape(frame.height, -1, channels) / 65535
        colour = array[..., :3] if channels > 2 else array[..., :1].repeat(3, 2)
        return np.dstack([colour, array[..., -1] if channels in (2, 4) else np.ones(array.shape[:2])])
    return frame.to_ndarray(format="rgba") / 255


def timing(path):
    """Delays in milliseconds, and Pillow's loop count."""
    with Image.open(path) as image:
        loop = image.info.get("loop")
        return [frame.load() and frame.info.get("duration") for frame in ImageSequence.Iterator(image)], loop


def over_grey(rgba):
    return rgba[..., :3] * rgba[..., 3:] + 0.5 * (1 - rgba[..., 3:])


def levels_apart(first, second):
    """The mean difference as shown, in 8-bit levels."""
    assert first.shape == second.shape
    return 255 * (np.abs(over_grey(first) - over_grey(second)).mean() + np.abs(first[..., 3] - second[..., 3]).mean())

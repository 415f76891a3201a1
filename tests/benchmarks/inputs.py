"""Pictures and films to time, made of a bundled sample."""

import av
import numpy as np
from PIL import Image

from himamba_cli.files import bundled

RATE, SOUND_RATE = 25, 48_000


def photo(width, height):
    """The sample mirrored out to that size, so that it is as hard to compress as a sharp photograph."""
    pixels = np.array(Image.open(bundled("samples") / "coffee.png").convert("RGB"))
    spare = max(height - pixels.shape[0], 0), max(width - pixels.shape[1], 0)
    return Image.fromarray(np.pad(pixels, ((0, spare[0]), (0, spare[1]), (0, 0)), "symmetric")[:height, :width])


def footage(path, width, height, frames):
    """H.264 of a pan over the photograph, with grain and sound. No frame repeats."""
    scene = np.array(photo(width + 3 * frames, height + frames))
    grain = np.random.default_rng(0).integers(0, 6, (height + frames, width, 1), np.uint8).repeat(3, 2)
    np.minimum(scene, 250, out=scene)
    with av.open(str(path), "w") as film:
        video = film.add_stream("libx264", RATE, {"preset": "veryfast", "crf": "21"}, width=width, height=height)
        sound = film.add_stream("aac", SOUND_RATE, layout="mono")
        video.codec_context.thread_type = "AUTO"
        for n in range(frames):
            pixels = scene[n : n + height, 3 * n : 3 * n + width] + grain[frames - n :][:height]
            film.mux(video.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        tone = np.sin(np.arange(frames * SOUND_RATE // RATE, dtype=np.float32) / 16)[None] / 8
        samples = av.AudioFrame.from_ndarray(tone, "fltp", "mono")
        samples.rate, samples.pts = SOUND_RATE, 0
        film.mux([*sound.encode(samples), *sound.encode(None), *video.encode(None)])
    return path

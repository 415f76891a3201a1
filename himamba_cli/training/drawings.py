"""Generated pictures of what photographs lack: text, ink lines, flat fills and gratings in perspective."""

import math
import random
import string
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

OVERSAMPLING = 3
LETTERS = string.ascii_lowercase * 4 + string.ascii_uppercase + string.digits + " " * 24 + ".,:()-/"
Colour = tuple[int, ...]


def drawing(seed: int, photograph: np.ndarray) -> np.ndarray:
    """A drawing as large as the square `photograph` (3, side, side), which some have as their background."""
    rng, side = random.Random(seed), photograph.shape[1]
    size = (side * OVERSAMPLING,) * 2
    paper, ink = _colour(rng, 200, 290), _colour(rng, -30, 60)
    if rng.random() < 0.25:
        paper, ink = ink, paper
    paint = rng.choice((_gratings, _gratings, _strokes, _text))
    if paint is _gratings or rng.random() < 0.25:
        canvas = Image.fromarray(photograph.transpose(1, 2, 0)).resize(size, Image.Resampling.LANCZOS)
    else:
        canvas = Image.new("RGB", size, paper)
    paint(rng, canvas, ink)
    canvas = canvas.filter(ImageFilter.GaussianBlur(rng.uniform(0, 1.6)))
    reduced = canvas.resize((side, side), rng.choice((Image.Resampling.BOX, Image.Resampling.LANCZOS)))
    return np.asarray(reduced).transpose(2, 0, 1)


def _gratings(rng: random.Random, canvas: Image.Image, _: Colour) -> None:
    size = canvas.width
    x = np.linspace(-1, 1, size, dtype=np.float32)
    y = x[:, None]
    for _layer in range(rng.randint(2, 5)):
        depth = 1 + rng.uniform(-0.3, 0.3) * x + rng.uniform(-0.3, 0.3) * y
        angle = rng.choice((rng.gauss(0, 0.1), rng.uniform(0, math.pi)))
        lines = np.zeros((size, size), bool)
        for turn in (angle, angle + math.pi / 2 + rng.gauss(0, 0.3))[: rng.randint(1, 2)]:
            cycles = size / (2 * OVERSAMPLING * log_uniform(rng, 5, 36))
            phase = (cycles * math.cos(turn) * x + cycles * math.sin(turn) * y) / depth
            lines |= phase - np.floor(phase) < rng.uniform(0.1, 0.5)
        left, top, radius = rng.uniform(0, size), rng.uniform(0, size), rng.uniform(0.43, 0.95) * size
        corners = sorted(rng.uniform(0, 2 * math.pi) for _ in range(rng.randint(4, 7)))
        area = Image.new("1", canvas.size)
        ImageDraw.Draw(area).polygon([(left + radius * math.cos(a), top + radius * math.sin(a)) for a in corners], 1)
        canvas.paste(Image.blend(canvas, Image.new("RGB", canvas.size, _colour(rng)), rng.uniform(0.6, 1)), mask=area)
        canvas.paste(_colour(rng), mask=Image.fromarray(lines & np.array(area)))


def _strokes(rng: random.Random, canvas: Image.Image, ink: Colour) -> None:
    draw, t = ImageDraw.Draw(canvas), np.linspace(0, 1, 48)[:, None]
    for _ in range(rng.randint(15, 70)):
        reach = rng.uniform(0.05, 0.5) * canvas.width
        start = np.array([rng.uniform(0, canvas.width), rng.uniform(0, canvas.width)])
        a, b, c = (start + np.array([rng.gauss(0, reach), rng.gauss(0, reach)]) for _ in range(3))
        curve = [tuple(p) for p in (1 - t) ** 3 * start + 3 * t * (1 - t) ** 2 * a + 3 * t**2 * (1 - t) * b + t**3 * c]
        if rng.random() < 0.2:
            draw.polygon(curve, fill=_colour(rng, 60))
        draw.line(curve, fill=ink, width=rng.randint(3, 16), joint="curve")


def _text(rng: random.Random, canvas: Image.Image, ink: Colour) -> None:
    draw, top = ImageDraw.Draw(canvas), 0
    while top < canvas.height:
        height = int(OVERSAMPLING * log_uniform(rng, 16, 72))
        line = "".join(rng.choices(LETTERS, k=3 * canvas.width // height + 1))
        draw.text((rng.uniform(-50, 100), top), line, ink, ImageFont.truetype(rng.choice(_fonts()), height))
        top += int(height * rng.uniform(1.05, 1.5))


@cache
def _fonts() -> list[Path]:
    import matplotlib

    folder = Path(matplotlib.get_data_path(), "fonts", "ttf")
    families = ("DejaVu*", "STIXGeneral*", "cmr10*", "cmss10*")
    return sorted(path for family in families for path in folder.glob(family) if "Display" not in path.name)


def _colour(rng: random.Random, low: int = 0, high: int = 255) -> Colour:
    base, spread = rng.randint(low, high), rng.choice((0, 15, 50, 140))
    return tuple(min(255, max(0, base + rng.randint(-spread, spread))) for _ in range(3))


def log_uniform(rng: random.Random | np.random.Generator, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))

"""Crops from each bundled model side by side, as in the README: python compare_models.py crops.png"""

import io
import sys

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from himamba_cli import Upscaler
from himamba_cli.files import bundled

MODELS = ("N-photo", "S-photo", "S-detail", "N", "S")
SCALE, SIDE = 4, 200
ROWS = (("JPEG 70", "astronaut.png", 70, (125, 20)), ("Clean", "astronaut.png", None, (290, 300)))

figure = Figure(figsize=(2 * (2 + len(MODELS)), 2.1 * len(ROWS)), layout="constrained")
for axes, (label, name, quality, (left, top)) in zip(figure.subplots(len(ROWS), 2 + len(MODELS)), ROWS, strict=True):
    original = Image.open(bundled("samples") / name)
    small = original.resize((original.width // SCALE, original.height // SCALE), Image.Resampling.BICUBIC)
    if quality:
        small.save(file := io.BytesIO(), "JPEG", quality=quality)
        small = Image.open(file)
    results = {"Input": small.resize(original.size, Image.Resampling.NEAREST)}
    results["Bicubic"] = small.resize(original.size, Image.Resampling.BICUBIC)
    results |= {model: Upscaler(model)(small, SCALE) for model in MODELS}
    for axis, (title, result) in zip(axes, results.items(), strict=True):
        axis.imshow(np.array(result)[top : top + SIDE, left : left + SIDE], interpolation="nearest")
        axis.set(xticks=[], yticks=[], title=title if label == ROWS[0][0] else "", frame_on=False)
    axes[0].set_ylabel(label, size="large")
figure.savefig(sys.argv[1], dpi=110)

"""Enlarge a detail of a photograph, and save it beside a bicubic enlargement.

python examples/upscale_in_memory.py comparison.png
"""

import sys

from PIL import Image

from himamba_cli import Upscaler
from himamba_cli.files import bundled

detail = Image.open(bundled("samples") / "astronaut.png").crop((170, 70, 290, 190))
large = Upscaler("S")(detail, 4)

sheet = Image.new("RGB", (2 * large.width, large.height))
sheet.paste(detail.resize(large.size, Image.Resampling.BICUBIC))
sheet.paste(large, (large.width, 0))
sheet.save(sys.argv[1])

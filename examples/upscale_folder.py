"""Bring every picture in a folder to one width, with its metadata, and carry on past bad files.

python examples/upscale_folder.py SOURCE DESTINATION WIDTH
"""

import sys
from pathlib import Path

from himamba_cli import HimambaError, Upscaler

source, destination, width = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
upscale = Upscaler()
for path in sorted(source.iterdir()):
    try:
        print(upscale(path, width=width, output=destination / path.name))
    except HimambaError as error:
        print(error, file=sys.stderr)

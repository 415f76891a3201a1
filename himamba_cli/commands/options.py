"""Options that several commands share. Each command gives its own default."""

from typing import Annotated

from typer import Option

from himamba_cli.models.catalogue import CATALOGUE

COMPUTING = "Computing"
BACKENDS = ("auto", "triton", "cpu", "mamba-ssm", "reference")  # `kernels` would bring torch with its list


def model_names() -> list[str]:
    return [entry.name for entry in CATALOGUE]


Model = Annotated[
    str,
    Option(
        "--model",
        "-m",
        metavar="MODEL",
        help="A name from `himamba models`, a weights file, a training folder or a Hugging Face repository.",
        autocompletion=model_names,
    ),
]
Detail = Annotated[
    float | None,
    Option(
        "--detail",
        metavar="0-1",
        help="How much texture to invent, from none (S-photo) to all that S-detail does.",
        show_default=False,
    ),
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an output that exists.")]
Ensemble = Annotated[
    bool, Option("--ensemble", help="Average the eight flips and turns: slightly more faithful, eight times as slow.")
]
Device = Annotated[
    str | None,
    Option(
        "--device",
        metavar="DEVICE",
        help="cpu, cuda, cuda:1, mps...",
        show_default="a GPU if there is one",
        autocompletion=lambda: ["cpu", "cuda", "mps"],
        rich_help_panel=COMPUTING,
    ),
]
Backend = Annotated[
    str,
    Option(
        "--backend",
        metavar="NAME",
        help=f"One of {', '.join(BACKENDS)}.",
        autocompletion=lambda: list(BACKENDS),
        rich_help_panel=COMPUTING,
    ),
]
Tile = Annotated[
    int | None,
    Option(
        "--tile",
        min=0,
        metavar="PIXELS",
        help="The longest side of a tile, in input pixels; 0 takes the whole picture at once.",
        show_default="from free memory",
        rich_help_panel=COMPUTING,
    ),
]

"""`himamba train`"""

from pathlib import Path, PureWindowsPath
from typing import Annotated

import typer

from himamba_cli.commands import options
from himamba_cli.commands.console import printable, results


def recipe_names() -> list[str]:
    from himamba_cli.training.recipe_files import bundled_recipes

    return list(bundled_recipes())


def train(
    recipe: Annotated[
        str,
        typer.Argument(
            metavar="RECIPE",
            help="A TOML file, or a bundled recipe such as finetune, fast, photo, smoke or lightweight_x2.",
            autocompletion=recipe_names,
        ),
    ],
    data: Annotated[
        list[Path] | None,
        typer.Option(
            "--data", metavar="PATH", help="A folder or zip of pictures, in place of the recipe's. May be repeated."
        ),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            "--out",
            "-o",
            metavar="FOLDER",
            help="Where the run is kept. Give it to -m afterwards.",
            show_default="runs/RECIPE",
        ),
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="KEY=VALUE", help="Change a key of the recipe, as in budget.minutes=10. May be repeated."
        ),
    ] = None,
    device: options.Device = None,
    backend: options.Backend = "auto",
) -> None:
    """Train or fine-tune a model. Ctrl-C saves first, and the same command goes on from there."""
    from himamba_cli.training.recipe_files import load_recipe

    loaded = load_recipe(recipe, settings or (), data or ())

    from himamba_cli.commands.training_view import TrainingView
    from himamba_cli.training import run
    from himamba_cli.training.folder import as_model
    from himamba_cli.training.processes import Processes

    folder = out or Path("runs", PureWindowsPath(recipe).name.lower().removesuffix(".toml"))
    leads = Processes().leads
    progress, stopped_by = run.train(loaded, folder, TrainingView(silent=not leads), device, backend)
    if leads:
        first, last = progress.scored[0], progress.scored[-1]
        since = f"at step {first.step:,}" if first.step else "at the start"
        for line in (
            f"Saved at step {progress.step:,}; the same command goes on from there"
            if stopped_by
            else f"Finished at step {progress.step:,}",
            *(
                f"Held out, x{scale}: {last.psnr[scale]:.2f} dB, from {first.psnr[scale]:.2f} {since} "
                f"(bicubic: {base:.2f})"
                for scale, base in progress.bicubic.items()
            ),
            f"Use the weights with -m {as_model(folder)}",
        ):
            results.print(printable(line), soft_wrap=True)
    if stopped_by:
        raise typer.Exit(128 + stopped_by)

"""The `himamba` command. Exit status: 0 done, 1 some input failed, 2 wrong usage, 128 + N stopped by signal N."""

import gc
import os
import signal
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Annotated

import typer

from himamba_cli.commands.bench import bench
from himamba_cli.commands.console import complain
from himamba_cli.commands.models import models
from himamba_cli.commands.train import train
from himamba_cli.commands.upscale import upscale
from himamba_cli.commands.video import video
from himamba_cli.errors import HimambaError, UsageError

app = typer.Typer(
    help="Upscale pictures and video, and lose nothing of the file.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (upscale, video, bench, train, models):
    app.command()(command)


def print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"himamba {version('himamba')}")
        raise typer.Exit


@app.callback()
def options(
    _: Annotated[
        bool, typer.Option("--version", callback=print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def run(arguments: Sequence[str] | None = None) -> int:
    """Run a command line in this process, and give its exit status."""
    try:
        app(arguments, prog_name="himamba")
    except SystemExit as stop:
        return int(stop.code or 0)
    except (HimambaError, OSError) as error:
        complain(error)
        return 2 if isinstance(error, UsageError) else 1
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError):
            from himamba_cli.engine.device import is_out_of_memory

            if not is_out_of_memory(error):
                raise
        complain("out of memory; close other programs, or use a smaller input or scale")
        return 1
    return 0


def unwind(number: int, _: FrameType | None) -> None:
    """Leave as Ctrl-C does, through every `finally`, so that no partial file stays."""
    sys.exit(128 + number)


def main() -> None:
    # Torch reads this as it loads. Its idle threads would otherwise spin against those of the cpu backend.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    for number in signal.Signals:
        if number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(number) is signal.SIG_DFL:  # not under nohup
            signal.signal(number, unwind)
    # Full collections of torch's many objects, as it loads and at exit, would add half a second to every run.
    gc.set_threshold(*gc.get_threshold()[:2], 200)
    status = run()
    if "triton" not in sys.modules:  # it reports as leaks the objects that are not collected at exit
        gc.freeze()
    sys.exit(status)

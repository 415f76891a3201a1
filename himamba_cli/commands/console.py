"""Results go to standard output; progress and messages go to standard error. Text is never read as markup."""

import re

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Column

console = Console(stderr=True, markup=False, emoji=False, highlight=False)
results = Console(markup=False, emoji=False, highlight=False)

UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: object) -> str:
    """Spell out the line breaks, terminal escapes and undecodable bytes that a file's name may hold."""
    return UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def say(message: object, style: str | None = None) -> None:
    """One line on standard error."""
    console.print(printable(message), style=style, soft_wrap=True)


def complain(error: object) -> None:
    """One line for what went wrong."""
    if isinstance(error, OSError) and error.strerror:
        error = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    say(f"error: {error}", "red")


def progress_bar() -> Progress:
    """A bar with the time left, which leaves no trace and is not drawn into logs or pipes."""
    return Progress(
        TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, max_width=40)),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
        speed_estimate_period=300,
        disable=not console.is_terminal,
    )

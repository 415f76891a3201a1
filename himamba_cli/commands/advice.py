"""Telling the user of a long job what the fastest model would take."""

from datetime import timedelta

from rich.progress import Task

from himamba_cli.commands.console import say
from himamba_cli.models import catalogue

LONG = 600  # seconds
SETTLED = 8  # seconds of work, before which the pace says little


class LongJobAdvice:
    def __init__(self, model: str):
        entry = catalogue.listed(model)
        self._slowness = entry.slowness if entry else 1
        self._began: float | None = None

    def consider(self, task: Task) -> None:
        """Call as the work advances. It speaks once at most."""
        if self._slowness <= 1 or not task.completed:
            return
        self._began = task.get_time() if self._began is None else self._began
        if task.get_time() - self._began >= SETTLED and (left := task.time_remaining or 0) > LONG:
            here, fastest = (timedelta(seconds=round(left / share)) for share in (1, self._slowness))
            say(f"About {here} to go; -m {catalogue.FASTEST} is softer, and takes as little as {fastest}")
            self._slowness = 1

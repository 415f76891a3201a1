"""A training run from start to finish."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from threading import Thread
from typing import NamedTuple, Protocol

import torch

from himamba_cli.engine.device import choose_device, is_out_of_memory
from himamba_cli.errors import HimambaError
from himamba_cli.kernels import load_backend
from himamba_cli.training import reports
from himamba_cli.training.checkpoint import Checkpoint, claimed, load_checkpoint, save_checkpoint
from himamba_cli.training.export import export
from himamba_cli.training.folder import SPARE_CARD
from himamba_cli.training.learner import Learner
from himamba_cli.training.losses import Loss
from himamba_cli.training.memory import choose_parts
from himamba_cli.training.optimiser import scheduled
from himamba_cli.training.processes import Processes
from himamba_cli.training.progress import Progress, Row
from himamba_cli.training.recipe import Recipe
from himamba_cli.training.start import new_network
from himamba_cli.training.stills import Stills
from himamba_cli.training.task import Example, Messages, Task

DAY = 24 * 3600
CPU_DAY = DAY * 1e12  # multiply-adds, generously
ESTIMATE_AFTER = 5  # seconds
QUICKER = "For a result in minutes, try `himamba train fast` or `himamba train finetune --data FOLDER`"


class Status(NamedTuple):
    progress: Progress
    spent: float  # of the budget
    steps_per_second: float
    seconds_left: float


class Watcher(Messages, Protocol):
    def watching(self) -> AbstractContextManager[Callable[[Status], None]]:
        """The live view, and the function that is called after every step."""


class Outcome(NamedTuple):
    progress: Progress
    stopped_by: int  # a signal's number, or 0 if the budget is spent


def train(recipe: Recipe, folder: Path, watcher: Watcher, device: str | None = None, backend: str = "auto") -> Outcome:
    """Start a run in `folder`, or go on with the one that is there."""
    processes = Processes()
    chosen = choose_device(processes.own_device(device), backend)
    with ExitStack() as stack:
        stack.enter_context(processes.joined(chosen))
        if processes.leads:
            stack.enter_context(claimed(folder))
        return Run(recipe, folder, watcher, chosen, backend, processes).finish()


class Run:
    def __init__(
        self, recipe: Recipe, folder: Path, watcher: Watcher, device: torch.device, backend: str, processes: Processes
    ):
        self._recipe, self._folder, self._watcher, self._processes = recipe, folder, watcher, processes
        network, ops = new_network(recipe).to(device).train(), load_backend(backend, device)
        self._device, self._backend = device, ops.name
        checkpoint = processes.from_leader(load_checkpoint(folder, recipe) if processes.leads else None)
        count = sum(value.numel() for value in network.parameters() if value.requires_grad)
        work = 3 * count * recipe.batch.size * recipe.batch.crop**2 * (recipe.budget.steps or 0)
        if device.type == "cpu" and not checkpoint and work > CPU_DAY:  # said before any download
            watcher.say(f"This budget is meant for a GPU, and a CPU will need days or more. {QUICKER}")
        loss = Loss(recipe.loss, self._device)
        parts = choose_parts(recipe, network, ops, processes.count)
        part = recipe.cut_into(parts * processes.count)
        self._task = self._new_task(part)
        self._learner = Learner(part, network, ops, self._task, loss, parts, processes)
        self._progress = self._resumed(checkpoint) if checkpoint else Progress()
        self._examples: list[Example] = []
        self._validation_cost = 0.0
        self._card: Path | None = None
        watcher.say(
            f"Training {count:,} parameters on {self._task.description}, "
            f"with the {self._backend} backend on {f'{processes.count} x ' * (processes.count > 1)}{self._device}"
        )

    def finish(self) -> Outcome:
        progress, budget = self._progress, self._recipe.budget
        if not progress.bicubic:
            self._validate()
        first_step, first_second, stopped_by = progress.step, progress.seconds, 0
        with _noting_signals(self._watcher) as signals, self._watcher.watching() as show:
            began, saved, estimated = None, first_second, False
            while (spent := budget.spent(progress.step, progress.seconds)) < 1 and not stopped_by:
                self._step(spent)
                began = began or time.monotonic()  # the first step compiles, so the clock starts after it
                clock = first_second + time.monotonic() - began
                progress.seconds, stop = self._processes.greatest(clock, max(signals, default=0))
                stopped_by = int(stop)
                if progress.step == first_step + 1:
                    continue
                status = self._status(progress.step - first_step - 1, progress.seconds - first_second)
                if not estimated and progress.seconds - first_second > ESTIMATE_AFTER:
                    estimated = True
                    self._estimate(status)
                validating = self._validation_is_due(status.spent)
                # A save validates too, so one that is nearly due comes forward.
                if progress.seconds - saved >= 60 * self._recipe.report.minutes * (0.9 if validating else 1):
                    saved = progress.seconds
                    self._save()
                elif validating:
                    self._validate()
                show(status)
            self._save()
        return Outcome(progress, stopped_by)

    def _step(self, spent: float) -> None:
        progress = self._progress
        before = self._learner.snapshot() if progress.wants_snapshot else None
        try:
            loss, taken = self._learner.step(progress.step, self._pace(spent))
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise HimambaError(
                f"{self._device}: out of memory; cut the batch with --set batch.parts=N, or lower batch.crop"
            ) from error
        verdict = progress.judge(loss, taken)
        if verdict == "good" and before:
            self._learner.good = before
            progress.note_kept()
        elif verdict == "go back":
            self._learner.go_back()
            self._watcher.say(
                f"The loss stayed bad ({loss:.3g}) up to step {progress.step:,}: going back to the weights of step "
                f"{progress.good_step:,}, at {progress.caution:.0%} of the rates"
            )

    def _pace(self, spent: float) -> float:
        return scheduled(self._recipe.optimiser, self._progress.step, spent) * self._progress.caution

    def _status(self, steps: int, seconds: float) -> Status:
        progress, budget, speed = self._progress, self._recipe.budget, steps / max(seconds, 1e-9)
        left = (budget.steps - progress.step) / speed if budget.steps else 60 * (budget.minutes or 0) - progress.seconds
        return Status(progress, budget.spent(progress.step, progress.seconds), speed, max(left, 0))

    def _estimate(self, status: Status) -> None:
        left, steps = status.seconds_left, round(status.seconds_left * status.steps_per_second)
        if 30 < left < 2 * DAY:
            self._watcher.say(f"About {timedelta(seconds=round(left))} to go here, for {steps:,} more steps")
        elif left >= 2 * DAY:
            self._watcher.say(f"About {left / DAY:,.0f} days to go here. {QUICKER}")

    def _validation_is_due(self, spent: float) -> bool:
        """Twenty times in a run, as long as that takes under a twentieth of its time."""
        last = self._progress.rows[-1] if self._processes.leads else None
        return bool(
            last
            and spent - self._recipe.budget.spent(last.step, last.seconds) >= 0.0499
            and self._progress.seconds - last.seconds > 20 * self._validation_cost
        )

    def _validate(self) -> None:
        progress, began = self._progress, time.monotonic()
        if not self._processes.leads or (self._examples and progress.rows[-1].step == progress.step):
            return
        with torch.no_grad():
            ops = load_backend(self._backend, self._device)
            self._examples = list(self._task.examples(self._learner.averaged(progress.ailing), ops))
        row = Row(
            step=progress.step,
            seconds=progress.seconds,
            loss=progress.loss,
            pace=self._pace(self._recipe.budget.spent(progress.step, progress.seconds)),
            psnr=reports.scores(self._examples),
        )
        self._validation_cost = time.monotonic() - began if progress.bicubic else 0  # the first compiles
        progress.rows = [*(earlier for earlier in progress.rows if earlier.step < row.step), row]
        progress.bicubic = progress.bicubic or reports.scores(self._examples, reports.bicubic)

    def _save(self) -> None:
        if not self._processes.leads:
            return
        progress, folder = self._progress, self._folder
        self._validate()
        save_checkpoint(Checkpoint(self._recipe, self._task.fingerprint, progress, self._learner.tensors()), folder)
        card = export(self._learner.averaged(progress.ailing), self._recipe, self._task.description, progress, folder)
        if card != self._card and card.name == SPARE_CARD:
            self._watcher.say(f"The exported card has been edited, so it stays; the present scores are in {card}")
        self._card = card
        reports.write_metrics(progress, folder)
        reports.draw_samples(self._examples, folder)
        reports.draw_curves(progress, folder)

    def _new_task(self, recipe: Recipe) -> Task:
        if recipe.model.architecture == "vsrm":
            from himamba_cli.training.clips import Clips

            return Clips(recipe, self._device, self._watcher)
        return Stills(recipe, self._device, self._backend, self._watcher)

    def _resumed(self, checkpoint: Checkpoint) -> Progress:
        same_pictures = checkpoint.fingerprint == self._task.fingerprint
        if not same_pictures and checkpoint.recipe.data.pictures != self._recipe.data.pictures:
            raise HimambaError(f"{self._folder}: it holds a run on other pictures; choose another --out")
        if not same_pictures or checkpoint.recipe.report.crop != self._recipe.report.crop:
            changed = "report.crop has" if same_pictures else "The pictures have"
            self._watcher.say(f"{changed} changed since this run began, so held-out scores start afresh")
            checkpoint.progress.forget_scores()
        expected = {name: tensor.shape for name, tensor in self._learner.tensors().items()}
        if expected != {name: tensor.shape for name, tensor in checkpoint.tensors.items()}:
            raise HimambaError(f"{self._folder}: it holds a run of another model; choose another --out")
        self._learner.restore(checkpoint.tensors)
        progress = checkpoint.progress
        if self._recipe.budget.spent(progress.step, progress.seconds) < 1:
            self._watcher.say(f"Going on from step {progress.step:,} in {self._folder}")
        else:
            self._watcher.say(f"The run in {self._folder} has spent its budget; a larger one trains it on")
        return progress


@contextmanager
def _noting_signals(messages: Messages) -> Iterator[list[int]]:
    """Note Ctrl-C and SIGTERM, so that the step can end and be saved. A second Ctrl-C stops at once."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        # From a thread, since the signal may have broken into a write to the terminal.
        Thread(target=messages.say, args=("Saving after this step; Ctrl-C again stops without saving",)).start()

    before = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)

"""How far a run has come, and whether its loss is healthy."""

import math
from typing import Literal

from pydantic import BaseModel

from himamba_cli.errors import HimambaError

BAD_FACTOR, GOOD_FACTOR = 3, 1.5  # times the best smoothed loss
FLOOR = 0.02
PATIENCE = 25  # bad steps in a row
KEEP_EVERY = 100  # steps
SLOWDOWN = 0.6
MOST_RETURNS = 6  # to one state


class Row(BaseModel):
    step: int
    seconds: float
    loss: float | None
    pace: float
    psnr: dict[int, float]  # by scale; empty if the held-out pictures have changed since


class Progress(BaseModel):
    step: int = 0
    seconds: float = 0
    loss: float | None = None  # smoothed, over the good steps
    skipped: int = 0
    bad_in_a_row: int = 0
    returns: int = 0
    returns_to_this_state: int = 0
    kept_at: int = 0  # or returned at
    good_step: int = 0
    best_loss: float | None = None
    bicubic: dict[int, float] = {}  # PSNR by scale
    rows: list[Row] = []

    @property
    def caution(self) -> float:
        """What the returns to a good state have left of the rates."""
        return SLOWDOWN**self.returns

    @property
    def wants_snapshot(self) -> bool:
        """Whether to copy the state before the next step, whose loss will show if that state is good."""
        return self.step >= self.kept_at + KEEP_EVERY and (self.loss or 0) <= GOOD_FACTOR * (self.best_loss or math.inf)

    @property
    def ailing(self) -> bool:
        return self.bad_in_a_row >= PATIENCE // 3

    @property
    def scored(self) -> list[Row]:
        return [row for row in self.rows if row.psnr]

    def forget_scores(self) -> None:
        """Scores on other pictures compare neither with new ones nor with the new baseline."""
        self.bicubic, self.rows = {}, [row.model_copy(update={"psnr": {}}) for row in self.rows]

    def judge(self, loss: float, taken: bool) -> Literal["good", "bad", "go back"]:
        """Count a step."""
        self.step += 1
        self.skipped += not taken
        # The floor spares a run on nearly flat pictures, whose usual loss is next to nothing.
        if taken and loss <= max(BAD_FACTOR * (self.best_loss or self.loss or math.inf), FLOOR):
            self.loss = loss if self.loss is None else self.loss + (loss - self.loss) * max(1 / self.step, 0.02)
            self.bad_in_a_row = 0
            return "good"
        self.bad_in_a_row += 1
        if self.bad_in_a_row < PATIENCE:
            return "bad"
        if self.returns_to_this_state == MOST_RETURNS:
            raise HimambaError(
                f"the loss went bad {MOST_RETURNS + 1} times after step {self.good_step:,}; "
                "start again with lower optimiser.muon and optimiser.adam"
            )
        self.returns, self.returns_to_this_state = self.returns + 1, self.returns_to_this_state + 1
        self.bad_in_a_row, self.kept_at, self.loss = 0, self.step, self.best_loss or self.loss
        return "go back"

    def note_kept(self) -> None:
        """The state before the step just judged is now the last good one."""
        self.kept_at = self.good_step = self.step - 1
        self.returns_to_this_state, self.best_loss = 0, min(self.best_loss or math.inf, self.loss or 0)

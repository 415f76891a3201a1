"""How far a run has come, and whether its loss is healthy."""

import math
from typing import Literal

from pydantic import BaseModel

from himamba_cli.errors import HimambaError

BAD_FACTOR = 3  # times the usual loss
PATIENCE = 25  # bad steps in a row
KEEP_EVERY = 100  # steps
SLOWDOWN = 0.6
MOST_RETURNS = 6  # to one state


class Row(BaseModel):
    step: int
    seconds: float
    loss: float | None
    pace: float
    psnr: dict[int, float]  # by scale


class Progress(BaseModel):
    step: int = 0
    seconds: float = 0
    loss: float | None = None  # smoothed, over the good steps
    skipped: int = 0
    bad_in_a_row: int = 0
    returns: int = 0
    returns_to_this_state: int = 0
    since_kept: int = 0
    good_step: int = 0
    good_loss: float | None = None
    bicubic: dict[int, float] = {}  # PSNR by scale
    rows: list[Row] = []

    @property
    def caution(self) -> float:
        """What the returns to a good state have left of the rates."""
        return SLOWDOWN**self.returns

    def judge(self, loss: float, taken: bool) -> Literal["keep", "go back"] | None:
        """Count a step, and say what to do with the state after it."""
        self.step += 1
        self.skipped += not taken
        usual = min(self.loss or math.inf, self.good_loss or math.inf)
        # The floor spares a run that starts on a flat picture, whose loss is near zero.
        if taken and loss <= max(BAD_FACTOR * usual, 0.02 if self.step > PATIENCE else 1):
            self.loss = loss if self.loss is None else self.loss + (loss - self.loss) * max(1 / self.step, 0.02)
            self.bad_in_a_row, self.since_kept = 0, self.since_kept + 1
            if self.since_kept < KEEP_EVERY:
                return None
            self.since_kept, self.returns_to_this_state, self.good_step, self.good_loss = 0, 0, self.step, self.loss
            return "keep"
        self.bad_in_a_row += 1
        if self.bad_in_a_row < PATIENCE:
            return None
        if self.returns_to_this_state == MOST_RETURNS:
            raise HimambaError(
                f"the loss went bad {MOST_RETURNS + 1} times after step {self.good_step:,}; "
                "start again with lower optimiser.muon and optimiser.adam"
            )
        self.returns, self.returns_to_this_state = self.returns + 1, self.returns_to_this_state + 1
        self.bad_in_a_row, self.since_kept, self.loss = 0, 0, self.good_loss or self.loss
        return "go back"

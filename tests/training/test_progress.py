import math

import pytest

from himamba_cli.errors import HimambaError
from himamba_cli.training.progress import KEEP_EVERY, PATIENCE, Progress


def verdicts(progress, losses):
    found = []
    for loss in losses:
        wanted = progress.wants_snapshot
        found.append(progress.judge(loss, math.isfinite(loss)))
        if wanted and found[-1] == "good":
            progress.note_kept()
    return found


def test_spikes_are_forgiven():
    progress = Progress()
    assert "go back" not in verdicts(progress, [0.03, 0.05, math.nan, 0.01, 5] * 100)
    assert progress.skipped == 100 and progress.loss == pytest.approx(0.03, rel=0.1)


@pytest.mark.parametrize("bad", [math.nan, 0.5])
def test_a_state_is_good_only_if_its_own_loss_was(bad):
    progress = Progress()
    assert verdicts(progress, [0.03] * 2 * KEEP_EVERY + [bad] * PATIENCE)[-2:] == ["bad", "go back"]
    assert (progress.good_step, progress.caution) == (KEEP_EVERY, 0.6)


def test_a_slow_climb_is_caught_and_not_kept():
    progress = Progress()
    found = verdicts(progress, [0.03] * 200 + [0.03 * 1.002**step for step in range(600)])
    assert "go back" in found and progress.good_step <= 450


def test_a_run_that_never_recovers_ends():
    with pytest.raises(HimambaError, match="lower optimiser"):
        verdicts(Progress(), [math.inf] * 1000)

import pytest
from rich.progress import Progress

from himamba_cli.commands.advice import LongJobAdvice


@pytest.mark.parametrize(
    ("model", "seconds", "expected"),
    [("S-photo", 3609, "About 1:00:00 to go; -m N-photo"), ("S", 500, ""), ("N-photo", 3600, ""), ("./mine", 3600, "")],
)
def test_only_a_long_job_on_a_slower_model_gets_advice_and_only_once(model, seconds, expected, capsys):
    now = 0
    bar, advice = Progress(get_time=lambda: now, disable=True), LongJobAdvice(model)
    task = bar.add_task("", total=seconds)
    for now in range(1, 30):  # noqa: B007
        bar.advance(task)
        advice.consider(bar.tasks[0])
    lines = capsys.readouterr().err.splitlines()
    assert [line[: len(expected)] for line in lines] == [expected] * bool(expected)

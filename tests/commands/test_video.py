from fractions import Fraction
from pathlib import Path

import pytest

from himamba_cli.commands import video
from himamba_cli.commands.advice import LongJobAdvice
from himamba_cli.commands.console import progress_bar


@pytest.mark.parametrize(("text", "value"), [("90", 90), ("1:30", 90), ("1:01:30.5", Fraction(7381, 2)), (".25", 0.25)])
def test_times(text, value):
    assert video.seconds("--start", text) == value


@pytest.mark.parametrize(
    "arguments",
    ["--start 1m", "--duration 0", "-s 0", "-s 2 --width 9", "--codec xvid", "--codec ffv1 --crf 3", "-x slow"],
)
def test_wrong_usage(himamba, arguments):
    result = himamba("video", "film.mp4", *arguments.split())
    assert result.status == 2 and result.err.count("\n") == 1


def test_the_time_left_counts_a_whole_window_before_its_first_frame_comes(monkeypatch, capsys):
    now = 0
    monkeypatch.setattr(video, "monotonic", lambda: now)
    bar = progress_bar()
    bar.get_time = lambda: now
    report = video.Report(Path("a.mp4"), bar, LongJobAdvice("N"))
    report.upscaling("", 0, 1000)
    now = 96
    report.computed(48)
    report.advance()
    assert capsys.readouterr().err == "frame 48/1000, 0.50 fps, 0:31:44 left\n"
    assert bar.tasks[0].time_remaining == pytest.approx(1904, abs=2)

from fractions import Fraction

import pytest

from himamba_cli.commands.video import seconds


@pytest.mark.parametrize(("text", "value"), [("90", 90), ("1:30", 90), ("1:01:30.5", Fraction(7381, 2)), (".25", 0.25)])
def test_times(text, value):
    assert seconds("--start", text) == value


@pytest.mark.parametrize(
    "arguments",
    ["--start 1m", "--duration 0", "-s 0", "-s 2 --width 9", "--codec xvid", "--codec ffv1 --crf 3", "-x slow"],
)
def test_wrong_usage(himamba, arguments):
    result = himamba("video", "film.mp4", *arguments.split())
    assert result.status == 2 and result.err.count("\n") == 1

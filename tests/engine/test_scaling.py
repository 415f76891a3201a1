import pytest

from himamba_cli.engine.scaling import passes


@pytest.mark.parametrize(
    ("scales", "size", "expected"),
    [
        ((2, 3, 4), (50, 50), (2,)),
        ((2, 3, 4), (100, 100), (2,)),
        ((2, 3, 4), (250, 150), (3,)),
        ((2, 3, 4), (401, 401), (4,)),
        ((2, 3, 4), (600, 600), (2, 3)),
        ((2, 3, 4), (800, 800), (2, 4)),
        ((2, 3, 4), (1600, 1600), (4, 4)),
        ((2, 3, 4), (100, 10000), (4,)),
        ((4,), (200, 200), (4,)),
        ((2,), (400, 400), (2, 2)),
        ((1, 2), (100, 100), (1,)),
        ((1,), (400, 400), (1,)),
    ],
)
def test_the_heads_chosen_for_100_by_100(scales, size, expected):
    assert passes(scales, (100, 100), size) == expected

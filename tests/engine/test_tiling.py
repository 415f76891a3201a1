from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from himamba_cli.engine.rows import collected, rows_of
from himamba_cli.engine.tiling import OVERLAP, SMALLEST_TILE, split_by_area, split_by_side, tiled


def check(axis, total, grid):
    assert axis.starts[0] == 0 and axis.starts[-1] + axis.length == total
    assert all(start % grid == 0 for start in axis.starts)
    assert all(before + axis.length - start >= OVERLAP for before, start in pairwise(axis.starts))


@given(st.integers(9, 5000), st.integers(1, 600), st.sampled_from([1, 2, 4, 8, 16]))
def test_tiles_cover_a_side_overlap_and_start_on_the_grid(total, side, grid):
    check(split_by_side(total, side, grid), total, grid)


@given(st.integers(9, 20000), st.integers(9, 20000), st.integers(SMALLEST_TILE, 3_000_000), st.integers(0, 5000))
def test_tiles_keep_to_their_area_and_height(height, width, pixels, tallest):
    rows, columns = split_by_area((height, width), pixels, tallest, 4)
    check(rows, height, 4)
    check(columns, width, 4)
    assert (rows.length - 8) * (columns.length - 8) <= pixels
    assert rows.length - 8 <= max(tallest, 48)
    if height * width <= pixels and height <= tallest:
        assert rows.starts == columns.starts == (0,)


@pytest.mark.parametrize("size", [(3008, 4008), (1088, 1928), (728, 1288), (108, 9000), (9000, 108)])
def test_little_work_is_done_twice(size):
    rows, columns = split_by_area(size, 512 * 512, 10000, 4)
    assert rows.work * columns.work < 1.08 * size[0] * size[1]


def test_tiles_that_disagree_are_faded_into_each_other():
    axes = split_by_side(100, 50, 4), split_by_side(100, 50, 4)
    levels = iter([0.0, 1.0, 1.0, 0.0])
    strips = tiled(rows_of(torch.zeros(1, 1, 100, 100)), axes, 1, lambda tile: tile + next(levels))
    result = collected(strips, 100)[0, 0]
    assert (result[0, 0], result[0, -1], result[-1, 0], result[-1, -1]) == (0, 1, 1, 0)
    assert max(result.diff(dim=dim).abs().max() for dim in (0, 1)) <= 1 / 8 + 1e-6

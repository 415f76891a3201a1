import psutil
import pytest
import torch
from stand_ins import tiny_network, trivial_network

from himamba_cli.engine import Engine
from himamba_cli.errors import HimambaError
from himamba_cli.evaluation import speed
from himamba_cli.evaluation.cost import multiply_adds_per_pixel
from himamba_cli.evaluation.timing import Job, panning_shot, stock_call
from himamba_cli.models.catalogue import load_model


def test_multiply_adds_match_a_count_by_hand_and_the_papers():
    assert multiply_adds_per_pixel(trivial_network(), 2) == 9 * 3 * (3 + 3 + 12)
    assert multiply_adds_per_pixel(load_model("S"), 2) * 640 * 360 == pytest.approx(274e9, rel=0.05)


def test_memory_is_each_rows_own(trivial_weights):
    ballast = torch.ones(150_000_000)
    large, small = (
        speed.measure_speed(Job(str(trivial_weights), "reference", "cpu", side, side, 4)) for side in (640, 16)
    )
    assert large.peak_mb - small.peak_mb > 3 * 4 * (4 * 640) ** 2 / 1e6
    assert 50 < small.peak_mb < (psutil.Process().memory_info().rss - ballast.nbytes / 2) / 1e6


@pytest.mark.parametrize(
    ("device", "ms_per_pixel", "widths"), [("cpu", 0.001, [80, 160, 320]), ("cpu", 1, [80]), ("cuda:0", 1, [320])]
)
def test_a_cpu_stops_at_sizes_that_are_quick(monkeypatch, device, ms_per_pixel, widths):
    monkeypatch.setattr(
        speed, "measure_speed", lambda job: speed.Speed(job, [job.width * job.height * ms_per_pixel], 1)
    )
    assert [row.job.width for row in speed.measure_speeds(Job("S", "auto", device, 0, 0, 4), [], 1, 1e6)] == widths


def test_a_very_heavy_model_gets_a_smaller_input(monkeypatch):
    monkeypatch.setattr(speed, "measure_speed", lambda job: speed.Speed(job, [1], 1))
    [row] = speed.measure_speeds(Job("VSRM", "auto", "cpu", 0, 0, 4), [], 24, 5e7)
    assert row.job.width * row.job.height * 24 * 5e7 == pytest.approx(speed.HEAVIEST_START, rel=0.2)


def test_a_row_that_fails_gives_one_line():
    with pytest.raises(HimambaError, match=r"^nothing on cpu at 8x8: cannot be timed .*no such model.*$"):
        speed.measure_speed(Job("nothing", "cpu", "cpu", 8, 8, 4))


def test_the_stock_call_is_the_plain_model_in_half_precision():
    network, images = tiny_network(), panning_shot(1, 9, 12)
    result = stock_call(Engine(network, backend="reference"), images, 2, compiled=False)()
    assert result.dtype == torch.float16
    torch.testing.assert_close(result.float(), network(images, 2), atol=5e-3, rtol=0)

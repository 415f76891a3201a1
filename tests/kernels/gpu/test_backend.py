import math
import multiprocessing
import random
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec

import pytest
import torch
from kernels.gpu import comparisons

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="needs triton")

PRECISE, HALF = True, False
TOLERANCE = {PRECISE: 2e-4, HALF: 2e-2}  # of a whole tensor's norm; in training the scan's output has 8 bits


@pytest.fixture(scope="module")
def run():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), comparisons.prepare_process) as process:
        yield lambda function, *arguments, **options: process.submit(function, *arguments, **options).result()


def beyond(tolerance, errors):
    return {name: error for name, error in errors.items() if not error < tolerance}


@pytest.mark.parametrize(
    ("grid", "channels", "states", "direction"),
    [
        ((1, 1, 1), 5, 1, (False, False)),
        ((2, 3, 7), 20, 3, (True, True)),  # chunks that cross several lines, several chunks to a warp
        ((1, 1, 11), 16, 2, (True, False)),
        ((1, 11, 1), 16, 2, (False, True)),
        ((1, 5, 2), 72, 16, (True, False)),  # channels in two parts
        ((37, 1, 3), 8, 2, (False, True)),  # many short sequences
        ((1, 7, 13), 16, 2, (True, True)),  # chunks in several groups
    ],
)
def test_scan_and_its_gradients(run, grid, channels, states, direction):
    assert not beyond(TOLERANCE[PRECISE], run(comparisons.scan, grid, channels, states, direction))


def test_scan_gradients_survive_long_chunks_that_forget_fast(run):
    assert not beyond(2e-3, run(comparisons.scan_in_long_chunks))


@pytest.mark.parametrize(("chunks", "from_end"), [(2, False), (83, False), (83, True)])
def test_states_are_carried_across_chunks(run, chunks, from_end):
    assert run(comparisons.carry, 2, chunks, from_end) < 1e-5


@pytest.mark.parametrize(
    ("grid", "channels", "states", "expansion", "region", "direction", "precise"),
    [
        ((1, 3, 5), 60, 8, 2, (30, 4, 0), (True, False), HALF),
        ((2, 5, 7), 16, 2, 1, (15, 3, 1), (False, True), PRECISE),
        ((1, 1, 1), 15, 4, 1.5, None, (False, False), HALF),
        ((1, 2, 3), 70, 2, 2, (20, 1, 0), (True, True), HALF),  # wider than a tile, and than a warp of the scan
    ],
)
def test_mixer_and_its_gradients(run, grid, channels, states, expansion, region, direction, precise):
    errors = run(comparisons.mixer, grid, channels, states, expansion, region, direction, precise)
    assert not beyond(TOLERANCE[precise], errors)


def test_a_scan_output_too_large_for_half_precision_stays_right(run):
    arguments = (1, 3, 7), 16, 4, 2, None, (False, False), HALF, comparisons.make_scan_output_huge
    assert not beyond(TOLERANCE[HALF], run(comparisons.mixer, *arguments))


def test_without_gradients_it_overflows_visibly(run):
    assert run(comparisons.overflow_without_gradients) == [False, True]


def test_tiny_deltas_are_not_rounded_away(run):
    arguments = (1, 3, 7), 16, 4, 2, None, (False, False), PRECISE, comparisons.make_deltas_tiny
    assert not beyond(TOLERANCE[PRECISE], run(comparisons.mixer, *arguments))


@pytest.mark.parametrize(
    ("grid", "channels", "hidden", "with_skip", "precise"),
    [((2, 5, 7), 60, 90, True, HALF), ((1, 1, 1), 32, 17, False, PRECISE), ((1, 2, 9), 70, 72, True, PRECISE)],
)
def test_gated_ffn_and_its_gradients(run, grid, channels, hidden, with_skip, precise):
    assert not beyond(TOLERANCE[precise], run(comparisons.ffn, grid, channels, hidden, with_skip, precise))


@pytest.mark.parametrize("seed", range(4))
def test_sliding_reaches_every_pixel_of_any_shape(run, seed):
    shapes = random.Random(seed)
    grid = shapes.randint(1, 3), shapes.randint(1, 9), shapes.randint(1, 20)
    assert not beyond(TOLERANCE[HALF], run(comparisons.ffn, grid, 16, 16, True, HALF))


@pytest.mark.parametrize(
    ("grid", "inputs", "outputs", "residual_type", "precise"),
    [
        ((2, 9, 11), 60, 60, torch.float16, HALF),
        ((1, 1, 3), 5, 20, torch.float32, HALF),
        ((1, 3, 2), 70, 9, torch.float16, HALF),
    ],
)
def test_convolution_and_its_gradients(run, grid, inputs, outputs, residual_type, precise):
    assert not beyond(2e-3, run(comparisons.convolution, grid, inputs, outputs, residual_type, precise))


@pytest.mark.parametrize(("grid", "channels", "size"), [((2, 9, 11), 60, 4), ((1, 1, 2), 70, 3)])
def test_regions_and_their_gradients(run, grid, channels, size):
    assert not beyond(TOLERANCE[PRECISE], run(comparisons.regions, grid, channels, size, PRECISE))


@pytest.mark.parametrize(
    ("precise", "config"),
    [(PRECISE, {"depths": (2,)}), (HALF, {"depths": (1,), "fusion": "upsample", "channel_attention": True})],
)
def test_every_gradient_of_a_network(run, precise, config):
    errors = run(comparisons.network, precise, channels=12, states=2, expansion=1, region=2, **config)
    assert not beyond(max(TOLERANCE[precise], 4e-4), errors)


def test_trained_s_agrees_with_the_reference(run):
    decibels = run(comparisons.trained_agreement, *((47, 41) if torch.cuda.is_available() else (2, 5)))
    assert 60 < decibels < math.inf


def test_weights_are_folded_again_only_after_they_change(run):
    seen = run(comparisons.after_changes)
    assert not beyond(TOLERANCE[PRECISE], {change: error for change, (error, _) in seen.items()})
    assert [change for change, (_, folded) in seen.items() if not folded] == ["nothing", "features in place"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_captured_step_follows_the_parameters(run):
    assert run(comparisons.graph_replay) < TOLERANCE[HALF]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("precise", [HALF, PRECISE])
@pytest.mark.parametrize(("channels", "states"), [(16, 2), (48, 8), (60, 8), (120, 16), (180, 8)])
def test_every_width_on_a_picture_that_fills_the_gpu(run, channels, states, precise):
    errors = run(comparisons.mixer, (2, 97, 130), channels, states, 2, (channels // 2, 4, 0), (True, True), precise)
    errors |= {
        f"ffn {name}": x
        for name, x in run(comparisons.ffn, (2, 97, 130), channels, 2 * channels, True, precise).items()
    }
    assert not beyond(5e-3 if precise else TOLERANCE[HALF], errors)

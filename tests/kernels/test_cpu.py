import copy
import multiprocessing
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from himamba_cli.kernels.cpu import CpuBackend
from himamba_cli.kernels.cpu.ffn import STRIP
from himamba_cli.kernels.cpu.memory import RECYCLED, new_tensor
from himamba_cli.kernels.cpu.simd import AVX512, BFLOAT16
from himamba_cli.kernels.layers import Fusion, GatedFFN, Mixer
from himamba_cli.kernels.reference import REFERENCE
from himamba_cli.models.himamba import DIRECTIONS, HiMamba, HiMambaConfig

# Error over the largest value: float32 is limited by the cubic exp2, and bfloat16 has 8 bits.
TOLERANCES = {True: 2e-3, False: 4e-2}
SHAPES = [(1, 1, 1), (2, 3, 5), (1, 7, 53), (3, 50, 11)]

both_precisions = pytest.mark.parametrize("precise", [True, False])


@pytest.fixture(autouse=True)
def seeded_on_three_threads():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(threads)


def shaken(layer):
    for value in layer.parameters():
        value.data += 0.1 * torch.randn_like(value)
    return layer


def leaf(*shape):
    return torch.randn(*shape, requires_grad=True)


def assert_agrees(operation, leaves, precise):
    """The result, with and without recording, and the gradient of every leaf."""
    expected, ops = operation(REFERENCE), CpuBackend(precise)
    pull = torch.randn_like(expected)
    wanted = (expected, expected, *torch.autograd.grad(expected, leaves, pull))
    with torch.no_grad():
        plain = operation(ops)
    result = operation(ops)
    for index, (got, want) in enumerate(
        zip((plain, result, *torch.autograd.grad(result, leaves, pull)), wanted, strict=True)
    ):
        assert got.shape == want.shape
        assert (got - want).abs().max() <= TOLERANCES[precise] * want.abs().max() + 1e-6, index


@both_precisions
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(
    ("shape", "channels", "states", "size"),
    list(zip(SHAPES, (60, 15, 48, 24), (8, 16, 3, 4), (4, 1, 8, 4), strict=True)),
)
def test_mixer(shape, channels, states, size, direction, precise):
    layer, up = shaken(Mixer(channels, states)), nn.Linear(7, channels, bias=False)
    x, skip, share = leaf(*shape, channels), leaf(channels), leaf(channels)
    regions = leaf(shape[0], shape[1] // size + 1, shape[2] // size + 1, 7)
    leaves = [x, skip, share, regions, up.weight, *layer.parameters()]
    assert_agrees(lambda ops: ops.mixer(x, layer, direction, skip, Fusion(regions, up, share, size)), leaves, precise)


@pytest.mark.parametrize("time_bias", [-7.0, -2.0])
@pytest.mark.parametrize("shape", [(1, 40, 45), (2, 31, 37)])
def test_threads_that_start_inside_a_picture_get_its_state(shape, time_bias):
    layer, x = shaken(Mixer(20, 4, expansion=1.5)), leaf(*shape, 20)
    layer.dt_proj.bias.data.fill_(time_bias)
    layer.D.data.zero_()
    assert_agrees(lambda ops: ops.mixer(x + 1, layer, DIRECTIONS[3]), [x], True)


@both_precisions
@pytest.mark.parametrize(
    ("shape", "channels", "hidden"), list(zip(SHAPES, (60, 15, 180, 32), (90, 7, 360, 32), strict=True))
)
def test_gated_ffn(shape, channels, hidden, precise):
    layer, x, skip = shaken(GatedFFN(channels, hidden)), leaf(*shape, channels), leaf(channels)
    assert_agrees(lambda ops: ops.gated_ffn(x, layer, skip), [x, skip, *layer.parameters()], precise)


@both_precisions
@pytest.mark.parametrize(
    ("shape", "channels", "outputs"), list(zip(SHAPES, (60, 15, 1, 33), (60, 80, 17, 2), strict=True))
)
def test_conv(shape, channels, outputs, precise):
    layer, x, residual = nn.Conv2d(channels, outputs, 3, padding=1), leaf(*shape, channels), leaf(*shape, outputs)
    assert_agrees(lambda ops: ops.conv(x, layer, residual), [x, residual, *layer.parameters()], precise)


@pytest.mark.parametrize(("shape", "scale"), list(zip(SHAPES, (4, 3, 2, 1), strict=True)))
def test_stem_and_head(shape, scale):
    stem, head = nn.Conv2d(3, 20, 3, padding=1), nn.Conv2d(20, 3 * scale**2, 3, padding=1)
    image = leaf(shape[0], 3, *shape[1:])
    leaves = [image, *stem.parameters(), *head.parameters()]
    assert_agrees(lambda ops: ops.head(ops.stem(image, stem), head, scale), leaves, True)


@pytest.mark.parametrize(
    ("shape", "direction"), list(zip([*SHAPES[:2], (1, 30, 53), SHAPES[3]], DIRECTIONS, strict=True))
)
def test_scan(shape, direction):
    u, delta, A, B, C = leaves = leaf(*shape, 37), leaf(*shape, 37), leaf(37, 16), leaf(*shape, 16), leaf(*shape, 16)
    assert_agrees(lambda ops: ops.scan(u, (delta - 3).exp(), -A.exp(), B, C, direction), leaves, True)


@pytest.mark.parametrize("width", [STRIP, STRIP + 1, 2 * STRIP + 50])
def test_gated_ffn_leaves_no_seam_between_strips(width):
    layer, x = shaken(GatedFFN(12, 10)), leaf(2, 3, width, 12)
    assert_agrees(lambda ops: ops.gated_ffn(x, layer), [x], True)


@pytest.mark.parametrize(("shape", "size"), list(zip([*SHAPES, (2, 130, 99)], (4, 1, 8, 4, 3), strict=True)))
def test_regions(shape, size):
    layer, x = nn.Linear(21, 9), leaf(*shape, 21)
    assert_agrees(lambda ops: ops.regions(x, layer, size), [x, *layer.parameters()], True)


@pytest.mark.parametrize("value", [0.0, 1e-12, -1.0, 1e12])
@torch.no_grad()
def test_conv_with_every_term_alike_neither_overflows_nor_vanishes(value):
    layer, x = nn.Conv2d(180, 4, 3, padding=1, bias=False), torch.full((1, 3, 9, 180), value)
    layer.weight.fill_(0.37)
    assert torch.allclose(CpuBackend().conv(x, layer), REFERENCE.conv(x, layer), rtol=1e-2, atol=0)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@torch.no_grad()
def test_conv_shows_a_broken_value_just_where_it_reaches(value):
    layer, x = nn.Conv2d(20, 8, 3, padding=1), torch.randn(1, 5, 9, 20)
    x[0, 2, 4, 7] = value
    assert torch.equal(CpuBackend().conv(x, layer).isfinite(), REFERENCE.conv(x, layer).isfinite())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_change_to_any_parameter_goes_unseen(mode):
    with mode():
        network, kept = HiMamba(HiMambaConfig(channels=8, depths=(1,), scales=(2,))), CpuBackend()
        image = torch.rand(1, 3, 9, 9)
        before = network(image, 2, kept)
        for name, parameter in network.named_parameters():
            parameter.data += 0.3 * torch.randn_like(parameter)  # which torch does not count as a change
            after = network(image, 2, kept)
            assert torch.equal(after, network(image, 2, CpuBackend())) and not torch.equal(after, before), name
            before = after


@torch.no_grad()
def test_one_mixer_serves_every_direction_in_turn():
    layer, x, kept = Mixer(8, 4), torch.randn(1, 4, 5, 8), CpuBackend()
    for direction in DIRECTIONS:
        assert torch.equal(kept.mixer(x, layer, direction), CpuBackend().mixer(x, layer, direction))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda ops: pickle.loads(pickle.dumps(ops))])
@torch.no_grad()
def test_a_copy_of_the_backend_outlives_the_original(duplicate):
    layer, x, ops = GatedFFN(8, 8), torch.randn(1, 4, 5, 8), CpuBackend()
    expected, ops = ops.gated_ffn(x, layer), duplicate(ops)
    CpuBackend().gated_ffn(x, GatedFFN(8, 8))  # takes the memory that the original held
    assert torch.equal(ops.gated_ffn(x, layer), expected)


def test_threads_may_share_a_backend_and_a_layer():
    layer, x, ops = Mixer(16, 4), torch.randn(1, 40, 45, 16), CpuBackend()
    mix = torch.no_grad()(lambda direction: ops.mixer(x, layer, direction))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(mix, DIRECTIONS * 8))
    assert all(map(torch.equal, results, [mix(direction) for direction in DIRECTIONS] * 8))


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@torch.no_grad()
def test_a_forked_process_gets_threads_of_its_own():
    layer, x, ops = GatedFFN(8, 8), torch.randn(1, 40, 45, 8), CpuBackend()
    expected = ops.gated_ffn(x, layer)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(not torch.equal(ops.gated_ffn(x, layer), expected)), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_memory_is_used_again_only_once_no_view_of_it_is_left():
    view = new_tensor(RECYCLED.start).numpy()[:1]
    address = view.ctypes.data
    others = [new_tensor(RECYCLED.start) for _ in range(20)]
    assert address not in [x.data_ptr() for x in others]
    del view
    assert address in [x.data_ptr() for x in [new_tensor(RECYCLED.start) for _ in range(20)]]


def test_a_mixer_with_far_more_states_than_channels():
    layer, x = Mixer(8, 512), leaf(1, 3, 48, 8)
    assert_agrees(lambda ops: ops.mixer(x, layer, DIRECTIONS[0]), [x, layer.x_proj.weight], False)


def test_features_of_the_wrong_width_never_reach_a_kernel():
    with pytest.raises(ValueError, match="expected"):
        CpuBackend().gated_ffn(torch.zeros(1, 2, 2, 8), GatedFFN(16, 16))


def assert_passes_as(processor, features, tests):
    settings = {"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": features}
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", tests]
    run = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout


@pytest.mark.skipif(not AVX512, reason="the tests above already ran the portable code")
def test_the_portable_code_for_processors_without_avx512():
    assert_passes_as("haswell", "+avx2,+fma", "mixer or gated_ffn or conv or stem")


@pytest.mark.skipif(not BFLOAT16, reason="needs a processor that has VNNI and does not use it")
def test_the_products_for_processors_with_vnni():
    assert_passes_as("icelake-server", "+avx512f,+avx512dq,+avx512bw,+avx512vl,+avx512vnni", "conv_with or conv_shows")

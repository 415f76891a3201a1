import pytest
import torch
from stand_ins import tiny_network, trivial_network

from himamba_cli.engine import Engine
from himamba_cli.engine.precision import exact_convolutions

IMAGES = torch.rand(1, 3, 9, 60, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_callers_autocast_changes_nothing(backend):
    engine = Engine(tiny_network(), device="cpu", backend=backend, tile=32)
    with torch.autocast("cpu"):
        result = engine.upscale(IMAGES, (22, 150))
    assert torch.equal(result, engine.upscale(IMAGES, (22, 150)))


def test_precise_forbids_cudnn_to_round_on_any_backend_and_puts_the_switch_back():
    engine, seen = Engine(trivial_network(), backend="reference"), []
    engine.network.register_forward_pre_hook(lambda *_: seen.append(torch.backends.cudnn.conv.fp32_precision))
    for precise in (False, True, False):
        engine.upscale(IMAGES, (18, 120), precise=precise)
    assert seen == ["tf32", "ieee", "tf32"] and torch.backends.cudnn.allow_tf32


def test_the_first_of_two_threads_to_finish_leaves_the_switch_to_the_other():
    first, second = exact_convolutions(), exact_convolutions()
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"

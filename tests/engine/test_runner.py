import pytest
import torch
import torch.nn.functional as F
from stand_ins import tiny_network, trivial_network

from himamba_cli.engine import Engine, runner
from himamba_cli.errors import HimambaError, UsageError

IMAGES = torch.rand(3, 3, 150, 170, generator=torch.Generator().manual_seed(0))
EXPECTED = F.interpolate(IMAGES, scale_factor=2, mode="bilinear")


def limited(pixels, error, **options):
    """An engine whose network raises `error` beyond `pixels`, and the list of the sizes it refused."""
    engine, refused = Engine(trivial_network(), device="cpu", backend="reference", **options), []

    def guard(_, inputs):
        if inputs[0][:, 0].numel() > pixels:
            refused.append(inputs[0].shape)
            error()

    engine.network.register_forward_pre_hook(guard)
    return engine, refused


def on_a_gpu():
    raise torch.OutOfMemoryError("CUDA out of memory")


def on_a_cpu():
    torch.empty(1 << 60, dtype=torch.uint8)


@pytest.mark.parametrize("error", [on_a_gpu, on_a_cpu])
@pytest.mark.parametrize("tile", [None, 0])
def test_running_out_of_memory_leads_to_smaller_tiles_once(error, tile):
    engine, refused = limited(9000, error, tile=tile)
    torch.testing.assert_close(engine.upscale(IMAGES, (300, 340)), EXPECTED)
    assert 0 < len(refused) <= 4
    refused.clear()
    engine.upscale(IMAGES, (300, 340))
    assert not refused


def test_no_memory_at_all_is_one_line():
    with pytest.raises(HimambaError, match="out of memory even for the smallest tile"):
        limited(0, on_a_gpu)[0].upscale(IMAGES, (300, 340))


def test_other_errors_are_not_taken_for_lack_of_memory():
    engine, refused = limited(0, lambda: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError):
        engine.upscale(IMAGES, (300, 340))
    assert len(refused) == 1


def test_tiles_follow_free_memory(monkeypatch):
    monkeypatch.setattr(runner, "working_memory", lambda _: 0)
    engine, refused = limited(60 * 60, on_a_gpu)
    torch.testing.assert_close(engine.upscale(IMAGES, (300, 340)), EXPECTED)
    assert not refused


def test_a_whole_picture_that_cannot_fit_is_not_tried(monkeypatch):
    monkeypatch.setattr(runner, "fatal_memory", lambda _: 5_000_000)
    engine, refused = limited(10_000, on_a_cpu, tile=0)
    torch.testing.assert_close(engine.upscale(IMAGES, (300, 340)), EXPECTED)
    assert not refused


def test_an_overflow_in_half_precision_is_done_again_in_full():
    engine = Engine(trivial_network(), device="cpu", backend="reference")
    engine.network.register_forward_hook(lambda _, inputs, result: result if inputs[2].precise else result * torch.nan)
    torch.testing.assert_close(engine.upscale(IMAGES, (300, 340)), EXPECTED)


def test_a_model_that_gives_nan_is_an_error_and_so_is_such_a_picture():
    engine = Engine(trivial_network(), device="cpu", backend="reference")
    with pytest.raises(HimambaError, match="the picture holds values that are not numbers"):
        engine.upscale(IMAGES * torch.nan, (300, 340))
    engine.network.register_forward_hook(lambda _, inputs, result: result * torch.inf)
    with pytest.raises(HimambaError, match="the model gives values that are not numbers"):
        engine.upscale(IMAGES, (300, 340))


def test_devices_that_are_not_there():
    with pytest.raises(UsageError, match="gpu: not a device"):
        Engine(trivial_network(), device="gpu")
    with pytest.raises(HimambaError, match=r"cuda:99: .* no such device"):
        Engine(trivial_network(), device="cuda:99")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_replayed_graphs_give_each_picture_its_own_result():
    engine = Engine(tiny_network(), device="cuda")
    pictures = [image[None, :, :, :width] for image in IMAGES for width in (40, 90)]
    first = [Engine(tiny_network(), device="cuda").upscale(x, (300, 2 * x.shape[3])) for x in pictures]
    for _ in range(2):
        torch.testing.assert_close([engine.upscale(x, (300, 2 * x.shape[3])) for x in pictures], first)
    assert len(engine._runner.graphs.recordings) == 2

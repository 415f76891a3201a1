import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from stand_ins import tiny_network, trivial_network

from himamba_cli.engine import Engine
from himamba_cli.engine import engine as engine_module
from himamba_cli.errors import UsageError


def trivial(scales=(2, 3, 4), **options):
    return Engine(trivial_network(scales), device="cpu", backend="reference", **options)


def noise(*shape, seed=0):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


def bilinear(images, scale):
    return F.interpolate(images, scale_factor=scale, mode="bilinear")


def batches_seen(engine):
    shapes = []
    engine.network.register_forward_pre_hook(lambda _, inputs: shapes.append(tuple(inputs[0].shape)))
    return shapes


def close(a, b, tolerance=1e-5):
    torch.testing.assert_close(a, b, atol=tolerance, rtol=0)


@pytest.mark.parametrize("size", [(1, 1), (3, 5), (30, 97)])
def test_the_picture_is_mirrored_four_pixels_outward(size):
    image, network = noise(1, 3, *size), tiny_network()
    mirrored = torch.from_numpy(np.pad(image.numpy(), ((0, 0), (0, 0), (4, 4), (4, 4)), "symmetric"))
    expected = network(mirrored, 3)[..., 12:-12, 12:-12].clamp(0, 1)
    close(Engine(network, device="cpu", backend="reference").upscale(image, (3 * size[0], 3 * size[1])), expected)


@settings(max_examples=30)
@given(st.integers(1, 150), st.integers(1, 150), st.sampled_from([1, 3]), st.integers(1, 70), st.integers(2, 4))
def test_tiles_fit_together_exactly(height, width, channels, tile, scale):
    images, counted = noise(2, channels, height, width), []
    result = trivial(tile=tile).upscale(images, (height * scale, width * scale), progress=counted.append)
    close(result, bilinear(images, scale), 1e-4)
    assert sum(counted) == 2 * height * width


@settings(max_examples=30)
@given(
    st.tuples(st.integers(1, 4), st.integers(1, 70), st.integers(1, 70)),
    st.tuples(st.integers(1, 300), st.integers(1, 300)),
)
def test_strips_read_each_row_once_and_equal_the_whole(shape, size):
    image, asked = noise(*shape), []

    def read(top, bottom):
        asked.extend(range(top, bottom))
        return image[:, top:bottom]

    streamed = torch.cat(list(trivial(tile=32).strips(read, shape, size)), 1)
    assert asked == list(range(shape[1]))
    close(streamed, trivial(tile=0).upscale(image[None], size)[0], 1e-4)


def test_a_wide_picture_is_read_only_a_little_ahead(monkeypatch):
    monkeypatch.setattr(engine_module, "ROW_BYTES", 1 << 20)
    read_to, given_out = [0], 0

    def read(top, bottom):
        read_to[0] = bottom
        return torch.zeros(3, bottom - top, 300)

    for strip in trivial().strips(read, (3, 600, 300), (900, 450)):
        assert read_to[0] - given_out / 1.5 < 160
        given_out += strip.shape[1]
    assert given_out == 900


@pytest.mark.parametrize("size", [(40, 50), (60, 75), (13, 170), (75, 20), (1, 1)])
def test_a_ratio_between_heads_is_a_bicubic_resize(size):
    image = noise(1, 3, 40, 50)
    expected = F.interpolate(bilinear(image, 4), size, mode="bicubic", antialias=True).clamp(0, 1)
    close(trivial((4,)).upscale(image, size), expected, 1e-4)


def test_scale_eight_is_two_passes():
    image = noise(1, 3, 9, 40)
    close(trivial(tile=32).upscale(image, (72, 320)), bilinear(bilinear(image, 2), 4), 1e-4)


def test_a_model_with_only_a_x1_head():
    image = noise(1, 3, 9, 11)
    close(trivial((1,)).upscale(image, (9, 11)), image)
    assert trivial((1,)).upscale(image, (36, 44)).shape == (1, 3, 36, 44)


@pytest.mark.parametrize(("side", "large"), [(2, 8), (40, 80), (40, 60), (10, 80)])
def test_wrap_gives_the_middle_of_the_texture_repeated(side, large):
    image, engine = noise(1, 4, side, side), trivial(tile=32)
    expected = engine.upscale(image.repeat(1, 1, 5, 5), (5 * large,) * 2)[
        ..., 2 * large : 3 * large, 2 * large : 3 * large
    ]
    close(engine.upscale(image, (large, large), wrap=True), expected, 1e-4)
    strips = engine.strips(lambda top, bottom: image[0, :, top:bottom], (4, side, side), (large, large), wrap=True)
    close(torch.cat(list(strips), 1), expected[0], 1e-4)
    close(engine.each([image[0]], [(large, large)], wrap=True)[0], expected[0], 1e-4)


def test_the_ensemble_does_not_care_which_way_up_a_picture_is():
    image = noise(1, 3, 8, 12)
    for ensemble in (True, False):
        engine = Engine(tiny_network(), device="cpu", backend="reference", ensemble=ensemble)
        turned = engine.upscale(image.rot90(1, (2, 3)), (24, 16)).rot90(-1, (2, 3))
        assert torch.allclose(turned, engine.upscale(image, (16, 24)), atol=1e-5) == ensemble


def test_each_batches_pictures_of_nearly_one_size_and_keeps_their_order():
    shapes = list(itertools.product((1, 3), range(9, 17, 2), range(9, 17, 3)))
    images = [noise(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    sizes = [(2 * height - 1, 2 * width) for _, height, width in shapes]
    engine = trivial()
    seen = batches_seen(engine)
    results = engine.each(images, sizes)
    assert len(seen) <= 2 * 4
    for image, size, result in zip(images, sizes, results, strict=True):
        close(result, engine.upscale(image[None], size)[0])


def test_frames_come_out_in_order_and_repeats_are_computed_once():
    seeds = [0, 0, 1, *[2] * 40, 0, 3]
    frames = [noise(3, 6, 8, seed=seed) for seed in seeds] + [noise(3, 3, 4)]
    engine = trivial()
    seen = batches_seen(engine)
    results = list(engine.frames(iter(frames), (12, 16)))
    assert sum(shape[0] for shape in seen) == 6
    for frame, result in zip(frames, results, strict=True):
        close(result, bilinear(frame[None], 12 // frame.shape[1])[0])


def test_the_input_is_left_as_it_was():
    image = noise(1, 4, 50, 50)
    trivial((1,), tile=32).upscale(image, (50, 50)).zero_()
    assert torch.equal(image, noise(1, 4, 50, 50))


@pytest.mark.parametrize(("shape", "size"), [((1, 5, 4, 4), (8, 8)), ((1, 3, 0, 4), (8, 8)), ((1, 3, 4, 4), (0, 8))])
def test_impossible_shapes_are_refused(shape, size):
    with pytest.raises(UsageError, match="cannot make"):
        trivial().upscale(torch.zeros(shape), size)


def test_the_fingerprint_follows_weights_and_ensemble():
    assert trivial().fingerprint == trivial(tile=64).fingerprint
    assert len({trivial().fingerprint, trivial(ensemble=True).fingerprint, trivial((2,)).fingerprint}) == 3


class Neighbourly(torch.nn.Module):
    """A temporal network: each frame is averaged with the one before."""

    temporal, context, fade = True, 1, 0

    def __init__(self):
        super().__init__()
        self.picture = trivial_network()
        self.config = self.picture.config

    def frames_in_memory(self, frames):
        return frames

    def forward(self, clips, scale, ops, keep=slice(None)):
        mixed = (clips + torch.cat([clips[:, :1], clips[:, :-1]], 1))[:, keep] / 2
        return self.picture(mixed.flatten(0, 1), scale, ops).unflatten(0, mixed.shape[:2])


@pytest.mark.parametrize(("channels", "size"), [(3, (16, 80)), (4, (12, 60)), (1, (64, 320))])
def test_a_temporal_network_sees_whole_clips_in_each_tile_and_pictures_alone(channels, size):
    frames = torch.linspace(0.2, 0.7, 40) + noise(30, channels, 8, 40) / 20
    frames[:, 3:] = frames[0, 3:]
    mixed = (frames + torch.cat([frames[:1], frames[:-1]])) / 2
    engine = Engine(Neighbourly(), device="cpu", backend="reference", tile=32)
    close(torch.stack(list(engine.frames(frames, size))), trivial().upscale(mixed, size), 1e-4)
    close(engine.upscale(frames[:3], size), trivial().upscale(frames[:3], size), 1e-4)

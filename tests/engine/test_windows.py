from itertools import count, islice
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from moving import panning, stirred, tiny_small_vsrm

from himamba_cli.engine import Engine, windows
from himamba_cli.engine.windows import MOST, is_cut, windowed

SCENES = torch.rand(2, 3, 12, 12, generator=torch.Generator().manual_seed(0))


def numbered(number, scene=0):
    return SCENES[scene] + number / 4096


def number_of(frame, scene=0):
    return round(float((frame - SCENES[scene])[0, 0, 0]) * 4096)


@settings(max_examples=30)
@given(st.lists(st.integers(1, 70), max_size=3), st.integers(1, 5), st.integers(0, 3))
def test_each_frame_comes_out_once_with_its_context_and_none_from_another_shot(shots, context, fade):
    frames = [numbered(number, shot % 2) for shot, length in enumerate(shots) for number in range(length)]

    def run(clip, keep, finished):
        assert (clip - clip[0]).abs().max() < 0.1
        numbers = [number_of(frame, int(not torch.allclose(clip[0], SCENES[0], atol=0.1))) for frame in clip]
        assert keep.start >= context or numbers[0] == 0
        assert keep.stop + context <= len(clip) or numbers[-1] + 1 in shots
        return clip[keep].clone()

    results = list(windowed(SimpleNamespace(context=context, fade=fade), frames, run))
    assert len(results) == len(frames)
    assert all(map(torch.equal, results, frames))


def test_windows_that_disagree_fade_into_one_another():
    window = count()
    network, frames = SimpleNamespace(context=2, fade=2), map(numbered, range(3 * MOST))
    results = windowed(network, frames, lambda clip, keep, _: torch.full((len(clip[keep]),), float(next(window))))
    assert torch.stack(list(results)).diff().max() == pytest.approx(1 / 3)


def test_an_endless_film_is_read_only_a_window_ahead():
    read, longest = count(), []

    def run(clip, keep, finished):
        longest.append(len(clip))
        return clip[keep]

    results = windowed(SimpleNamespace(context=5, fade=0), map(numbered, read), run)
    assert [number_of(frame) for frame in islice(results, 200)] == list(range(200))
    assert max(longest) == MOST + 10
    assert next(read) <= 200 + MOST + 7


def test_a_repeated_frame_is_computed_once():
    numbers, computed = [0, 0, 0, 1, 2, 2], []

    def run(clip, keep, finished):
        computed.extend(map(number_of, clip[keep]))
        return clip[keep]

    results = windowed(SimpleNamespace(context=2, fade=0), map(numbered, numbers), run)
    assert [number_of(frame) for frame in results] == numbers
    assert computed == [0, 1, 2]


def test_a_cut_is_told_from_a_pan_and_from_grain():
    first, second = panning(2, 256, (8, 4))
    assert not is_cut(first, second)
    assert not is_cut(*(0.1 + 0.02 * torch.randn(2, 3, 90, 160)))
    assert is_cut(first, panning(1, 256, name="coffee.png")[0])


def test_the_engine_takes_tiles_and_alpha_through_windows(monkeypatch):
    network, clip = stirred(tiny_small_vsrm()), panning(6, 40, (1, 0))[:, [0, 1, 2, 1], :12]
    whole = torch.stack(list(Engine(network, backend="reference").frames(clip, (24, 80))))
    monkeypatch.setattr(windows, "MOST", 2)
    pieces = torch.stack(list(Engine(network, backend="reference", tile=32).frames(clip, (24, 80))))
    assert whole.shape == (6, 4, 24, 80)
    assert (pieces - whole).abs().mean() < 1 / 255


def test_windows_shrink_to_the_memory_and_tell_their_progress_before_their_frames():
    engine, told = Engine(tiny_small_vsrm(), backend="reference"), []
    engine._runner.memory = 5 * 2 * 4 * 3 * 16 * 16
    results = engine.frames(panning(12, 8, (1, 0)), (16, 16), progress=told.append)
    next(results)
    assert sum(told) == 5 * 8 * 8
    assert len(list(results)) == 11 and sum(told) == 12 * 8 * 8

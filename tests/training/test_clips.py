from concurrent.futures import ThreadPoolExecutor

import imageio_ffmpeg
import numpy as np
import pytest
import torch
from moving import panning, tiny_small_vsrm, tiny_vsrm
from PIL import Image

from himamba_cli.evaluation.bicubic import resize
from himamba_cli.evaluation.metrics import psnr, to_levels
from himamba_cli.kernels.reference import REFERENCE
from himamba_cli.models.catalogue import load_model
from himamba_cli.models.flow import warp
from himamba_cli.models.weights import save_weights
from himamba_cli.training import clips_making as making
from himamba_cli.training.clips import Clips, new_network
from himamba_cli.training.clips_footage import read_films
from himamba_cli.training.recipe import ClipSettings
from himamba_cli.training.recipe_files import bundled_recipes, load_recipe

QUICK = ("budget.steps=2", "batch.crop=16", "batch.size=2", "batch.parts=1", "clips.frames=3", "clips.shrink=1")
NARROW = ("model.channels=8", "model.states=2")
SHALLOW = ("model.branches=2", "model.depths=[1]", "model.flow_widths=[2]")


def as_arrays(clip):
    return to_levels(clip).permute(0, 2, 3, 1).contiguous().numpy()


@pytest.fixture(scope="module")
def footage(tmp_path_factory):
    """Folders of frames, laid out as REDS's and listed as Vimeo-90K's are."""
    root = tmp_path_factory.mktemp("footage")
    for index, name in enumerate(("000", "001", "002")):
        (folder := root / "train_sharp" / name).mkdir(parents=True)
        for number, frame in enumerate(as_arrays(panning(4, 84, (index + 1, 1))), 8):
            Image.fromarray(frame).save(folder / f"{number}.png")
    (root / "sep_trainlist.txt").write_text("train_sharp/000\r\ntrain_sharp/002\r\n")
    return root


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    path = tmp_path_factory.mktemp("videos") / "pan.mp4"
    writer = imageio_ffmpeg.write_frames(str(path), (96, 96))
    writer.send(None)
    for frame in as_arrays(panning(8, 96)):
        writer.send(frame)
    writer.close()
    return path


@pytest.mark.parametrize("scale", [2, 3, 4])
@pytest.mark.parametrize("layers", [1, 2])
def test_moved_stills_agree_with_their_truth_and_their_flows(scale, layers):
    stills = list(panning(layers, making.MASTER * (24 + 2 * making.MARGIN), (100, 50)))
    clip = making.moved_stills(stills, 4, slice(None), scale, np.random.default_rng(3))
    inner = (..., slice(4, -4), slice(4, -4))
    assert (resize(clip.high, (24, 24)) - clip.low)[inner].abs().mean() < 0.5 / 255
    moved, unmoved = (
        (later - clip.low[:-1])[inner].abs().median() for later in (warp(clip.low[1:], clip.flows), clip.low[1:])
    )
    assert moved < 0.6 * unmoved


def test_a_cut_spares_the_middle_frame_and_has_no_flow():
    clip = making.Clip(torch.rand(5, 3, 4, 4), torch.rand(1, 3, 8, 8), torch.zeros(4, 2, 4, 4))
    for seed in range(6):
        cut = making.with_cut(clip, slice(2, 3), np.random.default_rng(seed))
        assert torch.equal(cut.low[2], clip.low[2]) and torch.equal(cut.high, clip.high)
        assert not torch.equal(cut.low, clip.low) and cut.flows.isnan().any()


def test_h264_loses_more_at_a_higher_crf_and_shifts_no_colour():
    clip = panning(5, 48)
    good, poor = (making.through_h264(clip, crf) for crf in (12, 35))
    assert psnr(good, clip).min() > 38 > psnr(poor, clip).max()
    assert (good - clip).mean((0, 2, 3)).abs().max() < 0.5 / 255


def test_frames_are_read_in_number_order_and_test_clips_are_left_out(footage, notes):
    def read(**settings):
        return read_films(str(footage), ClipSettings(folders=True, **settings), notes)

    assert np.array_equal(np.stack(read()[0].frames), to_levels(panning(4, 84, (1, 1))))
    assert [film.name[-3:] for film in read(without=load_recipe("vsrm_reds").clips.without)] == ["001", "002"]
    assert [film.name[-3:] for film in read(listed="sep_trainlist.txt")] == ["000", "002"]


def test_a_damaged_video_is_named_and_skipped(video, notes, tmp_path):
    (tmp_path / "good.mp4").write_bytes(video.read_bytes())
    (tmp_path / "bad.mp4").write_bytes(video.read_bytes()[:200])
    assert [len(film.frames) for film in read_films(str(tmp_path), ClipSettings(), notes)] == [8]
    assert any(note.startswith("Skipped") and "bad.mp4" in note for note in notes)


def test_a_batch_depends_on_its_generator_alone(video, pictures, notes):
    recipe = load_recipe("vsrm_s_photo", (*QUICK, "data.drawings=0"), [video, pictures(5)])
    clips = Clips(recipe, torch.device("cpu"), notes)
    with ThreadPoolExecutor() as threads:  # as for a GPU
        first, other, again = threads.map(clips.draw, map(np.random.default_rng, (1, 2, 1)))
    assert all(torch.equal(first[key], again[key]) and not torch.equal(first[key], other[key]) for key in first)
    assert clips.description.startswith("1 clip (5 frames) and 4 pictures")


def test_known_flows_teach_the_flow_network(footage, notes):
    clips = Clips(load_recipe("vsrm_reds", (*QUICK, "clips.stills=1"), [footage]), torch.device("cpu"), notes)
    network = tiny_vsrm()
    clips.predict(network, clips.draw(np.random.default_rng(0)), REFERENCE).own_loss.backward()
    assert network.flow.levels[0][-1].weight.grad.any()


@pytest.mark.parametrize("name", [name for name in bundled_recipes() if "vsrm" in name])
def test_every_recipe_trains(name, train, footage, video, trivial_weights, tmp_path):
    small, written = name.startswith("vsrm_s"), load_recipe(name).model
    settings = [*QUICK, *NARROW, *(["model.steps=[1,1]"] if small else SHALLOW)]
    if written.start:
        save_weights(tiny_small_vsrm() if small else tiny_vsrm(), tmp_path / "start.safetensors")
        settings.append(f"model.start={tmp_path / 'start.safetensors'}")
    if "backbone" in written.settings:
        settings.append(f"model.backbone={trivial_weights}")
    result = train(*settings, recipe=name, data=video if small else footage)
    assert result.status == 0, result.err
    trained, start = load_model(tmp_path / "run").state_dict(), new_network(load_recipe(name, settings)).state_dict()
    changed = {key.partition(".")[0] for key in start if not torch.equal(start[key], trained[key])}
    assert changed and "backbone" not in changed
    assert (changed == {"blends"}) == (name == "vsrm_s_blend")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("clips.frames=9", "4 frames of 84x84 do not hold 9"),
        ("clips.listed=missing.txt", "missing.txt: cannot read it"),
        ("clips.without=*", "no clips in it"),
        ("model.start=S", "it is a model for pictures"),
        ("model.branches=0", "must each be 1 or more"),
        ("batch.crop=17", "an even batch.crop"),
    ],
)
def test_a_mistake_gets_one_line(setting, message, train, footage):
    result = train(*QUICK, *NARROW, *SHALLOW, setting, recipe="vsrm_reds", data=footage)
    assert result.status != 0
    assert message in " ".join(result.err.split())

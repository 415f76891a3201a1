import numpy as np
import pytest
import torch
from PIL import Image
from skimage import data

from himamba_cli.errors import HimambaError
from himamba_cli.evaluation.datasets import open_dataset, read_item

PHOTO = data.astronaut()[::4, ::4]


def save(folder, pictures):
    for name, pixels in pictures.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / name)


def test_frames_are_a_clip_in_the_order_of_their_numbers(tmp_path):
    save(tmp_path, {f"frame{i}.png": PHOTO[:, i : i + 100] for i in (8, 9, 10, 11)})
    [clip] = open_dataset(tmp_path).items
    assert [truth.stem for _, truth in clip.files] == ["frame8", "frame9", "frame10", "frame11"]


def test_numbered_photographs_are_not_a_clip_even_with_a_burst_among_them(tmp_path):
    shots = [PHOTO, PHOTO, np.rot90(PHOTO), data.coffee()[::4, ::4], data.camera()[::4, ::4]]
    save(tmp_path, {f"IMG_{i}.jpg": shot for i, shot in enumerate(shots)})
    assert [item.moving for item in open_dataset(tmp_path).items] == [False] * 5


def test_numbered_scans_of_different_sizes_are_not_a_clip(tmp_path):
    save(tmp_path, {f"page{i}.png": PHOTO[i:] for i in range(3)})
    assert [item.moving for item in open_dataset(tmp_path).items] == [False] * 3


def test_the_folders_that_train_pairs_are_scored_as_pairs(tmp_path):
    save(tmp_path, {"high/a.png": PHOTO, "low/a.png": PHOTO[::2, ::2]})
    assert open_dataset(tmp_path).scale == 2


def test_an_archive_is_not_taken_for_a_video(tmp_path):
    (tmp_path / "set.ZIP").touch()
    with pytest.raises(HimambaError, match="unpack it"):
        open_dataset(tmp_path / "set.ZIP")


def test_pairs_match_whatever_their_format_case_and_mark(tmp_path):
    truths = {"HR/Baby.bmp": PHOTO, "HR/box1.png": PHOTO, "HR/box2.png": PHOTO, "HR/é_HR.png": PHOTO[:127]}
    low = PHOTO[::2, ::2]
    save(tmp_path, truths | {"LR/babyx2.png": low, "LR/box1x2.png": low, "LR/box2.png": low, "LR/é_LR.png": low[:63]})
    dataset = open_dataset(tmp_path)
    assert dataset.scale == 2
    assert [item.files[0][0].stem for item in dataset.items] == ["babyx2", "box1x2", "box2", "é_LR"]
    assert next(read_item(dataset.items[3], 2))[1].shape == (3, 126, 128)


def test_gopros_scenes_are_paired_and_scored_on_rgb(tmp_path):
    save(tmp_path, {f"{scene}/{kind}/1.png": PHOTO for scene in "ab" for kind in ("blur", "blur_gamma", "sharp")})
    dataset = open_dataset(tmp_path)
    assert [item.files[0][0].parent.name for item in dataset.items] == ["blur", "blur"]
    assert not dataset.protocol(dataset.scale).luma


@pytest.mark.parametrize(
    "names",
    [
        ("HR/a_HR.png", "LR/X2/a_HRx2.png"),
        ("a_HR.png", "a_LR.png"),
        ("GTmod12/a.png", "LRbicx2/a.png"),
        ("DIV2K_valid_HR/0801.png", "DIV2K_valid_LR_bicubic/X2/0801x2.png"),
    ],
)
def test_a_sets_own_reductions_are_not_taken_for_ground_truth(tmp_path, names):
    save(tmp_path, dict(zip(names, (PHOTO, PHOTO[::2, ::2]), strict=True)))
    assert [item.files for item in open_dataset(tmp_path).items] == [((None, tmp_path / names[0]),)]


def test_jpeg_damages_the_input_alone(tmp_path):
    save(tmp_path, {"a.png": PHOTO})
    [item] = open_dataset(tmp_path).items
    (clean, truth), (good, _), (bad, same) = (next(read_item(item, 2, quality)) for quality in (None, 90, 20))
    assert 0 < (good - clean).abs().mean() < (bad - clean).abs().mean()
    assert torch.equal(truth, same)


@pytest.mark.parametrize(
    ("pictures", "message"),
    [
        ({}, "set: no pictures"),
        ({"blur/a.png": PHOTO, "blur/b.png": PHOTO, "sharp/a.png": PHOTO}, "b.png: no ground truth"),
        ({"blur/a.png": PHOTO, "sharp/a.png": PHOTO, "sharp/b.png": PHOTO}, "b.png: no input"),
        ({"lr/ax2.png": PHOTO, "lr/ax4.png": PHOTO, "hr/a.png": PHOTO}, "ax4.png: ax2.png is already"),
        ({"blur/a.png": PHOTO, "blur/a.jpg": PHOTO, "sharp/a.png": PHOTO}, "a.png: a.jpg has the same name"),
        ({"blur/a.png": PHOTO[:, 1:], "sharp/a.png": PHOTO}, "a.png: is 127x128, .*128x128"),
        ({f"c/{i}.png": PHOTO[4 * (i == 3) :] for i in range(4)}, "3.png: is 128x124, but the frames"),
        ({"icon.png": PHOTO[:16, :16]}, "icon.png: 16x16 is too small"),
    ],
)
def test_bad_data_is_named(tmp_path, pictures, message):
    (tmp_path / "set").mkdir()
    save(tmp_path / "set", pictures)
    with pytest.raises(HimambaError, match=message):
        dataset = open_dataset(tmp_path / "set")
        for item in dataset.items:
            list(read_item(item, dataset.scale or 4))

import shutil
import tarfile
import zipfile

import numpy as np
import pytest
from PIL import Image

from himamba_cli.errors import HimambaError
from himamba_cli.evaluation.downloads import cache_folder
from himamba_cli.training.cache import cached
from himamba_cli.training.drawings import drawing
from himamba_cli.training.library import Library


@pytest.fixture
def library(recipe, notes):
    return lambda data, *settings: Library(recipe(*settings, data=[data]), notes)


def test_folders_and_archives_give_the_same_pictures(library, pictures, tmp_path):
    folder = pictures(6)
    (tmp_path / "zips").mkdir()
    with zipfile.ZipFile(tmp_path / "zips/all.ZIP", "w") as zipped, tarfile.open(tmp_path / "all.tar", "w") as tarred:
        for path in folder.iterdir():
            zipped.write(path, f"Été\\{path.stem}.PNG")
            zipped.writestr(f"__MACOSX/._{path.name}", "finder")
            tarred.add(path, f"./a/{path.name}")
        zipped.writestr("notes.txt", "no picture")
    loose = library(folder)
    for source in ("zips", "zips/all.ZIP", "all.tar"):
        packed = library(tmp_path / source)
        assert packed.fingerprint == loose.fingerprint
        assert all(np.array_equal(a.high, b.high) for a, b in zip(packed.training, loose.training, strict=True))
    assert np.array_equal(loose.held_out[0].high.transpose(1, 2, 0), Image.open(loose.held_out[0].name))


def test_what_cannot_be_used_is_named_at_every_run(library, pictures, notes):
    folder = pictures(5)
    (folder / "cut.png").write_bytes((folder / "0.png").read_bytes()[:300])
    (folder / "broken.zip").write_bytes(b"PK nonsense")
    with zipfile.ZipFile(folder / "more.zip", "w") as archive:
        archive.writestr("empty.jpg", b"")
    Image.new("RGB", (200, 9)).save(folder / "thin.png")
    for _ in range(2):
        notes.clear()
        assert len(library(folder).training) == 4
        for name in ("cut.png", "broken.zip", "more.zip/empty.jpg", "thin.png: at 200x9"):
            assert sum(name in note for note in notes) == 1
    assert "Reading pictures" not in notes


def test_colours_hidden_under_transparency_are_not_learnt(library, tmp_path, photograph):
    for name, hidden in (("black.png", 0), ("white.png", 255)):
        pixels = np.dstack([photograph[:96, :96], np.full((96, 96), 255, np.uint8)])
        pixels[:, :40] = hidden, hidden, hidden, 0
        Image.fromarray(pixels).save(tmp_path / name)
    assert library(tmp_path / "black.png").fingerprint == library(tmp_path / "white.png").fingerprint


def test_nothing_to_train_on(library, pictures, tmp_path):
    (tmp_path / "empty").mkdir()
    packed = shutil.make_archive(tmp_path / "set", "gztar", pictures(1, folder="loose"))
    for folder, message in (
        (tmp_path / "empty", "no pictures in it"),
        (packed, "unpack it first"),
        (tmp_path / "absent", "no such folder"),
        (pictures(2, 20), r"smaller than the crop of 24x24 \(the largest is 20x20\).*batch.crop=10"),
        (pictures(1, 30, "one"), "add another picture"),
    ):
        with pytest.raises(HimambaError, match=message):
            library(folder)


def test_a_held_out_picture_is_never_trained_on_even_as_a_copy(library, pictures):
    folder = pictures(10)
    shutil.copytree(folder, folder / "copies")
    found = library(folder)
    assert (len(found.held_out), len(found.training)) == (2, 16)
    assert not any(np.array_equal(a.high, b.high) for a in found.held_out for b in found.training)


def test_a_single_picture_gives_up_a_strip(library, tmp_path, notes):
    rows = np.arange(200, dtype=np.uint8)[:, None, None].repeat(30, 1).repeat(3, 2)
    Image.fromarray(rows).save(tmp_path / "rows.png")
    found, rng = library(tmp_path / "rows.png"), np.random.default_rng(0)
    crops = np.stack([found.crop(rng, 24, 8) for _ in range(500)])
    assert crops.shape[1:] == (3, 40, 40) and (crops.min(), crops.max()) == (0, 159)
    assert found.held_out[0].high.min() == 160


def test_edges_and_drawings_get_their_shares(library, tmp_path):
    pixels = np.zeros((768, 768), np.uint8)
    pixels[:, ::4] = np.kron([[200, 20], [10, 0]], np.ones((384, 96)))
    Image.fromarray(pixels).save(tmp_path / "lines.bmp")
    rng = np.random.default_rng(0)
    for setting, expected in (("data.edges=false", 1 / 4), ("data.edges=true", 4 / 8)):
        found = library(tmp_path / "lines.bmp", setting)
        places = [found.place(rng) for _ in range(2000)]
        assert np.mean([max(p.down, p.across) < 0.5 for p in places]) == pytest.approx(expected, abs=0.04)
    found = library(tmp_path / "lines.bmp", "data.drawings=0.3")
    names = [found.training[found.place(rng).picture].name for _ in range(2000)]
    assert names.count("drawing") / 2000 == pytest.approx(0.3, abs=0.04)


def test_drawings_are_seeded_and_have_detail():
    grey = np.full((3, 96, 96), 128, np.uint8)
    drawings = [drawing(seed, grey) for seed in range(8)]
    assert all(each.shape == grey.shape and each.std((1, 2)).max() > 2 for each in drawings)
    assert np.array_equal(drawings[3], drawing(3, grey))


def test_pairs_are_matched_and_never_guessed(library, tmp_path, notes):
    def write(name, side, level):
        (tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (side, side), level).save(tmp_path / "set" / name)

    for level, (high, low) in enumerate(
        [
            ("a/HR/1.png", "a/LR/1x2.png"),
            ("b/HR/1.png", "b/lr/1.BMP"),
            ("b/HR/tile_x1.png", "b/lr/tile_x1.png"),
            ("b/HR/tile_x2.png", "b/lr/tile_x2.png"),
            ("b/HR/deep/7_HR.png", "b/lr/deep/7_LR.png"),
        ]
    ):
        write(high, 33, level)
        write(low, 16, level)
    for name, side in (("HR/lone.png", 32), ("LR/stray.png", 16), ("HR/odd.png", 32), ("LR/odd.png", 8)):
        write(name, side, 9)
    for name, side in (("HR/twice.png", 32), ("LR/twice.png", 16), ("LR/twice.bmp", 16)):
        write(name, side, 10)
    found = library(tmp_path / "set", "data.pairs=[LR,HR]")
    pairs = found.training + found.held_out
    assert sorted((still.low.max(), still.high.max()) for still in pairs) == [(level, level) for level in range(5)]
    assert all(still.high.shape == (3, 32, 32) for still in pairs)
    for fault in ("lone.png: it has no partner", "stray.png: it has no", "32x32 and its input 8x8", "could be"):
        assert any(fault in note for note in notes)
    with pytest.raises(HimambaError, match="no pictures in folders named blur and sharp"):
        library(tmp_path / "set", "data.pairs=[blur,sharp]")


def test_a_changed_picture_is_read_again_and_may_be_shrunk(library, pictures):
    folder = pictures(5)
    before = library(folder).fingerprint
    Image.new("RGB", (64, 64)).save(folder / "0.png")
    assert library(folder).fingerprint != before
    assert {still.size for still in library(folder, "data.shrink=2").training} == {"32x32"}


def test_the_cache_replaces_what_is_old_or_cut_short():
    def make():
        calls.append(1)
        yield {"n": len(calls)}, np.arange(24, dtype=np.uint8).reshape(2, 3, 4)

    calls = []
    assert [cached("test", "key", make, version)[0][0]["n"] for version in (1, 1, 2)] == [1, 1, 2]
    [path] = cache_folder().glob("training/test-*/*")
    path.write_bytes(path.read_bytes()[:-3])
    [(notes, pixels)] = cached("test", "key", make, 2)
    assert notes == {"n": 3} and np.array_equal(pixels.ravel(), np.arange(24))

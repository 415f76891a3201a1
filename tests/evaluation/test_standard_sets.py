import io
import json
import tarfile
from dataclasses import replace

import pytest
from PIL import Image
from skimage import data

from himamba_cli.evaluation import standard_sets
from himamba_cli.evaluation.published import published


def tar_of(names):
    picture, archive = io.BytesIO(), io.BytesIO()
    Image.fromarray(data.astronaut()[100:132, 200:232]).save(picture, "PNG")
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        for name in names:
            member = tarfile.TarInfo(name)
            member.size = len(picture.getvalue())
            tar.addfile(member, io.BytesIO(picture.getvalue()))
    return archive.getvalue()


@pytest.fixture
def bench(site, monkeypatch, himamba, trivial_weights):
    """Scores sets whose archives are all at the local site's /sets.tar, and whose clips are short."""
    local = [
        replace(each, archive=each.archive and f"{site.url}/sets.tar", pictures=3 if each.video else each.pictures)
        for each in standard_sets.STANDARD_SETS
    ]
    monkeypatch.setattr(standard_sets, "STANDARD_SETS", local)
    return lambda *arguments: himamba("bench", "-m", trivial_weights, "--only", "quality", "--data", *arguments)


def test_a_named_set_is_fetched_once_and_shown_beside_published_figures(site, bench):
    site.files["/sets.tar"] = tar_of(
        f"benchmark/{name}/{folder}/{i}.png"
        for name, count in (("Set5", 5), ("Set14", 14))
        for folder in ("HR", "LR_bicubic/X2")
        for i in range(count)
    )
    first, second = bench("set5"), bench("Set14", "--json")
    assert "Downloading Set5" in first.err
    assert "Set5: 5 pictures" in first.out
    assert "* As published" in first.out
    assert "32.60" in next(line for line in first.out.splitlines() if "Hi-Mamba-S *" in line)
    report = json.loads(second.out)
    assert [len(row["items"]) for row in report["quality"]] == [14, 14]
    assert {row["dataset"] for row in report["published"]} == {"Set14"}
    assert site.starts == [0]
    assert "published" not in bench("Set5", "--jpeg", 50).out


def test_part_of_a_set_is_not_compared_with_the_whole(site, bench):
    site.files["/sets.tar"] = tar_of(["Set5/HR/baby.png"])
    result = bench("Set5")
    assert "1 picture," in result.out
    assert "published" not in result.out


def test_reds4_is_scored_on_rgb(site, bench):
    site.files["/sets.tar"] = tar_of(f"REDS4/{kind}/000/{i}.png" for kind in ("GT", "sharp_bicubic") for i in range(3))
    assert "REDS4: 1 clip, on RGB" in bench("REDS4").out


def test_a_damaged_archive_is_not_kept(site, bench, tmp_path):
    site.files["/sets.tar"] = tar_of(f"Set5/{i}.png" for i in range(5))[:1500]
    assert "damaged" in bench("Set5").err
    assert not [*(tmp_path / "cache/test-sets").iterdir(), *tmp_path.rglob("*.tar")]


@pytest.mark.parametrize(("name", "where"), [("Manga109", "manga109.org"), ("vimeo90k-t", "vimeo_test_clean.zip")])
def test_other_sets_say_where_to_get_them(bench, name, where):
    result = bench(name)
    assert (result.status, result.err.count("\n")) == (1, 1)
    assert where in result.err


@pytest.mark.parametrize("standard", standard_sets.STANDARD_SETS, ids=lambda each: each.name)
def test_every_set_has_the_papers_figure_and_a_rivals(standard):
    rows = published(standard.name, 4)
    assert {row.model for row in rows} > {"VSRM" if standard.video else "Hi-Mamba-S"}
    assert all(20 < row.psnr < 40 and 0.7 < (row.ssim or 0.9) < 1 for row in rows)

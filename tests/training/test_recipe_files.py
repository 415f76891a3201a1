import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from himamba_cli.errors import HimambaError, UsageError
from himamba_cli.training.recipe import BatchSettings
from himamba_cli.training.recipe_files import load_recipe

TEXT = '# Café\nextends = "fast"\n[data]\npictures = "new/été"\n[optimiser]\nschedule = "cosine"\n'


@pytest.mark.parametrize(
    "name", ["lightweight_x3", "recipes/lightweight_x3.toml", ".\\recipes\\Lightweight_X3.toml", "lightweight_x3.toml"]
)
def test_a_bundled_recipe_is_found_from_any_folder(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipe = load_recipe(name)
    assert (recipe.batch.counts, recipe.budget.steps, recipe.optimiser.adam) == ({3: 32}, 500_000, 2e-4)


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.replace("\n", "\r").encode(),
        TEXT.encode("utf-16"),
        TEXT.replace(" = ", "\xa0=\xa0").encode(),
        TEXT.replace("new/", ".\\new\\").encode(),
        TEXT.replace("new/", "new\\\\").encode(),
        TEXT.replace('"new/été"', "'new\\été\\'").encode(),
        TEXT.replace('été"', 'été\\"').encode(),
        re.sub('"(.*)"', r"“\1”", TEXT.replace("new/", "new\\")).encode(),
        TEXT.replace("[data]", "[data]\nedges = True").encode(),
        TEXT.replace("é", "\\u00e9").encode(),
        TEXT.replace("[optimiser]", "[Optimizer]").replace("cosine", "Cosine").replace("pictures", "PICTURES").encode(),
        TEXT.encode().replace("Café".encode(), "Café".encode("cp1252")),
    ],
)
def test_a_recipe_is_read_as_people_save_it(saved, tmp_path):
    (tmp_path / "new" / "été").mkdir(parents=True)
    (tmp_path / "mine.toml").write_bytes(saved)
    recipe = load_recipe(tmp_path / "mine.toml")
    assert recipe.data.pictures == (str(tmp_path / "new" / "été"),)
    assert (recipe.optimiser.schedule, recipe.optimiser.muon) == ("cosine", 2.5e-3)


def test_a_path_in_an_unknown_encoding_is_not_guessed(tmp_path):
    (tmp_path / "mine.toml").write_bytes(TEXT.encode("cp1252"))
    with pytest.raises(HimambaError, match="save it as UTF-8"):
        load_recipe(tmp_path / "mine.toml")


def test_a_table_in_two_spellings_does_not_lose_the_first(tmp_path):
    (tmp_path / "mine.toml").write_text(f"{TEXT}[Data]\nshrink = 2", "utf-8")
    with pytest.raises(UsageError, match="data stands twice, once as Data"):
        load_recipe(tmp_path / "mine.toml")


def test_settings_lie_over_the_recipe():
    settings = ["budget.steps=5", "model.start=", "model.depths=[1,2]", "batch.scales.x3=1", "degrade.filters=[area]"]
    recipe = load_recipe("photo", settings)
    assert (recipe.budget.steps, recipe.budget.minutes, recipe.model.start) == (5, None, None)
    assert (recipe.model.settings, recipe.degrade.filters) == ({"depths": [1, 2]}, ("area",))
    assert recipe.batch.scales == {2: 10, 3: 1, 4: 16}
    assert load_recipe("photo", ["batch.scales=[2,4]"]).batch.counts == {2: 16, 4: 16}


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("batch.sise=4", "unknown key batch.sise; did you mean batch.size?"),
        ("budgt.steps=4", "did you mean budget?"),
        ("steps=4", "did you mean budget.steps?"),
        ("budget.step=4", "did you mean budget.steps?"),
        ("budget.extends=fast", "above the first"),
        ("batch.crop=big", 'batch.crop = "big"'),
        ("batch.size=2", "cannot hold a crop of each of 3 scales"),
        ("optimiser.adam=nan", "finite"),
        ("degrade.jpeg_chance=0.9", "more than 1"),
        ("data.pairs=[a,b]", "one scale"),
        ("format=2", "upgrade himamba"),
        ("batch.size", "expected KEY=VALUE"),
    ],
)
def test_a_fault_is_named(setting, message):
    with pytest.raises(UsageError) as error:
        load_recipe("photo", [setting])
    assert message in str(error.value)


def test_a_mistyped_recipe_and_a_circle_are_named(tmp_path):
    with pytest.raises(UsageError, match="did you mean finetune"):
        load_recipe("fine-tune")
    (tmp_path / "a.toml").write_text('extends = "b"')
    (tmp_path / "b.toml").write_text('extends = "a"')
    with pytest.raises(UsageError, match="extends itself"):
        load_recipe(tmp_path / "a.toml")


def test_a_recipe_may_extend_the_bundled_one_of_its_own_name(tmp_path):
    (tmp_path / "fast.toml").write_text('extends = "fast"\nseed = 3')
    assert load_recipe(tmp_path / "fast.toml") == load_recipe("fast", ["seed=3"])


@given(st.dictionaries(st.integers(1, 8), st.integers(1, 20), min_size=1), st.integers(1, 4), st.integers(0, 9))
def test_counts_fill_the_batch_and_follow_the_shares(shares, times, more):
    size = times * sum(shares.values())
    assert BatchSettings(size=size, scales=shares).counts == {scale: times * n for scale, n in shares.items()}
    counts = BatchSettings(size=len(shares) + more, scales=shares).counts
    assert sum(counts.values()) == len(shares) + more and min(counts.values()) >= 1

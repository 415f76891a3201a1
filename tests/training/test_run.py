import csv
import itertools
import re
import shlex
import shutil
import signal
import tomllib

import pytest
import torch
from filelock import FileLock
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from himamba_cli.models.catalogue import load_model
from himamba_cli.training import losses, run
from himamba_cli.training.learner import Learner
from himamba_cli.training.recipe_files import bundled_recipes, load_recipe

PICTURE_RECIPES = [name for name in bundled_recipes() if "vsrm" not in name]
WORN = ("degrade.blur_chance=0.5", "degrade.noise_chance=1", "degrade.jpeg_chance=0.5")


def weights(folder):
    return torch.nn.utils.parameters_to_vector(load_model(folder).parameters())


def before_steps(monkeypatch, action):
    step = Learner.step

    def hooked(learner, number, pace):
        action(number)
        return step(learner, number, pace)

    monkeypatch.setattr(Learner, "step", hooked)


@pytest.mark.parametrize("name", PICTURE_RECIPES)
def test_every_recipe_trains(name, train, pictures, tmp_path, resnet, trivial_weights):
    """Each keeps its own settings but for its size, and the weights that it starts or learns from."""
    recipe = load_recipe(name)
    settings = ["batch.size=3", "batch.crop=8", "budget.steps=2", "report.crop=24", "data.drawings=0", "model.start="]
    settings += ["model.channels=8", "model.depths=[2]", f"loss.perceptual_model={resnet}"]
    settings += ["loss.discriminator_channels=2", *[f"teacher.model={trivial_weights}"] * bool(recipe.teacher.model)]
    for folder in recipe.data.pairs or ["any"]:
        pictures(2, 32, f"data/{folder}")
    result = train(*settings, recipe=name, data=tmp_path / "data")
    assert result.status == 0, result.err
    checkpoint = load_file(tmp_path / "run/checkpoint.safetensors")
    assert checkpoint["network/now"] == 2
    assert not torch.equal(checkpoint["network/now/conv.weight"][0], checkpoint["network/good/conv.weight"][0])
    assert load_model(tmp_path / "run").config.scales == tuple(sorted(recipe.batch.scales))


def test_an_interrupted_run_ends_with_the_weights_of_an_unbroken_one(train, tmp_path, monkeypatch):
    monkeypatch.setattr("himamba_cli.training.progress.KEEP_EVERY", 2)
    settings = (*WORN, "budget.steps=8", "batch.parts=2", "loss.adversarial=0.1", "loss.discriminator_channels=2")
    assert train(*settings, out="unbroken").status == 0
    stops = {0: signal.SIGINT, 4: signal.SIGTERM}
    before_steps(monkeypatch, lambda number: number in stops and signal.raise_signal(stops.pop(number)))
    first, second, last = (train(*settings) for _ in range(3))
    assert (first.status, second.status, last.status) == (130, 143, 0)
    assert "from step 1" in second.err and "from step 5" in last.err
    assert torch.equal(weights(tmp_path / "run"), weights(tmp_path / "unbroken"))


def test_a_budget_in_minutes_outlasts_an_interruption_and_the_estimate_points_the_way(train, monkeypatch):
    clock = [1.0]
    monkeypatch.setattr(run, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))

    def tick(number):
        clock[0] += 10
        if number == 3:
            signal.raise_signal(signal.SIGINT)

    before_steps(monkeypatch, tick)
    assert "About 0:00:50 to go" in train("budget.minutes=1").err
    assert "Finished at step 8" in train("budget.minutes=1").out  # six steps of 10 s, and each start's first
    slow = train("budget.steps=500000", out="slow").err
    assert "About 58 days" in slow and "himamba train fast" in slow and "finetune" in slow


def test_a_loss_that_stays_bad_goes_back(train, tmp_path, monkeypatch):
    monkeypatch.setattr("himamba_cli.training.progress.KEEP_EVERY", 3)
    monkeypatch.setattr("himamba_cli.training.progress.PATIENCE", 3)
    step, seen = Learner.step, {}

    def wrecking(learner, number, pace):
        seen[number] = learner.network.conv.weight.clone(), pace
        result = step(learner, number, pace)
        if number == 4:
            learner._optimisers["network"].state[0] *= 1e30
            learner._optimisers["network"].publish()
        return result

    monkeypatch.setattr(Learner, "step", wrecking)
    result = train("budget.steps=10", "optimiser.schedule=constant")
    assert "up to step 8: going back to the weights of step 3, at 60% of the rates" in result.err
    assert torch.equal(seen[8][0], seen[3][0]) and seen[8][1] == 0.6
    assert result.status == 0 and weights(tmp_path / "run").abs().max() < 10


def test_a_step_with_a_non_finite_gradient_is_skipped_whole(train, tmp_path, monkeypatch):
    settings = ("optimiser.schedule=constant", "loss.adversarial=0.1", "loss.discriminator_channels=2")
    train(*settings, "budget.steps=2", out="two")
    calls, absolute = itertools.count(), losses.absolute

    def poisoned(error, *weights):
        nought = (0 * error.sum()).sqrt() if next(calls) == 2 else 0  # finite, but its gradient is not
        return absolute(error, *weights) + nought

    monkeypatch.setattr(losses, "absolute", poisoned)
    assert train(*settings, "budget.steps=3").status == 0
    two, three = (load_file(tmp_path / out / "checkpoint.safetensors") for out in ("two", "run"))
    assert all(torch.equal(two[name], three[name]) for name in two if "/now" in name)


def test_fine_tuning_starts_from_the_weights_and_leaves_the_frozen_alone(train, tmp_path):
    train("batch.scales=[2,3]", out="first")
    start = f"model.start={tmp_path / 'first'}"
    assert train(start, "model.frozen=groups.*", "batch.scales=[1,2]").status == 0
    first, second = (load_model(tmp_path / out).state_dict() for out in ("first", "run"))
    assert all(torch.equal(first[name], second[name]) for name in first if name.startswith("groups."))
    assert 0 < (first["conv.weight"] - second["conv.weight"]).abs().max() < 0.01
    assert "does not fit" in train(start, "model.channels=12", out="wider").err


def test_the_export_holds_only_weights_and_a_card_without_private_names(train, pictures, tmp_path, trivial_weights):
    assert train(f"teacher.model={trivial_weights}", data=pictures(5, folder="holiday")).status == 0
    files = sorted((tmp_path / "run/export").iterdir())
    assert [path.name for path in files] == ["README.md", "model.safetensors"]
    for secret in (b"holiday", b"trivial", bytes(tmp_path.parent), b"0.png"):
        assert not any(secret in path.read_bytes() for path in files)
    card = files[0].read_text()
    assert tomllib.loads(card.split("```")[-2].removeprefix("toml"))["data"]["pictures"] == ["private"]
    with (tmp_path / "run/metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert (rows[0]["step"], rows[-1]["step"]) == ("0", "4") and f"{float(rows[-1]['psnr_x2']):.2f}" in card
    assert Image.open(tmp_path / "run/samples.png").width > 3 * 48


def test_another_run_is_not_overwritten(train, pictures, tmp_path):
    data = pictures(5)
    train(data=data)
    before = weights(tmp_path / "run")
    assert "optimiser.adam = 0.0015, not 0.1" in train("optimiser.adam=0.1", data=data).err
    assert "other pictures" in train(data=pictures(6, folder="others")).err
    with FileLock(tmp_path / "run/.lock"):
        assert "another run is training there" in train(data=data).err
    moved = data.rename(tmp_path / "moved")
    assert "has spent its budget" in train(data=moved).err
    assert torch.equal(weights(tmp_path / "run"), before)
    assert "Finished at step 6" in train("budget.steps=6", data=moved).out

    path = tmp_path / "run/checkpoint.safetensors"
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    save_file({}, path, metadata | {"checkpoint_format": "2"})
    assert "upgrade himamba" in train(data=moved).err
    path.write_bytes(b"cut")
    assert "damaged" in train(data=moved).err
    path.unlink()
    assert "export: it is in use" in train(data=moved).err
    shutil.rmtree(tmp_path / "run/export")
    assert "metrics.csv: a new run would replace it" in train(data=moved).err


def test_a_run_whose_recipe_has_changed_goes_on_with_the_settings_that_the_refusal_gives(train, tiny):
    train("degrade.filters=[area,bicubic]", "model.region=2")
    changes = "[loss]\ncharbonnier = 1\n[teacher]\nmodel = 'S'\n[batch]\nscales = 3\n[model]\nffn_ratio = 1\n"
    (changed := tiny.with_name("changed.toml")).write_text(f"extends = 'tiny'\nseed = 1\n{changes}")
    settings = shlex.split(re.search("by adding (.*), or choose", train(recipe=changed).err)[1])[1::2]
    assert "Going on from step 4" in train(*settings, "budget.steps=5", recipe=changed).err


def test_a_save_just_after_a_validation_does_not_report_twice(train, monkeypatch):
    clock = [1.0]
    monkeypatch.setattr(run, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    monkeypatch.setattr(Learner, "step", lambda *_: (clock.insert(0, clock[0] + 0.125), (0.1, True))[1])
    lines = train("budget.minutes=1", "report.minutes=0.102").err
    steps = [int(step) for step in re.findall(r"^step (\d+),", lines, re.MULTILINE)]
    assert len(steps) > 10 and min(b - a for a, b in itertools.pairwise(steps[:-1])) > 20


def test_the_users_own_export_folder_does_not_become_the_one_to_upload(train, pictures, tmp_path):
    pictures(1, folder="run/export")
    assert train().status == 1
    assert [path.name for path in (tmp_path / "run").rglob("*")] == ["export", "0.png"]


def test_a_card_is_renewed_until_it_is_edited(train, tmp_path):
    card = tmp_path / "run/export/README.md"
    train()
    assert "edited" not in train("budget.steps=5").err and "5 steps" in card.read_text()
    card.write_text(edited := card.read_text().replace("tags:", "license: mit\ntags:"))
    assert train("budget.steps=6", "report.minutes=0").err.count("edited") == 1
    assert card.read_text() == edited and "6 steps" in (tmp_path / "run/card.md").read_text()


@pytest.mark.parametrize("change", ["pictures", "report.crop"])
def test_scores_on_other_held_out_pixels_are_not_compared(change, train, pictures, tmp_path):
    data = pictures(5)
    train(data=data)
    settings = ["budget.steps=5", *["report.crop=30"] * (change == "report.crop")]
    if change == "pictures":
        pictures(5, 70)
    resumed, fresh = train(*settings, data=data), train(*settings, data=data, out="fresh")
    assert change in resumed.err and "at step 4 (bicubic" in resumed.out
    assert re.findall("bicubic: .*", resumed.out) == re.findall("bicubic: .*", fresh.out)
    with (tmp_path / "run/metrics.csv").open() as file:
        assert [row["step"] for row in csv.DictReader(file) if row["psnr_x2"]] == ["4", "5"]


def test_a_run_inside_its_data_folder_does_not_train_on_its_own_reports(train, pictures):
    data = pictures(5)
    train(data=data, out="pictures/run")
    result = train("budget.steps=5", data=data, out="pictures/run")
    assert result.status == 0 and "changed" not in result.err


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.chanels=8", "unknown key model.chanels; did you mean channels"),
        ("model.size=XL", "choose from .*T, S, L"),
        ("model.region=0", "greater than 0"),
        ("model.fusion=mix", "model.fusion: Input should be"),
        ("model.frozen=trunk.*", "no parameter is named like trunk"),
        ("batch.parts=3", "try 3"),
        ("data.pictures=[]", "--data"),
    ],
)
def test_a_fault_is_one_line_and_leaves_nothing(setting, message, train, tmp_path):
    result = train(setting, out="runs/mine")
    assert result.status == 2 and re.search(message, result.err) and result.err.count("\n") == 1
    assert not (tmp_path / "runs").exists()


def test_a_batch_too_large_for_the_memory_is_cut_into_parts(train, tmp_path, monkeypatch):
    train("batch.size=4", "batch.parts=4", out="asked")
    train("batch.size=4", out="whole")
    monkeypatch.setattr("himamba_cli.training.memory.HOST_BYTES", 1000)
    train("batch.size=4")
    assert torch.equal(weights(tmp_path / "run"), weights(tmp_path / "asked"))
    assert not torch.equal(weights(tmp_path / "run"), weights(tmp_path / "whole"))

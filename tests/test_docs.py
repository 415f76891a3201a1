"""The commands in the README and the docs, on small stand-ins for the files and weights that they name."""

import re
import shlex
from pathlib import Path

import pytest
import typer
from films import FAST_H264, make
from PIL import Image

from himamba_cli.commands.app import app
from himamba_cli.files import bundled
from himamba_cli.models import catalogue

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("weights/*.md"))]
COMMAND = re.compile(r"(?:^|`|&& \S*)himamba ((?:upscale|video|bench|train|models)\b[^`\n#|>]*)", re.MULTILINE)
BRIEF_TRAINING = ["budget.steps=1", "batch.size=3", "batch.crop=8", "report.crop=24", "data.drawings=0"]

# These download, take minutes, need a GPU or name the reader's own data sets, so their options are only parsed.
ONLY_PARSED = re.compile(
    r"cuda|\.\./shared|--data ([A-Z]|vimeo)|^train (?!.*--data)|^bench (?!.*(--lam|--only quality))"
)


def commands():
    found = {line.strip() for page in PAGES for line in COMMAND.findall(page.read_text().replace("\\\n", ""))}
    return sorted(line for line in found if (" " in line and "[" not in line) or line == "models")


@pytest.fixture
def readers_files(tmp_path, monkeypatch, trivial_weights):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(catalogue.Entry, "path", trivial_weights)

    def create(name):
        photo = Image.open(bundled("samples") / "coffee.png")
        if name.endswith((".mp4", ".mkv", ".vob")):
            clock = {".mkv": "r=1/5:d=1215", ".mp4": "r=25:d=0.2", ".vob": "r=25:d=0.08"}[name[-4:]]
            make(Path(name), f"-f lavfi -i testsrc2=s=32x96:{clock}", "" if name.endswith(".vob") else FAST_H264)
        elif name.endswith(".heic"):
            pytest.importorskip("pillow_heif").from_pillow(photo.resize((600, 8))).save(name)
        elif name.endswith((".png", ".jpg")):
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            photo.save(name)
        elif name == "mine":
            Path(name).write_bytes(trivial_weights.read_bytes())
        elif name.endswith("/") or name.startswith("my-"):
            Path(name).mkdir()
            for index in range(2):
                photo.crop((96 * index, 0, 96 * index + 96, 96)).save(f"{name}/{'ab'[index]}.png")

    return create


@pytest.mark.parametrize("line", commands())
def test_command(line, himamba, readers_files):
    name, *words = shlex.split(line)
    typer.main.get_command(app).commands[name].make_context(name, words.copy())
    if ONLY_PARSED.search(line):
        return
    for before, word in zip([name, *words], words, strict=False):
        if before not in ("-o", "--out", "--plot"):
            readers_files(word)
    settings = [f"--set={setting}" for setting in BRIEF_TRAINING] * (name == "train")
    result = himamba(name, *words, *settings)
    assert result.status == 0, result.err


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]

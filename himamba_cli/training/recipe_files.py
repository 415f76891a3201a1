"""Finding a recipe, reading it as people save it, and laying it over those that it extends."""

import json
import re
import tomllib
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from himamba_cli.errors import HimambaError, UsageError
from himamba_cli.files import bundled
from himamba_cli.models.catalogue import listed
from himamba_cli.training.recipe import Recipe, Table

Tables = dict[str, Any]
# Keys whose values may name files, which a recipe gives from its own folder.
PLACES = ("data.pictures", "model.backbone", "model.start", "teacher.model", "loss.perceptual_model")


def load_recipe(name: str | Path, settings: Sequence[str] = (), data: Sequence[Path] = ()) -> Recipe:
    """`settings` are the KEY=VALUE of --set, and `data` the places of --data."""
    tables = _read(find_recipe(str(name), Path()), ())
    for setting in settings:
        _lay_over(tables, _with_places(_setting(setting, tables), Path()))
    if data:
        _lay_over(tables, _with_places({"data": {"pictures": [str(place) for place in data]}}, Path()))
    try:
        return Recipe.model_validate(_without_blanks(tables))
    except ValidationError as error:
        raise UsageError(f"{name}: {explain(error)}") from error


def bundled_recipes() -> dict[str, Path]:
    folder = bundled("recipes")
    return {path.relative_to(folder).with_suffix("").as_posix(): path for path in sorted(folder.rglob("*.toml"))}


def find_recipe(name: str, folder: Path, skipping: Path | None = None) -> Path:
    """A file as seen from `folder`, or else a bundled recipe by its name or its path in a checkout."""
    name = name.replace("\\", "/")
    for path in (folder / Path(name).expanduser(), folder / f"{name}.toml"):
        if path.is_file() and path.resolve() != skipping:
            return path
    recipes = {key.lower(): path for key, path in bundled_recipes().items()}
    key = name.lower().removeprefix("./").removeprefix("recipes/").removesuffix(".toml")
    if key not in recipes:
        origin = f"{skipping} extends " if skipping else ""
        raise UsageError(f"{origin}{name}: no such recipe; {nearest(key, recipes)}")
    return recipes[key]


def nearest(word: str, choices: Iterable[str]) -> str:
    choices = list(choices)
    close = get_close_matches(word, choices, 1)
    return f"did you mean {close[0]}?" if close else f"choose from {', '.join(choices)}"


def as_toml(value: Any) -> str:
    """A key's value as a recipe or --set would give it."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {as_toml(inner)}" for key, inner in value.items()) + " }"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(as_toml, value))}]"
    return json.dumps("" if value is None else value, ensure_ascii=False)


def explain(error: ValidationError) -> str:
    """The first fault, in a recipe's terms. An unknown key comes first, since it often causes the others."""
    fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
    key = ".".join(str(part) for part in fault["loc"][:2])
    if fault["type"] == "extra_forbidden":
        return f"unknown key {key}; {_nearest_key(key)}"
    if fault["type"] == "value_error":
        return f"{f'[{key}] ' if key else ''}{fault['msg'].removeprefix('Value error, ')}"
    if key == "format":
        return f"its format is {fault['input']}, and this release reads format 1; upgrade himamba"
    if key == "budget" and fault["type"] == "missing":
        return "it has no [budget]; give steps or minutes there, or extend a recipe such as fast"
    return f"{key} = {json.dumps(fault['input'], default=str, ensure_ascii=False)}: {fault['msg']}"


def _nearest_key(key: str) -> str:
    keys = ["extends", *Recipe.model_fields]
    for name, field in Recipe.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Table):
            keys += [f"{name}.{inner}" for inner in field.annotation.model_fields]
    table, _, leaf = key.rpartition(".")
    if leaf == "extends":
        return "move that line above the first [table]"
    if elsewhere := [other for other in keys if other.endswith(f".{leaf}")]:
        return f"did you mean {' or '.join(elsewhere)}?"
    beside = {other.rpartition(".")[2]: other for other in keys if other.rpartition(".")[0] == table}
    if close := get_close_matches(leaf, beside, 1):
        return f"did you mean {beside[close[0]]}?"
    return f"choose from {', '.join(beside.values())}"


def _read(path: Path, children: tuple[Path, ...]) -> Tables:
    if path.resolve() in children:
        raise UsageError(f"{path}: it extends itself, through {children[-1]}")
    raw = path.read_bytes()
    try:
        tables = _parse(raw.decode(json.detect_encoding(raw), "replace"))
    except ValueError as error:
        raise UsageError(f"{path}: not a TOML recipe: {error}") from error
    if "\ufffd" in repr(tables):
        raise HimambaError(f"{path}: it has letters in an unknown encoding; save it as UTF-8")
    merged: Tables = {}
    parents = tables.pop("extends", "") or []
    for parent in parents if isinstance(parents, list) else [parents]:
        _lay_over(merged, _read(find_recipe(str(parent), path.parent, path.resolve()), (*children, path.resolve())))
    _lay_over(merged, _with_places(tables, path.parent))
    return merged


def _parse(text: str) -> Tables:
    def as_meant(match: re.Match[str]) -> str:
        """TOML would refuse "C:\\data", and find a line break in "data\\new"."""
        if match["curly"] is not None:  # as TextEdit and word processors type them
            typed = f'"{match["curly"]}"'
        elif (typed := match[0])[0] != '"':
            return typed if typed[0] in "#'" else typed.lower().replace("\xa0", " ")
        escaped_properly = "\\" not in re.sub(r"\\\\|\\u[0-9a-fA-F]{4}", "", typed)
        return typed if escaped_properly else typed.replace("\\", "/")

    strings_and_slips = r"""#.*|'[^'\n]*'|"[^"\n]*"|[“„](?P<curly>[^“”"\n]*)[“”"]|\xa0|\b(?i:true|false)\b"""
    return _lowered(tomllib.loads(re.sub(strings_and_slips, as_meant, "\n".join(text.splitlines()))))


def _lowered(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    table: Tables = {}
    for key, inner in value.items():
        spelled = key.lower().replace("-", "_")
        spelled = {"optimizer": "optimiser", "colors": "colours"}.get(spelled, spelled)
        if spelled in table:
            raise ValueError(f"{spelled} stands twice, once as {key}")
        table[spelled] = _lowered(inner)
    return table


def _setting(text: str, tables: Tables) -> Tables:
    key, equals, written = (part.strip() for part in text.partition("="))
    if not equals or not key:
        raise UsageError(f"--set {text}: expected KEY=VALUE, such as budget.minutes=30")
    try:
        value = _parse(f"value = {written}")["value"]
    except ValueError:  # a shell has taken the quotes off
        listed = written.startswith("[") and written.endswith("]")
        value = [item.strip() for item in written[1:-1].split(",")] if listed else written
    names = key.lower().split(".")
    for name in reversed(names):
        value = {name: value}
    change = _lowered(value)
    if len(names) > 2 and isinstance(table := tables.get(names[0]), dict) and isinstance(table.get(names[1]), dict):
        change[names[0]][names[1]] = table[names[1]] | change[names[0]][names[1]]
    return change


def _with_places(tables: Tables, folder: Path) -> Tables:
    """Make paths absolute. What names no file stays as it is: it may be a data set, a model or a Hub repository."""

    def place(value: Any, is_model: bool) -> Any:
        if isinstance(value, list):
            return [place(item, is_model) for item in value]
        if not isinstance(value, str) or not value or (is_model and listed(value)):  # as for -m, the folder is ./S
            return value
        path = folder / Path(value.replace("\\", "/")).expanduser()
        return str(path.resolve()) if path.exists() else value

    for table, key in (name.split(".") for name in PLACES):
        if isinstance(tables.get(table), dict) and key in tables[table]:
            tables[table][key] = place(tables[table][key], is_model=table != "data")
    return tables


def _lay_over(base: Tables, top: Tables) -> None:
    """Tables merge key by key, except that a budget replaces the one before it."""
    for name, value in top.items():
        merges = isinstance(value, dict) and isinstance(base.get(name), dict) and name != "budget"
        base[name] = base[name] | value if merges else value


def _without_blanks(tables: Tables) -> Tables:
    """TOML has no null, so "" takes back what an extended recipe set."""
    return {
        key: _without_blanks(value) if isinstance(value, dict) else value
        for key, value in tables.items()
        if value != ""
    }

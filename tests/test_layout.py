import ast
from pathlib import Path

import himamba_cli

PACKAGE = Path(himamba_cli.__file__).parent
# From the top down, as in docs/architecture.md. A part imports only from later rows, and from itself.
ROWS = ["commands __init__", "upscaler", "training", "evaluation", "pictures video", "engine", "models", "kernels"]
ONLY_IN_COMMANDS = ("typer", "rich")


def imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)


def test_imports_point_one_way():
    rows = {part: index for index, row in enumerate(ROWS) for part in row.split()}
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for package, *inside in imports(path):
            assert package not in ONLY_IN_COMMANDS or part == "commands", path
            if package == "himamba_cli" and inside and inside[0] in rows.keys() - {part}:
                assert rows[inside[0]] > rows.get(part, len(ROWS)), f"{path} imports {inside[0]}"

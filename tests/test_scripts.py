"""CI runs few of the scripts, so a move or a renaming could break the rest unseen."""

import ast
from functools import cache

import pytest

from tests.servers import ROOT

SCRIPTS = ROOT / "scripts"
PROGRAMS = [path for path in SCRIPTS.iterdir() if path.is_file() and "python" in path.read_text().partition("\n")[0]]
HOMES = {"greenroom": ROOT, "tests": ROOT, "support": SCRIPTS}


@cache
def names_in(module):
    """From its source, since some of the modules need a GPU's libraries, or take seconds to import."""
    path = HOMES[module.partition(".")[0]].joinpath(*module.split("."))
    source = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    names = {child.stem for child in path.glob("*")}
    for node in ast.walk(ast.parse(source.read_text() if source.exists() else "")):
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
                names.add(name)
            case ast.alias(name, asname):
                names.add(asname or name)
    return names


@pytest.mark.parametrize("script", sorted([*PROGRAMS, *SCRIPTS.glob("support/*.py")]), ids=lambda path: path.name)
def test_all_that_a_script_imports_of_ours_is_there(script):
    imports = [node for node in ast.walk(ast.parse(script.read_text())) if isinstance(node, ast.ImportFrom)]
    wanted = [(node.module, x.name) for node in imports if node.module.partition(".")[0] in HOMES for x in node.names]
    assert [(module, name) for module, name in wanted if name not in names_in(module)] == []

"""Imports follow the layout."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "conduit_hpc"
FOLDERS = ["memory", "table", "transport", "planning", "observe", "plane", "agents", "integrations"]
LEAVES = {
    "caches",
    "compiling",
    "fork",
    "limits",
    "locks",
    "heap",
    "janitor",
    "memfd",
    "units",
}  # which import only each other, and which any folder may


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, path
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def ours(paths):
    """The parts of the package that they import. Its public names are the part ''."""
    names = (name.split(".") for path in paths for name in imported(path))
    return {[*name, ""][1] for name in names if name[0] == PACKAGE.name}


def test_every_folder_is_in_the_layout():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(FOLDERS)
    assert ours(PACKAGE / f"{leaf}.py" for leaf in LEAVES) <= LEAVES


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_imports_only_from_those_above_it(folder):
    allowed = {
        "agents": {"agents", ""},
        "integrations": {"integrations", "", "locks", "serving", "table"},
    }.get(folder, {*FOLDERS[: FOLDERS.index(folder) + 1], *LEAVES})
    assert ours((PACKAGE / folder).rglob("*.py")) <= allowed


@pytest.mark.parametrize("folder", ["memory", "table"])
def test_the_core_knows_nothing_of_mpi(folder):
    assert not [
        name for path in (PACKAGE / folder).rglob("*.py") for name in imported(path) if "mpi4py" in name
    ]


def test_the_examples_use_public_names_only():
    assert ours((PACKAGE.parent / "examples").glob("*.py")) == {""}

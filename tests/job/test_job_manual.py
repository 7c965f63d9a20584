"""The reference and the troubleshooting page agree with the code."""

import ast
import inspect
import re

import pytest
from job_harness import HERE

import conduit_hpc as conduit
from conduit_hpc import cli
from conduit_hpc.plane.keyed import KeyedTable
from conduit_hpc.serving import Address
from conduit_hpc.table.writer import Writer

ROOT = HERE.parent.parent
API = (ROOT / "docs" / "api.md").read_text()


def quoted(text):
    return {" ".join(code.split()) for code in re.findall(r"`([^`]+)`", text)}


def entry(name, value):
    """A name as the reference gives it: with its parameters if it takes any, but without annotations."""
    if not callable(value) or value in (conduit.Batch, conduit.Plane):  # Users make neither.
        return name
    parameters = inspect.signature(value).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return name + str(inspect.Signature(bare)).replace("(/, ", "(")


def attributes_set_by(kind):
    tree = ast.parse(inspect.getsource(kind))
    stores = [n for n in ast.walk(tree) if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store)]
    return {node.attr for node in stores if ast.unparse(node.value) == "self"}


def test_the_reference_has_every_exported_name_with_its_signature():
    assert {entry(name, getattr(conduit, name)) for name in conduit.__all__} - quoted(API) == set()


@pytest.mark.parametrize(
    ("heading", "kind", "internal"),
    [
        ("Table", conduit.Table, []),
        ("Batch", conduit.Batch, ["of", *dir(dict)]),
        ("Writer", Writer, []),
        ("Starting and joining", Address, []),
        ("Plane", conduit.Plane, []),
        ("Keyed table", KeyedTable, []),
    ],
    ids=["Table", "Batch", "Writer", "Address", "Plane", "KeyedTable"],
)
def test_the_reference_has_every_member_with_its_signature(heading, kind, internal):
    section = API.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    names = {name for name in {*dir(kind), *attributes_set_by(kind)} if name[0] != "_"} - set(internal)
    assert names and {entry(name, getattr(kind, name, None)) for name in names} - quoted(section) == set()


def test_the_reference_has_every_command(capsys):
    with pytest.raises(SystemExit):
        cli.main(["--help"])
    commands = re.search(r"\{([a-z,]+)\}", capsys.readouterr().out)[1].split(",")
    assert sorted(re.findall(r"^\| `conduit (\w+)", API, re.MULTILINE)) == sorted(commands)


def test_the_messages_in_troubleshooting_are_the_codes():
    def text_of(node):
        if isinstance(node, ast.JoinedStr):
            return "".join(part.value if isinstance(part, ast.Constant) else "…" for part in node.values)
        return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""

    trees = [ast.parse(path.read_text()) for path in (ROOT / "conduit_hpc").rglob("*.py")]
    texts = {text_of(node) for tree in trees for node in ast.walk(tree)}
    page = (ROOT / "docs" / "troubleshooting.md").read_text()
    messages = re.findall(r"^\| `([^`]+)` \|", page, re.MULTILINE)
    patterns = [".*".join(map(re.escape, message.split("…"))) for message in messages]
    assert messages and [p for p in patterns if not any(re.search(p, text) for text in texts)] == []

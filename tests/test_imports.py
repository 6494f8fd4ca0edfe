"""Imports point one way, between the layers and within each."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BUILDS_ON = {
    "data": set(),
    "core": {"data"},
    "baselines": {"data", "core"},
    "deep": {"data", "core"},
    "stable": {"data", "core", "baselines"},
    "evaluation": {"data", "core", "stable"},
    "experiments": {"data", "core", "baselines", "deep", "stable", "evaluation"},
    "cli": {"data", "core", "evaluation", "experiments"},
}


def imports(source, package):
    """The dotted name of all that `source` imports from the package, at any depth of its code."""
    for node in ast.walk(ast.parse(source)):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
        yield from (name for name in names if name.startswith("stablemil."))


@pytest.fixture(scope="module")
def used():
    found = {}
    for path in ROOT.glob("stablemil/*/**/*.py"):
        parts = path.relative_to(ROOT).with_suffix("").parts
        names = imports(path.read_text(encoding="utf-8"), ".".join(parts[:-1]))
        found[".".join(parts).removesuffix(".__init__")] = set(names)
    return found


def test_every_spelling_of_an_import_is_seen():
    source = "from ..cli import a\nimport stablemil.b\ndef f():\n    from stablemil.c import (d)"
    expected = {"stablemil.cli.a", "stablemil.b", "stablemil.c.d"}
    assert set(imports(source, "stablemil.core")) == expected


def test_a_layer_uses_only_those_beneath_it(used):
    for module, names in used.items():
        own = module.split(".")[1]
        layers = {name.split(".")[1] for name in names} & BUILDS_ON.keys()
        assert layers <= {own, *BUILDS_ON[own]}, module


def test_no_modules_import_each_other(used):
    def home(name):
        return name if name in used else name.rpartition(".")[0]

    graph = {module: set(map(home, names)) for module, names in used.items()}
    assert set(TopologicalSorter(graph).static_order()) >= set(used)  # it raises at a cycle


def test_no_module_reaches_for_a_private_name(used):
    for module, names in used.items():
        assert not [name for name in names if "._" in name and "__" not in name], module

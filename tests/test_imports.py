"""Imports point one way, between the layers and within each."""

import ast
import re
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
    "images": {"data", "core"},
    "stable": {"data", "core", "baselines"},
    "converting": {"data", "stable"},
    "loading": {"data", "core", "baselines", "deep", "stable", "converting"},
    "reading": {"data", "core", "images"},
    "evaluation": {"data", "core", "baselines", "images", "stable"},
    "experiments": {"data", "core", "baselines", "deep", "stable", "evaluation"},
    "cli": {
        "data",
        "core",
        "baselines",
        "deep",
        "images",
        "loading",
        "reading",
        "evaluation",
        "experiments",
    },
}
MODULE = rf"stablemil\.({'|'.join(BUILDS_ON)})(\.\w+)*"
IMPORTERS = ("import_module", "__import__")


def imports(source, package):
    """The dotted name of all that `source` imports from the package, at any depth or by string."""
    for node in ast.walk(ast.parse(source)):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Constant) and re.fullmatch(MODULE, str(node.value)):
            names = [node.value]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(IMPORTERS):
            target = node.args[0]
            assert not isinstance(target, ast.JoinedStr | ast.BinOp), "spell out the module's name"
            if isinstance(target, ast.Constant):
                names = [resolve_name(target.value, package)]
        yield from (name for name in names if name.startswith("stablemil."))


@pytest.fixture(scope="module")
def used():
    found = {}
    for path in {*ROOT.glob("stablemil/*/**/*.py"), *ROOT.glob("stablemil/[!_]*.py")}:
        parts = path.relative_to(ROOT).with_suffix("").parts
        names = imports(path.read_text(encoding="utf-8"), ".".join(parts[:-1]))
        found[".".join(parts).removesuffix(".__init__")] = set(names)
    return found


def test_every_spelling_of_an_import_is_seen():
    source = "from ..cli import a\nimport stablemil.b\ndef f():\n    from stablemil.c import (d)"
    expected = {"stablemil.cli.a", "stablemil.b", "stablemil.c.d"}
    assert set(imports(source, "stablemil.core")) == expected


def test_an_import_by_string_is_seen():
    source = "import_module('.saving', __package__)\nHOMES = {'MiNet': 'stablemil.deep'}"
    assert set(imports(source, "stablemil.core")) == {"stablemil.core.saving", "stablemil.deep"}
    with pytest.raises(AssertionError, match="spell out"):
        list(imports("importlib.import_module(f'stablemil.{name}')", "stablemil.core"))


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

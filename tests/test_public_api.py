"""What is public stays so, and what we teach is public."""

import ast
import inspect
import json
import re
from importlib import import_module
from pathlib import Path

import pytest
from public_api.record import FILE, PACKAGES, breaks, broken, current

ROOT = Path(__file__).parents[1]


def test_the_api_keeps_its_promises_and_makes_no_unrecorded_ones():
    promised, now = json.loads(FILE.read_text()), current()
    assert broken(promised, now) == []
    assert now == promised, "run python tests/public_api/record.py, if this is meant to be kept"


@pytest.mark.parametrize(
    ("now", "is_break"),
    [
        ("bags y= * seed=", False),
        ("bags= y= sites= * seed= device=", False),
        ("bags y= seed=", False),
        ("bags y * seed=", True),
        ("bags * y= seed=", True),
        ("bags sites= y= * seed=", True),
        ("bags y= * random_state=", True),
        ("bags y= * seed= device", True),
    ],
)
def test_what_counts_as_a_break(now, is_break):
    assert breaks("bags y= * seed=", now) == is_break


@pytest.mark.parametrize("package", PACKAGES)
def test_type_checkers_see_the_same_names_and_each_is_documented(package):
    module = import_module(package)
    nodes = ast.walk(ast.parse(inspect.getsource(module)))
    typed = {node.name for node in nodes if isinstance(node, ast.alias) and node.asname}
    values = {name: getattr(module, name) for name in module.__all__}
    assert typed == {name for name, value in values.items() if not inspect.ismodule(value)}
    assert [name for name, value in values.items() if not value.__doc__] == []


def test_the_api_page_lists_every_function_and_class():
    page = (ROOT / "nbs/api.ipynb").read_text(encoding="utf-8")
    for module in map(import_module, PACKAGES):
        for name in (name for name in module.__all__ if callable(getattr(module, name))):
            assert f"| [`{name}`](" in page, "run nbdev-test nbs/api.ipynb --save"


def test_tutorials_and_the_readme_import_only_public_names():
    paths = [ROOT / "README.md", *ROOT.glob("nbs/tutorials/*.ipynb")]
    text = "\n".join(path.read_text(encoding="utf-8") for path in paths)
    packages = set(re.findall(r"from (stablemil[\w.]*) import", text))
    assert {"stablemil"} <= packages <= {*PACKAGES, "stablemil.cli"}

"""What is public stays so, and what we teach is public."""

import ast
import inspect
import json
import re
import warnings
from functools import wraps
from importlib import import_module
from pathlib import Path

import pytest
from public_api import record
from public_api.record import FILE, PACKAGES, breaks, broken, current
from sklearn.utils.metaestimators import available_if

from stablemil import StableMIL, evaluation
from stablemil.baselines import MIKI, MILES
from stablemil.cli import commands

ROOT = Path(__file__).parents[1]
PROMISED = json.loads(FILE.read_text())


def test_the_api_keeps_its_promises():
    now = current()
    assert broken(PROMISED, now) == []
    if now != PROMISED:
        warnings.warn("The API has grown: run python tests/public_api/record.py", stacklevel=1)


def test_a_fitted_model_has_each_attribute_that_its_docstrings_name():
    for name, kind in record.estimators().items():
        model = record.fitted(kind)
        assert [a for a in record.documented_attributes(kind) if not hasattr(model, a)] == [], name


def test_each_function_that_returns_a_table_has_its_columns_recorded():
    values = record.public_with_members().values()
    returning = {
        value.__name__
        for value in filter(inspect.isfunction, values)
        if "DataFrame" in str(inspect.signature(value).return_annotation)
    }
    returning.remove("compare_robustness")  # its columns are the caller's own names
    assert {"explain"} <= returning <= {name.rpartition(".")[2] for name in record.tables()}


def test_a_break_of_each_kind_is_caught(monkeypatch):
    explain = StableMIL.explain

    @wraps(explain)
    def without_role(*given, **named):
        return explain(*given, **named).drop(columns="role", errors="ignore")

    monkeypatch.setattr(evaluation.summarize, "__defaults__", ("auc",))
    monkeypatch.setattr(commands.demo, "__defaults__", (3, *commands.demo.__defaults__[1:]))
    monkeypatch.setattr(MILES, "instance_scores", available_if(lambda _: False)(explain))
    monkeypatch.delattr(record.fitted(MIKI), "bag_weights_")
    monkeypatch.setattr(StableMIL, "explain", without_role)
    assert set(broken(PROMISED, current())) >= {
        "defaults: stablemil.evaluation.summarize(metric=)",
        "flags: stablemil demo --digit",
        "names: stablemil.baselines.MILES.instance_scores",
        "attributes: stablemil.baselines.MIKI",
        "columns: StableMIL.explain",
    }


def test_an_addition_of_each_kind_breaks_nothing():
    now = {part: promises | {"new": ""} for part, promises in PROMISED.items()}
    now["names"]["stablemil.load"] += " new="
    now["attributes"]["stablemil.StableMIL"] += " new_"
    now["columns"]["summarize"] = now["columns"]["summarize"].replace("mean", "new mean")
    assert broken(PROMISED, now) == []


def test_columns_keep_their_order():
    assert record.loses_or_reorders("bag score", "score bag")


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
    nodes = list(ast.walk(ast.parse(inspect.getsource(module))))
    typed = {
        node.name for node in nodes if isinstance(node, ast.alias) and node.asname == node.name
    }
    typed |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)} & {*module.__all__}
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

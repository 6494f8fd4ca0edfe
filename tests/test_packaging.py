"""The wheel holds the whole package, and asks for everything that the package imports."""

import ast
import email
import re
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FILES = ("pyproject.toml", "settings.ini", "setup.py", "MANIFEST.in", "README.md")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """`build` makes the wheel from the sdist, so this tests both."""
    copy = tmp_path_factory.mktemp("project")
    for name in ("stablemil", "tools"):
        shutil.copytree(ROOT / name, copy / name)
    for name in FILES:
        shutil.copy(ROOT / name, copy)
    subprocess.run([sys.executable, "-m", "build", "--no-isolation"], cwd=copy, check=True)
    (path,) = copy.glob("dist/*.whl")
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def test_wheel_holds_every_file_of_the_package(wheel):
    files = [p for p in ROOT.glob("stablemil/**/*") if p.is_file() and p.suffix != ".pyc"]
    packed = {name for name in wheel if ".dist-info/" not in name}
    assert packed == {path.relative_to(ROOT).as_posix() for path in files}
    assert "stablemil/py.typed" in packed
    (scripts,) = (text for name, text in wheel.items() if name.endswith("entry_points.txt"))
    assert b"stablemil = stablemil.cli:main" in scripts


def test_wheel_declares_the_readmes_licence(wheel):
    (metadata,) = (text for name, text in wheel.items() if name.endswith("/METADATA"))
    assert email.message_from_bytes(metadata)["License-Expression"] == "Apache-2.0"
    assert "Apache-2.0" in (ROOT / "README.md").read_text(encoding="utf-8")


def test_wheel_lacks_the_site_builder(wheel):
    builder = b"class PageMaker"
    assert builder in (ROOT / "tools/page_maker.py").read_bytes()
    assert [name for name, text in wheel.items() if builder in text] == []


def imported(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def test_every_import_is_required(wheel):
    (metadata,) = (text for name, text in wheel.items() if name.endswith("/METADATA"))
    lines = email.message_from_bytes(metadata).get_all("Requires-Dist")
    for_users = [line for line in lines if not re.search('extra == "(dev|bench)"', line)]
    required = {re.match(r"[\w-]+", line)[0].lower() for line in for_users}
    required |= {"distributed"}  # comes with dask[distributed]
    assert not required & {"nbdev", "fastcore"}
    owners = packages_distributions()
    for name in (name for name in wheel if name.endswith(".py")):
        for module in set(imported(wheel[name])) - {*sys.stdlib_module_names, "stablemil"}:
            offered_by = {owner.lower() for owner in owners.get(module, [module])}
            assert offered_by & required, f"{name} imports {module}: add it to settings.ini"

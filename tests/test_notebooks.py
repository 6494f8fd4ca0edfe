"""Every notebook runs, and the package is exactly what the notebooks export."""

import ast
import multiprocessing
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import nbdev.test
import pytest

ROOT = Path(__file__).parents[1]
NOTEBOOKS = [
    path.relative_to(ROOT).as_posix()
    for path in sorted(ROOT.glob("nbs/**/*.ipynb"))
    if ".ipynb_checkpoints" not in path.parts
]
LAYERS = [
    {"data"},
    {"core"},
    {"baselines", "deep"},
    {"stable"},
    {"evaluation"},
    {"experiments"},
    {"cli"},
]


# Importing these takes longer than most notebooks do, so each one forks from a process that has.
PRELOADED = [
    *("nbdev.test", "torch", "torch._dynamo", "seaborn", "matplotlib.pyplot", "fastcore.test"),
    *("sklearn.model_selection", "sklearn.svm", "sklearn.cluster", "sklearn.datasets"),
]


@pytest.fixture(scope="session")
def processes():
    context = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
    context.set_forkserver_preload(PRELOADED)
    return context


@pytest.mark.parametrize("notebook", NOTEBOOKS)
def test_notebook(notebook, has_real_data, processes):
    flags = {"force_flags" if has_real_data else "skip_flags": ["realdata"]}
    with ProcessPoolExecutor(1, processes) as process:
        passed, _ = process.submit(nbdev.test.test_nb, ROOT / notebook, **flags).result()
    assert passed, f"a cell failed: run nbdev-test {notebook} --flags realdata"
    if not has_real_data and "#| realdata" in (ROOT / notebook).read_text(encoding="utf-8"):
        pytest.skip("passed, but for the cells that need the real data sets in STABLEMIL_DATA")


def modules(root):
    files = root.glob("stablemil/**/*.py")
    return {path.relative_to(root): path.read_text(encoding="utf-8") for path in files}


def test_package_equals_the_export(tmp_path):
    shutil.copytree(ROOT / "nbs", tmp_path / "nbs")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    program = shutil.which("nbdev-export", path=sysconfig.get_path("scripts")) or "nbdev-export"
    subprocess.run([program], cwd=tmp_path, check=True)
    exported, committed = modules(tmp_path), modules(ROOT)
    stale = [path for path in exported | committed if exported.get(path) != committed.get(path)]
    assert not stale, "run nbdev-export, and delete modules that have no notebook"


def test_imports_point_one_way():
    rank = {name: number for number, layer in enumerate(LAYERS) for name in layer}
    for path, source in modules(ROOT).items():
        own = rank.get(path.with_suffix("").parts[1])
        for node in ast.walk(ast.parse(source)) if own is not None else ():
            if isinstance(node, ast.ImportFrom) and node.level == len(path.parts) - 1:
                used = (node.module or "").partition(".")[0]
                assert rank.get(used, 0) <= own, f"{path} imports from {used}"

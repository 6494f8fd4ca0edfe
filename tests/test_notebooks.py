"""Every notebook runs, and the package is exactly what the notebooks export."""

import multiprocessing
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import nbclient
import nbdev.test
import nbformat
import pytest

from stablemil.experiments import STUDIES, read_results
from stablemil.experiments.image_tables import PICTURES

ROOT = Path(__file__).parents[1]
NOTEBOOKS = [
    path.relative_to(ROOT).as_posix()
    for path in sorted(ROOT.glob("nbs/**/*.ipynb"))
    if ".ipynb_checkpoints" not in path.parts
]


def run(notebook, has_real_data, **environment):
    context = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
    flags = {"force_flags" if has_real_data else "skip_flags": ["realdata"]}
    setting = f"import os; os.environ.update({environment!r})"
    with ProcessPoolExecutor(1, context, exec, (setting,)) as process:
        passed, _ = process.submit(nbdev.test.test_nb, ROOT / notebook, **flags).result()
    assert passed, f"a cell failed: run nbdev-test {notebook} --flags realdata"


def test_the_last_notebook_reruns_every_study_and_draws_the_results(has_real_data, tmp_path):
    settings = {"STABLEMIL_PROFILE": "smoke", "STABLEMIL_RESULTS": str(tmp_path)}
    run("nbs/experiments/99_reproduce.ipynb", has_real_data, **settings)
    for name in STUDIES if has_real_data else ["table1"]:
        runs, study = read_results(tmp_path / "smoke" / f"{name}.tsv"), STUDIES[name]
        in_full = {method.name for trial in study.trials("full") for method in trial.methods}
        assert set(runs.method) == in_full
        assert len(runs) == sum(len(trial.methods) for trial in study.trials("smoke"))
        empty_pool = runs.reindex(columns=["pool_size"]).pool_size == 0
        metric = {"hospitals": "auc", "survival": "concordance"}.get(name, "accuracy")
        assert (runs[metric].between(0, 1) != empty_pool).all()
    if not has_real_data:
        pytest.skip("passed, but for the studies that need the real data sets in STABLEMIL_DATA")
    assert {path.stem for path in tmp_path.glob("smoke/pictures/*")} == set(PICTURES)


@pytest.mark.parametrize("notebook", NOTEBOOKS)
def test_notebook(notebook, has_real_data):
    run(notebook, has_real_data, STABLEMIL_PROFILE="")
    if not has_real_data and "#| realdata" in (ROOT / notebook).read_text(encoding="utf-8"):
        pytest.skip("passed, but for the cells that need the real data sets in STABLEMIL_DATA")


def pytest_generate_tests(metafunc):
    if metafunc.function is test_notebook_in_jupyter:
        first = ["nbs/tutorials/01_first_steps.ipynb"]
        metafunc.parametrize("notebook", NOTEBOOKS if metafunc.config.option.jupyter else first)


def test_notebook_in_jupyter(notebook, has_real_data, monkeypatch):
    """A kernel takes seconds to start, so without `--jupyter` only the first tutorial gets one."""
    monkeypatch.setenv("STABLEMIL_PROFILE", "")
    book = nbformat.read(ROOT / notebook, as_version=4)
    if not has_real_data and any(cell.source.startswith("#| realdata") for cell in book.cells):
        pytest.skip("needs the real data sets in STABLEMIL_DATA")
    nbclient.execute(book, cwd=(ROOT / notebook).parent, kernel_name="python3", timeout=600)
    shown = [output.get("data", {}) for cell in book.cells for output in cell.get("outputs", [])]
    figures = [data for data in shown if data.get("text/plain", "").startswith("<Figure size")]
    assert all("image/png" in data for data in figures), "add %matplotlib inline"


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

"""The code still gives the numbers in `results/cpu`, on a few rows of each quick study."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from stablemil.experiments import STUDIES, run_trials
from stablemil.experiments.image_studies import IMAGE_STUDIES
from stablemil.experiments.runner import read_rows, run_key

STORED = Path(__file__).parents[1] / "results/cpu"

# Between processors or instruction sets, mi-SVM, miFV and StableMIL differ by up to 0.005, which
# is one test bag in 200. MIKI differs by about 0.03, so it is left out.
TOLERANCE = 0.01

# For each study, a task and the methods to rerun on its first trial.
ROWS = {
    "subtypes": ("tcga-breast", ["SiteRidge"]),
    "hospitals": ("tcga-breast", ["StableMIL", "SiteRidge"]),
    "survival": ("tcga-kidney-survival", ["PooledRidgeSurvival"]),
    "table1": ("low dimension", ["mi-SVM", "MILES", "miFV", "StableMIL"]),
    "figure2": ("low dimension", ["StableMIL (paper)", "ceiling"]),
    "ablation": ("background", ["StableMIL"]),
    "table2": ("6 and 9", ["StableMIL"]),
    "table3": ("gra.os", ["miFV"]),
    "table4": ("musk1", ["miGraph", "MILES+", "MICS", "StableMIL"]),
    "table4_tuned": ("musk1", ["mi-SVM", "miFV"]),
    "strength": ("digits-gradients", ["ceiling"]),
    "robustness": ("pen mark", ["StableMIL + sites"]),
    "scenarios": ("lesion", ["MeanLogistic"]),
    "cohorts": ("birds", ["MeanLogistic"]),
}
SYNTHETIC = {"table1", "figure2", "ablation"}


def metrics_by_run(path):
    return {run_key(row): json.loads(row["metrics"]) for row in read_rows(path)}


@pytest.mark.parametrize("study", [name for name in STUDIES if name not in IMAGE_STUDIES])
def test_a_rerun_gives_the_stored_numbers(study, tmp_path, request):
    if study not in SYNTHETIC:
        request.getfixturevalue("real_data")
    task, names = ROWS[study]
    trial = next(trial for trial in STUDIES[study].trials("cpu") if trial.task == task)
    methods = [next(method for method in trial.methods if method.name == name) for name in names]

    path = tmp_path / f"{study}.tsv"
    outcome = run_trials([replace(trial, methods=methods)], path, progress=False)
    assert (outcome.ran, outcome.failures) == (len(names), [])

    stored = metrics_by_run(STORED / path.name)
    advice = "If the change is meant, see 'Changing a method' in CONTRIBUTING.md."
    for run, metrics in metrics_by_run(path).items():
        assert run in stored, f"{run} is not stored. {advice}"
        expected = pytest.approx(stored[run], abs=TOLERANCE, nan_ok=True)
        assert metrics == expected, f"{run} has moved. {advice}"

"""The last notebook's path on a GPU, at a tiny size on the CPU."""

import json
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from stablemil.data import ImagePools
from stablemil.experiments import STUDIES, image_studies, image_tables, read_results, runner
from stablemil.experiments.image_studies import IMAGE_STUDIES, PAPER, SIZES

NOTEBOOK = Path(__file__).parents[1] / "nbs/experiments/99_reproduce.ipynb"


@pytest.mark.parametrize("name", STUDIES)
def test_gpu_has_every_task_of_cpu_with_at_least_three_seeds(name):
    def seeds(profile):
        found = {}
        for trial in STUDIES[name].trials(profile):
            for method in trial.methods:
                found.setdefault((trial.task, str(trial.settings), method.name), set()).add(
                    trial.seed
                )
        return found

    gpu = seeds("gpu")
    assert gpu.keys() >= seeds("cpu").keys()
    assert min(map(len, gpu.values())) >= 3
    if name in IMAGE_STUDIES.keys() - {"targets"}:  # which is about our default
        assert PAPER in {method for _, _, method in gpu}
        assert SIZES["gpu"][name].epochs is None  # so the published model keeps its 200


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    """Leaves two studies: Table 1 on small bags, and the published network on noise."""
    table1 = STUDIES["table1"]

    def small_trials(seed, _):
        return [
            replace(trial, methods=trial.methods[3:4]) for trial in table1.trials_at(seed, "smoke")
        ]

    size = replace(
        SIZES["gpu"]["images"], n_train=4, methods=[PAPER], cases=[9], epochs=1, n_test=40
    )
    pool = (
        np.random.default_rng(0).random((200, 1, 28, 28), np.float32),
        np.where(np.arange(200) % 5, 0, 9),
    )
    monkeypatch.setitem(SIZES["gpu"], "images", size)
    monkeypatch.setattr(image_studies, "image_pools", lambda *_: ImagePools(pool, pool, False))
    monkeypatch.setattr(image_tables, "PICTURES", {})
    monkeypatch.setattr("os.cpu_count", lambda: 1)
    monkeypatch.setenv("STABLEMIL_RESULTS", str(tmp_path))
    for name in ("STABLEMIL_PROFILE", "IN_TEST"):
        monkeypatch.delenv(name, raising=False)
    kept = {
        "table1": replace(table1, trials_at=small_trials, repeats={"cpu": 1}),
        "images": STUDIES["images"],
    }
    with mock.patch.dict(STUDIES, kept, clear=True):
        yield tmp_path / "gpu"


def run_notebook(events, stop_after=None, n_cells=None):
    """Run its cells as if torch had found a GPU. `events` gets what is stored and what is shown."""
    store = runner.append_row

    def append_row(path, row):
        if events.count("images") == stop_after:
            raise KeyboardInterrupt
        store(path, row)
        events.append(path.stem)

    def display(*things):
        events.extend(str(getattr(thing, "data", type(thing).__name__)) for thing in things)

    cells = json.loads(NOTEBOOK.read_text(encoding="utf-8"))["cells"]
    imports, *others = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    exec(imports, scope := {})
    scope |= {"display": display, "torch": mock.Mock(**{"cuda.is_available.return_value": True})}
    with mock.patch.object(runner, "append_row", append_row), scope["plt"].rc_context():
        for source in others[:n_cells]:
            exec(source, scope)
    return scope


def test_the_notebook_draws_early_and_resumes(tiny):
    with pytest.raises(KeyboardInterrupt):
        run_notebook(events := [], stop_after=2)
    title = events.index("**Synthetic bags: accuracy (%)**")
    assert events[title + 1] == "DataFrame"
    assert [events[:title].count(name) for name in ("table1", "images")] == [6, 0]

    scope = run_notebook(events := [])
    assert scope["PROFILE"] == "gpu"
    assert [events.count(name) for name in ("table1", "images")] == [0, 7]
    assert all(events[n - 1].startswith("**") for n, e in enumerate(events) if e == "DataFrame")
    assert "**Grey images: instance average precision**" in events
    runs = read_results(tiny / "images.tsv")
    assert runs.groupby(["method", "seed"]).size().to_dict() == {(PAPER, s): 3 for s in range(3)}


def test_without_a_gpu_the_notebook_runs_nothing(tiny, monkeypatch):
    monkeypatch.setenv("STABLEMIL_PROFILE", "")
    STUDIES["subtypes"] = STUDIES["table1"]  # `tiny` restores the catalogue
    monkeypatch.chdir(NOTEBOOK.parent)
    monkeypatch.setattr(runner, "_keep_current", lambda *_: pytest.fail("a study was run"))
    run_notebook(events := [], n_cells=3)
    assert events.count("DataFrame") == 4

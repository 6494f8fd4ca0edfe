from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

from stablemil.baselines import MiFV
from stablemil.cli import app
from stablemil.data import ImagePools, toy_task, witness_bags
from stablemil.evaluation import evaluate_fitted
from stablemil.experiments import (
    STUDIES,
    image_studies,
    image_tables,
    read_results,
    reproduce,
    robustness,
    studies,
)
from stablemil.experiments.image_studies import IMAGE_STUDIES
from stablemil.experiments.studies import ESTIMATORS, WITH_SITES, shift_method, threshold_method


def command(*arguments):
    return CliRunner().invoke(app, ["reproduce", *map(str, arguments)])


@pytest.fixture
def no_data(tmp_path, monkeypatch):
    monkeypatch.delenv("STABLEMIL_DATA", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty"))
    studies.instances.cache_clear()
    monkeypatch.setattr("stablemil.data.folder._download", lambda *_: pytest.fail("a download"))


def check_image_runs(name, runs):
    assert runs.instance_ap.between(0, 1).all()
    assert runs.prevalence.between(0.01, 0.9).all()
    table = image_tables.precision_table(runs)
    assert ("attention (weights)" in table.index) == ("attention" in set(runs.method))
    assert table.loc[["CausalMIL", "prevalence"]].notna().all(axis=None)
    if name == "targets":
        assert len(image_tables.targets_table(runs)) == len(runs)
    if name == "coloured":
        table = 0.01 * image_tables.coloured_table(runs)["mnist"]
        run = runs.set_index(["labels", "method"]).loc["noisy", "mi-Net"]
        expected = {"shifted": run.instance_accuracy, "no shift": run.unshifted_instance_accuracy}
        assert table.loc["noisy", "mi-Net"].to_dict() == pytest.approx(expected)
    if name == "sensitivity":
        by_size = image_tables.plot_sensitivity(runs).axes[0].lines[0]
        expected = runs[runs.method == "mi-Net"].sort_values("bag_size")
        assert np.allclose(by_size.get_xydata(), expected[["bag_size", "instance_ap"]])


def test_the_command_resumes_and_reruns_to_the_same_numbers(tmp_path):
    options = "--study", "table1", "--method", "miFV", "--results", tmp_path
    assert "2 run, 0 kept" in command(*options).stdout
    first = read_results(tmp_path / "smoke/table1.tsv").auc.tolist()
    assert "2 run, 2 kept" in command(*options, "--method", "MILES").stdout
    assert "2 run, 0 kept" in command(*options, "--rerun").stdout
    runs = read_results(tmp_path / "smoke/table1.tsv")
    assert runs.method.tolist() == ["MILES", "MILES", "miFV", "miFV"]
    assert runs.auc[2:].tolist() == first


def test_absent_data_skips_a_study_and_keeps_its_results(tmp_path, no_data):
    earlier = tmp_path / "smoke" / "table2.tsv"
    earlier.parent.mkdir()
    earlier.write_text("earlier results\n")
    done = command("--method", "miFV", "--rerun", "--results", tmp_path)
    assert done.exit_code == 0, done.output
    assert "table1: 2 run" in done.stdout
    assert "Skipping table2" in done.output
    assert "STABLEMIL_DATA" in done.output
    assert earlier.read_text() == "earlier results\n"
    assert command("--study", "table3", "--results", tmp_path).exit_code == 1


def test_a_failed_run_sets_the_status(tmp_path, monkeypatch):
    monkeypatch.setattr(MiFV, "_fit", lambda *_: 1 / 0)
    done = command(
        "--study", "table1", "--method", "miFV", "--method", "MILES", "--results", tmp_path
    )
    assert done.exit_code == 1
    assert "2 run, 0 kept, 2 failed" in done.stdout
    assert "ZeroDivisionError" in done.output


@pytest.mark.parametrize(
    "options",
    [
        {"profile": "tpu"},
        {"studies": ["table9"]},
        {"methods": ["miles"]},
        {"studies": ["table4"], "methods": ["ceiling"]},
    ],
)
def test_an_unknown_name_is_refused_before_anything_runs(options, tmp_path):
    with pytest.raises(ValueError, match=r"Unknown .* Choose from"):
        reproduce(**options, results=tmp_path)
    assert not list(tmp_path.iterdir())


def test_full_is_the_papers_protocol():
    for name, n_tasks in {"table1": 2, "table2": 2 * 10, "table3": 19}.items():
        trials = STUDIES[name].trials("full")
        assert [trial.seed for trial in trials] == np.repeat(range(20), n_tasks).tolist()
        assert [method.name for method in trials[0].methods] == list(ESTIMATORS)
    assert len(STUDIES["table4"].trials("full")) == 5 * 10 * 10


def test_only_the_marked_methods_are_shown_test_bags():
    task = toy_task(n_train=20, n_test=20, random_state=0)
    given = {}

    class Spy(MiFV):
        def fit(self, bags, y, **extras):
            given[type(self).__name__] = extras
            return super().fit(bags, y)

    class Peeker(Spy):
        sees_test_features = True

    for make in (Spy, Peeker):
        shift_method("spy", make).measure(task, 0)
    assert given == {"Spy": {}, "Peeker": {"test_bags": task.test.bags}}


def test_an_empty_pool_is_a_result_and_other_errors_are_not():
    task = toy_task(n_train=40, n_test=20, agreement=0.5, random_state=0)
    noise = replace(task.train, y=np.arange(40) % 2)
    assert threshold_method(1.0).measure(replace(task, train=noise), 0) == {"pool_size": 0}
    with pytest.raises(ValueError, match="threshold must be"):
        threshold_method(2.0).measure(task, 0)


def test_topics_are_learned_from_posts_that_enter_no_bag(monkeypatch):
    posts, groups = [f"post {number}" for number in range(30)], np.arange(30) // 10
    monkeypatch.setattr(studies, "load_newsgroups", lambda download: (posts, groups))
    monkeypatch.setattr(studies, "topic_features", lambda texts, fit_on: (texts, fit_on))
    (in_bags, fitted_on), classes = studies.instances.__wrapped__("newsgroups", False)
    assert sorted([*in_bags, *fitted_on]) == sorted(posts)
    assert classes.tolist() == [groups[posts.index(post)] for post in in_bags]


@pytest.mark.parametrize("shift", sorted({shift for _, shift in robustness.ROWS}))
def test_a_robustness_task_is_what_its_name_says(shift, monkeypatch):
    numbered = np.arange(4000.0)[:, None], np.arange(4000) % 10
    monkeypatch.setattr(robustness, "instances", lambda source, small: numbered)
    task = robustness.robustness_task("digits-pixels", shift, case=0, seed=0)
    train, test = task.train, task.test
    assert (len(train.y), len(test.y)) == (200, 400)
    assert not set(train.bags.matrix.ravel()) & set(test.bags.matrix.ravel())
    causes = {labels.sum() for labels in train.instance_labels} - {0}
    assert causes == (set(range(8, 13)) if shift.startswith("many") else {1, 2})

    trial = next(t for t in robustness.ROBUSTNESS.trials("cpu") if t.task == shift)
    confounded = shift not in ("none", "cause mix")
    assert (WITH_SITES in [method.name for method in trial.methods]) == confounded
    if confounded:
        assert np.mean(train.sites == train.y) > 0.8 > 0.2 > np.mean(test.sites == test.y)
    ones = np.array([(bag == 1).sum() for bag in train.instance_classes])[train.sites == 1]
    if "pen mark" in shift:
        assert set(ones) == {1}
    if "background" in shift:
        share = ones.sum() / train.bags.sizes[train.sites == 1].sum()
        assert share == pytest.approx(0.8 if "large" in shift else 0.5, abs=0.03)
    if "stain" in shift:
        assert (train.bags.matrix[train.sites[train.bags.owners] == 1] % 1).all()


@pytest.fixture
def numbered_pools(monkeypatch):
    """Each image is one pixel that holds its number. Test images are those below zero."""
    train, test = (
        (n[:, None, None, None], n % 10) for n in (np.arange(60_000), ~np.arange(10_000))
    )
    monkeypatch.setattr(image_studies, "image_pools", lambda *_: ImagePools(train, test, False))


def test_full_has_causalmils_bags(numbered_pools):
    data = IMAGE_STUDIES["images"].trials("full")[0].build()
    assert data.train.instances.min() >= 0 > data.test.instances.max()
    assert (len(data.train), len(data.test), set(data.train.sizes)) == (2000, 1166, {30})
    assert data.test.instance_labels.mean() == pytest.approx(0.0285, abs=1e-4)


def test_targets_score_each_held_out_image_once(numbered_pools):
    shirts, *digits = IMAGE_STUDIES["targets"].trials("full")[:11]
    assert [trial.settings["target"] for trial in (shirts, *digits)] == [6, *range(10)]
    data = shirts.build()
    assert (len(data.train), data.train.instance_labels.sum()) == (2000, 3000)
    assert sorted(data.test.instances.ravel()) == list(range(-10_000, 0))
    assert np.array_equal(data.test.instance_labels, data.test.instances.ravel() % 10 == 6)


def test_sensitivity_changes_the_training_bags_alone(numbered_pools):
    trials = [t for t in IMAGE_STUDIES["sensitivity"].trials("full") if t.settings["target"] == 0]
    first = trials[0].build()
    for trial in trials[1:8]:
        data = trial.build()
        assert np.array_equal(data.test.instances, first.test.instances)
        assert data.train.n_instances == 2000 * trial.settings["bag_size"]
        assert data.train.instance_labels.sum() == 1000 * trial.settings["n_witnesses"]


def test_colon_folds_test_each_image_once(monkeypatch):
    bags = toy_task(n_train=100, random_state=0).train.bags
    monkeypatch.setattr(image_studies, "_tissue", lambda _: bags)
    folds = [trial.build() for trial in IMAGE_STUDIES["colon"].trials("full")[:5]]
    assert sorted(name for fold in folds for name in fold.test.ids) == list(range(100))
    assert all(sorted([*fold.train.ids, *fold.test.ids]) == list(range(100)) for fold in folds)


@pytest.mark.parametrize("name", image_studies._MAX_POOLED)
def test_scoring_each_image_once_changes_no_figure(name):
    rng, classes = np.random.default_rng(0), np.arange(60) % 3
    images = rng.random((60, 1, 28, 28)) * np.where(classes, 0.97, 1)[:, None, None, None]
    sizes = {"n_positive": 10, "n_negative": 20, "bag_size": 4, "n_witnesses": 1}
    sample = witness_bags(images, classes, 0, random_state=0, **sizes)
    model = image_studies._model(name, "grey", epochs=1, progress=False, random_state=0)
    model.fit(sample.bags, sample.y, *([sample.instance_labels] if name == "supervised" else []))
    logits = sample.bags.split(image_studies._logits(model, sample.bags))
    tops = [bag.max() for bag in logits]
    assert tops == pytest.approx(model.decision_function(sample.bags), abs=1e-4)
    direct = evaluate_fitted(model, sample.bags, sample.y, sample.instance_labels, keep_seen=True)
    quick = image_studies._score(name, model, sample.bags)
    for metric in ("instance_ap", "accuracy"):
        assert quick[metric] == pytest.approx(direct[metric], abs=0.005)

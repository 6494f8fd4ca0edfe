"""Evidence is out of fold, its p-value is valid, and it is silent on noise."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.calibration import CalibratedClassifierCV
from sklearn.metrics import balanced_accuracy_score, recall_score, roc_auc_score
from sklearn.model_selection import GridSearchCV, TunedThresholdClassifierCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from stablemil import (
    Bags,
    InstanceTransformer,
    OutlierWarning,
    SiteWarning,
    StableMIL,
    WeakSignalWarning,
    load,
    pool_patients,
)
from stablemil.baselines import MILES, MeanLogistic, MiFV, MILESPlus
from stablemil.data.slides import SlideBags
from stablemil.deep import MiNet
from stablemil.evaluation import (
    cross_val_explain,
    cross_validate_bags,
    findings,
    fit_for_sensitivity,
)

pytestmark = pytest.mark.filterwarnings("ignore::stablemil.PositiveClassWarning")
QUICK = StableMIL(n_starts=4, n_landmarks=50)


def cohort(shift=6.0, n=60, seed=0):
    """Two slides a patient, at three sites. A positive slide's first instance is large."""
    patients = np.arange(n) // 2
    y = patients % 2
    x = np.random.default_rng(seed).normal(size=(n, 6, 3))
    x[:, 0, 0] += shift * y
    details = {"patients": patients, "sites": np.array(["a", "b", "c"])[patients % 3]}
    ids = [f"s{i}" for i in range(n)]
    return Bags(x, ids, feature_names=["size", "hue", "shape"], **details), y


@pytest.fixture(scope="module")
def found():
    return cross_val_explain(QUICK, *cohort())


def test_each_bag_is_judged_by_the_model_of_its_fold_which_never_saw_its_patient(found):
    bags, _ = cohort()
    table = found.predictions
    assert table.columns[:5].tolist() == ["bag", "label", "fold", "probability", "call"]
    assert_array_equal(table.bag, bags.ids)
    assert table.groupby("patient").fold.nunique().max() == 1
    assert_array_equal(found.instances.bag, bags.ids[bags.owners])
    for fold, model in enumerate(found.models):
        own = (table.fold == fold).to_numpy()
        assert len(model.out_of_fold_) == (~own).sum()
        assert_allclose(table.probability[own], model.predict_proba(bags[own])[:, 1])
        explained = found.instances[own[bags.owners]].reset_index(drop=True)
        pd.testing.assert_frame_equal(explained, model.explain(bags[own]))


def test_a_bags_label_does_not_reach_its_own_probability():
    bags, y = cohort()
    flipped = np.where(bags.sites == "a", 1 - y, y)
    with warnings.catch_warnings(action="ignore"):
        runs = [cross_val_explain(MILES(), bags, labels, by="sites") for labels in (y, flipped)]
    first, second = (run.predictions.query("site == 'a'").probability for run in runs)
    assert_array_equal(first, second)


def test_many_sites_are_called_in_a_few_folds_of_whole_sites():
    bags, y = cohort()
    bags.sites = pd.factorize(bags.patients)[0] % 7
    found = cross_val_explain(MILES(), bags, y, by="sites", n_folds=3)
    table = found.predictions
    assert set(table.groupby("site").fold.nunique()) == {1} and len(found.models) == 3
    for fold, model in enumerate(found.models):
        own = (table.fold == fold).to_numpy()
        assert len(model.fingerprints_) == (~own).sum()
        assert_allclose(table.probability[own], model.predict_proba(bags[own])[:, 1])
    assert sorted(found.runs.site) == list(found.site_metrics.index.levels[0]) == list(range(7))
    assert "7 sites left out in 3 folds" in repr(found)


def test_a_real_cause_is_found_and_described(found):
    assert found.p_value < 0.01
    is_cause = (found.instances.position == 0) & cohort()[1].astype(bool).repeat(6)
    assert np.mean((found.instances.role == "cause") == is_cause) > 0.97
    assert "have higher size" in found.describe()


def test_the_metrics_are_those_of_the_predictions():
    found = cross_val_explain(MeanLogistic(), *cohort(3, n=120))
    groups = [(found.metrics, found.predictions)]
    groups += [(found.site_metrics.loc[s], rows) for s, rows in found.predictions.groupby("site")]
    for metrics, rows in groups:
        aucs = [roc_auc_score(own.label, own.probability) for _, own in rows.groupby("site")]
        expected = {
            "auc": np.mean(aucs),  # the sites have as many pairs each
            "sensitivity": recall_score(rows.label, rows.call),
            "specificity": recall_score(rows.label, rows.call, pos_label=0),
            "balanced_accuracy": balanced_accuracy_score(rows.label, rows.call),
        }
        assert_allclose(metrics.value[list(expected)], list(expected.values()))
        assert ((metrics.low < metrics.value) & (metrics.value <= metrics.high)).all()


def test_a_perfect_score_claims_no_certainty():
    metrics = cross_val_explain(MeanLogistic(), *cohort(60)).metrics
    assert metrics.loc["sensitivity"].tolist() == pytest.approx([1, 0.025 ** (1 / 15), 1])


def test_noise_has_no_cause():
    with pytest.warns(WeakSignalWarning):
        found = cross_val_explain(QUICK, *cohort(0))
    assert set(found.instances.role) == {"unrelated"}
    assert found.describe().startswith("Nothing was found")


def site_effect(seed):
    """Patients have a look, and sites a look and a case mix. The label has no other link."""
    rng = np.random.default_rng(seed)
    patients = np.repeat(np.arange(40), 2)
    sites = patients % 2
    y = (rng.random(40) < np.where(np.arange(40) % 2, 0.8, 0.2))[patients]
    looks = rng.normal(size=(40, 5))[patients] + 2 * sites[:, None]
    return looks[:, None] + rng.normal(0, 0.3, (80, 3, 5)), y, patients, sites


def test_a_site_effect_alone_is_no_finding():
    def p(seed, with_sites):
        x, y, patients, sites = site_effect(seed)
        sites = sites if with_sites else None
        return cross_val_explain(MeanLogistic(), x, y, groups=patients, sites=sites).p_value

    with warnings.catch_warnings(action="ignore"):
        named, unnamed = [p(s, True) for s in range(20)], [p(s, False) for s in range(9)]
    assert sum(p < 0.05 for p in named) <= 1
    assert np.median(unnamed) < 0.05


def test_causes_are_withheld_when_the_folds_models_have_learned_the_site():
    x, y, *_ = site_effect(0)
    sites = np.r_[~y[:2], y[2:]]  # one patient keeps the sites from being the label
    x[:, 0, 0] += 20 * sites
    with warnings.catch_warnings(record=True, action="always") as caught:
        found = cross_val_explain(QUICK, x, y, sites=sites, n_folds=2)
    assert [each.category for each in caught] == [SiteWarning, WeakSignalWarning]
    assert roc_auc_score(found.predictions.label, found.predictions.probability) > 0.9
    assert found.p_value > 0.05 and found.metrics.low["auc"] < 0.5
    assert "cause" not in set(found.instances.role)
    assert "StableMIL adjusts" in found.cautions[0]


@pytest.mark.parametrize(
    "method",
    [
        MiFV(n_components=1),
        MILESPlus(),
        MiNet(epochs=12),
        GridSearchCV(MILES(), {"width": [0.5]}, cv=2),
        make_pipeline(InstanceTransformer(StandardScaler()), MILES()),
    ],
    ids=lambda method: type(method).__name__,
)
def test_any_method_works(method, tmp_path):
    bags, y = cohort(9)
    found = cross_val_explain(method, bags, y, n_folds=2)
    assert found.p_value < 0.05 and len(found.instances) == bags.n_instances
    if isinstance(method, MiFV):
        assert found.instances.score.isna().all()
    else:
        tops = found.instances.loc[found.instances.groupby("bag", sort=False).score.idxmax()]
        assert np.mean(tops.position[y == 1] == 0) > 0.8
    found.write_report(tmp_path / "r.html")
    assert "Performance, out of fold" in (tmp_path / "r.html").read_text("utf-8")


@pytest.mark.parametrize("wrapper", [CalibratedClassifierCV, TunedThresholdClassifierCV])
def test_a_wrappers_own_probabilities_and_calls_count(wrapper, tmp_path):
    bags, y = cohort(3)
    options = {"scoring": "recall"} if wrapper is TunedThresholdClassifierCV else {}
    with warnings.catch_warnings(action="ignore"):
        found = cross_val_explain(wrapper(MeanLogistic(), cv=2, **options), bags, y, n_folds=2)
        for fold, model in enumerate(found.models):
            own = (found.predictions.fold == fold).to_numpy()
            assert_array_equal(found.predictions.call[own], model.predict(bags[own]))
            assert_allclose(
                found.predictions.probability[own], model.predict_proba(bags[own])[:, 1]
            )
            patients = bags.patients[~own]
            assert not any(set(patients[a]) & set(patients[b]) for a, b in model.cv)
        found.write_report(tmp_path / "r.html")


def test_five_cases_that_outrank_all_controls_are_a_finding():
    y = 1 * (np.arange(200) < 5)
    x = np.random.default_rng(0).normal(size=(200, 2, 2))
    x[:, 0, 0] += 30 * y
    assert cross_val_explain(MeanLogistic(), x, y).p_value < 0.01


def test_the_runs_are_those_of_a_plain_cross_validation():
    bags, y = cohort(3)
    plain = cross_validate_bags({"MILES": MILES()}, bags, y)
    runs = cross_val_explain(MILES(), bags, y).runs
    pd.testing.assert_frame_equal(runs.drop(columns="seconds"), plain.drop(columns="seconds"))


def test_slides_on_disk_in_small_parts_give_the_same_table(tmp_path, monkeypatch):
    bags, y = cohort()
    paths = [tmp_path / f"{name}.npy" for name in bags.ids]
    for path, bag in zip(paths, bags, strict=True):
        np.save(path, bag)
    expected = cross_val_explain(MeanLogistic(), bags, y).instances
    monkeypatch.setattr(findings, "PART_INSTANCES", 50)
    found = cross_val_explain(
        MeanLogistic(), SlideBags(paths), y, groups=bags.patients, sites=bags.sites
    )
    pd.testing.assert_frame_equal(found.instances, expected)


def test_of_three_classes_only_one_that_shows_gets_causes():
    y = np.array(["cyst", "normal", "tumour"] * 30)
    x = np.random.default_rng(0).normal(size=(90, 6, 3))
    x[y == "tumour", 0, 0] += 7
    x[y != "tumour", 1, 1] += 0.01
    method = StableMIL(n_starts=4, n_landmarks=50, pos_label=["cyst", "tumour"])
    found = cross_val_explain(method, x, y, n_folds=3)
    table = found.predictions
    assert_allclose(table.filter(like="probability_").max(axis=1), table.probability)
    causes = found.instances.query("role == 'cause'")
    assert np.mean((causes["class"] == "tumour") & (causes.position == 0)) > 0.8


def test_folds_that_guess_other_classes_are_fitted_again(monkeypatch):
    def fickle(bags, labels):
        return [1, 2] if "s0" in bags.ids else [0, 1]

    monkeypatch.setattr("stablemil.core.estimator.probed_classes", fickle)
    found = cross_val_explain(MeanLogistic(), cohort()[0], np.arange(60) % 3)
    assert [model.pos_label_.tolist() for model in found.models] == [[1, 2]] * 5


def test_an_unfamiliar_bag_is_flagged_out_of_fold():
    bags, y = cohort()
    bags.instances[bags.owners == 7] *= 1000
    with pytest.warns(OutlierWarning, match="1 of these 60 .'s7'"):
        found = cross_val_explain(MiFV(), bags, y)
    assert found.predictions.query("unfamiliar").bag.tolist() == ["s7"]


@pytest.mark.parametrize("positive", ["a tumour", "tumour"])
def test_a_threshold_reaches_its_sensitivity_and_is_saved(positive, tmp_path):
    (bags, y), (new, new_y) = cohort(2.5, n=200), cohort(2.5, n=600, seed=1)
    names = np.array(["normal", positive])
    method = MeanLogistic(pos_label=positive)
    found = cross_val_explain(method, bags, names[y], sensitivity=0.95)
    assert found.metrics.value["sensitivity"] == pytest.approx(0.95, abs=0.03)
    fit_for_sensitivity(method, bags, names[y], 0.95).save(tmp_path / "model")
    model = load(tmp_path / "model")
    assert model.decision_threshold_ == found.threshold < 0.5
    assert np.mean(model.predict(new[new_y == 1]) == positive) == pytest.approx(0.95, abs=0.04)
    assert np.mean(model.fit(bags, names[y]).predict(new[new_y == 1]) == positive) < 0.85


def test_mistakes_are_explained():
    bags, y = cohort()
    for labels, options, message in [
        (y, {"sensitivity": 95}, "between 0 and 1"),
        (np.arange(60) % 3, {"sensitivity": 0.9}, "two classes"),
        (y, {"sensitivity": 0.99}, "30 positive bags are too few .* at most 0.96"),
        (y, {"by": "ward"}, "by must be"),
        (y, {"sites": ["a"]}, "one site for each"),
    ]:
        with pytest.raises(ValueError, match=message):
            cross_val_explain(MILES(), bags, labels, **options)


def test_pooled_slides_on_disk_can_be_studied(tmp_path):
    bags, y = cohort(12, n=80)
    bags.instances[(bags.owners % 2 == 1) & (bags.matrix[:, 0] > 6)] = 0  # one slide shows it
    paths = [tmp_path / f"{name}.npy" for name in bags.ids]
    for path, bag in zip(paths, bags, strict=True):
        np.save(path, bag)
    order = np.random.default_rng(0).permutation(80)
    slides = SlideBags(paths, patients=bags.patients)[order]
    found = cross_val_explain(MILES(), *pool_patients(slides, y[order]))
    assert len(found.predictions) == 40 and found.metrics.value["auc"] > 0.95
    top = found.instances.instance[found.instances.score.idxmax()]
    assert top in {f"s{i}/0" for i in range(2, 80, 4)}


def test_a_wrapper_that_hides_the_instance_scores_is_named():
    y = np.arange(24) % 2
    x = np.random.default_rng(0).normal(size=(24, 4, 2)) + 3 * y[:, None, None]
    found = cross_val_explain(CalibratedClassifierCV(MeanLogistic(), cv=2), x, y, n_folds=2)
    with pytest.warns(UserWarning, match="CalibratedClassifierCV scores whole bags only"):
        assert found.instances.score.isna().all()

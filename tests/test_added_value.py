"""Grades, numbers and survival are cross-validated, and bags get credit only for what they add."""

import re
import warnings

import numpy as np
import pandas as pd
import pytest
from lifelines.utils import concordance_index
from sklearn.metrics import cohen_kappa_score, mean_absolute_error, r2_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVC
from typer.testing import CliRunner

from stablemil import (
    Bags,
    InstanceTransformer,
    StableMIL,
    StableMILRegressor,
    StableMILSurvival,
    WeakSignalWarning,
)
from stablemil.baselines import MILES, MeanLogistic, MeanRegressor, MeanSurvival
from stablemil.cli import app
from stablemil.evaluation import (
    cross_val_explain,
    cross_validate_bags,
    evaluate_fitted,
    leave_one_site_out,
)
from stablemil.evaluation.out_of_fold import explain_folds
from stablemil.evaluation.protocols import check_study, cross_validate, make_plan

QUICK = {"n_starts": 2, "n_landmarks": 20}
SIMPLE = {"grades": MeanLogistic(), "numbers": MeanRegressor(), "survival": MeanSurvival()}
DEFAULT = {
    "classes": StableMIL(**QUICK),
    "grades": StableMIL(**QUICK),
    "numbers": StableMILRegressor(**QUICK),
    "survival": StableMILSurvival(**QUICK),
}
GRADES = ["mild", "moderate", "bad"]


def cohort(kind, strength=2.0, n=90):
    """Every instance shows the age, which raises the outcome. So does a cause in some bags."""
    rng = np.random.default_rng(100)
    age, has_cause = rng.normal(size=n), rng.random(n) < 0.5
    x = rng.normal(size=(n, 4, 3)) + np.outer(age, [2, 0, 0])[:, None]
    x[has_cause, 0, 1] += 8
    level = age + strength * (has_cause - 0.5) + rng.normal(0, 0.6, n)
    y = {
        "classes": 1 * (level > 0),
        "grades": pd.Categorical.from_codes(np.digitize(level, [-0.7, 0.7]), GRADES, ordered=True),
        "numbers": 50 + 10 * level,
        "survival": pd.DataFrame({"time": np.exp(-level).round(1), "event": rng.random(n) < 0.7}),
    }
    return Bags(x), y[kind], pd.DataFrame({"age": 60 + 10 * age})


@pytest.mark.parametrize("kind", SIMPLE)
def test_the_metrics_are_those_of_other_libraries(kind, tmp_path):
    found = cross_val_explain(SIMPLE[kind], *cohort(kind)[:2])
    table = found.predictions
    if kind == "survival":
        expected = {"concordance": concordance_index(table.time, -table.risk, table.event)}
        assert found.metrics.low["hazard_ratio"] > 1
    elif kind == "numbers":
        expected = {
            "concordance": concordance_index(table.label, table.prediction),
            "r2": r2_score(table.label, table.prediction),
            "mae": mean_absolute_error(table.label, table.prediction),
        }
    else:
        label, call = table.label.cat.codes, table.call.cat.codes
        assert table.label.cat.categories.tolist() == GRADES
        expected = {
            "concordance": concordance_index(label, table.score),
            "kappa": cohen_kappa_score(label, call, weights="quadratic"),
        }
    assert found.metrics.value[list(expected)].to_dict() == pytest.approx(expected)
    assert found.found and found.added is None and found.metrics.low["concordance"] > 0.65
    assert (found.metrics.low < found.metrics.value).all()
    found.write_report(tmp_path / "r.html")
    assert "each patient" not in str(found.design)


@pytest.mark.parametrize("kind", DEFAULT)
def test_a_cause_adds_to_the_age(kind, tmp_path):
    bags, y, age = cohort(kind, strength=3, n=150)
    found = cross_val_explain(DEFAULT[kind], bags, y, covariates=age, n_folds=2)
    gain = found.compared.value["both"] - found.compared.value["covariates"]
    pd.testing.assert_series_equal(found.added.value, gain)
    pd.testing.assert_frame_equal(found.compared.loc["both"], found.metrics)
    assert found.p_value < 0.01 and found.added.low.iloc[0] > 0
    assert found.instances.stability.between(0, 1).all()
    assert found.design.covariates == ["age"] and found.design.settings == QUICK
    assert "covariates alone" in repr(found)
    found.write_report(tmp_path / "r.html")


def test_bags_that_repeat_the_age_predict_and_add_nothing():
    bags, y, bags.covariates = cohort("numbers", strength=0)
    with pytest.warns(WeakSignalWarning, match="the covariates alone"):
        found = cross_val_explain(DEFAULT["numbers"], bags, y, n_folds=2)
    assert not found.found and found.added.low["concordance"] < 0
    assert found.compared.low["bags", "concordance"] > 0.5
    assert set(found.instances.role) == {"unrelated"}


def test_a_method_without_covariates_refuses_them_or_says_so():
    bags, y, age = cohort("numbers")
    with pytest.raises(ValueError, match="MeanRegressor takes no covariates"):
        cross_val_explain(MeanRegressor(), bags, y, covariates=age)
    bags.covariates = age
    with pytest.warns(UserWarning, match=r"does not use \['age'\]"):
        assert cross_val_explain(MeanRegressor(), bags, y).added is None


def test_covariates_pass_through_a_pipeline_and_past_test_bags():
    bags, y, age = cohort("survival", strength=0)
    bags.is_test = np.arange(len(bags)) < 10
    method = make_pipeline(InstanceTransformer(StandardScaler()), DEFAULT["survival"])
    with warnings.catch_warnings(action="ignore"):
        found = cross_val_explain(method, bags, y, covariates=age, n_folds=2)
        assert found.predictions.time.tolist() == y.time[10:].tolist()
        assert np.corrcoef(found.predictions.risk, age.age[10:])[0, 1] > 0.8
        method.steps[0] = "lists", FunctionTransformer(list)
        with pytest.raises(ValueError, match="drops the covariates"):
            cross_val_explain(method, bags, y, covariates=age, n_folds=2)


def test_folds_share_out_the_events_and_the_values():
    bags, y, _ = cohort("survival")
    y["event"] = np.arange(90) < 15
    with warnings.catch_warnings(action="ignore"):
        table = cross_val_explain(MeanSurvival(), bags, y).predictions
    assert table.groupby("fold").event.sum().tolist() == [3] * 5
    table = cross_val_explain(MeanRegressor(), *cohort("numbers")[:2]).predictions
    assert table.groupby("fold").label.mean().std() < table.label.std() / 12


def test_too_few_cases_are_named():
    bags, y, _ = cohort("survival")
    rare = pd.Categorical.from_codes(np.r_[2, np.arange(89) % 2], GRADES, ordered=True)
    for method, outcome, warning, error in [
        (MeanSurvival(), y.assign(event=y.index == 0), "events, but there are 1", "have no event"),
        (MeanLogistic(), rare, "'bad' has 1", "'fold': .* no training bag of grade 'bad'"),
    ]:
        with pytest.warns(UserWarning, match=warning), pytest.raises(ValueError, match=error):
            cross_validate_bags({"": method}, bags, outcome)
    with pytest.raises(ValueError, match="a predicts classes and b predicts numbers"):
        cross_validate_bags({"a": MILES(), "b": MeanRegressor()}, bags, np.arange(90) % 2)


@pytest.mark.parametrize("kind", SIMPLE)
def test_protocols_searches_and_fitted_models_give_the_concordance(kind):
    bags, y, _ = cohort(kind)
    methods = {"search": GridSearchCV(SIMPLE[kind], {"keep_leaks": [False]}, cv=2)}
    methods |= {"unordered": MILES()} if kind == "grades" else {}
    with warnings.catch_warnings(action="ignore"):
        runs = leave_one_site_out(methods, bags, y, sites=np.arange(90) % 2)
        model = SIMPLE[kind].__sklearn_clone__().fit(bags[:45], y[:45])
        scores = evaluate_fitted(model, bags, y)
    assert runs.concordance.min() > 0.65
    assert scores == evaluate_fitted(model, bags[45:], y[45:]) and scores["concordance"] > 0.7


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("grades", "--order mild,moderate,bad"),
        ("numbers", "--outcome numbers"),
        ("survival", "--time time --event event"),
    ],
)
def test_evaluate_prints_one_concordance_and_the_gain(kind, flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bags, y, age = cohort(kind, strength=3)
    known = (y if kind == "survival" else pd.DataFrame({"label": y})).join(age)
    known = known.assign(slide=bags.ids, site=np.arange(90) % 2).iloc[bags.owners]
    known.assign(a=bags.matrix[:, 0], b=bags.matrix[:, 1]).to_csv("t.csv", index=False)
    quick = "--set n_starts=2 --set n_landmarks=20 --by sites -m StableMIL,MeanLogistic"
    done = CliRunner().invoke(
        app, f"evaluate t.csv {flags} --covariate age {quick} --report r.html"
    )
    assert done.exit_code == 0, done.output

    def figure(pattern):
        return float(re.search(rf"(?m)^{pattern} +(-?[\d.]+)", done.stdout)[1])

    assert figure("concordance") == figure(r"StableMIL \+ covariates")
    assert figure("concordance, covariates alone") == figure("covariates alone")
    assert figure("concordance, gain") > 0.05 and figure("MeanLogistic") > 0.6


def test_a_comparisons_first_repeat_is_the_study_of_cross_val_explain():
    bags, y, _ = cohort("grades")
    methods = {"ordered": MeanLogistic(), "unordered": MILES()}
    with warnings.catch_warnings(action="ignore"):
        plan = make_plan(check_study(methods, bags, y), "folds", 3, 2, 0)
        for name, held in cross_validate(methods, plan).items():
            found, alone = explain_folds(held), cross_val_explain(methods[name], bags, y, n_folds=3)
            assert found.design.kind == ("grades" if name == "ordered" else "classes")
            pd.testing.assert_frame_equal(found.predictions, alone.predictions)
            assert found.p_value == alone.p_value and len(held.runs) == 2 * len(found.runs)


def test_a_method_without_probabilities_is_compared_and_not_explained():
    bags, y, _ = cohort("classes")
    means = FunctionTransformer(lambda some: np.array([bag.mean(axis=0) for bag in some]))
    method = make_pipeline(means, SVC())
    assert cross_validate_bags({"svc": method}, bags, y).auc.mean() > 0.7
    with pytest.raises(ValueError, match="predict_proba"):
        cross_val_explain(method, bags, y)

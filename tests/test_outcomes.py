"""What every estimator of grades, numbers or survival promises, and what covariates do."""

import re
import warnings
from functools import cache

import numpy as np
import pandas as pd
import pytest
from lifelines.utils import concordance_index
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.stats import spearmanr
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from stablemil import (
    Bags,
    CautionWarning,
    InstanceTransformer,
    LeakWarning,
    SiteWarning,
    load,
    save,
)
from stablemil.baselines import MeanLogistic, MeanRegressor, MeanSurvival, MiFV, covariates_alone
from stablemil.core.covariates import Encoding
from stablemil.core.outcomes import outcome_kind
from stablemil.data.bags import take_bags
from stablemil.deep import AttentionMILSurvival
from stablemil.deep import training as deep_training
from stablemil.loading import CLASSES

N = 90
rng = np.random.default_rng(0)
SEVERITY = rng.normal(size=N)
X = rng.normal(size=(N, 6, 4))
X[:, :3, 0] += 3 * SEVERITY[:, None]
IDS = [f"s{row:02}x" for row in range(N)]
NOISY = SEVERITY + rng.normal(0, 0.4, N)
GRADES = ["mild", "moderate", "grave"]  # not in sorted order
Y = {
    "grades": pd.qcut(NOISY, 3, GRADES),
    "numbers": 500 + 80 * NOISY,
    "survival": pd.DataFrame({"time": 300 * np.exp(-NOISY), "event": rng.random(N) < 0.7}),
}
Y_CLASSES = {"classes": (NOISY > 0).astype(int)}
SIMPLE = {"classes": MeanLogistic, "grades": MeanLogistic, "numbers": MeanRegressor}
SIMPLE["survival"] = MeanSurvival
SHEET = pd.DataFrame({"age": 60 + 9 * SEVERITY + rng.normal(0, 6, N), "sex": ["f", "m", "f"] * 30})
QUICK = {"n_starts": 3, "n_landmarks": 40, "n_trees": 20, "epochs": 6, "random_state": 0}
METHODS = [
    kind
    for kind in CLASSES.values()
    if getattr(kind, "outcome_", "classes") != "classes" or getattr(kind, "_takes_grades", False)
]
every_method = pytest.mark.parametrize("method", METHODS)
every_kind = pytest.mark.parametrize("kind", Y)


def cohort(x=X, **details):
    return Bags(x, IDS, **details)


def quick(method):
    return method(**{name: QUICK[name] for name in method().get_params() if name in QUICK})


def y_for(method):
    return Y.get(method.outcome_, Y["grades"])


@cache
def fitted(method):
    return quick(method).fit(cohort()[:60], take_bags(y_for(method), slice(60)))


@every_method
def test_learns_the_direction_and_each_bag_stands_alone(method):
    model, new = fitted(method), cohort()[60:]
    eta = model.linear_predictor(new)
    assert spearmanr(eta, SEVERITY[60:])[0] > 0.7
    assert_allclose(model.linear_predictor(new[[4]]), eta[[4]], atol=1e-4)
    assert model.score(new, take_bags(y_for(method), slice(60, None))) > 0.4
    assert model.outcome_ == outcome_kind(model, y_for(method)) != "classes"


@every_method
def test_a_clone_gives_the_same_model_and_so_does_its_file(method, tmp_path):
    model = clone(fitted(method))
    with pytest.raises(NotFittedError):
        model.predict(X)
    model.fit(cohort()[:60], take_bags(y_for(method), slice(60))).save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert loaded.outcome_ == model.outcome_
    assert_array_equal(loaded.linear_predictor(X), fitted(method).linear_predictor(X))
    assert_array_equal(loaded.predict(X), model.predict(X))


@pytest.mark.parametrize("method", [m for m in METHODS if m.outcome_ == "classes"])
def test_grades_keep_their_order(method):
    model = fitted(method)
    chances = model.predict_proba(X)
    assert model.classes_.tolist() == GRADES
    assert_allclose(chances.sum(axis=1), 1)
    assert_array_equal(model.predict(X), model.classes_[chances.argmax(axis=1)])
    assert (np.diff(chances[model.linear_predictor(X).argsort(), -1]) > -1e-9).all()


@pytest.mark.parametrize("method", [m for m in METHODS if m.outcome_ == "survival"])
def test_curves_fall_with_time_and_risk(method):
    model, y = fitted(method), Y["survival"]
    risk = model.predict(X)
    curves = model.predict_survival(X, [0, 100, 300, 1e9])[risk.argsort()]
    assert (curves[:, 0] == 1).all() and 0.4 < curves[:, 2].mean() < 0.8
    assert (np.diff(curves, axis=0) <= 1e-12).all() and (np.diff(curves, axis=1) <= 0).all()
    assert_allclose(model.score(X, y), concordance_index(y.time, -risk, y.event))
    with pytest.raises(ValueError, match="zero or more, not -1"):
        model.predict_survival(X, [3, -1])


@every_kind
def test_works_in_pipelines_and_searches(kind, tmp_path):
    pipeline = make_pipeline(InstanceTransformer(StandardScaler()), SIMPLE[kind](C=1.0))
    assert cross_val_score(pipeline, list(X), Y[kind], cv=3, error_score="raise").mean() > 0.55
    name = f"{pipeline.steps[-1][0]}__C"
    search = GridSearchCV(pipeline, {name: [0.01, 1.0]}, cv=GroupKFold(3), error_score="raise")
    best = search.fit(cohort(), Y[kind], groups=np.arange(N) // 2).best_estimator_
    assert best[-1].outcome_ == outcome_kind(search, Y[kind]) == kind
    save(best, tmp_path / "model")
    assert_array_equal(load(tmp_path / "model").predict(X), search.predict(X))


@every_kind
def test_sparse_bags_and_test_marks_change_nothing(kind):
    plain = SIMPLE[kind]().fit(X[:60], take_bags(Y[kind], slice(60)))
    y = pd.DataFrame(Y[kind]).reindex(range(60)).reindex(range(N))  # test bags have no outcome
    marked = cohort([sparse.csr_array(bag) for bag in X], is_test=np.arange(N) >= 60)
    with pytest.warns(UserWarning, match="Leaving out 30"):
        model = SIMPLE[kind]().fit(marked, y)
    assert_allclose(model.linear_predictor(X), plain.linear_predictor(X), atol=1e-3)


def test_a_regressor_answers_in_the_units_given():
    model = MeanRegressor().fit(X, Y["numbers"])
    tiny = MeanRegressor().fit(X, 1e-9 * Y["numbers"] + 7)
    assert_allclose((tiny.predict(X) - 7) * 1e9, model.predict(X), rtol=1e-4)


def test_survival_may_be_a_structured_array_or_have_more_columns():
    y = Y["survival"]
    expected = MeanSurvival().fit(X, y).predict(X)
    records = np.rec.fromarrays([y.event, y.time], names=["Status", "Survival_in_days"])
    wide = pd.DataFrame({"censored": ~y.event, "Event": 1.0 * y.event, "Time": y.time})
    for same in (records, wide):
        assert_array_equal(MeanSurvival().fit(X, same).predict(X), expected)


def test_grades_are_classes_to_a_method_without_them_or_with_pos_label():
    for model in (MiFV(n_components=1), MeanLogistic(pos_label=GRADES[1:])):
        assert outcome_kind(model, Y["grades"]) == "classes"
    model = MeanLogistic().fit(X, Y["grades"]).fit(X, Y_CLASSES["classes"])
    assert model.outcome_ == "classes" and not hasattr(model, "cuts_")


def test_an_unused_grade_is_no_class():
    y = Y["grades"].set_categories(["none", *GRADES])
    assert MeanLogistic().fit(X, y).classes_.tolist() == GRADES


def test_a_grade_that_training_lacked_is_scored_as_a_wrong_call():
    y, is_seen = Y["grades"], Y["grades"] != "grave"
    model = MeanLogistic().fit(X[is_seen], y[is_seen])
    assert_allclose(model.score(X, y), model.score(X[is_seen], y[is_seen]) * is_seen.mean())


def changed(column, value):
    y = Y["survival"].astype(object)
    y.loc[7, column] = value
    return y


S = Y["survival"]
BAD = [
    (MeanSurvival, changed("time", -3), "Bag 's07x' has the time -3.0, but"),
    (MeanSurvival, changed("time", None), "Bag 's07x' has no time"),
    (MeanSurvival, changed("time", np.inf), "Bag 's07x' has the time inf"),
    (MeanSurvival, changed("time", ">60"), "Bag 's07x' has the time '>60'"),
    (MeanSurvival, S.assign(time=pd.to_timedelta(S.time, "D")), "Give a number, such as of days"),
    (MeanSurvival, changed("event", np.nan), "Bag 's07x' has no event"),
    (MeanSurvival, changed("event", 2), "Bag 's07x' has the event 2. Write 1"),
    (MeanSurvival, changed("event", "dead"), "Bag 's07x' has the event 'dead'"),
    (MeanSurvival, S.assign(event=0), "have no events"),
    (MeanSurvival, S.assign(time=4, event=1), "No bag outlasts the events at time 4"),
    (MeanSurvival, S.rename(columns={"event": "Censored"}), "'Censored', but needs 'event'"),
    (MeanSurvival, S.assign(censored=1 * S.event), "opposite sense"),
    (MeanSurvival, np.rec.fromarrays([S.event, S.time], names="censor,t"), "opposite sense"),
    (MeanSurvival, S.rename(columns={"event": "status"}), "but has ['time', 'status']"),
    (MeanSurvival, S.time, "a time and an event for each bag"),
    (MeanSurvival, S[1:], "each of the 90 bags"),
    (MeanSurvival, S.set_axis(IDS)[::-1], "Bag 's00x' would get the outcome of 's89x'"),
    (MeanRegressor, np.full(N, 2.5), "Every bag has the value 2.5"),
    (MeanRegressor, np.r_[np.nan, NOISY[1:]], "Bag 's00x' has no value"),
    (MeanRegressor, None, "got none"),
    (MeanRegressor, Y["grades"], "For classes or grades, use StableMIL"),
    (MeanRegressor, S, "use StableMILSurvival"),
    (MeanLogistic, S, "use StableMILSurvival"),
    (MeanLogistic, S.to_records(index=False), "use StableMILSurvival"),
    (MeanLogistic, NOISY, "use StableMILRegressor"),
    (MeanLogistic, Y["numbers"].round(), "use StableMILRegressor"),
    (MeanLogistic, Y["grades"].set_categories([*GRADES[:2], "severe"]), "has no grade"),
    (MeanLogistic, pd.Categorical(["mild"] * N, GRADES, True), "one grade, 'mild'"),
]


@pytest.mark.parametrize(("method", "y", "message"), BAD, ids=[case[2] for case in BAD])
def test_a_bad_outcome_is_named(method, y, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        method().fit(cohort(), y)


@pytest.mark.parametrize("as_given", [pd.DataFrame.copy, pd.DataFrame.to_records])
def test_the_advice_on_a_censored_column_can_be_pasted(as_given):
    scope = {"pd": pd, "y": as_given(pd.DataFrame({"time": S.time, "censored": ~S.event}))}
    with pytest.raises(ValueError, match="opposite") as error:
        MeanSurvival().fit(X, scope["y"])
    exec(str(error.value).partition("use ")[2].rstrip("."), scope)
    assert_array_equal(*(MeanSurvival().fit(X, y).predict(X) for y in (S, scope["y"])))


def test_too_few_events_or_cases_of_a_grade_are_counted(monkeypatch):
    monkeypatch.setattr("stablemil.core.estimator.BagEstimator._min_bags_per_class", 4)
    with pytest.raises(ValueError, match=r"only 3 events. A fit needs 4"):
        MeanSurvival().fit(X, S.assign(event=np.arange(N) < 3))
    with pytest.raises(ValueError, match="beside those of grade 'mild', but there are 2"):
        MeanLogistic().fit(X, pd.Categorical(["mild"] * 88 + GRADES[1:], GRADES, True))
    rare = pd.Categorical(GRADES[:2] * 44 + ["grave"] * 2, GRADES, True)
    assert 0 < MeanLogistic().fit(X, rare).predict_proba(X)[:, 2].mean() < 0.05


LEAKS = [
    ("survival", S.time, "the time"),
    ("survival", -np.log(S.time).round(1), "the time"),
    ("survival", S.event, "the event"),
    ("survival", S.time * S.event, "the event"),
    ("numbers", Y["numbers"] / 7, "the value"),
    ("grades", Y["grades"].codes, "the grade"),
    ("grades", NOISY, "the grade"),
    ("numbers", NOISY[:, None] + 0.01 * X[..., 1], "the value"),
    ("grades", Y["grades"].codes[:, None] + 0.01 * X[..., 1], "the grade"),
]


@pytest.mark.parametrize(("kind", "leak", "name"), LEAKS)
def test_a_feature_that_is_the_outcome_is_left_out(kind, leak, name):
    x = np.dstack([X, np.asarray(leak, float).reshape(N, -1) + np.zeros(6)])
    with pytest.warns(LeakWarning, match=f"Feature 4 leaks the label: it follows {name}"):
        model = SIMPLE[kind]().fit(x, Y[kind])
    assert_array_equal(
        model.linear_predictor(x), SIMPLE[kind]().fit(X, Y[kind]).linear_predictor(X)
    )


@every_kind
def test_a_perfect_cause_is_no_leak(kind):
    x = X.copy()
    x[:, 0, 0] = 100 + 10 * NOISY
    with warnings.catch_warnings(action="error"):
        assert not SIMPLE[kind]().fit(x, Y[kind]).cautions_


@every_kind
def test_sites_sizes_and_copies_are_noticed(kind):
    with pytest.warns(SiteWarning, match="Site 'referral' stands out for .* above"):
        SIMPLE[kind]().fit(X, Y[kind], sites=np.where(SEVERITY > 0, "referral", "county"))
    sizes = 2 + NOISY.argsort().argsort()
    with pytest.warns(CautionWarning, match="The size of a bag"):
        SIMPLE[kind]().fit([rng.normal(size=(size, 2)) for size in sizes], Y[kind])
    rows = np.r_[:N, 3]
    with pytest.warns(UserWarning, match="2 bags are copies"):
        SIMPLE[kind]().fit(X[rows], take_bags(Y[kind], rows))


def test_a_site_with_shorter_follow_up_has_no_higher_risk():
    rng, sites = np.random.default_rng(1), np.arange(400) % 2
    death, end = rng.exponential(3, 400), rng.uniform(0, 1 + 3 * sites)
    y = pd.DataFrame({"time": np.minimum(death, end), "event": death < end})
    assert not MeanSurvival().fit(rng.normal(size=(400, 2, 2)), y, sites=sites).cautions_


@every_kind
def test_sites_that_are_the_outcome_are_refused(kind):
    rows = np.arange(N) % 9
    with pytest.raises(ValueError, match="site predicts the outcome in full"):
        alone(kind).fit(X, take_bags(Y[kind], rows), sites=rows, covariates=SHEET)


def test_attention_sets_aside_a_look_that_goes_with_survival():
    site = 1 * (NOISY + rng.normal(0, 0.5, N) > 0)
    x = X + np.array([0, 12, 0, 0]) * site[:, None, None]
    leans = []
    for use_sites in (False, True):
        model = AttentionMILSurvival(epochs=12, use_sites=use_sites, random_state=0)
        with pytest.warns(SiteWarning):
            model.fit(x[..., 1:], S, sites=site)
            leans.append(
                np.mean(model.predict(X[..., 1:] + [12, 0, 0]) - model.predict(X[..., 1:]))
            )
    assert len(model.strata_) == 2 and abs(leans[1]) < leans[0] / 2


def test_a_stopped_survival_fit_resumes_exactly(tmp_path, monkeypatch):
    model, epoch = AttentionMILSurvival(epochs=4, random_state=0), deep_training._epoch
    expected = clone(model).fit(X, S).predict(X)

    def stop(*given):
        return epoch(*given) if given[-1] < 1 else 1 / 0

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(deep_training, "_epoch", stop)
        model.set_params(checkpoint=tmp_path).fit(X, S)
    assert_array_equal(model.fit(X, S).predict(X), expected)
    assert model.fit(X, S.assign(time=S.time + 1)) and len(list(tmp_path.iterdir())) > 4


def alone(kind, **parameters):
    return covariates_alone(SIMPLE[kind](**parameters))


@pytest.mark.parametrize("kind", SIMPLE)
def test_covariates_are_passed_or_travel_on_the_bags(kind):
    y = (Y | Y_CLASSES)[kind]
    passed = alone(kind).fit(X, y, covariates=SHEET)
    eta = passed.linear_predictor(X, SHEET[["sex", "age"]].assign(spare=1))
    assert spearmanr(eta, SHEET.age)[0] > 0.9
    carried = make_pipeline(InstanceTransformer(StandardScaler()), alone(kind))
    bags = cohort(covariates=SHEET)
    assert_array_equal(carried.fit(bags, y).predict(bags[5:9]), passed.predict(bags)[5:9])
    assert passed.score(X, y, covariates=SHEET) == carried.score(bags, y)
    with pytest.raises(ValueError, match=re.escape("needs the covariates ['age', 'sex']")):
        passed.predict(X)


def test_each_of_several_classes_gets_the_covariates():
    y = np.asarray(Y["grades"])
    model = alone("classes", pos_label=GRADES[1:]).fit(X, y, covariates=SHEET)
    chances = model.predict_proba(X, SHEET)[:, model.classes_.tolist().index("grave")]
    assert spearmanr(chances, SHEET.age)[0] > 0.9
    assert spearmanr(model.for_class("grave").linear_predictor(X, SHEET), SHEET.age)[0] > 0.9


def test_a_method_without_covariates_says_so():
    with pytest.raises(ValueError, match="MeanSurvival takes no covariates"):
        MeanSurvival().fit(X, S, covariates=SHEET)
    with pytest.warns(UserWarning, match=re.escape("does not use ['age', 'sex']")):
        model = MeanSurvival().fit(cohort(covariates=SHEET), S)
    assert_array_equal(model.predict(cohort(covariates=SHEET)), model.predict(X))
    with pytest.raises(ValueError, match="fitted without covariates"):
        model.predict(X, covariates=SHEET)


BAD_SHEETS = [
    (SHEET[1:], "90 bags but 89 rows"),
    (SHEET.set_axis(IDS)[::-1], "Bag 's00x' would get the covariate of 's89x'"),
    (SHEET.set_axis([*IDS[1:], "s99x"]), "indexed by bag, but bag 's00x' has none"),
    (SHEET.assign(age=["[Not Available]", *SHEET.age[1:]]), "'s00x' has '[Not Available]' for"),
    (SHEET.assign(age=[np.inf, *SHEET.age[1:]]), "'s00x' has 'inf' for"),
    (SHEET.assign(age=np.nan), "'age' is missing for every bag"),
    (SHEET.assign(name=IDS), "'name' has 90 categories"),
    (SHEET.assign(months=S.time // 10), "'months' gives the outcome away"),
    (SHEET.assign(status=np.where(S.event, "dead", "alive")), "'status=alive' gives"),
    (SHEET.assign(died_on=S.time.where(S.event)), "'died_on' gives"),
]


@pytest.mark.parametrize(("sheet", "message"), BAD_SHEETS, ids=[case[1] for case in BAD_SHEETS])
def test_bad_covariates_are_named(sheet, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        alone("survival").fit(cohort(), S, covariates=sheet)


def test_rows_are_checked_against_ids_that_are_numbers():
    bags = Bags(X, 1000 + np.arange(N))
    with pytest.raises(ValueError, match="Bag 1000 would get the covariate of 1089"):
        alone("survival").fit(bags, S, covariates=SHEET.set_axis(bags.ids)[::-1])


@pytest.mark.parametrize("kind", ["classes", "grades", "numbers"])
def test_a_covariate_that_is_the_outcome_is_refused_unless_kept(kind):
    y = (Y | Y_CLASSES)[kind]
    sheet = SHEET.assign(copy=y)
    with pytest.raises(ValueError, match=r"'copy.*' gives the outcome away"):
        alone(kind).fit(X, y, covariates=sheet)
    with pytest.warns(LeakWarning):
        assert (
            alone(kind, keep_leaks=True).fit(X, y, covariates=sheet).score(X, y, None, sheet) > 0.95
        )


def test_missing_and_new_values_count_as_the_average_and_are_reported():
    gappy = SHEET.assign(age=SHEET.age.where(SHEET.index > 2))
    with pytest.warns(
        CautionWarning, match="'age' is missing for 3 of the 90 bags, such as 's00x'"
    ):
        assert (
            "age missing"
            in alone("numbers").fit(cohort(), NOISY, covariates=gappy).covariates_.columns
        )
    model = alone("numbers").fit(X, NOISY, covariates=SHEET)
    with pytest.warns(CautionWarning) as caught:
        guess = model.predict(X[:1], pd.DataFrame({"age": [None], "sex": ["F"]}))
    assert_allclose(guess, NOISY.mean(), atol=1e-3)
    assert "is 'F' for bag 0" in str(caught[0].message) and "missing" in str(caught[1].message)


def test_a_column_means_the_same_however_it_is_typed():
    table = pd.DataFrame({"n": [1, 2, 4], "flag": [True, False, True], "stage": [1, 2, 2]})
    encoding = Encoding.of(table.astype({"stage": "category"}))
    assert encoding.columns == ["n", "flag", "stage=1"]
    for same in (table.astype(str), table.astype(float), table.convert_dtypes()):
        assert_allclose(encoding(same), encoding(table))


def test_a_constant_covariate_has_no_effect():
    encoding = Encoding.of(pd.DataFrame({"dose": [0.1] * 3, "organ": ["lung"] * 3}))
    assert encoding(pd.DataFrame({"dose": [9.0], "organ": ["lung"]})).to_numpy().tolist() == [[0]]

"""A frozen model meets a new cohort of every kind of outcome, and is adapted without a refit."""

from contextlib import chdir
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logit
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from typer.testing import CliRunner

from stablemil import Bags, InstanceTransformer, StableMIL, load, write_bags
from stablemil.baselines import MeanLogistic, MeanRegressor, MeanSurvival
from stablemil.cli import app
from stablemil.core.validation import CautionWarning
from stablemil.data.bags import take_bags
from stablemil.evaluation import fit_for_sensitivity, recalibrate, validate

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
KINDS = ["classes", "several", "grades", "numbers", "survival"]
METHODS = {
    "classes": MeanLogistic(pos_label="ill"),
    "several": MeanLogistic(pos_label=["b", "c"]),
    "grades": MeanLogistic(),
    "numbers": MeanRegressor(),
    "survival": MeanSurvival(),
}


def cohort(kind="classes", seed=1, n=300, shift=0.0):
    """The outcome follows the mean of feature 0, plus a `shift` that no feature shows."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, 4, 3))
    eta = 3 * x[..., 0].mean(axis=1) + shift
    noisy, time, end = (
        eta + rng.logistic(size=n),
        rng.exponential(np.exp(-eta)),
        rng.exponential(4, n),
    )
    y = {
        "classes": np.where(noisy > 0, "ill", "well"),
        "several": np.array(list("abc"))[
            (np.c_[0 * eta, eta, 3 * x[..., 1].mean(axis=1)] + rng.gumbel(size=(n, 3))).argmax(1)
        ],
        "grades": pd.cut(noisy, [-99, -1, 1, 99], labels=["mild", "moderate", "advanced"]),
        "numbers": 100 + 10 * noisy,
        "survival": pd.DataFrame({"time": np.minimum(time, end), "event": time < end}),
    }[kind]
    patients = [f"Smith-{seed}-{i}" for i in range(n)]
    return Bags(x, patients=patients, sites=np.array(["north", "south"])[np.arange(n) % 2]), y


@cache
def fitted(kind="classes"):
    return clone(METHODS[kind]).fit(*cohort(kind, seed=0, n=600))


@pytest.mark.parametrize("kind", KINDS)
def test_a_sound_model_is_calibrated_overall_and_at_each_site(kind, tmp_path):
    checked = validate(fitted(kind), *cohort(kind))
    metrics = checked.metrics
    assert metrics.low.iloc[0] > 0.65 and ("brier" in metrics.index) == (kind != "numbers")
    for name, ideal in {"calibration_slope": 1, "calibration_intercept": 0}.items():
        value, low, high = metrics.loc[name]
        assert abs(value - ideal) < high - low  # four standard errors, as ten are checked
    assert ((metrics.low < metrics.value) & (metrics.value < metrics.high)).all()
    assert checked.site_metrics.loc["north"].index.equals(metrics.index)
    curve = checked.calibration
    assert ((curve.low < curve.predicted) & (curve.predicted < curve.high)).mean() >= 0.8
    checked.write_report(tmp_path / "v.html")
    assert "None of their patients" in (tmp_path / "v.html").read_text("utf-8")


def test_slope_intercept_and_brier_score_are_the_usual_ones():
    bags, y = cohort(shift=1)
    p, ill = fitted().predict_proba(bags)[:, 0], 1.0 * (y == "ill")
    slope = sm.Logit(ill, sm.add_constant(logit(p))).fit(disp=0).params[1]
    intercept = sm.Logit(ill, np.ones(300), offset=logit(p)).fit(disp=0).params[0]
    found = validate(fitted(), bags, y).metrics.value.iloc[-3:]
    assert_allclose(found, [slope, intercept, np.mean((p - ill) ** 2)], rtol=1e-5)
    bags, y = cohort("survival")
    cox = sm.PHReg(y.time, fitted("survival").predict(bags)[:, None], y.event).fit()
    found = validate(fitted("survival"), bags, y).metrics.value["calibration_slope"]
    assert found == pytest.approx(cox.params[0], rel=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_a_local_intercept_mends_a_shift_and_is_saved(kind, tmp_path):
    model, (bags, y) = fitted(kind), cohort(kind, shift=1.5)
    before = model.predict(bags)
    recalibrate(model, bags, y).save(tmp_path / "local")
    local = load(tmp_path / "local")
    assert_array_equal(model.predict(bags), before)
    assert "300 local bags" in local.recalibration_["text"]
    again = validate(local, bags, y)
    assert "used to recalibrate" in again.cautions[0]
    if kind == "several":
        shares = (y[:, None] == local.classes_).mean(axis=0)
        assert_allclose(local.predict_proba(bags).mean(axis=0), shares, atol=1e-4)
    else:
        moved = local.linear_predictor(bags) - model.linear_predictor(bags)
        assert_allclose(moved * local.unit_, 15 if kind == "numbers" else 1.5, rtol=0.25)
        assert np.ptp(moved) < 1e-9 and abs(again.metrics.value["calibration_intercept"]) < 1e-6


@pytest.mark.parametrize("kind", KINDS)
def test_eight_cases_give_a_result_and_a_warning(kind):
    bags, y = cohort(kind, seed=5)
    bags, y = bags[:8], take_bags(y, np.arange(8))
    assert len(validate(fitted(kind), bags, y).predictions) == 8
    with pytest.warns(CautionWarning, match="on 8 local bags.*95% interval"):
        recalibrate(fitted(kind), bags, y)


def test_a_threshold_reaches_its_sensitivity_and_keeps_its_calls_under_a_new_intercept():
    model, (new, y) = fitted(), cohort(seed=2, n=1000, shift=-1)
    local = recalibrate(model, *cohort(shift=-1), sensitivity=0.9)
    assert_array_equal(local.predict_proba(new), model.predict_proba(new))
    assert validate(local, new, y).metrics.value["sensitivity"] == pytest.approx(0.9, abs=0.05)
    assert_array_equal(recalibrate(local, *cohort(seed=3)).predict(new), local.predict(new))


def test_covariates_count_and_instance_scores_stay():
    (old, old_y), (new, y) = cohort(seed=0, n=60), cohort(n=60)
    ages = [pd.DataFrame({"age": 5.0 * (each == "ill") + np.arange(60) % 7}) for each in (old_y, y)]
    model = StableMIL(n_starts=2, n_landmarks=20, pos_label="ill", random_state=0)
    model.fit(old, old_y, covariates=ages[0])
    assert validate(model, new, y, covariates=ages[1]).metrics.value["auc"] > 0.9
    local = recalibrate(model, new, y, covariates=ages[1])
    assert_array_equal(local.instance_scores(new), model.instance_scores(new))


@pytest.mark.parametrize("meet", [validate, recalibrate])
def test_training_bags_and_patients_stop_it(meet, tmp_path):
    (old, old_y), (new, y) = cohort(seed=0, n=40), cohort(n=40)
    steps = InstanceTransformer(StandardScaler()), MeanLogistic(pos_label="ill")
    model = make_pipeline(*steps).fit(old, old_y)
    with pytest.raises(ValueError, match="1 of these 40 bags were used in training"):
        meet(model, [old[7], *new[1:]], y, other_patients=True)
    groups = ["smith_0_07", *new.patients[1:]]
    with pytest.raises(ValueError, match="1 of these 40 bags are of patients"):
        meet(model, new, y, groups=groups)
    meet(model, new, y, groups=groups, other_patients=True)
    model[-1].save(tmp_path / "model")
    assert b"mith" not in (tmp_path / "model").read_bytes()


def test_patients_are_known_by_their_own_ids_when_copies_join_them():
    (old, y), (new, new_y) = cohort(seed=0, n=40), cohort(n=40)
    copied, groups = [old[1], *old[1:]], np.arange(500, 540)
    method = MeanLogistic(pos_label="ill")
    for model in (
        fit_for_sensitivity(method, copied, y, 0.8, groups=groups),
        method.fit(copied, y, groups=groups),
    ):
        assert "None of their" in validate(model, new, new_y, groups=np.arange(40)).independence
        with pytest.raises(ValueError, match="40 of these 40 bags are of patients"):
            validate(model, new, new_y, groups=groups)


def test_bags_that_are_equal_by_chance_do_not_stop_it():
    x = np.random.default_rng(0).integers(2, size=(200, 2, 2))
    y = x[..., 0].max(axis=1)
    model = MeanLogistic(keep_leaks=True).fit(x[:100], y[:100])
    checked = validate(model, x[100:], y[100:])
    assert len(checked.predictions) == 100 and "equal by chance" in checked.independence


def test_an_oversampled_model_still_knows_its_training_bags():
    bags, y = cohort(n=30)
    rows = np.r_[:30, np.tile(np.arange(6), 3)]
    model = MeanLogistic(pos_label="ill").fit([bags[row] for row in rows], y[rows])
    with pytest.raises(ValueError, match="30 of these 30 bags were used in training"):
        validate(model, list(bags), y)


def test_what_could_not_be_checked_is_said():
    bags, y = cohort(n=30)
    checked = validate(fitted(), list(bags), y)
    assert "were not given" in checked.independence and "patient" not in checked.predictions
    model = MeanLogistic(pos_label="ill").fit(list(cohort(seed=0)[0]), cohort(seed=0)[1])
    assert "does not list its training patients" in validate(model, bags, y).independence


def test_mistakes_are_explained():
    bags, y = cohort(n=10)
    well, calibrated = np.full(10, "well"), CalibratedClassifierCV(MeanLogistic())
    for call, message in [
        (lambda: validate(MeanLogistic(), bags, y), "not fitted"),
        (lambda: validate(fitted(), bags, np.full(10, "odd")), "the model knows"),
        (lambda: validate(fitted(), bags, y, horizon=3), "is for survival"),
        (lambda: validate(fitted("survival"), *cohort("survival"), horizon=1e4), "same unit"),
        (lambda: recalibrate(fitted(), bags, well), "none is 'ill'"),
        (lambda: recalibrate(fitted(), bags, well, 0.9), "cases labelled 'ill'"),
        (lambda: recalibrate(fitted("numbers"), bags, np.arange(10.0), 0.9), "two classes"),
        (lambda: fit_for_sensitivity(fitted(), bags, y, 0.7), "use recalibrate"),
        (lambda: fit_for_sensitivity(fitted(), bags[:8], y[:8], 0.7), "use recalibrate"),
        (
            lambda: fit_for_sensitivity(StableMIL(), bags[:8], np.arange(8) % 2, 0.7),
            "too few.*recalibrate",
        ),
        (lambda: fit_for_sensitivity(calibrated, bags, y, 0.7), "not a CalibratedClassifierCV"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("kind", ["classes", "grades", "numbers", "survival"])
def test_the_command_reports_and_saves_a_local_model(kind, tmp_path):
    def run(command, status=0):
        done = CliRunner().invoke(app, command)
        assert done.exit_code == status, done.output
        return done.output

    with chdir(tmp_path):
        fitted(kind).save("model")
        write_bags("new.npz", *cohort(kind, n=40))
        write_bags("old.npz", *cohort(kind, seed=0, n=40))
        wanted = "--sensitivity 0.99" if kind == "classes" else ""
        said = run(f"validate model new.npz --predictions p.csv -o local {wanted}")
        assert "calibration_slope" in said and "north" in said and len(pd.read_csv("p.csv")) == 40
        assert load("local").recalibration_["text"] in said and "40 local bags" in run("info local")
        assert "were used in training" in run("validate model old.npz --report v.html", 1)
        assert not Path("v.html").exists()
        assert "add -o" in run("validate model new.npz --sensitivity 0.9", 2)

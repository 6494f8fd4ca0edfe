"""The pages for grades, numbers and survival show what their fields expect, and only what is so."""

import re

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from lifelines import KaplanMeierFitter
from numpy.testing import assert_allclose
from test_report import GRID, HOSTILE, Page
from typer.testing import CliRunner

from stablemil import Bags, StableMIL, StableMILRegressor, StableMILSurvival, write_bags
from stablemil.baselines import MeanSurvival
from stablemil.cli import app
from stablemil.evaluation import cross_val_explain, validate
from stablemil.evaluation.metrics import Predictions, Target, measure
from stablemil.evaluation.pictures import kaplan_meier, plot_performance
from stablemil.evaluation.report import headline

pytestmark = pytest.mark.filterwarnings("ignore::stablemil.CautionWarning")
QUICK = {"n_starts": 2, "n_landmarks": 30, "random_state": 0}
N, GRADES = 120, ["mild", "moderate", HOSTILE]


def cohort(kind):
    """The outcome rises with the number of large instances, and with age."""
    rng = np.random.default_rng(0)
    x, load, age = rng.normal(size=(N, 24, 3)), rng.integers(0, 12, N), rng.normal(60, 9, N)
    x[np.arange(24) < load[:, None], 0] += 6
    eta = (load - 6) / 2 + (age - 60) / 15
    noisy, time, end = (
        eta + rng.normal(0, 0.5, N),
        rng.exponential(np.exp(-eta)),
        rng.uniform(1, 5, N),
    )
    y = {
        "grades": pd.qcut(noisy, 3, GRADES),
        "classes": np.where(noisy > 0, "tumour", "normal"),
        "numbers": 500 + 100 * noisy,
        "survival": pd.DataFrame(
            {"time": np.ceil(365 * np.minimum(time, end)), "event": time < end}
        ),
    }
    covariates = pd.DataFrame({"age": age, "stage": rng.choice(["early", HOSTILE], N)})
    covariates.loc[:6, "age"] = np.nan
    details = {"sites": np.resize(["north", "south"], N), "coords": np.tile(GRID, (N, 1))}
    details |= {"covariates": covariates} if kind == "survival" else {}
    return Bags(x, feature_names=["size", "stain", "shape"], **details), y[kind]


def studied(method, kind, folder):
    found = cross_val_explain(method(**QUICK), *cohort(kind), n_folds=2)
    found.write_report(folder / f"{kind}.html")
    page = Page(folder / f"{kind}.html")
    assert len(page.all("script")) == 1 and all(img["src"] != "x" for img in page.all("img"))
    return found, page


def stated(row):
    return f"{row['value']:.2f} ({row['low']:.2f} to {row['high']:.2f})".replace("-", "−")


def test_survival_has_curves_hazard_ratios_and_the_gain_over_covariates(tmp_path):
    found, page = studied(StableMILSurvival, "survival", tmp_path)
    assert (
        f"Predicting survival: concordance {stated(found.metrics.loc['concordance'])}" in page.text
    )
    assert stated(found.metrics.loc["hazard_ratio"]) in page.text
    for row, name in [("covariates", "Covariates alone"), ("bags", "Bags alone")]:
        assert f"{name} {stated(found.compared.loc[row, 'concordance'])}" in page.text
    assert f"Gain {stated(found.added.loc['concordance'])}" in page.text
    assert re.search(r"age median \d\d\S*, from \S+ to \S+ 7 \(6%\) stage", page.text)
    assert (
        "The evidence for a sooner event" in page.text
        and "change in the log of the hazard" in page.text
    )
    assert "Kaplan-Meier curves" in [img["alt"] for img in page.all("img")]
    assert not re.search(
        "AUC|Predicted|labelled|its patient",
        page.text,
    )
    (ax,) = found.plot_shares().axes
    assert [text.get_text() for text in ax.get_legend().texts] == ["with an event", "with no event"]
    plt.close("all")


def test_grades_have_a_confusion_matrix_in_their_order_and_a_kappa(tmp_path):
    found, page = studied(StableMIL, "grades", tmp_path)
    counts = pd.crosstab(found.predictions["label"], found.predictions["call"], dropna=False)
    for grade in GRADES:
        assert f"{grade} {' '.join(map(str, counts.loc[grade, GRADES]))}" in page.text
    assert f"Weighted kappa is {stated(found.metrics.loc['kappa'])}" in page.text
    assert "Share in bags graded above moderate" in page.text


def test_numbers_are_plotted_against_their_predictions_in_their_own_units(tmp_path):
    found, page = studied(StableMILRegressor, "numbers", tmp_path)
    (ax,) = found.plot_curves().axes
    assert_allclose(ax.lines[1].get_xydata(), found.predictions[["label", "prediction"]])
    plt.close("all")
    best = found.predictions["prediction"].idxmax()
    top = found.instances.loc[lambda rows: rows["bag"] == best].nlargest(1, "score").iloc[0]
    assert top["effect"] > 10  # units of the outcome, not log odds
    shown = re.search(r"Stability 1 .*? \+([\d.]+) \(", page.text)[1]
    assert float(shown) == pytest.approx(top["effect"], rel=0.01)


@pytest.mark.parametrize(
    ("method", "kind", "row"),
    [
        (StableMILSurvival, "survival", r"Follow-up Risk .* \d+, (event|censored) "),
        (StableMILRegressor, "numbers", "Observed Predicted"),
        (StableMIL, "grades", "Label Predicted Probability of the prediction"),
    ],
)
def test_the_explain_command_reports_on_every_kind(method, kind, row, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bags, y = cohort(kind)
    method(**QUICK).fit(bags[:80], y[:80]).save("model")
    write_bags("new.npz", bags[80:], y[80:])
    done = CliRunner().invoke(app, ["explain", "model", "new.npz", "-o", f"new_{kind}.html"])
    assert done.exit_code == 0, done.output
    page = Page(tmp_path / f"new_{kind}.html")
    assert re.search(row, page.text) and len(page.pictures("Heat map")) == 40
    assert "Nothing was tested here" in page.text and "ut of fold" not in page.text


@pytest.mark.parametrize(
    ("method", "kind", "shown"),
    [
        (StableMIL, "classes", "Sensitivity Specificity"),
        (StableMIL, "grades", "Confusion matrix"),
        (StableMILRegressor, "numbers", "Mean absolute error"),
        (StableMILSurvival, "survival", "together with age and stage"),
    ],
)
def test_a_validation_shows_every_metric_for_each_site(method, kind, shown, tmp_path):
    bags, y = cohort(kind)
    checked = validate(method(**QUICK).fit(bags[:60], y[:60]), bags[60:], y[60:])
    checked.write_report(tmp_path / f"valid_{kind}.html", notes=HOSTILE)
    page = Page(tmp_path / f"valid_{kind}.html")
    assert shown in page.text and checked.independence in page.text and HOSTILE in page.text
    for metrics in (checked.metrics, *map(checked.site_metrics.xs, ("north", "south"))):
        assert stated(metrics.iloc[0]) in page.text
        assert stated(metrics.loc["calibration_slope"]) in page.text
    assert "Observed against predicted" in [img["alt"] for img in page.all("img")]
    assert not re.search("ut of fold|p [<=]|count patients", page.text)


def test_a_method_that_only_ranks_claims_no_causes_and_no_unused_covariates(tmp_path):
    with pytest.warns(UserWarning, match="takes no covariates"):
        found = cross_val_explain(MeanSurvival(), *cohort("survival"), n_folds=2)
    found.write_report(tmp_path / "r.html")
    text = Page(tmp_path / "r.html").text
    assert "Kaplan-Meier" in text and not re.search("ovariate|Likely cause|Effect", text)


def test_kaplan_meier_agrees_with_lifelines():
    _, y = cohort("survival")
    ours = kaplan_meier(y["time"].to_numpy(), y["event"].to_numpy())
    theirs = KaplanMeierFitter().fit(y["time"], y["event"])
    expected = theirs.survival_function_.join(theirs.confidence_interval_).loc[ours.index]
    assert_allclose(ours, expected)


def test_a_patient_with_three_slides_is_at_risk_once():
    y = pd.DataFrame({"time": np.arange(1, 21).repeat(3), "event": True})
    bags = Bags(np.zeros((60, 1, 1)), patients=np.arange(20).repeat(3))
    target, none = Target("survival", [], ["a sooner event"]), np.zeros(60, int)
    table = Predictions(target, -np.arange(60.0), none, none).table(bags, y)
    (ax,) = plot_performance(table, target).axes
    assert [text.get_text() for text in ax.texts if text.xy[0] == 0] == [
        "Number at risk",
        "10",
        "10",
    ]
    plt.close("all")


def test_a_class_that_is_never_called_is_no_success():
    y, chance = np.repeat(["low", "normal"], [57, 200]), np.linspace(0.4, 0.1, 257)
    target, bags = Target("classes", ["low", "normal"], ["low"]), Bags(np.zeros((257, 1, 1)))
    said = Predictions(target, np.c_[chance, 1 - chance], np.ones(257, int), np.zeros(257, bool))
    table = said.table(bags, y)
    lead, *rest = headline(table, measure(table, target), target, "eGFR")
    assert lead.startswith("Predicting eGFR (low against normal): AUC 1.00")
    assert rest == [
        "It never recognises low.",
        "It is right for 0 of 57 labelled low and 200 of 200 labelled normal.",
    ]

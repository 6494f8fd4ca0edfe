"""Survival, grades, numbers and covariates, from the sheet to the commands' results."""

import re
import shlex
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from typer.testing import CliRunner

from stablemil import Bags, load, read_bags, read_for, write_bags
from stablemil.cli import app
from stablemil.data.files import FileError, SkippedWarning, read_file

N, SIZE = 30, 4
IDS = [f"s{n:02}" for n in range(N)]
EVENT = np.arange(N) % 3 > 0
TIME = np.random.default_rng(0).permutation(np.linspace(3.5, 90, N).round(1))
AGE = 40 + 7 * np.arange(N) % 31
X = np.random.default_rng(1).normal(size=(N, SIZE, 3)) - TIME[:, None, None] / 30
SURVIVAL = pd.DataFrame({"time": TIME, "event": EVENT})
GIVEN = {"time": "days", "event": "dead"}


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*words, status=0):
    done = CliRunner().invoke(app, [str(word) for word in words], catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done.output


def advice(message, after):
    """The flags that a message suggests in the sentence with these words."""
    sentence = re.search(rf"{after}.*?\)\.", " ".join(str(message).split()))[0]
    return shlex.split(" ".join(re.findall(r"\((--[^)]*)\)", sentence)))


def coded(no, yes):
    return np.where(EVENT, yes, no)


def per_instance(columns):
    return pd.DataFrame({"sample": IDS} | columns).loc[np.arange(N).repeat(SIZE)]


def long_table(columns, path="t.csv", **style):
    features = dict(zip("abc", X.reshape(-1, 3).T, strict=True))
    per_instance(columns).assign(**features).to_csv(path, index=False, **style)
    return path, {}


def sheet(columns):
    Path("slides").mkdir(exist_ok=True)
    for name, bag in zip(IDS, X, strict=True):
        np.save(f"slides/{name}.npy", bag)
    pd.DataFrame({"slide_id": IDS} | columns).to_csv("sheet.csv", index=False)
    return "slides", {"labels": "sheet.csv"}


def obs(columns):
    cells = per_instance(columns).set_axis([f"c{n}" for n in range(N * SIZE)])
    return anndata.AnnData(X.reshape(-1, 3), cells), {}


def read(columns, form=long_table, /, **options):
    source, own = form(columns)
    return read_file(source, **own, **options)


FORMS = pytest.mark.parametrize("form", [long_table, sheet, obs])


@FORMS
@pytest.mark.parametrize(
    ("event", "cells", "time"),
    [
        ("status", (0, 1), "time"),
        ("event", (False, True), "duration"),
        ("vital_status", ("Alive", "Dead"), "days_to_last_follow_up"),
        ("OS_STATUS", ("0:LIVING", "1:DECEASED"), "OS_MONTHS"),
        ("DSS_STATUS", ("0:ALIVE OR DEAD TUMOR FREE", "1:DEAD WITH TUMOR"), "DSS_MONTHS"),
        ("Disease Free Status", ("DiseaseFree", "Recurred/Progressed"), "Disease Free (Months)"),
        ("censorship", (1, 0), "survival_months"),
        ("censored", ("yes", "no"), "time"),
        ("CNSR", (1, 0), "AVAL"),
        ("alive", (True, False), "followup_days"),
        ("OS", (0, 1), "OS.time"),
        ("dead", (0.0, 1.0), "OS"),
        ("PFI", (0, 1), "PFI.time"),
        ("fustat", (0, 1), "futime"),
        ("status", (0, 1), "rfstime"),
        ("relapsed", ("N", "Y"), "months_to_relapse"),
        ("label", ("alive", "dead"), "FollowUp"),
        ("e.rfs", (0, 1), "t.rfs"),
        ("status", ("NED", "DOD"), "days_since_surgery"),
    ],
)
def test_a_status_beside_its_time_is_survival(event, cells, time, form):
    reading = read({event: coded(*cells), time: TIME}, form)
    assert_frame_equal(reading.y, SURVIVAL)
    assert (reading.outcome, reading.bags.n_features) == ("survival", 3)
    assert any("is survival" in note for note in reading.skipped)
    assert not any(note.startswith("Left out") for note in reading.skipped)


@FORMS
def test_named_columns_win_and_need_no_warning(form):
    columns = {"q1": TIME, "q2": coded(0, 1), "diagnosis": AGE % 2, "subtype": AGE % 3}
    reading = read(columns, form, time="q1", event="q2")
    assert_frame_equal(reading.y, SURVIVAL)
    assert not any("q1" in note or "q2" in note for note in reading.skipped)


def test_bags_of_one_instance_do_not_learn_from_their_time():
    table = pd.DataFrame({"bag": IDS, "time": TIME, "event": coded(0, 1), "a": X[:, 0, 0]})
    assert read_file(table).bags.feature_names == ("a",)
    assert read_file(table.assign(label=AGE % 2)).bags.feature_names == ("a",)


@pytest.mark.parametrize(
    ("label", "other"),
    [("label", "os_months"), ("er_status", "time"), ("status", "age_years"), ("label", "time")],
)
def test_a_diagnosis_beside_some_time_is_two_classes(label, other):
    reading = read({label: coded(0, 1), other: TIME}, label_column=label)
    assert reading.y.tolist() == coded(0, 1).tolist()


@pytest.mark.parametrize(
    ("label", "other"), [("status", "observation_period"), ("disease", "disease_duration")]
)
def test_a_label_beside_what_may_be_its_time_is_asked_about(label, other):
    columns = {label: coded(0, 1), other: TIME}
    with pytest.raises(FileError, match=r"may be survival.*--outcome classes"):
        read(columns, label_column=label)
    assert read(columns, label_column=label, outcome="classes").y.sum() == EVENT.sum()
    assert_frame_equal(read(columns, time=other, event=label).y, SURVIVAL)


def test_death_without_a_time_is_two_classes_with_a_warning():
    assert "followed equally long" in read({"status": coded("alive", "dead")}).skipped[0]


def test_a_grade_that_could_not_be_given_is_missing():
    columns = {"grade": ["GX", *np.array(["G3", "G1", "G2"])[AGE[1:] % 3]]}
    y = read(columns, sheet, outcome="grades", skip_missing=True).y
    assert (len(y), y.categories.tolist()) == (N - 1, ["G1", "G2", "G3"])


def test_a_time_is_not_a_plain_number_beside_its_status():
    columns = {"OS_MONTHS": TIME, "OS_STATUS": coded("alive", "dead")}
    assert_frame_equal(read(columns, sheet, label_column="OS_MONTHS").y, SURVIVAL)
    assert read(columns, label_column="OS_MONTHS", outcome="numbers").y.tolist() == TIME.tolist()


def test_a_status_can_be_made_classes_and_stays_so_for_its_model():
    path, _ = long_table({"status": coded(0, 1), "time": TIME})
    flags = advice(run("info", path), "is final")
    run("fit", path, *flags, "-m", "MeanLogistic", "-o", "model")
    assert "is survival" not in run("predict", "model", path, "-o", "p.csv")
    assert pd.read_csv("p.csv")["label"].tolist() == coded(0, 1).tolist()


@pytest.mark.parametrize(
    ("event", "cells"),
    [
        ("status", coded(1, 2)),
        ("cens", coded(0, 1)),
        (
            "status",
            coded("alive", "dead").astype(object) + np.where(AGE == 47, " with relapse", ""),
        ),
        ("status", np.where(EVENT, 2, AGE % 2)),
    ],
)
def test_a_status_of_doubtful_sense_is_asked_about(event, cells):
    cells = np.where(cells == "dead with relapse", "dead", cells)
    cells[0] = "alive with relapse" if cells.dtype == object else cells[0]
    path, _ = long_table({event: cells, "time": TIME})
    flags = advice(run("info", path, status=1), "Name each")
    assert_frame_equal(read_file(path, event_value=flags[1]).y, SURVIVAL)


def test_a_censored_column_is_never_turned_round_silently():
    path, _ = long_table({"censored": coded(1, 0), "days": TIME})
    with pytest.warns(SkippedWarning, match="other way round.*--event-value 0"):
        assert_frame_equal(read_bags(path, time="days", event="censored")[1], SURVIVAL)
    assert not read_file(path, time="days", event="censored", event_value=0).skipped


def test_several_end_points_are_asked_about():
    columns = {"OS": coded(0, 1), "OS.time": TIME, "PFI": AGE % 2, "PFI.time": TIME / 2}
    sheet(columns)
    flags = advice(run("info", "slides", "--labels", "sheet.csv", status=1), "Say which")
    assert flags == ["--time", "OS.time", "--event", "OS"]
    assert read(columns, sheet, time="PFI.time").y["event"].tolist() == list(AGE % 2 == 1)


def test_times_in_two_columns_are_joined_and_one_alone_loses_no_side():
    columns = {
        "vital_status": coded("Alive", "Dead"),
        "days_to_death": coded("[Not Applicable]", TIME.astype(str)),
        "days_to_last_follow_up": coded(TIME.astype(str), "1"),
    }
    assert_frame_equal(read(columns, sheet).y, SURVIVAL)
    with pytest.raises(FileError, match="No bag without the event has a time"):
        read(columns, sheet, time="days_to_death", event="vital_status", skip_missing=True)


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        ("days", "-4", r"Bag 's02' \(line 10\) has '-4', in column 'days'.*negative"),
        ("days", "2019-03-01", r"Bag 's02' \(line 10\) has '2019-03-01'.*A time is a number"),
        ("days", "[Not Available]", r"Bag 's02' \(line 10\) has no time or event.*--skip-missing"),
        ("dead", "NA", r"Bag 's02' \(line 10\) has no time or event"),
    ],
)
def test_a_bad_cell_names_its_row(column, cell, message):
    columns = {"days": TIME.astype(object), "dead": coded(0, 1).astype(object)}
    columns[column][2] = cell
    with pytest.raises(FileError, match=message):
        read(columns, **GIVEN)
    if "has no" in message:
        kept = read(columns, **GIVEN, skip_missing=True)
        assert_frame_equal(kept.y, SURVIVAL.drop(2).reset_index(drop=True))
        assert "s02" not in kept.bags.ids


def test_survival_that_cannot_be_is_refused():
    with pytest.raises(FileError, match="No bag has the event: column 'dead' has only '0'"):
        read({"days": TIME, "dead": [0] * N}, **GIVEN)
    with pytest.raises(FileError, match="no column is plainly the event"):
        read({"days": TIME}, time="days")
    with pytest.raises(FileError, match=r"Bag 's00' has both .* in column 'a'"):
        read({"dead": coded(0, 1)}, time="a", event="dead")
    with pytest.raises(ValueError, match="cannot be a covariate"):
        read({"days": TIME, "dead": coded(0, 1)}, **GIVEN, covariates="days")


@FORMS
def test_grades_keep_their_order(form):
    words = np.array(["well", "moderately", "poorly"])[AGE % 3]
    y = read({"label": words}, form, order="well, moderately, poorly").y
    assert (y.ordered, y.codes.tolist()) == (True, (AGE % 3).tolist())
    with pytest.raises(FileError, match=r"has 'poorly'.*The order has only"):
        read({"label": words}, form, order=["well", "moderately"])
    stages = read({"label": np.array(["IV", "II", "III"])[AGE % 3]}, form, outcome="grades").y
    assert stages.categories.tolist() == ["II", "III", "IV"]


def test_numbers_are_read_as_people_write_them():
    path, _ = long_table({"target": TIME, "age": AGE + 0.5}, sep=";", decimal=",")
    reading = read_file(path, covariates="age")
    assert (reading.outcome, reading.y.tolist()) == ("numbers", TIME.tolist())
    assert reading.bags.covariates["age"].tolist() == (AGE + 0.5).tolist()
    with pytest.raises(FileError, match=r"Bag 's00' \(line 2\) has '<0.1'"):
        read({"target": ["<0.1", *TIME[1:]]})


@pytest.mark.parametrize(
    "rising",
    [
        ["CIN-1", "CIN-2", "CIN-3"],
        ["Grade-1", "Grade-2", "Grade-10"],
        ["normal", "CIN1", "CIN3"],
        ["none", "mild", "severe"],
        ["-2", "-1", "+1"],
        ["score -2", "score -1", "score 1"],
        ["level_-1", "level_0", "level_1"],
    ],
)
def test_grades_rise_as_their_names_say(rising):
    y = read({"label": np.array(rising)[AGE % 3]}, outcome="grades").y
    assert y.codes.tolist() == (AGE % 3).tolist()


@pytest.mark.parametrize("words", [["low", "normal", "high"], ["G1", "G2", "mild"]])
def test_grades_of_no_plain_order_are_asked_about(words):
    with pytest.raises(FileError, match="is not plain"):
        read({"label": np.array(words)[AGE % 3]}, outcome="grades")


@pytest.mark.parametrize("in_sheet", [False, True])
@pytest.mark.parametrize(
    ("options", "found"),
    [
        ({"label_column": "days", "columns": {"dead": "ignore"}}, lambda reading: reading.y),
        ({"label_column": "days", "outcome": "numbers"}, lambda reading: reading.y),
        (GIVEN, lambda reading: reading.y["time"]),
        ({"covariates": "days", "label_column": "dead"}, lambda r: r.bags.covariates["days"]),
    ],
)
def test_a_point_beside_decimal_commas_is_no_decimal_point(in_sheet, options, found):
    days = 900 + 37 * np.arange(N)
    columns = {"days": [f"{n:,}".replace(",", ".") for n in days], "dead": coded(0, 1)}
    source, own = sheet(columns) if in_sheet else long_table(columns, sep=";", decimal=",")
    pd.DataFrame({"slide_id": IDS} | columns).to_csv("sheet.csv", sep=";", index=False)
    with pytest.raises(FileError, match=r"'1\.011' in column 'days' may have a decimal mark"):
        read_file(source, **own, **options)
    assert found(read_file(source, **own, **options, decimal=",")).tolist() == days.tolist()


def test_decimal_commas_put_only_their_own_table_in_doubt():
    path, _ = long_table({"label": coded("1.000", "2.000")}, sep=";", decimal=",")
    assert read_file(path).y.tolist() == coded(1, 2).tolist()
    ratios = [f"1.{n:03}" for n in range(N)]
    pd.DataFrame({"sample": IDS, "label": coded(0, 1), "ratio": ratios}).to_csv("sheet.csv")
    path, _ = long_table({}, sep=";", decimal=",")
    bags = read_file(path, labels="sheet.csv", covariates="ratio").bags
    assert bags.covariates["ratio"].tolist() == list(map(float, ratios))


@FORMS
@pytest.mark.parametrize("gap", ["[Not Available]", "unknown"])
def test_a_placeholder_is_no_patient(form, gap):
    patients = [gap, gap, *(f"P{n}" for n in range(2, N))]
    with pytest.raises(FileError, match="has no patient, like 1 other bag"):
        read({"label": coded(0, 1), "patient": patients}, form)


def test_slides_with_the_patient_na_are_not_pooled():
    columns = {"patient": ["NA", "NA", *(f"P{n}" for n in range(2, N))]}
    assert len(read(columns).bags) == N
    with pytest.raises(ValueError, match="patient 'NA', which looks like a gap"):
        read(columns, pool_patients=True)


def test_a_doubtful_kind_is_asked_about_before_fitting():
    path, _ = long_table({"label": AGE})
    assert "--outcome numbers" in run("fit", path, "-o", "model", status=1)
    assert "--outcome numbers" in run("info", path)
    graded = read({"grade": AGE % 3}, label_column="grade")
    assert graded.outcome == "classes"
    assert "--outcome grades" in graded.skipped[0]


@FORMS
def test_covariates_are_no_features_and_keep_their_gaps(form):
    columns = {
        "label": coded(0, 1),
        "Age": ["[Not Available]", *map(str, AGE[1:])],
        "stage": ["II", "unknown", *["III"] * (N - 2)],
        "scanner": AGE % 3,
    }
    bags = read(columns, form, covariates=["age", "stage"], columns={"scanner": "category"}).bags
    expected = {
        "age": [np.nan, *AGE[1:]],
        "stage": ["II", None, *["III"] * (N - 2)],
        "scanner": pd.Categorical((AGE % 3).astype(str)),
    }
    assert_frame_equal(bags.covariates, pd.DataFrame(expected))
    assert bags.n_features == 3
    with pytest.raises(FileError, match="no column for the covariate 'weight'"):
        read(columns, form, covariates=["weight"])


@pytest.mark.filterwarnings("ignore:.*order of grades")
@pytest.mark.parametrize("name", ["bags.npz", "bags.csv", "bags.parquet"])
def test_written_bags_keep_every_outcome(name):
    covariates = pd.DataFrame({"age": [np.nan, *AGE[1:]], "sex": coded("f", "m").astype(object)})
    bags = Bags(X, IDS, covariates=covariates)
    write_bags(name, bags, SURVIVAL)
    again, y = read_bags(name)
    assert_frame_equal(y, SURVIVAL)
    assert_frame_equal(again.covariates, covariates)
    assert list(read_bags(name, covariates="sex")[0].covariates) == ["sex"]
    write_bags(name, bags, TIME)
    assert read_bags(name)[1].tolist() == TIME.tolist()
    grades = pd.Categorical.from_codes(AGE % 3, ["c", "a", "b"], ordered=True)
    write_bags(name, bags, grades)
    order = {} if name.endswith("npz") else {"order": "c,a,b"}
    assert read_bags(name, **order)[1].equals(grades)


def test_pooled_patients_keep_their_survival_and_covariates():
    twice = np.arange(N) // 2
    columns = {"days": TIME[twice], "dead": EVENT[twice], "age": AGE[twice], "patient": twice}
    flags = ["--labels", "sheet.csv", "--covariate", "age", "--pool-patients"]
    said = run("info", sheet(columns)[0], *flags)
    assert f"{EVENT[: N // 2].sum()} events" in said
    assert f"median {np.median(AGE[: N // 2]):g}" in said
    said = run("info", sheet(columns | {"age": AGE})[0], *flags, status=1)
    assert "values of 'age'" in said


@pytest.mark.parametrize(
    ("columns", "flags", "estimator", "written"),
    [
        ({"label": TIME}, [], "MeanRegressor", ["prediction", "label"]),
        (
            {"label": np.array(["lo", "mid", "hi"])[AGE % 3]},
            ["--order", "lo,mid,hi"],
            "MeanLogistic",
            ["prediction", "probability_lo", "probability_mid", "probability_hi", "label"],
        ),
    ],
)
def test_a_method_name_gives_the_estimator_of_the_kind(columns, flags, estimator, written):
    path, _ = long_table(columns)
    run("fit", path, *flags, "-m", "MeanLogistic", "-o", "model")
    model = load("model")
    assert type(model).__name__ == estimator
    assert "Outcome:" in run("info", "model")
    run("predict", "model", path, "-o", "p.csv")
    table = pd.read_csv("p.csv", float_precision="round_trip")
    assert list(table) == ["bag", *written, "unfamiliar"]
    assert table["prediction"].tolist() == pytest.approx(
        model.predict(read_for(model, path)[0]).tolist()
    )


def test_flags_that_do_not_suit_the_outcome_are_refused():
    fit = ["fit", long_table({"days": TIME, "dead": coded(0, 1), "age": AGE})[0], "-o", "model"]
    assert "MILES cannot learn survival" in run(*fit, "-m", "MILES", status=1)
    assert "it is for classes" in run(*fit, "--pos-label", "1", "-m", "MeanLogistic", status=2)
    assert "cannot use one" in run(*fit, "--covariate", "age", "-m", "MeanLogistic", status=2)


def test_survival_with_covariates_from_fit_to_explain():
    clinical = {"age": AGE, "stage": np.array(["1", "2", "3a"])[AGE % 3]}
    path, _ = long_table({"days": TIME, "dead": coded(0, 1)} | clinical)
    flags = ["--time", "days", "--event", "dead", "--covariate", "age", "--covariate", "stage"]
    run("fit", path, *flags, "-o", "model")
    model = load("model")
    assert model.covariates_.names == ["age", "stage"]

    new, _ = long_table({"Stage": ["2"] * N, "AGE": AGE}, "new.csv")
    run("predict", "model", new, "--at", 20, "--at", 50, "-o", "p.csv")
    table = pd.read_csv("p.csv")
    covariates = pd.DataFrame(clinical).assign(stage="2")
    assert table["risk"].tolist() == pytest.approx(model.predict(X, covariates), abs=1e-4)
    chances = model.predict_survival(X, [20, 50], covariates)
    assert table[["survival_at_20", "survival_at_50"]].values == pytest.approx(chances, abs=1e-4)

    run("predict", "model", path, "-o", "p.csv")
    assert_frame_equal(pd.read_csv("p.csv")[["time", "event"]], SURVIVAL)
    run("explain", "model", path, "-o", "instances.csv", "--report", "report.html")
    assert len(pd.read_csv("instances.csv")) == N * SIZE
    lacking, _ = long_table({"age": AGE}, "lacking.csv")
    assert "no column for the covariate 'stage'" in run("predict", "model", lacking, status=1)


def test_a_named_time_does_not_take_the_status_of_another_end_point():
    with pytest.raises(FileError, match="may be survival"):
        read({"pfs_days": TIME, "dead": coded(0, 1)}, time="pfs_days")


def test_info_warns_of_a_feature_that_is_the_time():
    path, _ = long_table({"days": TIME, "dead": coded(0, 1), "feature:copy": TIME})
    assert re.search(r"'copy' leaks", run("info", path))


def version_3():
    """The bags in tests/saved_bags/version_3_*.npz, and each file's outcome."""
    covariates = pd.DataFrame(
        {"age": [61, np.nan, 48], "sex": ["f", None, "m"], "scanner": pd.Categorical([2, 1, 2])}
    )
    outcomes = {
        "survival": pd.DataFrame({"time": [3.5, 0, 12], "event": [True, False, True]}),
        "grades": pd.Categorical(["mid", "low", "high"], ["low", "mid", "high"], ordered=True),
    }
    return Bags(np.arange(12).reshape(3, 2, 2), list("abc"), covariates=covariates), outcomes


@pytest.mark.parametrize("kind", ["survival", "grades"])
def test_files_of_version_3_still_read(kind):
    expected, outcomes = version_3()
    bags, y = read_bags(Path(__file__).parent / "saved_bags" / f"version_3_{kind}.npz")
    assert y.equals(outcomes[kind])
    assert_frame_equal(bags.covariates, expected.covariates)
    assert bags.matrix.tolist() == expected.matrix.tolist()

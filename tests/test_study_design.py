"""A file is obeyed on its test bags, its labels, and how its features were made."""

import re
import shlex
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from stablemil import Bags, load, read_bags, read_for
from stablemil.baselines import MeanLogistic
from stablemil.cli import app
from stablemil.data.files import FileError, read_file

N = 24
IDS = [f"s{n:02}" for n in range(N)]
Y = np.arange(N) % 2
IS_TEST = np.arange(N) >= 16
SPLIT = np.where(IS_TEST, "test", "train")
FIT = ["-m", "MeanLogistic", "-o", "model"]


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*words, status=0):
    done = CliRunner().invoke(app, [str(word) for word in words])
    assert done.exit_code == status, done.output
    return done.output


def advice(message, after):
    """The first flags that a message suggests after some words."""
    return shlex.split(re.search(rf"{after}.*?\((--[^)]*)\)", str(message))[1])


def slides(folders="slides", seed=0, **attributes):
    rng = np.random.default_rng(seed)
    for name, label, folder in zip(IDS, Y, np.broadcast_to(folders, N), strict=True):
        Path(folder).mkdir(parents=True, exist_ok=True)
        with h5py.File(f"{folder}/{name}.h5", "w") as file:
            file["features"] = rng.normal(2 * label, 1, (5, 3))
            file["features"].attrs.update(attributes)
    return folders


def sheet(**columns):
    pd.DataFrame({"slide": IDS} | columns).to_csv("sheet.csv", index=False)
    return "sheet.csv"


def table(**columns):
    values = np.random.default_rng(0).normal(2 * Y.repeat(5)[:, None], 1, (5 * N, 3))
    own = {name: np.repeat(each, 5) for name, each in ({"slide": IDS} | columns).items()}
    pd.DataFrame(values).add_prefix("f").assign(**own).to_csv("t.csv", index=False)
    return "t.csv"


def marked(layout):
    if layout == "folders":
        slides([f"all/{part}/{label}" for part, label in zip(SPLIT, Y, strict=True)])
        return ["all", "--label-column", "folder"]
    if layout == "sheet":
        return [slides(), "--labels", sheet(label=Y, dataset=SPLIT)]
    return [table(label=Y, split=SPLIT)]


@pytest.mark.parametrize("layout", ["folders", "sheet", "table"])
def test_the_commands_leave_test_bags_out_and_say_so(layout):
    source = marked(layout)
    said = run("fit", *source, *FIT)
    assert "Left out 8 test bags" in said
    assert len(load("model").fingerprints_) == 16
    assert "of 8 other bags" in run("predict", "model", *source)
    calls = ["-m", "MeanLogistic", "--predictions", "calls.csv"]
    assert "Left out 8 test bags" in run("evaluate", *source, *calls)
    assert sorted(pd.read_csv("calls.csv")["bag"]) == IDS[:16]
    run("fit", *source, *FIT, *advice(said, "marked as test"))
    assert len(load("model").fingerprints_) == N


@pytest.mark.parametrize(
    "columns",
    [
        {"Teil": np.where(IS_TEST, "Testing", np.where(Y, "Training", "val"))},
        {"cohort": np.where(IS_TEST, "external test", "train")},
        {"split": np.where(IS_TEST, "held-out", "")},
        {"is_test": IS_TEST.astype(int)},
        {"part": np.where(IS_TEST, "*TEST.*", "train")},
        {"is_train": ~IS_TEST},
        {"set": np.where(IS_TEST, "te", np.where(Y, "tr", "va"))},
        {"cohort": np.where(IS_TEST, "validation", "discovery")},
        {"cohort": np.where(IS_TEST, "External validation cohort", "Derivation cohort")},
        {"cohort": np.where(IS_TEST, "test", np.where(Y, "discovery", "validation"))},
        {"train": np.arange(N) < 12, "test": IS_TEST},
    ],
)
def test_marks_in_other_words(columns):
    bags, _ = read_bags(slides(), labels=sheet(label=Y, **columns))
    assert bags.is_test.tolist() == IS_TEST.tolist()
    assert bags[[0, 20]].is_test.tolist() == Bags(bags)[[0, 20]].is_test.tolist() == [False, True]


def test_folds_and_a_test_arm_keep_nothing_back():
    folds = {f"fold_{k}": np.where(np.arange(N) % 3 == k, "test", "train") for k in range(3)}
    arm = np.where(IS_TEST, "test", "control")
    assert (
        read_file(table(label=Y, arm=arm, country=np.where(Y, "TR", "DE"), **folds)).bags.is_test
        is None
    )


def test_two_splits_that_differ_need_a_choice():
    path = table(label=Y, first=SPLIT, second=SPLIT[::-1])
    assert re.search(
        r"Test bags: *8", run("info", path, *advice(run("info", path, status=1), "one"))
    )


def test_the_other_bags_of_a_test_patient_are_kept_back_too():
    bags = read_file(table(label=Y, split=SPLIT, patient=(np.arange(N) + 1) // 2)).bags
    assert bags.is_test.tolist() == (np.arange(N) >= 15).tolist()


def test_a_file_of_test_bags_alone_stops_the_fit():
    said = run("fit", table(label=Y, split=["test"] * N), *FIT, status=1)
    run("fit", "t.csv", *FIT, *advice(said, "marked as test"))


@pytest.mark.parametrize("values", [50 + np.arange(N), ["Aperio", "Leica"] * 12, 1 + Y])
def test_the_only_other_column_of_a_sheet_is_no_label_until_it_is_named(values):
    source = [slides(), "--labels", sheet(other=values)]
    said = run("fit", *source, *FIT, status=1)
    assert "Labels:    none" not in run("info", *source, *advice(said, "only other column"))


def test_that_column_does_not_replace_the_labels_of_a_table():
    assert read_file(table(label=Y), labels=sheet(smoker=1 - Y)).y.tolist() == Y.tolist()


@pytest.mark.parametrize(("name", "classes"), [("cancer", [0, 1]), ("other", ["normal", "tumour"])])
def test_that_column_is_the_label_if_it_sets_disease_against_health(name, classes):
    reading = read_file(slides(), labels=sheet(**{name: np.array(classes)[Y]}))
    assert reading.y.tolist() == classes * 12
    assert f"label_column={name!r}" in reading.skipped[0]


@pytest.mark.parametrize("name", ["smoker", "is_male"])
@pytest.mark.parametrize("answers", [[0, 1], ["no", "yes"], ["nonsmoker", "smoker"]])
def test_any_other_yes_or_no_is_no_label_until_it_is_named(name, answers):
    source, labels = slides(), sheet(**{name: np.array(answers)[Y]})
    assert read_file(source, labels=labels).y is None
    assert read_file(source, labels=labels, label_column=name).y.tolist() == answers * 12


@pytest.mark.parametrize(
    ("name", "words", "n_test"),
    [
        *(("subset", ["train", word], 8) for word in ("external", "unseen", "test_ood", "eval")),
        *(("subset", ["train", word], 0) for word in ("val", "tuning", "train2")),
        ("is_holdout", [0, 1], 8),
        ("is_test", ["no", "yes"], 8),
    ],
)
def test_other_words_for_a_test_bag(name, words, n_test):
    is_test = read_file(table(label=Y, **{name: np.repeat(words, [16, 8])})).bags.is_test
    assert (0 if is_test is None else is_test[16:].sum() - is_test[:16].sum()) == n_test


def test_folders_of_hospitals_are_no_labels():
    slides([f"all/{('north', 'south')[label]}" for label in Y])
    assert read_file("all").y is None
    assert set(read_file("all", label_column="folder").y) == {"north", "south"}


def test_a_model_of_pooled_patients_gets_pooled_patients():
    path = table(label=Y, patient=[f"P{n % 12}" for n in range(N)])
    run("fit", path, *FIT, "--pool-patients")
    run("predict", "model", path, "-o", "calls.csv")
    assert len(pd.read_csv("calls.csv")) == len(read_for(load("model"), path)[0]) == 12
    with pytest.raises(ValueError, match="share a patient"):
        load("model").predict(read_bags(path)[0])
    assert run("predict", "model", table(label=Y)).count("cannot be checked") == 1


@pytest.mark.parametrize(
    "other", [{"encoder": "phikon"}, {"encoder": "uni", "target_magnification": 40}]
)
def test_features_of_another_encoder_or_scale_stop(other):
    run("fit", slides(encoder="uni", target_magnification=20), "--labels", sheet(label=Y), *FIT)
    said = run("predict", "model", slides("new", 1, **other), status=1)
    run("predict", "model", "new", *advice(said, "not made as"))
    Path("new/s00.h5").replace("slides/s00.h5")
    with pytest.raises(FileError, match=r"differ in their.*s00.h5.*--assume-alike"):
        read_bags("slides")
    assert len(read_bags("slides", assume_alike=True)[0]) == N


def test_features_that_record_nothing_pass_and_that_is_said_once():
    run("fit", slides(encoder="uni"), "--labels", sheet(label=Y), *FIT)
    assert run("predict", "model", slides("new", 1)).count("cannot be checked") == 1
    unrecorded = MeanLogistic().fit(*read_bags("new", labels="sheet.csv"))
    assert unrecorded.score(*read_bags("slides", labels="sheet.csv")) == 1


def test_no_report_is_written_or_replaced_unasked():
    run("fit", table(label=Y), *FIT)
    run("explain", "model", "t.csv", "-o", "scores.csv")
    assert not list(Path().glob("*.html"))
    Path("stablemil-audit.html").write_text("<!doctype html>earlier")
    assert "stablemil-audit-2.html" in run("audit", "model", "t.csv")
    assert Path("stablemil-audit.html").read_text().endswith("earlier")


@pytest.mark.parametrize("classes", [["normal", "cancer"], ["control", "AML"], [0, 1]])
def test_info_names_the_class_that_fit_takes(classes):
    path = table(label=np.array(classes)[Y])
    run("fit", path, *FIT)
    assert load("model").pos_label_ == classes[1]
    assert f"Positive:  {classes[1]}," in run("info", path)


def test_classes_in_doubt_stop_every_method_at_once():
    path = table(label=np.array(["LUAD", "LUSC"])[Y])
    assert "need --pos-label" in run("info", path)
    assert run("evaluate", path, status=1).count("Error") == 1


def test_the_advice_for_keeping_a_leak_works():
    path = table(label=Y, grade=Y)
    command = ["fit", path, *FIT, "--column", "grade=feature"]
    flags = re.search(r"pass (--set \S+)\.", run(*command))[1].split()
    assert "No model sees it" not in run(*command, *flags)


def test_a_bag_without_a_site_leaves_the_others_theirs():
    path = table(label=Y, site=["", *["north"] * 11, *["south"] * 12])
    assert read_bags(path)[0].sites[:2].tolist() == [None, "north"]
    assert "unknown: 1" in run("info", path)
    assert "Leaving one site out" in run("evaluate", path, "-m", "MeanLogistic")


def test_a_class_folder_called_test_keeps_nothing_back():
    slides([f"all/{('control', 'test')[label]}" for label in Y])
    bags, y = read_bags("all", label_column="folder")
    assert (bags.is_test, set(y)) == (None, {"control", "test"})


def test_maps_from_a_model_of_pooled_patients_need_single_slides():
    path = table(label=Y, patient=[f"P{n % 12}" for n in range(N)])
    pd.read_csv(path).assign(x=256 * np.arange(5 * N), y=0).to_csv(path, index=False)
    run("fit", path, *FIT, "--pool-patients")
    command = ["explain", "model", path, "--geojson", "maps"]
    assert "pass --assume-alike" in run(*command, status=1)
    run(*command, "--assume-alike")
    assert len(list(Path("maps").glob("*.geojson"))) == N


def test_the_only_other_column_is_the_label_if_it_is_named_after_its_class():
    labels = np.array(["nonMSIH", "MSIH"])[Y]
    assert read_file(slides(), labels=sheet(isMSIH=labels)).y.tolist() == labels.tolist()

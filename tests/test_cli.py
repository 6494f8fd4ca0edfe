"""The commands, as a user meets them. All but two tests run them in this process."""

import io
import os
import re
import shlex
import signal
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from public_api.record import reading_options
from saved_models import make
from typer.testing import CliRunner

import stablemil
from stablemil import load, read_bags
from stablemil.baselines import MiFV
from stablemil.cli import app, reading

QUICK = "--set n_starts=6 --set n_landmarks=60"


def run(command, status=0):
    done = CliRunner().invoke(app, shlex.split(command), catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done


def table(text, **options):
    return pd.read_csv(io.StringIO(text), dtype={"bag": str}, **options)


def cells(classes=("cancer", "normal"), n_bags=48):
    """A long table. Cancer has one large cell, a cyst an odd one, and the north stains darkly."""
    rng, number = np.random.default_rng(0), np.arange(n_bags)
    y = np.array(classes)[number // 2 % len(classes)]
    north = (y == classes[0]) ^ (number // 2 % 5 == 0)
    x = rng.normal(size=(n_bags, 6, 3))
    x[y == classes[0], 2, 0] += 8
    x[y == "cyst", 1, 2] += 8
    x[north, 3:, 1] += 5
    per_bag = {
        "slide": [f"{i:03}" for i in number],
        "patient": [f"p{i // 2}" for i in number],
        "site": np.where(north, "north", "south"),
        "label": y,
    }
    frame = pd.DataFrame({name: np.repeat(values, 6) for name, values in per_bag.items()})
    frame["x"], frame["y"] = np.tile(np.argwhere(np.ones((3, 2))) * 256, (n_bags, 1)).T
    frame[["size", "stain", "shape"]] = x.reshape(-1, 3).round(3)
    return frame


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    cells().to_csv(folder / "cells.csv", index=False)
    data, model = (shlex.quote(str(folder / name)) for name in ("cells.csv", "model"))
    done = run(f"fit {data} -o {model} --pos-label Cancer {QUICK}")
    return done, {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(autouse=True)
def folder(saved, tmp_path, monkeypatch):
    """A working folder with cells.csv and a model of it."""
    for name, data in saved[1].items():
        (tmp_path / name).write_bytes(data)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_version_and_help():
    assert run("--version").stdout == f"stablemil {stablemil.__version__}\n"
    for command in ("info", "fit", "predict", "evaluate", "explain"):
        assert "--bag-column" in run(f"{command} --help").stdout


def test_every_option_of_the_reader_is_a_flag_and_every_estimator_a_method():
    flags = {each.name for each in fields(reading.Flags)} - {"column"} | {"columns"}
    assert flags == {
        *reading_options(),
        "pool_patients",
        "skip_unusable",
        "slide_mpp",
    }  # steps around it
    made = []
    for kind in ("classes", "numbers", "survival"):
        names = reading.methods_for(kind)
        made += reading.make_models(names, None, 0, "auto", kind).values()
    assert {type(model).__name__ for model in made} == {name for name, _ in make.MODELS.values()}


def test_info_says_what_was_read_and_what_looks_wrong():
    frame = cells()
    frame.assign(outcome_code=(frame.label == "cancer") * 1.5).to_csv("leaky.csv", index=False)
    text = run("info leaky.csv --column outcome_code=feature").stdout
    for line in [
        r"Bags: +48, such as '000'",
        r"Instances: +288 \(6 to 6.*coordinates",
        r"Features: +4 \(size, stain, shape, outcome_code\)",
        r"Labels: +cancer: 24 \(50%\), normal: 24",
        r"Positive: +cancer, unless --pos-label",
        r"Patients: +24",
        r"Warning: .*'outcome_code' leaks",
        r"Warning: .*site",
    ]:
        assert re.search(f"^{line}", text, re.MULTILINE), line
    assert re.search(r"StableMIL.*n_starts=6.*labelled 'cancer'", run("info model").stdout, re.S)


def test_fit_shows_what_it_assumed_and_equals_python(saved):
    done, (bags, y) = saved[0], read_bags("cells.csv")
    assert not done.stdout
    for said in (
        "'patient'",
        "Using the 2 sites",
        "cause in the bags labelled 'cancer'",
        "takes those labelled 'normal'",
    ):
        assert said in done.stderr
    model = load("model")
    with pytest.warns(stablemil.SiteWarning):
        again = type(model)(**model.get_params()).fit(bags, y, sites=bags.sites)
    assert_allclose(model.decision_function(bags), again.decision_function(bags))
    cells((1, 2)).to_csv("coded.csv", index=False)
    guessed = run("fit coded.csv -o guessed -m mi-fv").stderr
    assert re.search(r"^Warning: Assuming that 2 .* Set --pos-label .*this.$", guessed, re.M)
    assert ".py" not in guessed


@pytest.mark.parametrize("name", reading.METHODS)
def test_every_method_fits_and_predicts(name):
    known = reading.make_models([name], None, 0, "auto")[name].get_params()
    small = " ".join(f"--set {key}={value}" for key, value in make.SMALL.items() if key in known)
    cells(n_bags=16).to_csv("few.csv", index=False)
    run(f"fit few.csv -o other -m {name} --pos-label cancer {small}")
    found = table(run("predict other few.csv").stdout)
    assert found.prediction.tolist() == load("other").predict(read_bags("few.csv")[0]).tolist()


def test_settings_reach_the_method_and_its_base():
    run("fit cells.csv -o m -m stablemil-paper --set base__width=2 --set base=MILES --set C=3")
    assert (load("m").C, load("m").base.width) == (3, 2)
    run("fit cells.csv -o m -m MILESPlus --test-bags cells.csv --set scale=none --seed 5")
    assert (load("m").scale, load("m").random_state) == (None, 5)
    assert load("m").bag_weights_.std() > 0


def test_predict_gives_one_row_per_bag_whatever_the_order_of_rows_and_columns():
    frame, done = cells(), run("predict model cells.csv")
    expected = table(done.stdout)
    assert expected.bag.tolist() == frame.slide.unique().tolist()
    chances = load("model").predict_proba(read_bags("cells.csv")[0])
    assert_allclose(expected[["probability_cancer", "probability_normal"]], chances)
    assert "48 bags of these were used in training" in done.stderr
    assert "equals the label" not in done.stderr
    new = frame[["shape", "stain", "slide", "size"]].assign(extra=0.5)
    new.sample(frac=1, random_state=0).to_csv("new.csv", sep=";", decimal=",", index=False)
    assert not run("predict model new.csv -o calls.tsv").stdout
    found = table(Path("calls.tsv").read_text(), sep="\t").sort_values("bag", ignore_index=True)
    pd.testing.assert_frame_equal(found, expected[[*expected.columns[:4], "unfamiliar"]])


def test_labels_in_new_data_never_stop_a_prediction():
    frame = cells().rename(columns={"label": "diagnosis"})
    frame.replace("normal", "benign").to_csv("other.csv", index=False)
    done = run("predict model other.csv")
    assert "labels are ignored, as 'benign'" in done.stderr
    frame.assign(diagnosis=frame.diagnosis.where(frame.slide > "005")).to_csv("some.csv")
    assert run("predict model some.csv").stdout == done.stdout


def test_the_model_settles_what_new_data_leaves_open():
    frame = cells()[["slide", "label", "size", "stain", "shape"]]
    frame.set_axis(["bag", "label", "x", "y", "w"], axis=1).to_csv("xy.csv", index=False)
    run("fit xy.csv -o m -m MILES --pos-label cancer --column x=feature --column y=feature")
    assert len(table(run("predict m xy.csv").stdout)) == 48
    lines = [f"{i}:{i // 2}:{i // 2 % 2} 1:{i // 2 % 2 * i % 2 + 1} 9:{i}" for i in range(24)]
    Path("wide.svm").write_text("\n".join(lines))
    Path("narrow.svm").write_text("\n".join(line.rpartition(" ")[0] for line in lines))
    run("fit wide.svm -o m -m MILES")
    assert len(table(run("predict m narrow.svm").stdout)) == 12


def test_formulas_and_markup_stay_text():
    frame = cells().replace({"slide": {"000": "=1+1", "001": "<b>x</b>"}, "site": {"north": "@n"}})
    frame.to_csv("odd.csv", index=False)
    for command in ("predict model odd.csv", "explain model odd.csv --report r.html"):
        assert table(run(command).stdout).bag.unique()[:2].tolist() == ["'=1+1", "<b>x</b>"]
    page = Path("r.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;x&lt;/b&gt;" in page and "<b>x" not in page
    assert "'@n" in run("evaluate odd.csv -m MiFV --by sites -o -").stdout


def test_explain_writes_the_table_and_the_report(folder):
    run("explain model cells.csv -o cells_explained.csv --report page.html")
    found = table(Path("cells_explained.csv").read_text())
    expected = load("model").explain(read_bags("cells.csv")[0])
    pd.testing.assert_frame_equal(found[list(expected)], expected, check_dtype=False)
    assert found[["x", "y"]].astype(int).equals(cells()[["x", "y"]])
    assert "Likely causes of cancer" in Path("page.html").read_text(encoding="utf-8")
    tops = table(run("explain model cells.csv --top 1 --no-report").stdout)
    assert tops.score.tolist() == found.groupby("bag").score.max().tolist()
    assert not run("explain model cells.csv -o only.html").stdout
    assert {path.name for path in folder.glob("*.html")} == {"page.html", "only.html"}


def test_several_classes():
    cells(["cancer", "normal", "cyst"]).to_csv("three.csv", index=False)
    said = run("fit three.csv -o m -m MILES --pos-label cyst --pos-label cancer").stderr
    assert "labelled 'cancer' or 'cyst', and takes those labelled 'normal' to hold none" in said
    calls = table(run("predict m three.csv").stdout)
    assert calls.filter(like="probability").shape == (48, 3)
    assert (calls.prediction == calls.label).mean() > 0.9
    assert set(table(run("explain m three.csv").stdout)["class"]) == {"cancer", "cyst"}
    assert "MILES" in run("evaluate three.csv -m MILES --folds 2 --by folds").stdout


def test_a_folder_of_slides():
    Path("slides").mkdir()
    for name, rows in cells().groupby("slide"):
        with h5py.File(f"slides/{name}.h5", "w") as file:
            file["features"], file["coords"] = rows[["size", "stain", "shape"]], rows[["x", "y"]]
    cells().iloc[::6, :4].to_csv("slides/sheet.csv", index=False)
    assert "coordinates" in run("info slides").stdout
    run(f"fit slides -o m --pos-label cancer {QUICK}")
    calls = table(run("predict m slides").stdout)
    assert calls.prediction.equals(calls.label)
    assert len(table(run("explain m slides --report r.html").stdout)) == 288
    assert Path("r.html").read_text(encoding="utf-8").count("Heat map") == 48
    assert "MILES" in run("evaluate slides -m MILES --by sites").stdout
    assert "among the inputs" in run("predict m slides -o slides/sheet.csv", 2).stderr


def test_evaluate_keeps_patients_whole_and_leaves_sites_out(monkeypatch):
    from stablemil.baselines import MiFV
    from stablemil.evaluation import paired_tests, worst_site

    fit, trained = MiFV._fit, []
    monkeypatch.setattr(MiFV, "_fit", lambda *a: trained.append(a[1].patients) or fit(*a))
    done = run("evaluate cells.csv -m MiFV,MICS --folds 3 --pos-label cancer -o runs.csv")
    assert [set(pd.Series(patients).value_counts()) for patients in trained] == [{2}] * 5
    runs = pd.read_csv("runs.csv")
    assert runs.groupby(["by", "method"]).size().tolist() == [3, 3, 2, 2]
    by_folds, by_sites = done.stdout.split("Leaving one site out, grouped by patient")
    for text, (_, own) in zip([by_folds, by_sites], runs.groupby("by"), strict=True):
        lines = {line.split()[0]: line for line in text.splitlines() if line}
        auc = {name: float(re.search(r"\d\.\d+", lines[name])[0]) for name in ("MiFV", "MICS")}
        gap = re.search(r"([+-]\S+) \((\S+) to (\S+)\)", lines["MICS"]).groups()
        assert float(gap[0]) == pytest.approx(auc["MICS"] - auc["MiFV"], abs=0.002)
        assert float(gap[1]) < float(gap[0]) < float(gap[2])
        first = own[own.method == "MiFV"]
        assert f" {np.average(first.accuracy, weights=first.n_test):.3f} " in lines["MiFV"]
        assert "MICS *" in text
    tests = paired_tests(runs, "MiFV")
    assert tests[["task", "pairs"]].to_numpy().tolist() == [["folds", 3], ["sites", 2]]
    assert worst_site(runs).task.tolist() == ["sites"] * 2


def test_the_evidence_comes_from_the_fits_of_the_comparison(monkeypatch):
    fit, fits = MiFV._fit, []
    monkeypatch.setattr(MiFV, "_fit", lambda *a: fits.append(1) or fit(*a))
    flags = "--by folds --folds 3 --repeats 2 --pos-label cancer --predictions p.csv -o -"
    runs = table(run(f"evaluate cells.csv -m MiFV {flags}").stdout)
    assert len(fits) == len(runs) == 6
    found = pd.read_csv("p.csv")
    accuracies = (found.prediction == found.label).groupby(found.fold).mean()
    assert_allclose(accuracies, runs.query("repeat == 0").accuracy)


def test_evaluate_deals_many_sites_into_its_folds():
    frame = cells()
    frame.assign(site=pd.factorize(frame.patient)[0] % 7).to_csv("many.csv", index=False)
    done = run("evaluate many.csv -m MiFV --folds 3 --pos-label cancer -o runs.csv")
    assert "Leaving out 7 sites in 3 folds" in done.stdout
    runs = pd.read_csv("runs.csv").query("by == 'sites'")
    assert (sorted(runs.site), runs.fold.nunique()) == (list(range(7)), 3)


def test_evaluate_shows_the_simple_learners_unasked():
    done = run(f"evaluate cells.csv --by folds --folds 2 --pos-label cancer {QUICK} -o -")
    assert {"StableMIL", "MeanLogistic", "SummaryForest"} <= set(table(done.stdout).method)


def test_evaluate_judges_instance_scores_where_the_causes_are_marked():
    frame = cells()
    frame.assign(instance_label=(frame["size"] > 4) * 1).to_csv("marked.csv", index=False)
    command = "evaluate marked.csv -m MILES -m MiFV --by folds --folds 2 --pos-label cancer -o -"
    done = run(command)
    auc = table(done.stdout).groupby("method").instance_auc.mean()
    assert auc["MILES"] > 0.9 and np.isnan(auc["MiFV"])
    assert "instance AUC" in done.stderr


def test_sites_that_cannot_be_left_out_do_not_cost_the_folds():
    frame = cells()
    frame.loc[frame.site == "south", "site"] = None
    frame.to_csv("one.csv", index=False)
    done = run("evaluate one.csv -m MeanLogistic")
    assert "No site is left out" in done.stderr and "5-fold" in done.stdout
    run("evaluate one.csv -m MeanLogistic --by sites", status=1)


def test_one_failing_method_does_not_cost_the_others():
    cells((1, 2)).to_csv("coded.csv", index=False)
    done = run("evaluate coded.csv -m MiSVM -m MiFV --set MiSVM.C=-1 --by sites", status=1)
    assert "Error: MiSVM failed. C must be" in done.stderr
    assert done.stderr.count("Assuming") == 1
    assert "MiFV" in done.stdout and "MiSVM" not in done.stdout


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("info absent.csv", 2, "does not exist"),
        ("info empty.csv", 1, "empty"),
        ("info cells.csv --column site", 2, "NAME=ROLE"),
        ("info cells.csv --column site=town", 1, "Unknown role 'town'"),
        ("info cells.csv --bag-column absent", 1, "absent"),
        ("info cells.csv --encoding klingon", 1, "klingon"),
        ("info nan.csv", 1, "'001'"),
        ("info damaged", 1, "checksum"),
        ("fit cells.csv", 2, "--output"),
        ("fit cells.csv -o cells.csv", 2, "among the inputs"),
        ("fit cells.csv -o link.csv", 2, "among the inputs"),
        ("fit bare.csv --labels cells.csv -o cells.csv", 2, "among the inputs"),
        ("fit cells.csv -o nowhere/m", 2, "no folder nowhere"),
        ("fit cells.csv -o .", 2, "is a folder"),
        ("fit cells.csv -o -", 2, "name of a file"),
        ("fit cells.csv -o model --pos-label cancer --pos-label normal", 2, "only one"),
        ("fit cells.csv -o model -m forest", 2, "none of StableMIL"),
        ("fit cells.csv -o model --set depth=3", 2, "StableMIL has causes='auto'"),
        ("fit cells.csv -o model --set causes", 2, "NAME=VALUE"),
        ("fit cells.csv -o model --set MILES.width=2", 2, "not among the chosen"),
        ("fit cells.csv -o model --set n_starts=many", 1, "n_starts must be"),
        ("fit cells.csv -o model --set device=[0]", 1, "device"),
        ("fit cells.csv -o model --device abacus", 1, "device must be"),
        ("fit cells.csv -o model --pos-label tumour", 2, "'cancer', 'normal'"),
        ("fit cells.csv -o model --test-bags cells.csv", 2, "does not adapt"),
        ("fit bare.csv -o model", 1, "no labels.*--label-column"),
        ("fit few.csv -o model", 1, r"At least \d bags"),
        ("fit model -o other", 1, "model"),
        ("predict cells.csv model", 1, "not a model"),
        ("predict damaged cells.csv", 1, "damaged"),
        ("predict model bare.csv", 1, "'stain'"),
        ("predict model cells.csv -o model", 2, "among the inputs"),
        ("predict model cells.csv -o calls.xlsx", 2, "not as .xlsx"),
        ("explain model cells.csv --report cells.csv", 2, "among the inputs"),
        ("explain model cells.csv -o a --report a", 2, "same file"),
        ("explain model cells.csv -o a.html --no-report", 2, "is given too"),
        ("explain model cells.csv --obs a.h5ad", 2, "both end in .h5ad"),
        ("explain model cells.csv --report -", 2, "name of a file"),
        ("evaluate cells.csv -o - --predictions -", 2, "same file"),
        ("evaluate cells.csv --jobs 0", 2, "at least 1"),
        ("audit model cells.csv --pos-label tumour", 2, "none of the labels"),
        ("evaluate few.csv", 1, "5 folds need"),
        ("evaluate cells.csv --by sites --column site=ignore", 1, "names no sites"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_no_file(folder, command, status, message):
    frame = cells()
    frame[["slide", "size"]].to_csv("bare.csv", index=False)
    frame[:24].to_csv("few.csv", index=False)
    frame.assign(size=frame["size"].mask(frame.index == 7)).to_csv("nan.csv", index=False)
    Path("empty.csv").touch()
    Path("link.csv").hardlink_to("cells.csv")
    Path("damaged").write_bytes(Path("model").read_bytes()[:-1])
    before = {path: path.read_bytes() for path in folder.iterdir()}
    done = run(command, status)
    assert re.match(f"Error: .*{message}", done.stderr.splitlines()[-1])
    assert not done.stdout
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_method_without_instance_scores_cannot_explain():
    run("fit cells.csv -o m -m MiFV")
    assert "MiFV scores whole bags only" in run("explain m cells.csv", status=1).stderr


def test_an_interrupted_write_leaves_the_old_file(folder, monkeypatch):
    def interrupt(self, file, **options):
        file.write("half")
        raise KeyboardInterrupt

    Path("calls.csv").write_text("bag,prediction\nold,1\n")
    monkeypatch.setattr(pd.DataFrame, "to_csv", interrupt)
    assert run("predict model cells.csv -o calls.csv", 130).stderr.endswith("Interrupted.\n")
    assert Path("calls.csv").read_text() == "bag,prediction\nold,1\n"
    assert len(list(folder.iterdir())) == 3


def start(command):
    restore = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    program = [sys.executable, "-c", f"{restore}; from stablemil.cli import main; main()"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*program, *command.split()], **pipes)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX pipes")
def test_a_closed_pipe_ends_quietly_and_the_report_is_finished():
    with start("explain model cells.csv --report r.html") as process:
        process.stdout.close()
        said = process.stderr.read()
    assert process.returncode == 141
    assert said.splitlines()[-1] == "Wrote the report to r.html"


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_ctrl_c_ends_quietly():
    os.mkfifo("endless.csv")
    with start("info endless.csv") as process, open("endless.csv", "w"):  # waits for the reader
        process.send_signal(signal.SIGINT)
        said = process.stderr.read()
    assert (process.returncode, said) == (130, "Interrupted.\n")


def test_other_units_are_warned_of_in_the_terminal_and_the_report():
    cells().eval("stain = stain + 500").to_csv("new.csv", index=False)
    assert "Feature 'stain' is typically" in run("predict model new.csv").stderr
    run("explain model new.csv -o report.html")
    assert "is typically" in Path("report.html").read_text("utf-8")


def test_the_advice_for_a_gap_names_the_column_and_works():
    frame = cells().rename(columns={"patient": "donor"})
    frame.loc[frame.slide == "000", "donor"] = None
    frame.to_csv("gap.csv", index=False)
    assert "--column donor=ignore" in run("info gap.csv", 1).stderr
    run("info gap.csv --column donor=ignore")


def test_columns_that_cannot_be_matched_by_name_get_a_note():
    bags, y = read_bags("cells.csv")
    MiFV(pos_label="cancer").fit(list(bags), y).save("unnamed")
    assert "taken in order" in run("predict unnamed cells.csv").stderr
    assert "taken in order" not in run("predict model cells.csv").stderr

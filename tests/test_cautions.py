"""What `info` can warn of travels with the model, and unfamiliar bags are flagged one by one."""

import warnings
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from typer.testing import CliRunner

from stablemil import Bags, CautionWarning, OutlierWarning, StableMIL, load, write_bags
from stablemil.baselines import MeanLogistic
from stablemil.cli import app
from stablemil.core.ranges import unfamiliar

Y = np.arange(60) % 2


def noise(seed=0, width=4):
    return np.random.default_rng(seed).normal(size=(60, 8, width))


def nearly_leaking():
    x = noise()
    x[..., 3] = np.r_[1, Y[1:] * (1 + np.arange(59) % 3)][:, None]
    return Bags(x)


FAULTS = {
    "site predicts the label": lambda: Bags(
        noise(), sites=np.array(["a", "b"])[np.r_[1 - Y[:4], Y[4:]]]
    ),
    "may leak the label": nearly_leaking,
    "size of a bag": lambda: Bags([x[: 3 + 5 * y] for x, y in zip(noise(), Y, strict=True)]),
    "little better than chance": lambda: Bags(noise()),
}


def run(command):
    done = CliRunner().invoke(app, command, catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path):
    with chdir(tmp_path):
        yield


@pytest.mark.parametrize("caution", FAULTS)
def test_a_caution_reaches_every_command_and_report(caution):
    write_bags("t.npz", FAULTS[caution](), Y)
    is_weak = "chance" in caution
    method = "-m StableMIL --set n_landmarks=40 --set n_starts=2" if is_weak else "-m MeanLogistic"
    commands = [f"fit t.npz -o m {method}", "predict m t.npz", "explain m t.npz -o r.html"]
    for command in [*commands, f"evaluate t.npz --folds 2 {method}"]:
        assert run(command).stderr.count(caution) == 1, command
    assert caution in run("info m").stdout
    assert caution in Path("r.html").read_text("utf-8")
    with pytest.warns(CautionWarning, match=caution):
        load("m").predict(FAULTS[caution]())


def test_a_refit_to_clean_bags_forgets_the_cautions():
    with pytest.warns(CautionWarning):
        model = MeanLogistic().fit(nearly_leaking(), Y)
    assert len(model.cautions_) == 1
    with warnings.catch_warnings(action="error"):
        model.fit(noise(), Y).predict(noise(1))


def test_with_three_classes_a_weak_one_is_named_and_has_no_causes():
    x, y = noise(), np.arange(60) % 3
    x[y == 2, 0, 0] += 8
    x[y == 1] = x[y == 0] + 1e-3
    model = StableMIL(n_starts=2, n_landmarks=40, pos_label=[1, 2], random_state=0)
    with warnings.catch_warnings(action="ignore"):
        table = model.fit(x, y).explain(x)
    assert [text[:22] for text in model.cautions_] == ["For 1 against the rest"]
    assert set(table.query("role == 'cause'")["class"]) == {2}


CHANGES = {"x1000": (1000, 0), "/1000": (1e-3, 0), "+20": (1, 20), "zeros": (0, 0)}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("storage", [np.array, sparse.csr_array])
def test_a_few_unfamiliar_bags_are_flagged_and_no_others(change, storage):
    model = MeanLogistic().fit(list(map(storage, noise())), Y)
    new = noise(1)
    new[[4, 9]] = new[[4, 9]] * CHANGES[change][0] + CHANGES[change][1]
    new[20, 0] += 50  # one instance far out may be a cause
    new = Bags(map(storage, new))
    with pytest.warns(OutlierWarning, match=r"2 of these 60 \(4, 9\)"):
        model.predict(new)
    assert [unfamiliar(new[[i]], model)[0] for i in (4, 5)] == [True, False]


@pytest.mark.parametrize("width", [1, 3, 200])
@pytest.mark.parametrize("size", [1, 30])
@pytest.mark.parametrize("draw", ["normal", "lognormal", "poisson"])
def test_bags_like_the_training_bags_are_hardly_ever_flagged(draw, size, width):
    x = getattr(np.random.default_rng(0), draw)(1, size=(560, size, width))
    model = MeanLogistic().fit(x[:60], Y)
    assert unfamiliar(Bags(x[60:]), model).mean() <= 0.02


def test_the_flag_is_a_column_of_the_predictions_and_a_mark_in_the_report():
    new = noise(1)
    new[4] *= 1000
    write_bags("t.npz", Bags(noise()), Y)
    write_bags("new.npz", Bags(new))
    run("fit t.npz -o m -m MeanLogistic")
    assert "Unlike any training bag" in run("predict m new.npz -o p.csv").stderr
    assert pd.read_csv("p.csv").query("unfamiliar").bag.tolist() == [4]
    run("explain m new.npz -o r.html")
    assert Path("r.html").read_text("utf-8").count(">unfamiliar</span>") == 1


def test_evaluate_writes_predictions_and_a_report_and_fit_keeps_a_threshold():
    x = noise()
    x[:, 0, 0] += 9 * Y
    write_bags("t.npz", Bags(np.repeat(x, 2, axis=0), patients=np.arange(120) // 2), Y.repeat(2))
    options = "-m MeanLogistic --pool-patients --sensitivity 0.95"
    done = run(f"evaluate t.npz {options} -m MiFV --predictions p.csv --report r.html -o runs.csv")
    assert "Predicting class 1 against class 0: AUC" in done.stdout and "p < 0.001" in done.stdout
    assert pd.read_csv("runs.csv").method.value_counts().tolist() == [5, 5]
    calls = pd.read_csv("p.csv")
    assert len(calls) == 60 and calls.prediction[calls.label == 1].mean() >= 0.9
    assert "wanted sensitivity" in Path("r.html").read_text("utf-8")
    run(f"fit t.npz -o m {options}")
    run("predict m t.npz -o calls.csv --pool-patients")
    calls = pd.read_csv("calls.csv")
    assert (calls.prediction == (calls.probability_1 >= load("m").decision_threshold_)).all()
    clash = CliRunner().invoke(app, "evaluate t.npz --predictions a.csv -o a.csv")
    assert clash.exit_code == 2 and "same file" in clash.output

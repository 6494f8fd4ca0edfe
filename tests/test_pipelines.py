"""Pipelines in model files and in the commands."""

import json
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from saved_models import make
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, PowerTransformer, StandardScaler
from test_cli import cells, run, table
from test_saving import edit

from stablemil import Bags, InstanceTransformer, ModelFileError, load, read_bags
from stablemil.baselines import MILES, MeanLogistic
from stablemil.core.saving import TRANSFORMERS, read_header, save
from stablemil.evaluation import fit_for_sensitivity

TEXTS = make.pipelines()["Pipeline-words"][1]
NUMBERS = make.training_bags(2)[0]


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fitted(step, bags):
    pipeline = make_pipeline(InstanceTransformer(step), "passthrough", MeanLogistic())
    return pipeline.fit(bags, np.arange(len(bags)) % 2)


def with_gaps(gap):
    x = np.stack(list(NUMBERS))
    x[::3, 1, 0] = x[:, :, 2] = gap
    return list(x)


@pytest.mark.filterwarnings("ignore:Skipping features without any observed values")
@pytest.mark.parametrize(
    ("step", "bags"),
    [
        *((step, NUMBERS) for step in make.numeric_steps()),
        (SimpleImputer(strategy="median", add_indicator=True), with_gaps(np.nan)),
        (SimpleImputer(missing_values=-1, keep_empty_features=True), with_gaps(-1)),
        (SimpleImputer(strategy="constant", fill_value=7), with_gaps(np.nan)),
        (TfidfVectorizer(ngram_range=(1, 2), stop_words=["it"], sublinear_tf=True), TEXTS),
        (TfidfVectorizer(analyzer="char_wb", use_idf=False, max_features=5), TEXTS),
    ],
)
def test_a_loaded_step_does_the_same_and_can_be_fitted_again(step, bags):
    model = fitted(step, bags)
    save(model, "model")
    loaded = load("model")
    assert_array_equal(loaded.decision_function(bags), model.decision_function(bags))
    again = clone(loaded).fit(bags, np.arange(len(bags)) % 2)
    assert_allclose(again.decision_function(bags), model.decision_function(bags))


def test_the_stored_files_hold_every_kind_of_step_and_nothing_private():
    text = "".join(json.dumps(read_header(path)) for path in make.FOLDER.glob("Pipeline*mil"))
    assert [name for name in TRANSFORMERS if f'"{name}"' not in text] == []
    assert not re.search(r'"_\w+"', text)


@pytest.mark.parametrize(
    ("step", "bags", "message"),
    [
        (FunctionTransformer(np.abs), NUMBERS, "which is a FunctionTransformer"),
        (PowerTransformer(), NUMBERS, "which is a PowerTransformer"),
        (type("StandardScaler", (StandardScaler,), {})(), NUMBERS, "which is a StandardScaler"),
        (TfidfVectorizer(preprocessor=lambda text: text), TEXTS, "preprocessor.*a function"),
    ],
)
def test_other_steps_are_refused_by_name(step, bags, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        save(fitted(step, bags), "model")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("step", "bags", "old", "new", "message"),
    [
        (StandardScaler(), NUMBERS, '"StandardScaler"', '"os.system"', "'os.system' is unknown"),
        (StandardScaler(), NUMBERS, '"mean_"', '"__class__"', "not something that a step learns"),
        (TfidfVectorizer(), TEXTS, '"content"', '"filename"', "opens files"),
    ],
)
def test_a_file_cannot_ask_for_another_step(step, bags, old, new, message, tmp_path):
    save(fitted(step, bags), "model")
    edit(tmp_path / "model", lambda text: text.replace(old, new))
    with pytest.raises(ModelFileError, match=message):
        load("model")


def test_a_pipeline_keeps_its_recipe():
    recipe = {"kind": "cells", "layer": None, "arcsinh": 5.0}
    save(fitted(StandardScaler(), Bags(NUMBERS, recipe=recipe)), "model")
    with pytest.raises(ValueError, match=r"arcsinh None in place of 5\.0"):
        load("model").predict(Bags(NUMBERS, recipe=recipe | {"arcsinh": None}))


@pytest.mark.filterwarnings("ignore::stablemil.CautionWarning")
def test_the_commands_use_a_pipeline_with_its_threshold_and_flags(tmp_path):
    frame = cells()
    bags, y = read_bags(frame)
    steps = InstanceTransformer(StandardScaler()), InstanceTransformer(PCA(2))
    model = fit_for_sensitivity(make_pipeline(*steps, MILES(pos_label="cancer")), bags, y, 0.7)
    save(model, "model")
    frame.loc[frame["slide"] == "005", ["size", "stain", "shape"]] *= 1000
    frame[frame.columns[::-1]].to_csv("new.csv", index=False)

    done = run("predict model new.csv")
    calls = table(done.stdout)
    is_called = calls["probability_cancer"] >= model[-1].decision_threshold_
    assert (calls["prediction"] == "cancer").tolist() == is_called.tolist()
    assert is_called.tolist() != (calls["probability_cancer"] >= 0.5).tolist()
    assert calls["bag"][calls["unfamiliar"]].tolist() == ["005"]
    assert "The site predicts the label" in done.stderr
    assert re.search(r"Step: +PCA.*starting size, stain.*Threshold", run("info model").stdout, re.S)

    scores = table(run("explain model new.csv --report r.html").stdout)["score"]
    expected = model[-1].instance_scores(model[:-1].transform(bags))[0]
    assert_allclose(scores[:6], expected, atol=1e-6)
    assert "Unlike any training bag" in (tmp_path / "r.html").read_text()

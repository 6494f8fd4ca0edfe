"""What every estimator in the package promises. New estimators are found and tested unasked."""

import importlib
import inspect
import pickle
import pkgutil
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.exceptions import NotFittedError
from sklearn.metrics import get_scorer, roc_auc_score
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import stablemil
from stablemil import Bags, instance_effects
from stablemil.core.estimator import BagClassifier
from stablemil.experiments import Ceiling


def all_estimators():
    found = set()
    for module in pkgutil.walk_packages(stablemil.__path__, "stablemil."):
        for name, value in inspect.getmembers(
            importlib.import_module(module.name), inspect.isclass
        ):
            if (
                issubclass(value, BagClassifier)
                and not inspect.isabstract(value)
                and name[0] != "_"
            ):
                found.add(value)
    found.remove(Ceiling)  # a yardstick that needs instance labels; its notebook checks it
    return sorted(found, key=lambda kind: kind.__name__)


ESTIMATORS = all_estimators()


def having(method):
    kinds = [kind for kind in ESTIMATORS if hasattr(kind, method)]
    return pytest.mark.parametrize("kind", kinds, indirect=True)


@pytest.fixture(params=ESTIMATORS, scope="module")
def kind(request):
    return request.param


@pytest.fixture
def model(kind):
    return kind(random_state=0)


@pytest.fixture(scope="module")
def fit_once(task):
    return cache(lambda kind: kind(random_state=0).fit(task.train.bags, task.train.y))


@pytest.fixture
def fitted(kind, fit_once):
    return fit_once(kind)


def test_the_search_finds_the_estimators():
    assert {"StableMIL", "PaperStableMIL", "MiFV", "MILES"} <= {k.__name__ for k in ESTIMATORS}


def test_learns(fitted, task):
    assert is_classifier(fitted)
    assert fitted.score(task.test.bags, task.test.y) >= 0.8


def test_outputs_agree(fitted, task):
    bags = task.test.bags
    labels, chances = fitted.predict(bags), fitted.predict_proba(bags)
    assert_allclose(chances.sum(axis=1), 1)
    assert_array_equal(labels, fitted.classes_[chances.argmax(axis=1)])
    assert_array_equal(labels, fitted.decision_function(bags) > 0)


def test_help_describes_every_parameter(model):
    assert not [name for name in model.get_params() if f"`{name}`" not in type(model).__doc__]


def test_fit_changes_neither_parameters_nor_input(model, task):
    before, bags = model.get_params(), Bags(task.train.bags)
    assert model.fit(bags, task.train.y) is model
    assert model.get_params() == before == clone(model).get_params()
    assert_array_equal(bags.instances, task.train.bags.instances)


def test_same_seed_gives_the_same_model_from_a_list_and_after_a_refit(model, fitted, task):
    model.fit([bag[:, :2] for bag in task.test.bags], task.test.y)
    model.fit([bag.tolist() for bag in task.train.bags], task.train.y.tolist())
    assert_array_equal(*(each.decision_function(task.test.bags) for each in (model, fitted)))


def test_prediction_ignores_other_bags_and_the_order_of_instances(fitted, task):
    alone = [fitted.decision_function([bag[::-1]])[0] for bag in task.test.bags]
    assert_allclose(alone, fitted.decision_function(task.test.bags), atol=1e-8)


def test_units_do_not_matter(model, fitted, task):
    train, test = ([b * [1e-4, 1, 1e5] + 1e3 for b in s.bags] for s in (task.train, task.test))
    agreement = model.fit(train, task.train.y).predict(test) == fitted.predict(task.test.bags)
    assert agreement.mean() > 0.95


@pytest.mark.parametrize("names", [(-1, 1), (False, True), ("no", "yes"), ("normal", "cancer")])
def test_labels_come_back_as_given(model, fitted, task, names):
    labels, bags = np.array(names), task.test.bags
    model.set_params(pos_label="cancer" if "cancer" in names else None)
    model.fit(task.train.bags, labels[task.train.y])
    assert model.predict(bags).dtype == labels.dtype
    assert_array_equal(model.predict(bags), labels[fitted.predict(bags)])
    expected = roc_auc_score(task.test.y, fitted.decision_function(bags))
    assert get_scorer("roc_auc")(model, bags, labels[task.test.y]) == pytest.approx(expected)
    assert_allclose(*(instance_effects(each, bags[0], bags[:5]) for each in (model, fitted)))


def test_works_in_a_grouped_search_over_a_pipeline(model, task):
    pipeline = make_pipeline(FunctionTransformer(lambda bags: [b[:, :2] for b in bags]), model)
    grid = {f"{pipeline.steps[-1][0]}__random_state": [0, 1]}
    search = GridSearchCV(pipeline, grid, scoring="roc_auc", cv=GroupKFold(2), error_score="raise")
    search.fit(task.train.bags, task.train.y, groups=np.arange(len(task.train.y)) // 3)
    assert search.best_score_ > 0.8


def test_cross_validates_on_a_list_and_can_be_calibrated(model, task):
    bags, y = list(task.train.bags), task.train.y
    assert cross_val_score(model, bags, y, cv=2, error_score="raise").mean() > 0.7
    calibrated = CalibratedClassifierCV(model, cv=2).fit(task.train.bags, y)
    assert calibrated.score(task.test.bags, task.test.y) > 0.7


def test_survives_pickling_for_parallel_workers(fitted, task):
    copy = pickle.loads(pickle.dumps(fitted))
    assert_array_equal(*(each.decision_function(task.test.bags) for each in (copy, fitted)))


@pytest.mark.parametrize(
    "change",
    [
        lambda bag: np.repeat(bag, 3, axis=0),
        lambda bag: np.c_[bag, np.full(len(bag), 0.1)],
        lambda bag: (10 * bag).astype(np.int16),
        lambda bag: bag.astype(np.float16),
        lambda bag: bag[[bag[:, 0].argmax()]],
        lambda bag: bag[:, :1],
        lambda bag: bag[:, None, :, None],
    ],
    ids=["duplicates", "constant", "integers", "float16", "one-instance", "one-feature", "images"],
)
def test_awkward_input_works(model, task, change):
    train, test = ([change(bag) for bag in sample.bags] for sample in (task.train, task.test))
    assert model.fit(train, task.train.y).score(test, task.test.y) > 0.7


def test_identical_bags_give_finite_values(model):
    bags = [np.ones((3, 2))] * 12
    assert np.isfinite(model.fit(bags, [0, 1] * 6).predict_proba([*bags, np.eye(2)])).all()


def test_very_few_bags_work_or_say_how_many_are_needed(model, task):
    for count in (1, 2, 3, 5):
        rows = np.r_[[np.flatnonzero(task.train.y == label)[:count] for label in (0, 1)]].ravel()
        bags, y = task.train.bags[rows], task.train.y[rows]
        if count < model._min_bags_per_class:
            with pytest.raises(ValueError, match=r"At least \d+ bags of each class"):
                model.fit(bags, y)
        else:
            assert np.isfinite(model.fit(bags, y).decision_function(task.test.bags)).all()


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (np.empty((0, 3)), "Bag 7 is empty"),
        ([[0, 0, 0], [0, np.nan, 0]], "Bag 7 holds NaN at instance 1, feature 1"),
        ([[np.inf, 0, 0]], "Bag 7 holds infinity"),
        (np.ones((2, 4)), "Bag 7 has 4 features"),
        (np.ones(3), r"Bag 7 has shape \(3,\)"),
        ([["a", "b", "c"]], "Bag 7 holds values of type"),
        (sparse.eye_array(3) * np.nan, "Bag 7 holds NaN at instance 0, feature 0"),
    ],
)
def test_a_bad_bag_is_named(model, fitted, task, bad, message):
    bags = list(task.train.bags)
    bags[7] = bad
    with pytest.raises(ValueError, match=message):
        model.fit(bags, task.train.y)
    with pytest.raises(ValueError, match=message):
        fitted.predict(bags)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        ([1] * 60, "one class"),
        ([0, 1, 2] * 20, "two classes, but found 3"),
        ([0, 1] * 20, "each of the 60 bags"),
        (None, "each of the 60 bags"),
        ([0, 1] * 29 + [0, np.nan], "Bag 59 has no label"),
        ([0, "1"] * 30, "mix text and numbers"),
    ],
)
def test_bad_labels_are_explained(model, task, y, message):
    with pytest.raises(ValueError, match=message):
        model.fit(task.train.bags, y)


def test_bad_parameters_are_named(model, task):
    for name in model.get_params().keys() - {"base"}:
        with pytest.raises(ValueError, match=name):
            clone(model).set_params(**{name: "nonsense"}).fit(task.train.bags, task.train.y)


def test_other_features_than_in_training_are_refused(model, fitted, task):
    with pytest.raises(ValueError, match="has 2 features, but the model was fitted on 3"):
        fitted.predict([np.ones((4, 2))])
    frames = [pd.DataFrame(bag, columns=["a", "b", "c"]) for bag in task.train.bags]
    with pytest.raises(ValueError, match="column 'b' where the model expects 'a'"):
        model.fit(frames, task.train.y).predict([frames[0][["b", "a", "c"]]])


def test_needs_a_fit_that_finished(model, task):
    with pytest.raises(NotFittedError):
        model.predict(task.test.bags)
    with pytest.raises(ValueError, match="scale"):
        model.set_params(scale="nonsense").fit(task.train.bags, task.train.y)
    with pytest.raises(NotFittedError):
        model.predict(task.test.bags)


@having("instance_scores")
def test_instance_scores_find_the_causes(fitted, task):
    scores = fitted.instance_scores(task.test.bags)
    assert [bag.shape for bag in scores] == [(size,) for size in task.test.bags.sizes]
    assert roc_auc_score(np.concatenate(task.test.instance_labels), np.concatenate(scores)) > 0.8


@having("treatment")
def test_the_closed_form_equals_built_bags(fitted, task):
    bags, candidates = task.test.bags[:6], task.train.bags[:3].instances
    built = [fitted.decision_function([np.vstack([b, x]) for b in bags]) for x in candidates]
    assert_allclose(fitted.treatment(bags)(candidates), built, atol=1e-4)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_gpu_agrees_with_cpu(model, task):
    on = [clone(model).set_params(device=device) for device in ("cpu", "cuda")]
    cpu, gpu = (each.fit(task.train.bags, task.train.y).predict(task.test.bags) for each in on)
    assert np.mean(cpu == gpu) > 0.95

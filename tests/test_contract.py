"""What every estimator in the package promises. New estimators are found and tested unasked."""

import importlib
import inspect
import pickle
import pkgutil
import warnings
from dataclasses import dataclass, field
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
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.utils._python_dispatch import TorchDispatchMode

import stablemil
from stablemil import Bags, InstanceTransformer, LeakWarning, OutlierWarning, instance_effects
from stablemil.core.estimator import BagClassifier
from stablemil.data.slides import SlideBags


@dataclass(frozen=True)
class Terms:
    """Settings that make an estimator quick, and how far its equal results may differ."""

    settings: dict = field(default_factory=dict)
    tolerance: float = 1e-8


# An estimator gets the terms of the first class in its ancestry that is named here.
TERMS = {
    "BagClassifier": Terms(),
    "MiFV": Terms({"n_components": 1}),
    "SummaryForest": Terms({"n_trees": 50}),
    "StableMIL": Terms({"n_starts": 4, "n_landmarks": 60}, 1e-5),
    "DeepEstimator": Terms({"epochs": 12, "precision": "float32"}, 1e-4),
}
COLUMNS = ["a", "b", "c"]


def all_estimators():
    modules = pkgutil.walk_packages(stablemil.__path__, "stablemil.")
    found = {
        kind
        for module in modules
        for name, kind in inspect.getmembers(importlib.import_module(module.name), inspect.isclass)
        if issubclass(kind, BagClassifier) and not inspect.isabstract(kind) and name[0] != "_"
        if kind.__init__ is not object.__init__  # a base class with no parameters of its own
        if kind._can_be_saved  # the others are yardsticks, which their notebooks check
    }
    return sorted(found, key=lambda kind: kind.__name__)


ESTIMATORS = all_estimators()


def terms(kind):
    return next(TERMS[base.__name__] for base in kind.__mro__ if base.__name__ in TERMS)


def quick(kind, **parameters):
    return kind(random_state=0, **terms(kind).settings, **parameters)


def having(method):
    kinds = [kind for kind in ESTIMATORS if hasattr(kind, method)]
    return pytest.mark.parametrize("kind", kinds, indirect=True)


def frames(bags):
    return [pd.DataFrame(bag, columns=COLUMNS) for bag in bags]


@pytest.fixture(params=ESTIMATORS, scope="module")
def kind(request):
    return request.param


@pytest.fixture
def model(kind):
    return quick(kind)


@pytest.fixture
def assert_close(kind):
    tolerance = terms(kind).tolerance
    return lambda first, second: assert_allclose(first, second, atol=tolerance, rtol=tolerance)


@pytest.fixture(scope="module")
def fit_once(task):
    return cache(lambda kind: quick(kind).fit(task.train.bags, task.train.y))


@pytest.fixture
def fitted(kind, fit_once):
    return fit_once(kind)


@pytest.fixture(scope="module")
def worded(kind, task):
    """The same model by another road: refitted, to data frames, with words for labels."""
    model = quick(kind).fit([bag[:, :2].tolist() for bag in task.test.bags[:16]], [0, 1] * 8)
    labels = np.array(["normal", "cancer"])[task.train.y]
    return model.set_params(pos_label="cancer").fit(frames(task.train.bags), labels.tolist())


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


def test_same_seed_gives_the_same_model_whatever_the_labels(worded, fitted, task):
    bags, labels = task.test.bags, np.array(["normal", "cancer"])
    assert (worded.pos_label_, worded.neg_label_) == ("cancer", "normal")
    assert_array_equal(worded.decision_function(bags), -fitted.decision_function(bags))
    assert_array_equal(worded.predict(bags), labels[fitted.predict(bags)], strict=True)
    expected = roc_auc_score(task.test.y, fitted.decision_function(bags))
    assert get_scorer("roc_auc")(worded, bags, labels[task.test.y]) == pytest.approx(expected)
    assert_allclose(*(instance_effects(each, bags[0], bags[:5]) for each in (worded, fitted)))


def test_columns_are_matched_by_name(worded, task):
    given = frames(task.test.bags[:4])
    expected = worded.decision_function(given)
    assert_array_equal(worded.decision_function([bag[["c", "a", "b"]] for bag in given]), expected)
    with pytest.warns(UserWarning, match="never saw: 'note'"):
        noted = worded.decision_function([bag.assign(note="text") for bag in given])
    assert_array_equal(noted, expected)
    with pytest.raises(ValueError, match="lack columns that the model needs: 'a', 'c'"):
        worded.predict([bag.rename(columns={"a": "e", "b": "B", "c": "d"}) for bag in given])
    with pytest.raises(ValueError, match="has 2 features, but the model was fitted on 3"):
        worded.predict([np.ones((4, 2))])


def test_prediction_ignores_other_bags_and_the_order_of_instances(fitted, task, assert_close):
    alone = [fitted.decision_function([bag[::-1]])[0] for bag in task.test.bags[:15]]
    assert_close(alone, fitted.decision_function(task.test.bags)[:15])


def test_units_do_not_matter_and_fit_changes_neither_parameters_nor_input(model, fitted, task):
    train, test = (Bags(b * [1e-4, 1, 1e5] + 1e3 for b in s.bags) for s in (task.train, task.test))
    parameters, instances = model.get_params(), train.instances.copy()
    assert model.fit(train, task.train.y) is model
    assert np.mean(model.predict(test) == fitted.predict(task.test.bags)) > 0.95
    assert model.get_params() == parameters == clone(model).get_params()
    assert_array_equal(train.instances, instances)


def test_works_in_a_grouped_search_over_a_pipeline(model, task):
    pipeline = make_pipeline(InstanceTransformer(StandardScaler()), model)
    grid = {f"{pipeline.steps[-1][0]}__random_state": [1]}
    options = {"scoring": "roc_auc", "cv": GroupKFold(2), "error_score": "raise", "refit": False}
    search = GridSearchCV(pipeline, grid, **options)
    search.fit(list(task.train.bags), task.train.y, groups=np.arange(len(task.train.y)) // 3)
    assert search.best_score_ > 0.8


def test_can_be_calibrated(model, task):
    calibrated = CalibratedClassifierCV(model, cv=[(np.arange(40), np.arange(40, 60))])
    calibrated.fit(task.train.bags, task.train.y)
    assert calibrated.score(task.test.bags, task.test.y) > 0.7


def test_the_callers_precision_changes_nothing(model, fitted, task):
    bags = task.test.bags
    torch.set_default_dtype(torch.float64)
    try:
        torch.set_float32_matmul_precision("medium")
        with torch.autocast("cpu"):
            margins = model.fit(task.train.bags, task.train.y).decision_function(bags)
            effects = instance_effects(model, bags[0], bags[:5], "decision")
            assert torch.is_autocast_enabled("cpu") and torch.get_default_dtype() == torch.float64
            assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.set_default_dtype(torch.float32)
    assert_array_equal(margins, fitted.decision_function(bags))
    assert_array_equal(effects, instance_effects(fitted, bags[0], bags[:5], "decision"))


def test_survives_pickling_for_parallel_workers(fitted, task):
    copy = pickle.loads(pickle.dumps(fitted))
    assert_array_equal(*(each.decision_function(task.test.bags) for each in (copy, fitted)))


AWKWARD = {
    "integers, duplicates and a constant": lambda bag: np.repeat(
        np.c_[10 * bag, np.full(len(bag), 7)].astype(np.int16), 2, axis=0
    ),
    "one instance in float16": lambda bag: bag[[bag[:, 0].argmax()]].astype(np.float16),
    "images of one pixel": lambda bag: bag[:, None, :1, None],
}


@pytest.mark.parametrize("change", AWKWARD)
def test_awkward_input_works(model, task, change):
    train, test = (list(map(AWKWARD[change], sample.bags)) for sample in (task.train, task.test))
    assert model.fit(train, task.train.y).score(test, task.test.y) > 0.7


def test_identical_bags_give_finite_values(model):
    bags = [np.ones((3, 2))] * 12
    assert np.isfinite(model.fit(bags, [0, 1] * 6).predict_proba([*bags, np.eye(2)])).all()


def test_the_fewest_bags_work_and_fewer_say_how_many_are_needed(model, task):
    needed = model._min_bags_per_class
    rows = np.ravel([np.flatnonzero(task.train.y == label)[:needed] for label in (0, 1)])
    model.fit(task.train.bags[rows], task.train.y[rows])
    assert np.isfinite(model.decision_function(task.test.bags)).all()
    with pytest.raises(ValueError, match=f"At least {needed} bags of each|two classes are needed"):
        model.fit(task.train.bags[rows[1:]], task.train.y[rows[1:]])


def test_sparse_bags_give_the_dense_model(model, fitted, task):
    model.fit([sparse.coo_matrix(bag) for bag in task.train.bags], task.train.y)
    thin, expected = Bags(map(sparse.csr_array, task.test.bags)), fitted.predict(task.test.bags)
    assert_array_equal(fitted.predict(thin), expected)
    assert_array_equal(model.predict(thin), model.predict(task.test.bags))
    assert np.mean(model.predict(thin) == expected) > 0.95


@pytest.fixture(scope="module")
def slides(task, tmp_path_factory):
    paths = [tmp_path_factory.mktemp("slides") / "0.npy"]
    paths += [paths[0].with_stem(str(i)) for i in range(1, len(task.train.y))]
    for path, bag in zip(paths, task.train.bags, strict=True):
        np.save(path, bag)
    return SlideBags(paths)


def test_bags_on_disk_give_the_same_model(model, fitted, task, slides, assert_close):
    assert_close(*(fitted.decision_function(bags) for bags in (slides, task.train.bags)))
    model.fit(slides, task.train.y)
    assert np.mean(model.predict(task.test.bags) == fitted.predict(task.test.bags)) > 0.95


class LargestTensor(TorchDispatchMode):
    numbers = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.numbers = max(self.numbers, result.numel())
        return result


def test_a_huge_bag_is_scored_in_bounded_memory_to_its_last_instance(fitted, task):
    ordinary = task.test.bags[task.test.y == 0].matrix
    bag = np.r_[np.resize(ordinary, (199_999, 3)), [[6, 0, 0]]]
    with LargestTensor() as largest:
        if hasattr(fitted, "instance_scores"):
            (scores,) = fitted.instance_scores([bag])
            assert scores.shape == (200_000,) and scores[-1] > np.quantile(scores, 0.9)
        else:
            assert np.isfinite(fitted.decision_function([bag])).all()
    assert largest.numbers < 2**25


def test_several_classes_of_which_one_has_no_cause(model):
    rng, y = np.random.default_rng(0), np.array(["adeno", "normal", "squamous"] * 40)
    x = rng.normal(size=(120, 4, 3))
    x[y == "adeno", 0, 0] += 7
    x[y == "squamous", 0, 1] += 7
    model.fit(x[:60], y[:60])
    bags, y = Bags(x[60:]), y[60:]
    assert (model.pos_label_.tolist(), model.neg_label_) == (["adeno", "squamous"], "normal")
    assert model.score(bags, y) > 0.8
    for values in (model.decision_function(bags), model.predict_proba(bags)):
        assert_array_equal(model.classes_[values.argmax(axis=1)], model.predict(bags))
    adeno, squamous, neither = instance_effects(model, np.diag([7, 7, 0]), bags[y == "normal"])
    assert min(adeno, squamous) > neither
    if hasattr(model, "instance_scores"):
        is_cause = np.outer(y != "normal", [1, 0, 0, 0]).ravel()
        assert roc_auc_score(is_cause, np.concatenate(model.instance_scores(bags))) > 0.8
    if hasattr(model, "explain"):
        table = model.explain(bags)
        assert_allclose(table["score"], np.concatenate(model.instance_scores(bags)))
        assert np.mean((table["class"][::4] == y)[y != "normal"]) > 0.9
    if hasattr(model, "transform"):
        single = model.for_class("adeno").transform(bags)[0]
        assert_array_equal(model.transform(bags)[0][:, : single.shape[1]], single)


def test_equal_classes_on_noise_get_equal_chances(model):
    x = np.random.default_rng(0).normal(size=(260, 4, 3))
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        model.fit(x[:60], ["adeno", "normal", "squamous"] * 20)
        chances = model.predict_proba(x[60:]).mean(axis=0)
    assert chances[1] == pytest.approx(1 / 3, abs=0.06)


def test_a_leak_is_reported_before_any_time_is_spent(model, task):
    bags = [
        np.c_[bag, [y] * len(bag)] for bag, y in zip(task.train.bags, task.train.y, strict=True)
    ]
    stop = warnings.catch_warnings(action="error", category=LeakWarning)
    with stop, pytest.raises(LeakWarning, match="Feature 3 leaks the label"):
        model.fit(bags, task.train.y)


BAD_BAGS = {
    "Bag 7 is empty": np.empty((0, 3)),
    "Bag 7 holds NaN at instance 1, feature 1": [[0, 0, 0], [0, np.nan, 0]],
    "Bag 7 holds NaN at instance 0, feature 0": sparse.eye_array(3) * np.nan,
    "Bag 7 holds infinity": [[np.inf, 0, 0]],
    "Bag 7 has 4 features": np.ones((2, 4)),
    r"Bag 7 has shape \(3,\)": np.ones(3),
    "Bag 7 holds values of type": [["a", "b", "c"]],
}


def test_a_bad_bag_is_named(model, fitted, task):
    bags = list(task.train.bags)
    for message, bags[7] in BAD_BAGS.items():
        with pytest.raises(ValueError, match=message):
            model.fit(bags, task.train.y)
        with pytest.raises(ValueError, match=message):
            fitted.predict(bags)


BAD_LABELS = [
    ([1] * 60, "one class"),
    ([0, 1] * 20, "each of the 60 bags"),
    (None, "each of the 60 bags"),
    ([0, 1] * 29 + [0, np.nan], "Bag 59 has no label"),
    ([0, "1"] * 30, "mix text and numbers"),
    (np.linspace(0, 1, 60), "look like measurements"),
    (np.arange(60), "Are they ids"),
]


def test_bad_labels_are_explained(model, task):
    for y, message in BAD_LABELS:
        with pytest.raises(ValueError, match=message):
            model.fit(task.train.bags, y)


def test_bad_parameters_are_named(model, task):
    for name in model.get_params().keys() - {"base"}:
        nonsense = -1.5 if name == "checkpoint" else "nonsense"  # any text can name a folder
        with pytest.raises(ValueError, match=name):
            clone(model).set_params(**{name: nonsense}).fit(task.train.bags, task.train.y)


def test_needs_a_fit_that_finished(model, task):
    with pytest.raises(NotFittedError):
        model.predict(task.test.bags)
    with pytest.raises(ValueError, match="device"):
        model.set_params(device="nonsense").fit(task.train.bags, task.train.y)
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


def test_bags_in_other_units_get_a_warning_and_usual_ones_none(fitted, task):
    with warnings.catch_warnings(action="error"):
        fitted.predict(task.test.bags)
    with pytest.warns(OutlierWarning, match="Feature 2 is typically"):
        fitted.predict([bag + np.array([0, 0, 300]) for bag in task.test.bags])


def test_score_refuses_a_label_of_no_known_class(fitted, task):
    bags, y = task.test.bags, task.test.y
    is_right = fitted.predict(bags) == y
    assert fitted.score(bags=bags, y=y, sample_weight=y) == is_right[y == 1].mean()
    with pytest.raises(ValueError, match="Bag 0 has label 2"):
        fitted.score(bags, np.r_[2, y[1:]])


@pytest.mark.parametrize("kind", [k for k in ESTIMATORS if "max_instances" in k().get_params()])
def test_max_instances_may_be_none(kind, fit_once, task):
    whole = quick(kind, max_instances=None).fit(task.train.bags, task.train.y)
    expected = fit_once(kind).decision_function(task.test.bags)
    assert_array_equal(whole.decision_function(task.test.bags), expected)

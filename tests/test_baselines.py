"""What the baselines promise beyond the estimator contract."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.optimize import minimize
from scipy.spatial.distance import cdist
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.svm import SVC

from stablemil import Bags, StableMIL, instance_effects, load
from stablemil.baselines import MICS, MIKI, MILES, MiFV, MiGraph, MILESPlus, MiSVM, svms
from stablemil.baselines.weighted import Distances, _kliep_alpha, effective_size, kliep, ulsif
from stablemil.core import kernels, streaming
from stablemil.data import load_classic

transductive = pytest.mark.parametrize("kind", [MILESPlus, MICS, MIKI])


@pytest.mark.parametrize(
    ("kind", "name", "target"),
    [
        (MiSVM, "musk1", 80),
        (MiSVM, "elephant", 75),
        (MILES, "musk1", 82),
        (MILES, "elephant", 78),
        (MiGraph, "musk1", 84),
        (MiGraph, "elephant", 81),
        (MiFV, "musk1", 84),
        (MiFV, "elephant", 80),
    ],
)
def test_defaults_reach_their_accuracy_on_raw_features(real_data, kind, name, target):
    folds = StratifiedKFold(10, shuffle=True, random_state=0)
    scores = cross_val_score(kind(random_state=0), *load_classic(name), cv=folds)
    assert 100 * scores.mean() >= target


@pytest.mark.parametrize("variant", ["mi", "MI"])
def test_misvm_is_the_same_when_the_kernel_is_too_large_to_hold(task, monkeypatch, variant):
    held = MiSVM(variant=variant).fit(task.train.bags, task.train.y)
    monkeypatch.setattr(svms, "MAX_HELD_INSTANCES", 10)
    cached = MiSVM(variant=variant).fit(task.train.bags, task.train.y)
    assert_allclose(*(m.decision_function(task.test.bags) for m in (held, cached)), atol=0.05)
    assert held.score(task.test.bags, task.test.y) > 0.9


def test_misvm_on_single_instances_is_an_ordinary_svm(task):
    x, y = np.array([bag.max(axis=0) for bag in task.train.bags]), task.train.y
    model = MiSVM(scale=None, refit_intercept=False).fit(x[:, None], y)
    expected = SVC(gamma=model.gamma_).fit(x, y).decision_function(x)
    assert model.n_iter_ == 1
    assert_allclose(model.decision_function(x[:, None]), expected, atol=0.05)


def literal_migraph_kernel(first, second, gamma, normalisation):
    def k(a, b):
        return np.exp(-gamma * cdist(a, b, "sqeuclidean"))

    def shares(bag):
        distances, others = 1 - k(bag, bag), ~np.eye(len(bag), dtype=bool)
        weights = 1 / (1 + ((distances < distances[others].mean()) & others).sum(axis=1))
        return weights / weights.sum()

    def s(a, b):
        return shares(a) @ k(a, b) @ shares(b)

    def lengths(bags):
        return np.sqrt([s(bag, bag) if normalisation == "unit" else 1 for bag in bags])

    table = np.array([[s(a, b) for b in second] for a in first])
    return table / np.outer(lengths(first), lengths(second))


@pytest.mark.parametrize("normalisation", ["unit", "paper"])
def test_migraph_in_small_blocks_equals_its_definition(task, monkeypatch, normalisation):
    monkeypatch.setitem(kernels.BLOCK_NUMBERS, "cpu", 16)
    train, y, test = task.train.bags[:20], task.train.y[:20], task.test.bags[:10]
    model = MiGraph(normalisation=normalisation, scale=None, device="cpu").fit(train, y)
    seen, new = (
        literal_migraph_kernel(b, train, model.gamma_, normalisation) for b in (train, test)
    )
    expected = SVC(C=model.C, kernel="precomputed").fit(seen, y).decision_function(new)
    assert_allclose(model.decision_function(test), expected, atol=1e-5)


@pytest.mark.parametrize("normalisation", ["unit", "paper"])
def test_migraph_treats_tiny_bags_and_duplicates_exactly(task, normalisation):
    model = MiGraph(normalisation=normalisation).fit(task.train.bags, task.train.y)
    x = task.test.bags.matrix
    bags, candidates = [x[:1], x[:2], x[[0, 0, 0]], x[[0, 0, 1]], x[:40]], np.r_[x[:3], 1e3 * x[:1]]
    built = [model.decision_function([np.vstack([b, c]) for b in bags]) for c in candidates]
    assert_allclose(model.treatment(bags)(candidates), built, atol=1e-7)


def test_kliep_reaches_the_constrained_optimum():
    rng = np.random.default_rng(0)
    train, test, shares = rng.random((50, 4)) ** 3, rng.random((50, 4)) ** 3, np.full(50, 1 / 50)
    expected = minimize(
        lambda alpha: -np.log(test @ alpha).mean(),
        np.ones(4),
        bounds=[(1e-9, None)] * 4,
        constraints={"type": "eq", "fun": lambda alpha: (train @ alpha).mean() - 1},
        tol=1e-12,
    )
    assert_allclose(_kliep_alpha(train, test, shares, shares)[:, 0], expected.x, atol=1e-3)


@pytest.mark.parametrize("estimate", [kliep, ulsif])
@pytest.mark.parametrize("n_features", [1, 50])
def test_no_shift_gives_nearly_even_weights(estimate, n_features):
    rng = np.random.RandomState(0)
    train, test = torch.tensor(rng.normal(size=(2, 200, n_features)))
    assert effective_size(estimate(Distances.between(train, test, rng))) > 180


def test_ulsif_follows_the_shares_of_the_points():
    rng = np.random.RandomState(0)
    train, test = torch.tensor(rng.normal(size=(2, 400, 1)))
    right = np.where(test[:, 0] > 0, 1, 0.05)
    ratios = ulsif(Distances.between(train, test, rng), q=right)
    assert ratios[train[:, 0] > 0].mean() > 3 * ratios[train[:, 0] < 0].mean()


@transductive
def test_says_what_it_is(kind):
    assert kind.sees_test_features
    assert getattr(kind, "is_reconstruction", False) == (f"{kind.__name__}-style" in kind.__doc__)


@transductive
def test_test_bags_change_the_model_repeatably_and_a_refit_forgets_them(kind, task):
    train, shifted = task.train, [bag + np.array([0, 2, 0]) for bag in task.test.bags]
    first, second = (kind(random_state=0).fit(train.bags, train.y, shifted) for _ in range(2))
    adapted = first.decision_function(shifted)
    assert_array_equal(adapted, second.decision_function(shifted))
    assert first.bag_weights_.mean() == pytest.approx(1)
    assert first.effective_size_ < len(train.y) - 1
    second.fit(train.bags, train.y)
    assert_array_equal(second.bag_weights_, 1)
    assert not np.allclose(adapted, second.decision_function(shifted))


@transductive
@pytest.mark.parametrize(
    "change",
    [
        lambda bags: bags[:1],
        lambda bags: bags[:5],
        lambda bags: [bags[0][:1]] * 20,
        lambda bags: [bag + 1e6 for bag in bags],
    ],
    ids=["one", "five", "identical", "far-away"],
)
def test_awkward_test_bags_give_finite_values(kind, task, change):
    model = kind(random_state=0).fit(task.train.bags, task.train.y, change(task.test.bags))
    assert np.isfinite(model.bag_weights_).all()
    assert np.isfinite(model.decision_function(task.test.bags)).all()


@transductive
@pytest.mark.parametrize(
    ("test_bags", "message"),
    [
        ([np.ones((2, 4))], "In test_bags: Bag 0 has 4 features"),
        ([np.ones((2, 3)), [[0, np.nan, 0]]], "In test_bags: Bag 1 holds NaN"),
        ([], "In test_bags: There are no bags"),
    ],
)
def test_bad_test_bags_are_named(kind, task, test_bags, message):
    model = kind()
    with pytest.raises(ValueError, match=message):
        model.fit(task.train.bags, task.train.y, test_bags=test_bags)
    with pytest.raises(NotFittedError):
        model.predict(task.test.bags)


every_method = pytest.mark.parametrize(
    "kind", [MiFV, MILES, MiSVM, MiGraph, MILESPlus, MICS, MIKI, StableMIL.from_paper]
)


def fit(kind, bags, y, **parameters):
    extras = {"test_bags": bags[:12]} if hasattr(kind, "sees_test_features") else {}
    return kind(random_state=0, **parameters).fit(bags, y, **extras)


def results(model, bags):
    scores = model.instance_scores(bags) if hasattr(model, "instance_scores") else []
    effects = instance_effects(model, bags[:2], bags[2:6], "decision")
    return np.concatenate([model.decision_function(bags), effects, *scores])


@every_method
def test_wide_sparse_bags_stay_sparse_and_give_the_dense_results(kind, task, monkeypatch, tmp_path):
    bags, y = task.train.bags[:24], task.train.y[:24]
    words = sparse.random_array((bags.n_instances, 8000), density=0.003, random_state=0)
    thin = bags.with_instances(sparse.hstack([bags.matrix + 100, words]))
    full = thin.with_instances(thin.matrix.toarray())
    expected, made, toarray = results(fit(kind, full, y), full), [], sparse.csr_array.toarray
    monkeypatch.setattr(sparse.csr_array, "toarray", lambda x: made.append(x.shape) or toarray(x))
    model = fit(kind, thin, y)
    model.save(tmp_path / "model")
    found = results(load(tmp_path / "model"), thin)
    assert_allclose(found, expected, atol=0.05 if kind is MiFV else 1e-6)
    assert full.matrix.shape not in made


@every_method
def test_pieces_that_cut_through_bags_change_nothing(kind, task, monkeypatch):
    bags, y = task.train.bags[:24], task.train.y[:24]
    expected = results(fit(kind, bags, y), bags)
    monkeypatch.setattr(streaming, "PIECE_NUMBERS", 21)
    for stored in (bags, bags.with_instances(sparse.csr_array(bags.matrix))):
        assert_allclose(results(fit(kind, stored, y), stored), expected, atol=1e-4)


@pytest.mark.parametrize("kind", [MiSVM, MiGraph, MICS, MIKI])
def test_a_huge_training_bag_is_thinned_and_small_ones_are_not(kind, task):
    bags, huge = list(task.train.bags), np.random.default_rng(0).normal(size=(200_000, 3))
    with pytest.warns(UserWarning, match=r"Fitting to 600 of the 200,\d+ instances"):
        model = kind(max_instances=600, random_state=0).fit([*bags, huge], [*task.train.y, 0])
    assert model.score(task.test.bags, task.test.y) > 0.8


@pytest.mark.filterwarnings("ignore:Fitting to")
def test_misvm_finds_again_the_causes_that_thinning_dropped():
    rng, y = np.random.default_rng(0), np.arange(80) % 2
    x = rng.normal(size=(80, 12, 2))
    x[y == 1, rng.integers(12, size=40), 0] += 7
    assert MiSVM(max_instances=160).fit(x[:40], y[:40]).score(x[40:], y[40:]) > 0.9


def test_migraph_estimates_a_large_bag_closely_and_treats_it_exactly(task, monkeypatch):
    model, bag = MiGraph().fit(task.train.bags, task.train.y), task.test.bags.matrix
    exact = model.decision_function([bag])
    monkeypatch.setattr(svms, "MAX_EXACT", 100)
    monkeypatch.setattr(svms, "N_SAMPLED", 80)
    assert 0 < abs(model.decision_function([bag]) - exact) < 0.3
    built = model.decision_function([np.vstack([bag, x]) for x in bag[:2]])
    assert_allclose(model.treatment([bag])(bag[:2])[:, 0], built)


def test_misvm_takes_sparse_instances_when_the_kernel_is_too_large_to_hold(task, monkeypatch):
    monkeypatch.setattr(svms, "MAX_HELD_INSTANCES", 10)
    both = task.train.bags, Bags(map(sparse.csr_array, task.train.bags))
    models = [MiSVM(max_instances=1000).fit(bags, task.train.y) for bags in both]
    assert_allclose(*(model.decision_function(task.test.bags) for model in models), atol=0.05)

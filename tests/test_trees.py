"""Trees as arrays give scikit-learn's answers, and refuse to be built from damaged ones."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.ensemble import ExtraTreesClassifier, RandomForestRegressor
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from stablemil.core import saving as module
from stablemil.core.saving import Trees

X = np.random.default_rng(0).normal(size=(200, 5))
Y = X[:, 0] * X[:, 1]


@pytest.fixture(scope="module")
def trees():
    return Trees.of(RandomForestRegressor(5, random_state=0).fit(X, Y).estimators_)


@pytest.mark.parametrize("leaves", [None, 12])  # a limit makes scikit-learn grow best first
@pytest.mark.parametrize("kind", [ExtraTreesClassifier, RandomForestRegressor])
def test_equals_scikit_learn_even_on_the_thresholds(kind, leaves, monkeypatch):
    monkeypatch.setattr(module, "BLOCK_ROWS", 37)
    classifies = kind is ExtraTreesClassifier
    forest = kind(11, max_leaf_nodes=leaves, random_state=0).fit(X, Y > 0 if classifies else Y)
    cuts = np.concatenate([tree.tree_.threshold for tree in forest])
    x = np.r_[X, np.repeat(cuts[:, None], 5, axis=1)]
    expected = [t.predict_proba(x)[:, 1] if classifies else t.predict(x) for t in forest]
    assert_allclose(Trees.of(forest.estimators_)(x), np.column_stack(expected), rtol=1e-6)


def test_a_tree_of_one_leaf():
    fitted = [DecisionTreeRegressor().fit(X, y) for y in (np.full(200, 3), Y, np.full(200, -1))]
    assert_allclose(Trees.of(fitted)(X), np.c_[[3] * 200, Y, [-1] * 200], rtol=1e-6)


def test_takes_any_table(trees):
    for table in (sparse.csr_array(X), np.asfortranarray(X), X.astype(np.float32)):
        assert_array_equal(trees(table), trees(X))
    assert trees(X[:0]).shape == (0, 5)
    with pytest.raises(ValueError, match="rows of 5 features"):
        trees(X[:, :4])
    with pytest.raises(ValueError, match="NaN"):
        trees(X * np.nan)


def test_refuses_what_it_cannot_hold():
    three_classes = DecisionTreeClassifier().fit(X, np.arange(200) % 3)
    one_class = DecisionTreeClassifier().fit(X, np.zeros(200))
    for fitted in ([], [three_classes], [one_class], [DecisionTreeRegressor().fit(X, X)]):
        with pytest.raises(ValueError, match="one output, and two classes"):
            Trees.of(fitted)


def test_refuses_damage(trees):
    n = len(trees.children)
    wrong = {"children": [0, -1, n - 1, 2**31 - 1], "features": [-1, 5], "values": [np.nan]}
    changes = [{"n_trees": count} for count in (0, n + 1, 2.0)]
    changes += [{"values": trees.values[1:]}, {"children": trees.children * 1.0}]
    for name, values in wrong.items():
        for value in values:
            changes.append({name: getattr(trees, name).copy()})
            changes[-1][name][1] = value
    for change in changes:
        with pytest.raises(ValueError, match="damaged"):
            replace(trees, **change)

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.pipeline import make_pipeline

from stablemil import StableMIL, instance_effects
from stablemil.baselines import MILES, MiFV
from stablemil.core import kernels


def double_loop(judge, candidates, negative_bags):
    return [np.mean([judge([np.vstack([b, x])])[0] for b in negative_bags]) for x in candidates]


@pytest.mark.parametrize("kind", [MiFV, MILES])
@given(
    seed=st.integers(0, 2**16),
    n_features=st.integers(1, 6),
    largest=st.integers(1, 9),
    budget=st.sampled_from([1, 50, 2**19]),
)
def test_closed_forms_equal_the_double_loop(kind, seed, n_features, largest, budget):
    rng = np.random.default_rng(seed)
    bags = [rng.normal(size=(rng.integers(1, largest + 1), n_features)) for _ in range(16)]
    for bag in bags[1::2]:
        bag[0] += 3
    fitted = kind(random_state=0).fit(bags, [0, 1] * 8)
    candidates, negatives = np.vstack([bags[0][:1], bags[1], bags[3]])[:5], bags[:8:2]
    for output, judge in (("votes", fitted.predict), ("decision", fitted.decision_function)):
        expected = double_loop(judge, candidates, negatives)
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(kernels.BLOCK_NUMBERS, "cpu", budget)
            assert_allclose(
                instance_effects(fitted, candidates, negatives, output), expected, atol=1e-4
            )


class HasLargeValue:
    """A classifier from outside, with nothing but `predict`."""

    def fit(self, bags, y):
        return self

    def predict(self, bags):
        return [int(bag[:, 0].max() > 3) for bag in bags]


def test_any_classifier_will_do():
    negatives = [np.zeros((2, 1))] * 3 + [np.full((1, 1), 4.0)]
    assert instance_effects(HasLargeValue(), [[5], [1]], negatives).tolist() == [1, 0.25]
    with pytest.raises(ValueError, match="no decision values"):
        instance_effects(HasLargeValue(), [[5]], negatives, "decision")


def test_any_classifier_can_be_the_papers_base(task):
    model = StableMIL.from_paper(base=HasLargeValue(), threshold=0.9)
    assert model.fit(task.train.bags, task.train.y).pool_[:, 0].min() > 3
    assert model.score(task.test.bags, task.test.y) > 0.9


@pytest.mark.parametrize("output", ["votes", "decision"])
def test_a_pipeline_keeps_its_positive_class(task, output):
    labels, bags = np.array(["normal", "cancer"])[task.train.y], task.test.bags
    pipeline = make_pipeline(MILES(pos_label="cancer")).fit(task.train.bags, labels)
    built, closed = (instance_effects(m, bags[:2], bags, output) for m in (pipeline, pipeline[-1]))
    assert_allclose(built, closed, atol=1e-4)


def test_closed_forms_build_no_bag(task, monkeypatch):
    for kind in (MiFV, MILES):
        fitted = kind(random_state=0).fit(task.train.bags, task.train.y)
        monkeypatch.setattr(fitted, "_margins", None)
        dog, other = instance_effects(fitted, [[5, 0, 0], [0, 0, 0]], task.test.bags)
        assert dog > other


@pytest.mark.parametrize(
    ("candidates", "message"),
    [(np.ones((2, 4)), r"shape \(4,\)"), ([[0, np.nan, 0]], "NaN"), (np.empty((0, 3)), "empty")],
)
def test_bad_candidates_are_explained(task, candidates, message):
    with pytest.raises(ValueError, match=message):
        instance_effects(HasLargeValue(), candidates, task.test.bags)


def test_candidates_must_have_the_models_columns(task):
    frames = [pd.DataFrame(bag, columns=["a", "b", "c"]) for bag in task.train.bags]
    fitted = MILES().fit(frames, task.train.y)
    orders = frames[0], frames[0][["c", "b", "a"]]
    assert_allclose(*(instance_effects(fitted, x, task.test.bags, "decision") for x in orders))
    with pytest.raises(ValueError, match="lack columns that the model needs: 'b'"):
        instance_effects(fitted, frames[0][["c", "a"]], task.test.bags)
    with pytest.raises(ValueError, match="wrap a list of bags"):
        instance_effects(fitted, frames, task.test.bags)

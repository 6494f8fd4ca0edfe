"""The summaries that the simple learners see are the same for bags of any storage."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from stablemil import Bags
from stablemil.baselines import MeanLogistic, SummaryForest, simple
from stablemil.baselines.simple import bag_summaries
from stablemil.core import streaming
from stablemil.core.ranges import bag_means
from stablemil.data import SlideBags


@pytest.mark.parametrize("storage", ["dense", "sparse", "disk"])
def test_summaries_equal_their_definition_when_pieces_cut_bags(storage, tmp_path, monkeypatch):
    for module in (streaming, simple):
        monkeypatch.setattr(module, "PIECE_NUMBERS", 20)
    rng = np.random.default_rng(0)
    x = [rng.normal(size=(n, 4)) * (rng.random((n, 4)) < 0.6) for n in (1, 13, 2, 30, 7)]
    x = [bag * [1, 1, 1e-3, 0] + [0, 0, -1e6, 0.1] for bag in x]
    for number, bag in enumerate(x):
        np.save(tmp_path / f"{number}.npy", bag)
    bags = {
        "dense": Bags(x),
        "sparse": Bags(map(sparse.csr_array, x)),
        "disk": SlideBags(sorted(tmp_path.iterdir())),
    }[storage]
    expected = np.array([np.r_[b.mean(0), b.min(0), b.max(0), b.std(0)] for b in x])
    assert_allclose(streaming.dense(bag_means(bags)), expected[:, :4])
    found = streaming.dense(bag_summaries(bags))
    assert_allclose(found, expected, rtol=1e-6, atol=1e-12)
    assert not np.ptp(found[:, 3::4], axis=0).any(), "a constant must not reveal a bag's size"


def test_a_sparse_bag_may_hold_nothing():
    assert not bag_summaries(Bags([sparse.csr_array((3, 2))])).toarray().any()


@pytest.mark.parametrize("model", [MeanLogistic(), SummaryForest(n_trees=20, random_state=0)])
def test_wide_sparse_bags_stay_sparse(model, monkeypatch):
    y = np.arange(40) % 2
    words = sparse.random_array((120, 100_000), density=1e-4, random_state=0)
    bags = Bags.from_sizes(sparse.hstack([words, np.outer(y.repeat(3), [1] * 300)]), [3] * 40)
    made, toarray = [0], sparse.csr_array.toarray
    spy = lambda x: made.append(np.prod(x.shape)) or toarray(x)  # noqa: E731
    monkeypatch.setattr(sparse.csr_array, "toarray", spy)
    monkeypatch.setattr("stablemil.core.estimator.find_cautions", lambda *_: [])
    assert model.fit(bags, y).score(bags, y) == 1
    assert max(made) < 40 * 100_000 / 4

from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.exceptions import NotFittedError

from stablemil.deep import CausalMIL
from stablemil.deep.identifiability import prior_rank

MEAN, LOG_VARIANCE = np.random.default_rng(0).normal(size=(2, 50, 3))


def rank_of(mean, log_variance, **options):
    model = SimpleNamespace(prior_parameters=lambda bags: (mean, log_variance))
    return prior_rank(model, None, **options)


@pytest.mark.parametrize(
    ("mean", "log_variance", "rank"),
    [
        (MEAN, LOG_VARIANCE, 6),
        (MEAN, 0 * LOG_VARIANCE, 3),
        (5 + 0 * MEAN, LOG_VARIANCE, 3),  # m/v varies too, but only in step with 1/v
        (MEAN[:, [0, 0, 0]], LOG_VARIANCE[:, [0, 0, 0]], 2),
        (1e-4 * MEAN, 1e-4 * LOG_VARIANCE, 0),
    ],
)
def test_the_rank_counts_what_varies_in_any_units(mean, log_variance, rank):
    found, scale = rank_of(mean, log_variance), np.array([1e-3, 1, 1e3])
    assert (found.rank, found.needed) == (rank, 6)
    moved = rank_of(mean * scale + 7, log_variance + 2 * np.log(scale))
    assert moved.spreads == pytest.approx(found.spreads, abs=1e-8)


def test_a_finer_tolerance_sees_smaller_changes():
    assert rank_of(1e-4 * MEAN, 1e-4 * LOG_VARIANCE, tolerance=1e-6).rank == 6


def test_a_rank_that_would_mislead_is_refused():
    with pytest.raises(ValueError, match="at least 7 bags"):
        rank_of(MEAN[:6], LOG_VARIANCE[:6])
    with pytest.raises(ValueError, match="tolerance"):
        rank_of(MEAN, LOG_VARIANCE, tolerance=0)
    with pytest.raises(NotFittedError):
        prior_rank(CausalMIL(), [MEAN] * 60)

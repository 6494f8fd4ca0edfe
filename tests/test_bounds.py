import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

from stablemil import negative_bags_needed
from stablemil.stable.bounds import failure_bound

candidate_counts, gaps = st.integers(1, 10**9), st.floats(0.01, 1)
confidences = st.floats(0.5, 0.9999)


def test_a_case_worked_by_hand():
    assert negative_bags_needed(1500, 0.5) == 83  # 8 ln(30,000) = 82.47
    assert failure_bound(83, 1500, 0.5) == pytest.approx(0.0468, abs=1e-4)
    assert failure_bound(1, 1500, 0.5) == 1


@given(candidate_counts, gaps, confidences)
def test_the_count_is_the_least_that_meets_the_bound(n, gap, confidence):
    m, alpha = negative_bags_needed(n, gap, confidence=confidence), 1 - confidence
    assert failure_bound(m, n, gap) <= alpha * (1 + 1e-9)
    assert failure_bound(m - 1, n, gap) > alpha * (1 - 1e-9)


@given(candidate_counts, gaps, confidences, st.floats(0, 1))
def test_the_count_is_enough_at_any_threshold(n, gap, confidence, position):
    m, low = negative_bags_needed(n, gap, confidence=confidence), position * (1 - gap)
    most_votes_dropped = np.ceil((low + gap / 2) * m) - 1
    cause_dropped = binom.cdf(most_votes_dropped, m, min(1, low + gap))
    other_kept = binom.sf(most_votes_dropped, m, low)
    assert n * max(cause_dropped, other_kept) <= 1 - confidence


def test_numpy_numbers_give_a_plain_integer():
    m = negative_bags_needed(np.int16(1500), np.float32(0.5), confidence=np.float64(0.95))
    assert m == 83 and type(m) is int
    assert failure_bound(np.uint8(83), 1500, 0.5) == failure_bound(83, 1500, 0.5)


@pytest.mark.parametrize(
    ("name", "value"),
    [("n_candidates", value) for value in (0, -1, 2.5, "9", None)]
    + [("gap", value) for value in (0, -0.5, 1.5, np.nan, "0.5", None)]
    + [("confidence", value) for value in (0, 1, 95, np.nan, "0.95", None)],
)
def test_bad_input_is_named(name, value):
    with pytest.raises(ValueError, match=f"^{name} must be"):
        negative_bags_needed(**{"n_candidates": 100, "gap": 0.5, name: value})


@pytest.mark.parametrize("arguments", [(0, 9, 0.5), (2.5, 9, 0.5), (9, 0, 0.5), (9, 9, 2)])
def test_the_bound_refuses_bad_input(arguments):
    with pytest.raises(ValueError, match="must be"):
        failure_bound(*arguments)

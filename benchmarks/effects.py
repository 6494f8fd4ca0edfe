"""Speed and memory of `instance_effects`, against one batched `predict` per candidate.

Run it with `python benchmarks/effects.py` on an idle Linux or macOS machine.
"""

import multiprocessing
import resource
import sys
import timeit
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np

from stablemil import Bags, instance_effects
from stablemil.baselines import MILES, MiFV
from stablemil.data.bags import Array

N_CANDIDATES, N_BAGS, BAG_SIZE, N_FEATURES = 2_000, 100, 20, 50


def problem(kind: Any) -> tuple[Any, Array, Bags]:
    """A fitted model, the instances of its positive bags, and its negative bags."""
    x = np.random.default_rng(0).normal(size=(2 * N_BAGS, BAG_SIZE, N_FEATURES))
    x[:N_BAGS, 0, :5] += 3
    fitted = kind(random_state=0).fit(x, np.arange(2 * N_BAGS) < N_BAGS)
    return fitted, x[:N_BAGS].reshape(-1, N_FEATURES)[:N_CANDIDATES], Bags(x[N_BAGS:])


def one_predict_per_candidate(fitted: Any, candidates: Array, negatives: Bags) -> Array:
    bags = list(negatives)
    return np.array([fitted.predict([np.vstack([b, x]) for b in bags]).mean() for x in candidates])


def compare_speed(kind: Any) -> None:
    arguments = problem(kind)
    np.testing.assert_allclose(instance_effects(*arguments), one_predict_per_candidate(*arguments))
    slow = np.median(
        timeit.repeat(lambda: one_predict_per_candidate(*arguments), number=1, repeat=3)
    )
    fast = np.median(timeit.repeat(lambda: instance_effects(*arguments), number=1, repeat=15))
    print(
        f"{kind.__name__}: {1e3 * fast:.1f} ms against {slow:.2f} s, {slow / fast:.0f} times faster"
    )


def peak_megabytes(kind: Any, copies: int) -> float:
    fitted, candidates, negatives = problem(kind)
    instance_effects(fitted, np.tile(candidates, (copies, 1)), negatives)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (1e6 if sys.platform == "darwin" else 1e3)


def compare_memory(kind: Any) -> None:
    # A peak never falls, so each size gets a process of its own.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        few, many = pool.map(peak_megabytes, [kind, kind], [1, 50])
    product = 50 * N_CANDIDATES * N_BAGS * N_FEATURES * 8 / 1e6
    print(
        f"{kind.__name__}: 50 times the candidates take {many / few:.2f} times the peak memory "
        f"(+{many - few:.0f} MB; candidates x bags x features would be {product:,.0f} MB)"
    )


if __name__ == "__main__":
    for compare in (compare_memory, compare_speed):
        compare(MiFV)
        compare(MILES)

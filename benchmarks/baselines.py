"""Each baseline with its defaults: fitting time and peak memory on Musk2, then 10-fold accuracy.

Run it with `python benchmarks/baselines.py` on an idle Linux or macOS machine. It needs the classic
sets in the data folder. Add `--cost-only` to skip the accuracies.
"""

import argparse
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import pandas as pd
from sklearn.model_selection import StratifiedKFold

from stablemil import Bags
from stablemil.baselines import MICS, MIKI, MILES, MiFV, MiGraph, MILESPlus, MiSVM
from stablemil.data import CLASSIC_SETS, load_classic
from stablemil.data.bags import Array

METHODS = {
    "mi-SVM": MiSVM(),
    "MI-SVM": MiSVM(variant="MI"),
    "MILES": MILES(random_state=0),
    "miGraph": MiGraph(),
    "miFV": MiFV(random_state=0),
    "MILES+ *": MILESPlus(random_state=0),
    "MICS-style *": MICS(random_state=0),
    "MIKI-style *": MIKI(random_state=0),
}


def fit(model: Any, bags: Bags, y: Array, unlabelled: Bags) -> Any:
    extra = {"test_bags": unlabelled} if getattr(model, "sees_test_features", False) else {}
    return model.fit(bags, y, **extra)


def cost(model: Any) -> dict[str, float]:
    """One fit to all of Musk2, which also stands in for the test bags."""
    bags, y = load_classic("musk2")
    start, cpu_start = time.perf_counter(), time.process_time()
    fit(model, bags, y, bags)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "seconds": time.perf_counter() - start,
        "CPU seconds": time.process_time() - cpu_start,
        "peak MB of the process": peak / (1e6 if sys.platform == "darwin" else 1e3),
    }


def accuracy(model: Any, name: str) -> float:
    bags, y = load_classic(name)
    scores = [
        fit(model, bags[train], y[train], bags[test]).score(bags[test], y[test])
        for train, test in StratifiedKFold(10, shuffle=True, random_state=0).split(bags, y)
    ]
    return 100 * float(np.mean(scores))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cost-only", action="store_true")
    arguments = parser.parse_args()
    # A peak never falls, so each method gets a process of its own.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        costs = pd.DataFrame(pool.map(cost, METHODS.values()), index=list(METHODS))
    print(costs.round(1), "* sees the test bags' features", sep="\n", flush=True)
    if not arguments.cost_only:
        table = {name: [accuracy(m, name) for m in METHODS.values()] for name in CLASSIC_SETS}
        print(pd.DataFrame(table, index=list(METHODS)).round(1))

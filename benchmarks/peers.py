"""Our fits against peers' on data of the usual size, in CPU seconds of one thread.

`python benchmarks/peers.py` needs the `bench` extra, MNIST and the classic sets.
"""

import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch
from attention import Attention
from pyMILES.embedding import embed_all_bags
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import StratifiedKFold
from sklearn.svm import LinearSVC
from threadpoolctl import threadpool_limits

from stablemil import Bags, StableMIL
from stablemil.baselines import MILES
from stablemil.data import background_shift, load_classic, load_mnist
from stablemil.data.bags import Array

COSTS = (0.3, 1, 3, 10)


def timed(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    start = time.process_time()
    return function(*arguments), time.process_time() - start


def against_attention() -> None:
    images, digits = load_mnist("train")
    pixels = images[:20_000].reshape(20_000, -1)
    task = background_shift(pixels, digits[:20_000], 7, (1, 4), random_state=0)
    print(f"Digits with a background shift: {task.train.bags}")
    for model in (StableMIL(device="cpu", random_state=0), Attention(n_epochs=30)):
        seconds = timed(model.fit, task.train.bags, task.train.y)[1]
        unshifted, shifted = (
            np.mean((model.decision_function(sample.bags) > 0) == sample.y)
            for sample in (task.unshifted, task.test)
        )
        print(f"  {type(model).__name__}: {seconds:.2f} s, {unshifted:.3f}, shifted {shifted:.3f}")


def one_fold(bags: Bags, y: Array, train: Array, test: Array, costs: Any) -> list[tuple[Any, ...]]:
    """Both get the same scaling and kernel width, which only our side's time includes."""
    ours, seconds = timed(MILES(device="cpu", random_state=0).fit, bags[train], y[train])
    rows = [("ours", 0, seconds, ours.score(bags[test], y[test]))]
    known, new = ([(bags[i] - ours.centre_) * ours.factor_ for i in part] for part in (train, test))
    prototypes, sigma = np.concatenate(known), ours.gamma_[0] ** -0.5
    z, embedding = timed(embed_all_bags, prototypes, known, sigma)
    z_new = embed_all_bags(prototypes, new, sigma)
    for cost in costs:
        svm = LinearSVC(penalty="l1", dual=False, C=cost, random_state=0)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            solving = timed(svm.fit, z.T, y[train])[1]
        rows.append(("pyMILES", cost, embedding + solving, svm.score(z_new.T, y[test])))
    return rows


def cross_validated(bags: Bags, y: Array, seed: int, costs: Any) -> pd.DataFrame:
    splits = StratifiedKFold(5, shuffle=True, random_state=seed).split(y, y)
    rows = [row for split in splits for row in one_fold(bags, y, *split, costs)]
    table = pd.DataFrame(rows, columns=["method", "C", "seconds", "accuracy"])
    return table.groupby(["method", "C"]).mean()


def against_pymiles(name: str) -> None:
    """The peer's C is chosen on other folds than are reported. Ours has its defaults."""
    bags, y = load_classic(name)
    best = cross_validated(bags, y, 100, COSTS).accuracy["pyMILES"].idxmax()
    table = cross_validated(bags, y, 0, [best])
    ratio = table.seconds["pyMILES"].item() / table.seconds["ours"].item()
    print(f"{name}: {ratio:.1f} times faster\n{table.round(3)}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    with threadpool_limits(1):
        against_attention()
        against_pymiles("musk1")
        against_pymiles("elephant")

"""How often the 95% intervals of the metrics hold the truth, in simulated small studies.

Scores are drawn, and nothing is fitted. The truth is the metric of one very large study.
"""

import argparse
from itertools import product

import numpy as np
import pandas as pd
from scipy.special import expit

from stablemil.evaluation.intervals import difference
from stablemil.evaluation.metrics import Target, estimates

LARGE = {"survival": 3000}  # patients, and otherwise 20,000; a Cox fit's time is quadratic
RIVAL_NOISE = 1.0  # what a second model adds to the first one's scores
DESIGNS = ("one bag", "several bags", "sites")


def table_of(kind, outcome, score):
    if kind == "classes":
        return {"label": outcome, "probability": expit(score), "call": 1 * (score > 0)}
    if kind == "numbers":
        return {"label": outcome, "prediction": score / 2}
    if kind == "grades":
        label, call = (
            pd.Categorical(np.digitize(values, [-0.6, 0.6]), range(3), ordered=True)
            for values in (outcome, score)
        )
        return {"label": label, "call": call, "score": score}
    group = np.where(score > 0, "high", "low")
    return {"time": outcome[:, 0], "event": outcome[:, 1], "risk": score, "risk_group": group}


def study(rng, kind, design, strength, cases, controls):
    """The predictions of two models on the same bags."""
    n = cases + controls
    score = rng.normal(size=n)
    if kind == "classes":
        outcome = np.repeat([1, 0], [cases, controls])
        score += strength * (outcome - 0.5)
    elif kind == "survival":
        time, end = rng.exponential(np.exp(-strength * score / 2)), rng.exponential(2, n)
        outcome = np.c_[np.minimum(time, end), time < end]
    else:
        outcome = (strength * score + rng.normal(size=n)) / np.hypot(strength, 1)
    patients = np.repeat(np.arange(n), rng.integers(1, 6, n) if design == "several bags" else 1)
    known = {"patient": patients} | ({"site": patients % 3} if design == "sites" else {})
    target = Target(kind, [0, 1], [1])  # only the metrics of classes look at these
    scores = score, score + rng.normal(0, RIVAL_NOISE, n)
    return [
        estimates(pd.DataFrame(table_of(kind, outcome[patients], own) | known), target)
        for own in (each[patients] + rng.normal(0, 0.2, len(patients)) for each in scores)
    ]


def intervals(first, second):
    found = {name: each.interval() for name, each in first.items()}
    headline = next(iter(first))
    return found | {f"difference in {headline}": difference(first[headline], second[headline])}


def coverage(rng, kind, design, strength, sizes, n_studies):
    large = [LARGE.get(kind, 20_000) * size // sum(sizes) for size in sizes]
    truth = pd.DataFrame(intervals(*study(rng, kind, design, strength, *large))).iloc[0]
    studies = (intervals(*study(rng, kind, design, strength, *sizes)) for _ in range(n_studies))
    _, low, high = np.array([list(each.values()) for each in studies]).transpose(2, 0, 1)
    covers = (low <= truth.to_numpy()) & (truth.to_numpy() <= high)
    return pd.Series(covers.sum(axis=0) / np.isfinite(low).sum(axis=0), truth.index)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=500, help="for each setting")
    parser.add_argument("--kinds", nargs="+", default=["classes", "grades", "numbers", "survival"])
    options = parser.parse_args()
    rng = np.random.default_rng(0)
    for kind in options.kinds:
        sizes = [(10, 10), (10, 100)] if kind == "classes" else [(15, 15)]
        strengths = [0.5, 1.5, 3] if kind == "classes" else [0.5, 2]
        rows = {
            (design, strength, sum(size)): coverage(
                rng, kind, design, strength, size, options.studies
            )
            for design, strength, size in product(DESIGNS, strengths, sizes)
        }
        table = pd.DataFrame(rows).T.rename_axis(["design", "strength", "patients"])
        print(f"{kind}\n{table.round(3).to_string()}\n{table.agg(['min', 'mean']).round(3)}\n")


if __name__ == "__main__":
    main()

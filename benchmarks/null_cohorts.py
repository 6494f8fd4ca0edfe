"""How often does the test of `cross_val_explain` find something where the bags add nothing?

python benchmarks/null_cohorts.py noise MeanLogistic   the label is unrelated to the bags
python benchmarks/null_cohorts.py age Ridge            the bags only repeat the covariates
python benchmarks/null_cohorts.py age Ridge --cause 1  the power, where they also hold a cause
"""

import argparse
import warnings

import numpy as np
import pandas as pd
from scipy.stats import rankdata, zscore

from stablemil import Bags, StableMIL, StableMILRegressor, StableMILSurvival
from stablemil.baselines import MILES, MeanLogistic, MiFV, SummaryForest
from stablemil.core.outcomes import Classes, check_outcome, fit_ridge
from stablemil.evaluation.intervals import p_value
from stablemil.evaluation.out_of_fold import p_of
from stablemil.evaluation.protocols import (
    check_study,
    cross_validate,
    make_folds,
    make_plan,
    strata_of,
)


def p_of_ridge(kind, bags, y, patients, sites, covariates, seed):
    """A cheap learner: linear in the covariates, and in each bag's means and their squares."""
    means, z = np.array([bag.mean(axis=0) for bag in bags]), zscore(covariates.to_numpy())
    x = np.c_[means, means**2]
    outcome = Classes(y[:, None] == 1) if kind == "classes" else check_outcome(kind, y, Bags(bags))
    scores, folds = np.empty((len(x), 1)), np.empty(len(x), int)
    for fold, (train, test) in enumerate(make_folds(strata_of(kind, y, 5), patients, 5, seed)):
        own = x[test] @ fit_ridge(outcome[train], np.c_[x, z][train], 0.1)[0][: x.shape[1]]
        scores[test, 0], folds[test] = own - own.mean(), fold
    ranks = outcome.surprise() if kind == "survival" else rankdata(outcome.surprise(), axis=0)
    return p_value(ranks, scores, sites, patients, covariates=z, folds=folds)


SMALL = {"n_starts": 4, "n_landmarks": 40}
METHODS = {  # for classes and grades, for numbers, and for survival
    "StableMIL": [each(**SMALL) for each in (StableMIL, StableMILRegressor, StableMILSurvival)],
    "MeanLogistic": [MeanLogistic()],
    "SummaryForest": [SummaryForest(n_trees=30)],
    "MILES": [MILES()],
    "MiFV": [MiFV()],
}
DESIGNS = ("plain", "patients", "sites", "patients and sites")
KINDS = {"classes": 0, "grades": 0, "numbers": 1, "survival": 2}
SHAPES = {
    "line": lambda age, sex: age,
    "U": lambda age, sex: age**2 - 1,
    "step": lambda age, sex: 2.0 * (age > 0.5),
    "wave": lambda age, sex: 1.5 * np.sin(2.5 * age),
    "by sex": lambda age, sex: age * (2 * sex - 1),
}


def looks_of(design, n_patients, width, rng):
    """Each bag's patient, site and look. Patients have a look, and so do sites."""
    counts = rng.integers(1, 5, n_patients) if "patients" in design else 1
    patients = np.repeat(np.arange(n_patients), counts)
    looks = np.zeros((len(patients), width))
    if "patients" in design:
        looks += rng.normal(size=(n_patients, width))[patients]
    if "sites" in design:
        looks += rng.normal(0, 1.5, (3, width))[patients % 3]
    return patients, patients % 3 if "sites" in design else None, looks


def noise_cohort(seed, rng, cause):
    """Sites differ in their share of cases, which in one cohort in three are rare."""
    design, is_rare = DESIGNS[seed % 4], seed % 3 == 0
    n = rng.integers(40, 121)
    patients, sites, looks = looks_of(design, n, rng.choice([3, 10, 30]), rng)
    risk = rng.logistic(size=n) + (0 if sites is None else 1.4 * (np.arange(n) % 3))
    y = 1 * (risk.argsort().argsort() >= n - (6 if is_rare else n // 2))[patients]
    looks[:, 0] += cause * y
    return (
        {"design": design, "cases": "rare" if is_rare else "half"},
        looks,
        y,
        patients,
        sites,
        None,
    )


def age_cohort(seed, rng, cause):
    """The outcome hangs on the age in some shape. The bags show the age, and that shape too."""
    kind, shape, design = list(KINDS)[seed % 4], list(SHAPES)[seed % 5], DESIGNS[seed // 20 % 4]
    n = rng.integers(60, 161)
    age, sex, hidden = rng.normal(size=n), rng.integers(2, size=n), rng.normal(size=n)
    patients, sites, looks = looks_of(design, n, rng.choice([3, 10]), rng)
    pull = SHAPES[shape](age, sex)
    looks[:, :3] += np.c_[age, pull, hidden][patients]
    pull = 1.5 * pull + cause * hidden + (0 if sites is None else np.arange(n) % 3)
    level = pull + rng.logistic(size=n)
    thirds = np.digitize(level, np.quantile(level, [1 / 3, 2 / 3]))
    time, end = rng.exponential(np.exp(-pull)), rng.exponential(2, n)
    y = {
        "classes": 1 * (level > np.median(level))[patients],
        "grades": pd.Categorical(thirds[patients], ordered=True),
        "numbers": level[patients],
        "survival": pd.DataFrame(
            {"time": np.minimum(time, end)[patients], "event": (time < end)[patients]}
        ),
    }[kind]
    covariates = pd.DataFrame({"age": 60 + 10 * age[patients], "sex": sex[patients]})
    return {"kind": kind, "shape": shape, "design": design}, looks, y, patients, sites, covariates


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cohorts", choices=["noise", "age"])
    parser.add_argument("method", choices=[*METHODS, "Ridge"])
    parser.add_argument("--count", type=int, default=240)
    parser.add_argument("--cause", type=float, default=0, help="the strength of a real cause")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    make, rows = noise_cohort if options.cohorts == "noise" else age_cohort, []
    for seed in range(options.count):
        rng = np.random.default_rng(seed)
        traits, looks, y, patients, sites, covariates = make(seed, rng, options.cause)
        bags = [look + rng.normal(size=(rng.integers(5, 15), len(look))) for look in looks]
        if options.method == "Ridge":
            p = p_of_ridge(traits["kind"], bags, y, patients, sites, covariates, seed)
            rows.append(traits | {"p": p})
            continue
        method = METHODS[options.method][KINDS[traits.get("kind", "classes")]]
        study = check_study({"": method}, bags, y, patients, sites, covariates=covariates)
        held = cross_validate({"": method}, make_plan(study, "folds", 5, 1, seed))[""]
        rows.append(traits | {"p": p_of(study, held.repeats[0])})
    table = pd.DataFrame(rows)
    found = table.pop("p") < 0.05
    print(f"{options.method}: {found.sum()} of {len(found)} below 0.05")
    for name, trait in table.items():
        print(f"  by {name}: {found.groupby(trait).sum().to_dict()}")


if __name__ == "__main__":
    main()

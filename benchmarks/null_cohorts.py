"""How often does `cross_val_explain` find something where the label is unrelated to the bags?

python benchmarks/null_cohorts.py [METHOD ...]
"""

import sys
import warnings

import numpy as np
import pandas as pd

from stablemil import StableMIL
from stablemil.baselines import MILES, MeanLogistic, MiFV, SummaryForest
from stablemil.evaluation import cross_val_explain

N_COHORTS = 200
METHODS = {
    "StableMIL": StableMIL(n_starts=8, n_landmarks=100),
    "MeanLogistic": MeanLogistic(),
    "SummaryForest": SummaryForest(n_trees=30),
    "MILES": MILES(),
    "MiFV": MiFV(),
}
KINDS = ("plain", "patients", "sites", "patients and sites")


def null_cohort(kind, rng):
    """Bags, labels, patients and sites. Patients have a look, and sites a look and a case mix."""
    n_patients = rng.integers(30, 61) if "patients" in kind else rng.integers(40, 121)
    counts = rng.integers(1, 5, n_patients) if "patients" in kind else 1
    patients = np.repeat(np.arange(n_patients), counts)
    homes = np.arange(n_patients) % 3
    rates = np.array([0.2, 0.5, 0.8])[homes] if "sites" in kind else 0.5
    y = (rng.random(n_patients) < rates).astype(int)[patients]
    width = rng.choice([3, 10, 30])
    looks = np.zeros((len(y), width))
    if "patients" in kind:
        looks += rng.normal(size=(n_patients, width))[patients]
    if "sites" in kind:
        looks += rng.normal(0, 1.5, (3, width))[homes[patients]]
    bags = [look + rng.normal(size=(rng.integers(5, 15), width)) for look in looks]
    return bags, y, patients, homes[patients] if "sites" in kind else None


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name in sys.argv[1:] or METHODS:
        rows = []
        for seed in range(N_COHORTS):
            kind = KINDS[seed % len(KINDS)]
            bags, y, patients, sites = null_cohort(kind, np.random.default_rng(seed))
            found = cross_val_explain(METHODS[name], bags, y, groups=patients, sites=sites)
            rows.append({"kind": kind, "p": found.p_value})
        table = pd.DataFrame(rows)
        by_kind = (table.p < 0.05).groupby(table.kind).sum().to_dict()
        print(f"{name}: {sum(by_kind.values())} of {N_COHORTS} below 0.05; {by_kind}", flush=True)

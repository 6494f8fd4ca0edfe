"""Real slides whose hospital goes with the label in training: who still reads the tissue?

`python benchmarks/hospitals.py` needs the TCGA slides in `STABLEMIL_DATA`. Each repeat deals the
institutions into two groups, and trains on about 160 patients, of whom nine in ten come from the
group that goes with their label. It prints the AUC in percent on the other patients' slides:
"against" on those whose group goes against their label, and "balanced" on all of them, with the
four cells of label and group weighted equally.
"""

import argparse
import warnings
from collections.abc import Iterator
from typing import Any

import pandas as pd
from sklearn.metrics import roc_auc_score
from sklearn.utils.class_weight import compute_sample_weight

from stablemil import Bags, StableMIL
from stablemil.baselines import MeanLogistic
from stablemil.data import load_cohort
from stablemil.data.bags import Array
from stablemil.data.cohorts import TCGA
from stablemil.deep import AttentionMIL
from stablemil.experiments.cohort_studies import linked_split


def fitted(named: Bags, y: Array, seed: int) -> Iterator[tuple[str, Any]]:
    unnamed = Bags(list(named), patients=named.patients)
    yield "StableMIL, sites named", StableMIL(random_state=seed).fit(named, y)
    yield "StableMIL", StableMIL(random_state=seed).fit(unnamed, y)
    yield "MeanLogistic", MeanLogistic().fit(unnamed, y)
    yield "AttentionMIL", AttentionMIL(progress=False, random_state=seed).fit(unnamed, y)


def measure(cohort: str, seed: int) -> Iterator[dict[str, Any]]:
    bags, y = load_cohort(cohort)
    train, against = linked_split(bags, y, seed)
    test, truth, against = bags[~train], y[~train], against[~train]
    weights = compute_sample_weight("balanced", 2 * truth + against)
    for name, model in fitted(bags[train], y[train], seed):
        odds = model.decision_function(test)
        yield {
            "cohort": cohort,
            "method": name,
            "against": 100 * roc_auc_score(truth[against], odds[against]),
            "balanced": 100 * roc_auc_score(truth, odds, sample_weight=weights),
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    warnings.simplefilter("ignore", UserWarning)  # that the site predicts the label
    runs = pd.DataFrame(r for c in TCGA for seed in range(repeats) for r in measure(c, seed))
    print(runs.groupby(["cohort", "method"], sort=False).agg(["mean", "sem"]).round(1).to_string())

"""Audits of models that were fitted to real cohorts, and the cost of one on slides on disk.

STABLEMIL_DATA=... python benchmarks/audit_cohorts.py [ecg] [malaria] [slides]
"""

import resource
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from attention import Attention

from stablemil.baselines import SummaryForest
from stablemil.data import SlideBags, load_cohort
from stablemil.evaluation import audit_model
from stablemil.evaluation.protocols import make_folds


def audit_cohort(name):
    """Fit to half of the patients, and audit on the other half."""
    bags, y = load_cohort(name)
    train, test = make_folds(y, bags.patients, 2, seed=0)[0]
    models = {
        "ABMIL": Attention(n_epochs=10).fit(bags[train], y[train]).network,
        "SummaryForest": SummaryForest(random_state=0).fit(bags[train], y[train]),
    }
    for method, model in models.items():
        audit = audit_model(model, bags[test], y[test])
        truth = audit.instances.assign(cause=bags[test].instance_labels).groupby("concept").cause
        table = audit.concepts.assign(true_causes=truth.mean())
        shown = ["role", "goes_with", "lean", "stake", "defying_accuracy", "true_causes"]
        changed = np.average(audit.sites.calls_changed, weights=audit.sites.bags)
        print(f"{name}, {method}: accuracy {audit.accuracy:.2f}. {audit.verdict()}")
        print(f"Another site's look changes {changed:.0%} of the calls.")
        print(table[shown].round(2).to_string(), end="\n\n", flush=True)


def audit_slides(n_slides=100, n_patches=4000, width=512):
    """A lesion of 1% of the patches, and a mark of 2% that agrees with nine labels in ten."""
    rng = np.random.default_rng(0)
    tissues = rng.normal(size=(12, width)).astype(np.float32)
    y = np.arange(n_slides) % 2
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder) / f"{number}.npy" for number in range(n_slides)]
        for number, (path, label) in enumerate(zip(paths, y, strict=True)):
            kinds = rng.integers(2, 12, n_patches)
            kinds[: label * n_patches // 100] = 0
            if label != (number % 20 < 2):
                kinds[-n_patches // 50 :] = 1
            noise = rng.standard_normal((n_patches, width), dtype=np.float32)
            np.save(
                path, tissues[kinds] * np.where(kinds == 0, 0.3, 1)[:, None].astype("f4") + noise
            )
        slides = SlideBags(paths)
        attention = Attention(n_epochs=2).fit(slides, y)
        start = time.process_time()
        attention.decision_function(slides)
        middle = time.process_time()
        audit = audit_model(attention.network, slides, y)
        ratio = (time.process_time() - middle) / (middle - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{audit!r}\nThe audit costs {ratio:.0f} predictions; peak memory {peak:.1f} GB.")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for part in sys.argv[1:] or ("slides", "ecg", "malaria"):
        if part == "slides":
            audit_slides()
        else:
            audit_cohort(part)

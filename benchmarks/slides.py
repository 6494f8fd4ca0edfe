"""`StableMIL()` on whole slides: against attention MIL, its own size, and the floor.

`python benchmarks/slides.py FOLDER` writes 4 GB of simulated slides there, and runs each of PARTS.
It needs the `bench` extra, and Linux or macOS. Times are CPU seconds of one thread, and each fit
has a process of its own, since a peak of memory never falls.
"""

import argparse
import multiprocessing
import os
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from cohort import Cohort, write_slides
from sklearn.metrics import roc_auc_score

from stablemil.data.bags import Array
from stablemil.data.slides import SlideBags

# name: slides, patches, the agreement of site and label, and a draw
SETS = {
    "train": (500, 4_000, 0.85, 0),
    "unshifted": (200, 4_000, 0.85, 1),
    "shifted": (200, 4_000, 0.15, 2),
    "tenth": (500, 400, 0.85, 3),
}
PARTS = {
    "ours": ("StableMIL", "train", "unshifted", "shifted"),
    "peer": ("ABMIL", "train", "unshifted", "shifted"),
    "tenth": ("StableMIL", "tenth"),
}


def slides(folder: Path, name: str, share: float) -> tuple[SlideBags, Array]:
    count, *rest = SETS[name]
    folder = folder / f"{share:g}"
    sheet = write_slides(folder / name, Cohort().slides(round(share * count), *rest))
    paths = [folder / name / f"{slide}.h5" for slide in sheet.slide_id]
    return SlideBags(paths), sheet.label.to_numpy()


def peak_megabytes() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (1e6 if sys.platform == "darwin" else 1e3)


def floor_seconds(model: Any, bags: SlideBags) -> float:
    """Reading each file as it is stored, and each detector's three products in single precision."""
    import torch

    detectors = [detector.averaged() for detector in model.model_.rule.detectors]
    products = [
        [torch.tensor(v).float() for v in (d.view.axes, d.landmarks[:, :-1].T, d.alpha[..., 0])]
        for d in detectors
    ]
    x, start = torch.from_numpy(bags[0]), time.process_time()
    for path in bags.paths:
        with h5py.File(path) as file:
            file["features"][:]
        for block in x.split(1024):
            for axes, centres, weights in products:
                block @ axes @ centres @ weights
    return time.process_time() - start


def measure(folder: Path, share: float, method: str, train: str, *tests: str) -> float:
    """Print one fit's figures, and return its seconds."""
    if method == "ABMIL":
        from attention import Attention

        model: Any = Attention(n_epochs=20)
    else:
        from stablemil import StableMIL

        model = StableMIL(device="cpu", random_state=0)
    bags, y = slides(folder, train, share)
    idle, start = peak_megabytes(), time.process_time()
    model.fit(bags, y)
    seconds = time.process_time() - start
    print(f"{method} on {bags}")
    print(f"  fit: {seconds:.1f} s, peak {peak_megabytes():,.0f} MB ({idle:,.0f} before it)")
    for name in tests:
        bags, y = slides(folder, name, share)
        start = time.process_time()
        decisions = model.decision_function(bags)
        taken = time.process_time() - start
        line = (
            f"accuracy {np.mean((decisions > 0) == y):.3f}, AUC {roc_auc_score(y, decisions):.3f}"
        )
        if method == "StableMIL":
            line += f", {taken / floor_seconds(model, bags):.2f} times the floor"
        print(f"  {name}: {taken:.1f} s, {line}", flush=True)
    return seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--share", type=float, default=1, help="of the slides in each set")
    options = parser.parse_args()
    os.environ |= {f"{name}_NUM_THREADS": "1" for name in ("OMP", "MKL", "OPENBLAS")}
    seconds = {}
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for part in options.parts:
            for name in PARTS[part][1:]:
                slides(options.folder, name, options.share)
            seconds[part] = pool.submit(
                measure, options.folder, options.share, *PARTS[part]
            ).result()
    for slow, fast in (("peer", "ours"), ("ours", "tenth")):
        if slow in seconds and fast in seconds:
            print(f"{slow} / {fast}: {seconds[slow] / seconds[fast]:.1f} times the time")

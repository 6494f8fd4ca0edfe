"""`StableMIL()` on whole slides: against attention MIL, a second core, its own fits and the floor.

`python benchmarks/slides.py FOLDER PART...` writes the slides there, 3 GB for each 512 features,
and 10 GB more for the part `growth`.
It needs the `bench` extra and Linux or macOS, and a real cohort needs `STABLEMIL_DATA`. Times are
CPU seconds of one thread, except in the part `cores`. Each fit has a process of its own, since a
peak of memory never falls.
"""

import argparse
import multiprocessing
import os
import resource
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd
import torch
from cohort import Cohort, write_slides
from real_tiles import RealTiles
from sklearn.metrics import roc_auc_score

from stablemil import StableMIL
from stablemil.core.kernels import by_columns, product
from stablemil.data import SlideBags, toy_task
from stablemil.data.bags import Array
from stablemil.evaluation import cross_val_explain
from stablemil.stable.scorers import Kernel, merged

N_TRAIN, N_TEST, PATCHES, N_EPOCHS, PATIENCE = 500, 100, 4_000, 20, 3
# name: the agreement of site and label, and a draw
SETS = {"train": (0.9, 0), "unshifted": (0.9, 1), "shifted": (0.1, 2)}
TESTS = ("unshifted", "shifted")


def slides(options: Namespace, name: str) -> tuple[SlideBags, pd.DataFrame]:
    kind, width, seed = options.cohort, options.features, options.seed
    count, size = (options.slides, options.patches) if name == "train" else (N_TEST, PATCHES)
    source = Cohort(width, seed) if kind == "simulated" else RealTiles(kind, width, seed)
    shape = "" if (count, size) in ((N_TRAIN, PATCHES), (N_TEST, PATCHES)) else f"-{count}x{size}"
    folder = options.folder / f"{kind}-{width}-{seed}" / f"{name}{shape}"
    sheet = write_slides(folder, source.slides(count, size, *SETS[name]))
    return SlideBags([folder / f"{slide}.h5" for slide in sheet.slide_id]), sheet


def training_set(options: Namespace) -> tuple[SlideBags, Array]:
    """With its files in the page cache, so that no model pays for the disk."""
    bags, sheet = slides(options, "train")
    for path in bags.paths:
        path.read_bytes()
    return bags, sheet.label.to_numpy()


def apart(function: Callable[..., Any], *arguments: Any, threads: int = 1) -> Any:
    """Call it in a new process."""
    os.environ |= {f"{name}_NUM_THREADS": str(threads) for name in ("OMP", "MKL", "OPENBLAS")}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def timed(
    work: Callable[..., Any], *arguments: Any, clock: Callable[[], float] = time.process_time
) -> float:
    start = clock()
    work(*arguments)
    return clock() - start


def peak_gigabytes() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (1e9 if sys.platform == "darwin" else 1e6)


def ours() -> StableMIL:
    """After a small fit, as the first in a process also loads code."""
    toy = toy_task(random_state=0).train
    StableMIL(device="cpu", random_state=0).fit(toy.bags, toy.y)
    return StableMIL(device="cpu", random_state=0)


def show(name: str, seconds: float, model: Any, options: Namespace) -> float:
    print(f"{name}: fit in {seconds:.1f} s, peak {peak_gigabytes():.2f} GB")
    for test in TESTS:
        bags, sheet = slides(options, test)
        decisions = model.decision_function(bags)
        is_right = (decisions > 0) == sheet.label
        by_lesion = is_right.groupby(
            pd.cut(sheet.tumour, [-1, 0, 30, 200, PATCHES]), observed=False
        ).mean()
        area = roc_auc_score(sheet.label, decisions)
        print(f"  {test}: accuracy {is_right.mean():.2f}, AUC {area:.3f}")
        print(f"    with 0, to 30, to 200, more lesion patches: {by_lesion.round(2).tolist()}")
    return seconds


def floor(model: StableMIL, bags: SlideBags, x: torch.Tensor) -> None:
    """Read each file as it is stored, and do each distinct product of the model on `x`."""
    scorers, _ = merged([each.averaged() for each in model.model_.equation.scorers])
    keys = [each.projection.axes.tobytes() for each in scorers]
    pairs = list(zip(keys, scorers, strict=True))
    axes = {key: by_columns(torch.tensor(each.projection.axes).float()) for key, each in pairs}
    kernels = [
        (
            key,
            *(
                by_columns(torch.tensor(v).float())
                for v in (each.view.landmarks[:, :-1].T, each.columns)
            ),
        )
        for key, each in pairs
        if isinstance(each.view, Kernel)
    ]
    for path in bags.paths:
        with h5py.File(path) as file:
            file["features"][:]
        for block in x.split(1024):
            z = {key: product(block, matrix) for key, matrix in axes.items()}
            for key, centres, weights in kernels:
                product(product(z[key], centres), weights)


def fit_ours(options: Namespace) -> tuple[float, float]:
    """The seconds of a fit, and of the floor for its slides."""
    model, (train, y) = ours(), training_set(options)
    seconds = show("StableMIL", timed(model.fit, train, y), model, options)
    bags, _ = slides(options, "shifted")
    x = torch.from_numpy(bags[0])
    ratios = [timed(model.predict, bags) / timed(floor, model, bags, x) for _ in range(3)]
    least = timed(floor, model, train, torch.from_numpy(train[0]))
    print(f"  {model.describe()}\n  floor: {least:.1f} s. predict: {np.median(ratios):.2f} floors")
    return seconds, least


def fit_stopped(options: Namespace) -> float:
    from attention import Attention

    model = Attention(N_EPOCHS, patience=PATIENCE)
    return show("ABMIL, stopped early", timed(model.fit, *training_set(options)), model, options)


def fit_alone(options: Namespace, clock: Callable[[], float] = time.process_time) -> Array:
    """Seconds and peak gigabytes."""
    model = ours()
    return np.array([timed(model.fit, *training_set(options), clock=clock), peak_gigabytes()])


def study(options: Namespace) -> float:
    model, (bags, y) = ours(), training_set(options)
    return timed(
        lambda: cross_val_explain(model, bags, y).write_report(options.folder / "study.html")
    )


def growth(options: Namespace) -> None:
    for pair in (((500, 1_000), (5_000, 1_000)), ((100, 4_000), (100, 40_000))):
        found = []
        for count, size in pair:
            sized = Namespace(**vars(options) | {"slides": count, "patches": size})
            apart(slides, sized, "train")
            found.append(apart(fit_alone, sized))
            print(f"{count:,} slides of {size:,}: {found[-1][0]:.1f} s, {found[-1][1]:.2f} GB")
        print("  time and memory grow by", (found[1] / found[0]).round(1))


def run(parts: list[str], options: Namespace) -> None:
    if {"fit", "stopped", "evaluate"} & set(parts):
        fit, least = apart(fit_ours, options)
    if "stopped" in parts:
        print(f"Stopped early over our fit: {apart(fit_stopped, options) / fit:.1f}")
    if "evaluate" in parts:
        seconds = apart(study, options)
        print(f"A study: {seconds:.0f} s, {seconds / fit:.1f} fits, {seconds / least:.0f} floors")
    if "cores" in parts:
        one, two = (apart(fit_alone, options, time.perf_counter, threads=n)[0] for n in (1, 2))
        print(f"One core over two: {one / two:.2f} ({one:.1f} s and {two:.1f} s)")
    if "growth" in parts:
        growth(options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "parts", nargs="+", choices=["fit", "stopped", "evaluate", "cores", "growth"]
    )
    parser.add_argument("--cohort", choices=["colon", "malaria", "simulated"], default="colon")
    parser.add_argument("--features", type=int, default=512)
    parser.add_argument("--slides", type=int, default=N_TRAIN)
    parser.add_argument("--patches", type=int, default=PATCHES)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for name in SETS:
        apart(slides, options, name)
    run(options.parts, options)

"""How `StableMIL()` grows with the number of cells.

`python benchmarks/cytometry.py FOLDER` writes 3.5 GB of simulated FCS files there: 200 samples of
40 markers, with 10,000 cells each and with 100,000. A rare population is 0.1% of a negative sample,
and 0.5% of a positive one. It needs FlowIO to write them. Times are CPU seconds of one thread.
"""

import sys
import time
from array import array
from pathlib import Path

import flowio
import numpy as np
from slides import apart, ours, peak_gigabytes, timed

from stablemil import read_bags
from stablemil.core.outcomes import concordance

N_SAMPLES, N_MARKERS, N_TYPES, COFACTOR = 200, 40, 12, 5
LABELS = np.arange(N_SAMPLES) % 2


def write_samples(folder: Path, n_cells: int) -> None:
    rng = np.random.default_rng(0)
    centres = rng.choice([0.3, 2.0, 4.0], (N_TYPES + 1, N_MARKERS), p=[0.6, 0.25, 0.15])
    folder.mkdir(parents=True)
    for number, label in enumerate(LABELS):
        types = rng.choice(N_TYPES, n_cells, p=rng.dirichlet(np.full(N_TYPES, 3)))
        types[rng.random(n_cells) < (0.001, 0.005)[label] * rng.lognormal(0, 0.3)] = N_TYPES
        x = 0.5 * rng.standard_normal((n_cells, N_MARKERS), np.float32)
        x += centres[types] + rng.normal(0, 0.1, N_MARKERS)
        events = array("f", (COFACTOR * np.sinh(x)).tobytes())
        with (folder / f"{number:03}.fcs").open("wb") as file:
            flowio.create_fcs(file, events, [f"CD{n}" for n in range(N_MARKERS)])


def measure(folder: Path) -> float:
    start = time.process_time()
    bags, _ = read_bags(folder, arcsinh=COFACTOR)
    reading = time.process_time() - start
    model = ours()
    fitting = timed(model.fit, bags, LABELS)
    print(f"{bags}\n  read in {reading:.1f} s, fit in {fitting:.1f} s, {peak_gigabytes():.2f} GB")
    print(f"  fit over reading: {fitting / reading:.2f}")
    print(f"  held-out AUC {concordance(LABELS, model.out_of_fold_):.3f}. {model.describe()}")
    return reading + fitting


if __name__ == "__main__":
    seconds = []
    for n_cells in (10_000, 100_000):
        folder = Path(sys.argv[1], f"cells-{n_cells}")
        if not folder.exists():
            apart(write_samples, folder, n_cells)
        seconds.append(apart(measure, folder))
    print(f"Ten times the cells: {seconds[1] / seconds[0]:.1f} times the time")

"""`stablemil info` on a small table, over importing pandas and scikit-learn, by the clock."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd


def seconds(*command: str | Path) -> float:
    start = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - start


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        table, bag = Path(folder, "bags.csv"), np.arange(2000) // 20
        features = pd.DataFrame(np.random.default_rng(0).normal(size=(2000, 10))).add_prefix("f")
        features.assign(bag=bag, label=bag % 2).to_csv(table, index=False)
        floor = sys.executable, "-c", "import pandas, sklearn"
        ratios = [seconds("stablemil", "info", table) / seconds(*floor) for _ in range(5)]
    print(f"info over the imports: {np.median(ratios):.2f}")

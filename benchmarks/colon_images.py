"""From the 100 colon images to out-of-fold calls and a report, with the two commands of a user.

STABLEMIL_DATA=... python benchmarks/colon_images.py FOLDER

A second run in the same folder keeps the features.
"""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from stablemil.data.benchmarks import load_colon_cancer, load_colon_tissue

COMMANDS = (
    "embed images -o features --encoder timm/resnet18.a1_in1k --tile 62",
    "evaluate features --labels sheet.csv --pos-label tumour -m StableMIL"
    " --predictions p.csv --report r.html",
)
STABLEMIL = (sys.executable, "-c", "from stablemil.cli import main; main()")


def write_images(folder):
    """An image is labelled tumour if it holds an epithelial nucleus, as in the MIL papers."""
    bags, y = load_colon_cancer()
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for name, pixels in zip(bags.ids, load_colon_tissue(), strict=True):
        Image.fromarray(pixels).save(folder / "images" / f"{name}.png")
    sheet = pd.DataFrame({"slide_id": bags.ids, "label": np.where(y, "tumour", "normal")})
    sheet.to_csv(folder / "sheet.csv", index=False)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    write_images(folder)
    for command in COMMANDS:
        start = time.perf_counter()
        subprocess.run([*STABLEMIL, *command.split()], cwd=folder, check=True)
        print(f"stablemil {command}: {time.perf_counter() - start:.0f} s", flush=True)
    calls = pd.read_csv(folder / "p.csv")
    print(f"Out-of-fold accuracy: {(calls['call'] == calls['label']).mean():.2f}")
    print(f"Report: {(folder / 'r.html').stat().st_size / 1e6:.1f} MB")

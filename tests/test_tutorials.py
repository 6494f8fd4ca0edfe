"""The ways into a tutorial that its own example does not take."""

import re
from pathlib import Path

import h5py
import matplotlib.pyplot as plt
import nbformat
import numpy as np
import pandas as pd

SLIDES = Path(__file__).parents[1] / "nbs/tutorials/03_slides_from_several_hospitals.ipynb"


def write_study(folder):
    rng = np.random.default_rng(0)
    sheet = pd.DataFrame({"slide_id": [f"S{n:03}" for n in range(36)], "case_id": range(36)})
    sheet["site"], sheet["label"] = ["east", "north", "west"] * 12, ["tumour", "normal"] * 18
    (folder / "features").mkdir(parents=True)
    for name, label in zip(sheet.slide_id, sheet.label, strict=True):
        features = rng.normal(size=(16, 4))
        features[:3, 0] += 6 * (label == "tumour")
        with h5py.File(folder / "features" / f"{name}.h5", "w") as file:
            file["features"], file["coords"] = features, 256 * np.argwhere(np.ones((4, 4)))
    sheet.to_csv(folder / "labels.csv", index=False)


def test_the_slides_tutorial_runs_on_your_own_features(tmp_path, monkeypatch):
    cells = nbformat.read(SLIDES, 4).cells

    def place(words):
        return next(n for n, cell in enumerate(cells) if words in cell.source)

    way_in = place("With features of your own")
    own = cells[place("## Read the folder") : place("skip this section")]
    steps = [cells[way_in + 1].source, re.search(r"set `(.*?)`", cells[way_in].source)[1]]
    steps += [cell.source for cell in own if cell.cell_type == "code"]
    write_study(tmp_path / "study")
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(steps), names)
    plt.close("all")
    assert set(names["results"].site) == {"east", "north", "west"}
    assert names["evidence"].nlargest(3, "score").position.max() < 3

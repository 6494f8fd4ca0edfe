"""A simulated cohort of slides, with the traits that make real patch features hard.

- Features are correlated, with a slowly decaying spectrum, and stored as float16.
- Each slide is its own mix of 16 normal tissues, and has an offset of its own.
- A third of the slides carry an artefact, which looks stranger than tumour and means nothing.
- Tumour is a variant of one normal tissue. A positive slide has from 5 patches of it to a fifth of
  all its patches, evenly on a log scale.
- There are two sites. Each has a stain, which moves all patches, and a tissue that it samples more.
  `agreement` is the share of slides whose site goes with their label.

Distances are in standard deviations of the variation within a tissue.
"""

from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np
import pandas as pd

from stablemil.data.bags import Array

N_TISSUES, N_ARTEFACTS, LEADING = 16, 4, 32


class Cohort:
    """The tissues, the tumour and the stains that one `seed` gives."""

    def __init__(self, n_features: int = 512, seed: int = 0) -> None:
        rng, self.seed = np.random.default_rng(seed), seed
        leading = np.arange(n_features) < LEADING

        def step(length: float) -> Array:
            """Half of it lies in the leading directions, and half anywhere."""
            parts = rng.normal(size=(2, n_features)) * [leading, np.ones(n_features)]
            direction = (parts / np.linalg.norm(parts, axis=1, keepdims=True)).sum(0)
            return length * direction / np.linalg.norm(direction)

        tissues = rng.normal(size=(N_TISSUES, n_features)) * leading
        artefacts = [tissues[i + 1] + step(14) for i in range(N_ARTEFACTS)]
        self.centres = np.vstack([tissues, artefacts, tissues[0] + step(8)]).astype(np.float32)
        self.stain = step(5)
        rotation = np.linalg.qr(rng.normal(size=(n_features, n_features)))[0]
        self.mixing = (rotation / np.sqrt(1 + np.arange(n_features) / 8)[:, None]).astype("f4")

    def slide(
        self, size: int, n_tumour: int, site: int, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """The features of one slide, and which of its patches are tumour."""
        shares = rng.dirichlet(1 + 3 * (np.arange(N_TISSUES) == N_TISSUES - 1 - site))
        kinds = rng.choice(N_TISSUES, size, p=shares)
        if rng.random() < 1 / 3:
            kinds[rng.random(size) < rng.uniform(0.001, 0.02)] = N_TISSUES + rng.choice(N_ARTEFACTS)
        kinds[rng.choice(size, n_tumour, replace=False)] = -1
        x = rng.standard_normal((size, len(self.stain)), np.float32) + self.centres[kinds]
        x += 0.4 * rng.normal(size=len(self.stain)) + (site - 0.5) * self.stain
        return (x @ self.mixing).astype(np.float16), kinds == -1

    def slides(
        self, count: int, size: int, agreement: float, draw: int
    ) -> Iterator[tuple[Array, Array, int]]:
        """(features, is tumour, site) for each slide. Every second one is positive."""
        rng = np.random.default_rng([self.seed, draw])
        for label in np.arange(count) % 2:
            site = int(label if rng.random() < agreement else 1 - label)
            n_tumour = round(5 * (size / 5 / 5) ** rng.random())
            yield *self.slide(size, label * n_tumour, site, rng), site


def write_slides(folder: Path, slides: Iterator[tuple[Array, Array, int]]) -> pd.DataFrame:
    """Write one .h5 per slide and a sheet, unless they are there. Return the sheet."""
    sheet = folder / "sheet.csv"
    if not sheet.exists():
        folder.mkdir(parents=True, exist_ok=True)
        rows = []
        for number, (features, is_tumour, site) in enumerate(slides):
            with h5py.File(folder / f"slide{number:05}.h5", "w") as file:
                file["features"] = features
            rows.append((f"slide{number:05}", int(is_tumour.any()), site, is_tumour.sum()))
        pd.DataFrame(rows, columns=["slide_id", "label", "site", "tumour"]).to_csv(
            sheet, index=False
        )
    return pd.read_csv(sheet)

"""Slides put together from the features of real tiles or cells, with a site that misleads.

- The source's bags (images or smears) are split in two, one half for training and one for testing.
- They are also split into two sites, along the direction in which their healthy instances differ
  most. So a site's look is a real difference, such as that of a stain.
- A slide's healthy patches come from `SOURCES` of its site's bags, in shares of its own.
- A positive slide also holds a lesion of instances that the source marks as causes, from either
  site. It has from 5 patches to 30% of them, evenly on a log scale.
- Each patch is moved by part of the difference between two healthy ones, so that none repeats.
- Features beyond the source's own are rectified random mixtures of them.

`agreement` is the share of slides whose site goes with their label.
"""

from collections.abc import Iterator

import numpy as np

from stablemil.data import load_cohort
from stablemil.data.bags import Array

SOURCES, JITTER, LARGEST = 6, 0.25, 0.3


class RealTiles:
    """The pools that a real cohort with instance labels gives."""

    def __init__(self, name: str, n_features: int, seed: int = 0) -> None:
        bags, _ = load_cohort(name)
        mixing = np.random.default_rng(seed).normal(size=(bags.n_features, n_features))
        more = (bags.matrix - bags.matrix.mean(axis=0)) @ mixing / np.sqrt(bags.n_features)
        self.x = np.c_[bags.matrix, more.clip(min=0)][:, :n_features].astype(np.float32)
        self.owners, self.seed = bags.owners, seed
        self.is_cause = np.asarray(bags.instance_labels, bool)
        healthy = [self.x[(self.owners == bag) & ~self.is_cause] for bag in range(len(bags))]
        self.donors = np.flatnonzero([len(each) >= 20 for each in healthy])
        means = np.array([healthy[bag].mean(axis=0) for bag in self.donors])
        means -= means.mean(axis=0)
        look = means @ np.linalg.svd(means, full_matrices=False)[2][0]
        self.sites = look > np.median(look)
        self.is_test = np.random.default_rng(seed).permutation(len(bags)) % 2 == 1

    def slides(
        self, count: int, size: int, agreement: float, draw: int
    ) -> Iterator[tuple[Array, Array, int]]:
        """(features, is lesion, site) for each slide. Draw 0 is for training."""
        rng = np.random.default_rng([self.seed, draw])
        half = self.is_test == (draw > 0)
        causes = np.flatnonzero(self.is_cause & half[self.owners])
        for label in np.arange(count) % 2:
            site = int(label if rng.random() < agreement else 1 - label)
            shares = np.zeros(len(half))
            donors = rng.choice(self.donors[(self.sites == site) & half[self.donors]], SOURCES)
            shares[donors] = rng.dirichlet(np.full(SOURCES, 2.0))
            chances = shares[self.owners] * ~self.is_cause
            rows, a, b = rng.choice(len(self.x), (3, size), p=chances / chances.sum())
            extent = round(5 * (LARGEST * size / 5) ** rng.random())
            is_lesion = rng.permutation(size) < label * extent
            rows[is_lesion] = rng.choice(causes, is_lesion.sum())
            features = self.x[rows] + JITTER * (self.x[a] - self.x[b])
            yield features.astype(np.float16), is_lesion, site

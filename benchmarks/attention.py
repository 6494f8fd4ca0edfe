"""torchmil's ABMIL as a peer: its default network, trained with Adam on one bag a step."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Self

import numpy as np
import torch
from sklearn.model_selection import train_test_split
from torchmil.models import ABMIL

from stablemil.data.bags import Array, Bags

VALIDATION = 0.15


class Attention:
    """It reads bags through the same `Bags` as our methods, so reading costs both the same.

    With a `patience`, it stops when the loss on held-back bags has not fallen for as many epochs,
    and keeps the best network.
    """

    def __init__(
        self, n_epochs: int, learning_rate: float = 1e-3, patience: int | None = None
    ) -> None:
        self.n_epochs, self.learning_rate, self.patience = n_epochs, learning_rate, patience

    def epochs(self, bags: Bags, y: Array) -> Iterator[int]:
        """Train, and pause after each epoch."""
        torch.manual_seed(0)
        rng, labels = np.random.default_rng(0), torch.tensor(y, dtype=torch.float32)
        self.network = ABMIL(in_shape=bags.instance_shape)
        optimiser = torch.optim.Adam(self.network.parameters(), self.learning_rate)
        for epoch in range(self.n_epochs):
            for i in rng.permutation(len(bags)):
                _, losses = self.network.compute_loss(labels[i, None], _batch(bags[i]))
                optimiser.zero_grad()
                sum(losses.values()).backward()
                optimiser.step()
            yield epoch

    def fit(self, bags: Bags, y: Array) -> Self:
        if self.patience is None:
            list(self.epochs(bags, y))
            return self
        rows = np.arange(len(y))
        train, held = train_test_split(rows, test_size=VALIDATION, stratify=y, random_state=0)
        losses: list[float] = []
        for epoch in self.epochs(bags[train], y[train]):
            margins = self.decision_function(bags[held]) * (2 * y[held] - 1)
            losses.append(np.logaddexp(0, -margins).mean())
            if np.argmin(losses) == epoch:
                best = deepcopy(self.network)
            if epoch - np.argmin(losses) >= self.patience:
                break
        self.network = best
        return self

    @torch.no_grad()
    def decision_function(self, bags: Bags) -> Array:
        return np.array([self.network(_batch(bag)).item() for bag in bags])


def _batch(bag: Array) -> torch.Tensor:
    return torch.from_numpy(bag).float()[None]

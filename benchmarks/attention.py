"""torchmil's ABMIL as a peer: its default network, trained with Adam on one bag a step."""

from typing import Self

import numpy as np
import torch
from torchmil.models import ABMIL

from stablemil.data.bags import Array, Bags


class Attention:
    """It reads bags through the same `Bags` as our methods, so reading costs both the same."""

    def __init__(self, n_epochs: int, learning_rate: float = 1e-3) -> None:
        self.n_epochs, self.learning_rate = n_epochs, learning_rate

    def fit(self, bags: Bags, y: Array) -> Self:
        torch.manual_seed(0)
        rng, labels = np.random.default_rng(0), torch.tensor(y, dtype=torch.float32)
        self.network = ABMIL(in_shape=bags.instance_shape)
        optimiser = torch.optim.Adam(self.network.parameters(), self.learning_rate)
        for _ in range(self.n_epochs):
            for i in rng.permutation(len(bags)):
                _, losses = self.network.compute_loss(labels[i, None], _batch(bags[i]))
                optimiser.zero_grad()
                sum(losses.values()).backward()
                optimiser.step()
        return self

    @torch.no_grad()
    def decision_function(self, bags: Bags) -> Array:
        return np.array([self.network(_batch(bag)).item() for bag in bags])


def _batch(bag: Array) -> torch.Tensor:
    return torch.from_numpy(bag).float()[None]

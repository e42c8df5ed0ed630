"""Models that carry their own optimizer, data and loss, so that any two loops can be compared on them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, TensorDataset

_MOST_REPLICAS = 8  # each of which finds data for all the steps


class ParityModel(ABC, nn.Module):
    """What `assert_parity`, `Task.of` and `Trainer.fit` take in place of a Task.

    Attributes:
        batch_size: for `get_dataloader` to use.
        num_steps: the updates that are compared, or made by a Trainer with no limit.
    """

    batch_size: int = 1
    num_steps: int = 1

    @abstractmethod
    def get_optimizer(self) -> Optimizer:
        """A new optimizer of this model's parameters."""

    @abstractmethod
    def get_dataloader(self) -> DataLoader[Any]:
        """A loader of `(x, y)` batches."""

    @abstractmethod
    def get_loss_function(self) -> Callable[[Any, Any], Tensor]:
        """`loss(output, target)`."""


class ConvNet(ParityModel):
    """Two convolutions and three linear layers, on random 3×32×32 images that are the same at every call."""

    batch_size = 4
    num_steps = 1000

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 6, 5)
        self.conv2 = nn.Conv2d(6, 16, 5)
        self.fc1 = nn.Linear(400, 120)
        self.fc2 = nn.Linear(120, 84)
        self.fc3 = nn.Linear(84, 10)

    def forward(self, x: Tensor) -> Tensor:
        for convolution in (self.conv1, self.conv2):
            x = F.max_pool2d(convolution(x).relu(), 2)
        return self.fc3(self.fc2(self.fc1(x.flatten(1)).relu()).relu())

    def get_optimizer(self) -> Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1e-4)

    def get_dataloader(self) -> DataLoader[Any]:
        count, generator = self.num_steps * self.batch_size * _MOST_REPLICAS, torch.Generator().manual_seed(1)
        images = torch.rand(count, 3, 32, 32, generator=generator)
        labels = torch.randint(10, (count,), generator=generator)
        return DataLoader(TensorDataset(images, labels), batch_size=self.batch_size, num_workers=2)

    def get_loss_function(self) -> Callable[[Any, Any], Tensor]:
        return F.cross_entropy

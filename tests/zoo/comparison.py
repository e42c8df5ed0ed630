"""A hand-written loop, and how far a run ends from it."""

import random
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import default_collate

from tests.support import loss_of


class Errors(NamedTuple):
    """Relative errors: of the change in all weights together, of the worst buffer, and of the worst loss."""

    update: float
    buffers: float
    losses: float

    def within(self, tolerance):
        return all(error <= tolerance for error in self)


class PlainLoop:
    """Trains the Task itself for one epoch, so the run that it is compared with needs a Task of its own."""

    def __init__(self, task):
        model, start = task.model.train(), _weights(task.model)
        optimizer = task.optimizer([p for p in model.parameters() if p.requires_grad])
        random.seed(task.seed)
        np.random.seed(task.seed)
        torch.manual_seed(task.seed)
        self.losses = []
        for first in range(0, len(task.train_data), task.batch_size):
            batch = (task.collate or default_collate)(task.train_data[first : first + task.batch_size])
            loss = loss_of(task, model, batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            self.losses.append(loss.item())
        self.weights, self.buffers = _weights(model), dict(model.named_buffers())
        self.distance = (self.weights - start).norm().item()
        assert 0 < self.distance < float("inf"), f"The plain loop moved the weights by {self.distance}."

    def errors_of(self, run):
        buffers = dict(run.model.named_buffers())
        assert buffers.keys() == self.buffers.keys()
        return Errors(
            (_weights(run.model) - self.weights).norm().item() / self.distance,
            _worst((buffers[name], expected) for name, expected in self.buffers.items()),
            _worst(zip(run.losses, self.losses, strict=True)),
        )


def _weights(model):
    return torch.cat([p.detach().double().flatten() for p in model.parameters()])


def _worst(pairs):
    errors = [0.0]
    for pair in pairs:
        found, expected = (torch.as_tensor(value, dtype=torch.float64) for value in pair)
        if found.shape != expected.shape:
            return float("inf")
        if not torch.equal(found, expected):
            errors.append(((found - expected).norm() / expected.norm().clamp(min=1e-2)).item())
    return float(np.max(errors))  # Python's max would drop a NaN

"""Models that are quick to run and hungry for memory, and budgets relative to what this process holds."""

import torch
from torch import nn

from tests.support import fit, make_task
from truefit.memory import gauge, heap

CPU = torch.device("cpu")


class Hungry(nn.Module):
    """Keeps 8 × `width` bytes for each number of its input until the backward pass."""

    def __init__(self, width, norm=False):
        super().__init__()
        self.linear, self.width = nn.Linear(4, 4), width
        self.norm = nn.BatchNorm1d(4) if norm else nn.Identity()

    def forward(self, inputs):
        hidden = self.norm(self.linear(inputs))
        return inputs + (hidden[..., None] * inputs.new_ones(self.width)).sin().mean(-1)


def hungry(blocks=4, width=25_000, norm=False):
    torch.manual_seed(0)
    return nn.Sequential(*(Hungry(width, norm) for _ in range(blocks))).double()


def room_for(size):
    fit(make_task(), memory="100GB")  # loads what a first run loads
    heap.release(CPU, collect=True)
    return gauge.used(CPU) + int(size)

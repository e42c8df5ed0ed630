"""Plans and models that the tests of several processes share."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from truefit import Plan

STAGES = Plan(layers_per_stage=(1, 1), micro_batch=3)
REPLICAS = Plan(replicas=2)
SHARDS = Plan(replicas=2, shard=True, micro_batch=2)
GRID = Plan(layers_per_stage=(1, 1), replicas=2, shard=True, micro_batch=2, recompute=True)

every_layout = pytest.mark.parametrize(
    "plan", [STAGES, REPLICAS, SHARDS, GRID], ids=["stages", "replicas", "shards", "grid"]
)


class Block(nn.Module):
    def __init__(self, width=5):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(width), nn.Linear(width, width)

    def forward(self, x):
        return x + self.linear(self.norm(x)).tanh()


class TiedModel(nn.Module):
    """A language model whose output layer is its embedding."""

    def __init__(self, blocks=2, vocabulary=7, width=5):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(blocks))
        self.head = nn.Linear(width, vocabulary)
        self.head.weight = self.embedding.weight
        self.double()

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def adamw(parameters):
    """Its decay moves a parameter whose gradient is zero, and not one that has none."""
    return torch.optim.AdamW(parameters, lr=0.01, weight_decay=0.1, eps=1e-3)


def contrastive(output, target):
    return F.cross_entropy(output @ output.T, torch.arange(len(output))) + F.cross_entropy(output, target).sqrt()

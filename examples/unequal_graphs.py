"""Classifies graphs of 20 to 4,000 nodes by the rule that grew them.

python examples/unequal_graphs.py budget   # batches of 128 graphs inside 650 MB, which a plain loop exceeds
python examples/unequal_graphs.py fixed    # batches of one shape, for a model that is compiled once
"""

import sys
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, RandomSampler
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GINConv, global_mean_pool
from torch_geometric.utils import degree, to_undirected

import truefit
from truefit.graphs import FixedSizeCollater, FixedSizeOptions, StreamPackingSampler

RULES, WIDTH = 3, 96


def grow(rule: int) -> Data:
    """Each node links to two earlier ones: any, mostly the first, or mostly the latest."""
    nodes = min(int(20 / torch.rand(()).item()), 4000)
    new = torch.arange(1, nodes).repeat(2)
    earlier = (new * torch.rand(len(new)) ** (1.0, 2.5, 0.2)[rule]).long().minimum(new - 1)
    edges = to_undirected(torch.stack([new, earlier]), num_nodes=nodes)
    degrees = degree(edges[0], nodes, torch.long).clamp(max=15)
    return Data(F.one_hot(degrees, 16).float(), edges, y=torch.tensor([rule]))


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Linear(16, WIDTH), nn.Linear(WIDTH, RULES)
        self.layers = nn.ModuleList(
            GINConv(
                nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
            )
            for _ in range(4)
        )

    def forward(self, graphs: Batch) -> torch.Tensor:
        nodes = self.embed(graphs.x)
        for layer in self.layers:
            nodes = nodes + layer(nodes, graphs.edge_index)
        # With no size, pooling would read batch.max() into Python, which a compiler cannot follow.
        return self.head(global_mean_pool(nodes, graphs.batch, size=graphs.num_graphs))


class CompiledOnce(truefit.Callback):
    """Makes any compilation after the first update an error."""

    def __init__(self, stack: ExitStack) -> None:
        self.stack = stack

    def on_update(self, run: truefit.Run) -> None:
        if run.steps == 1:
            self.stack.enter_context(torch.compiler.set_stance("fail_on_recompile"))


def task_on(train: object, test: list[Data], **options: Any) -> truefit.Task:
    metrics = {"accuracy": lambda logits, labels: logits.argmax(1) == labels}
    return truefit.Task(Classifier(), train, test, loss=F.cross_entropy, metrics=metrics, **options)


def in_a_budget(train: list[Data], test: list[Data]) -> None:
    print(truefit.Trainer(max_epochs=4, memory="650MB").fit(task_on(train, test, batch_size=128)))


def decay(optimizer: torch.optim.Optimizer, total_steps: int) -> torch.optim.lr_scheduler.LinearLR:
    """A packed batch may be one large graph, whose gradient is noisy."""
    return torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_steps)


def with_fixed_size(train: list[Data], test: list[Data]) -> None:
    size = FixedSizeOptions(num_nodes=4200, num_edges=16_800, num_graphs=65)
    sampler = StreamPackingSampler(train, 64, 4199, 16_799, base_sampler=RandomSampler(train))
    loader = DataLoader(train, batch_sampler=sampler, collate_fn=FixedSizeCollater(size))
    with ExitStack() as stack:
        trainer = truefit.Trainer(max_epochs=2, callbacks=[CompiledOnce(stack)])
        run = trainer.fit(task_on(loader, test, scheduler=decay), truefit.Plan(compile=True))
    print(run)
    print(f"All {run.steps} updates ran the code that was compiled for the first.")


if __name__ == "__main__":
    ways = {"budget": in_a_budget, "fixed": with_fixed_size}
    if len(sys.argv) != 2 or sys.argv[1] not in ways:
        raise SystemExit(__doc__)
    torch.manual_seed(0)
    graphs = [grow(number % RULES) for number in range(1280)]
    ways[sys.argv[1]](graphs[:1024], graphs[1024:])

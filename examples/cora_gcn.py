"""Trains Kipf and Welling's two-layer GCN on the Cora citation graph, with 5 seeds. They report 81.5%.

python examples/cora_gcn.py cora.npz

The file holds x, y, edge_index, train_mask, val_mask and test_mask. Cora is by McCallum et al. (2000) and Sen et al.
(2008), and this split of it by Yang, Cohen and Salakhutdinov (2016).
"""

import statistics
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric.data import Data
from torch_geometric.nn import GCNConv

import truefit


class GCN(nn.Module):
    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.first, self.second = GCNConv(features, 16), GCNConv(16, classes)
        self.dropout = nn.Dropout(0.5)

    def forward(self, graph: Data) -> torch.Tensor:
        hidden = self.first(self.dropout(graph.x), graph.edge_index).relu()
        return self.second(self.dropout(hidden), graph.edge_index)


def read(path: str) -> Data:
    with np.load(path) as arrays:
        graph = Data(**{name: torch.from_numpy(array) for name, array in arrays.items()})
    graph.x = F.normalize(graph.x.float(), p=1)
    graph.y, graph.edge_index = graph.y.long(), graph.edge_index.long()
    return graph


def step(model: GCN, graph: Data) -> torch.Tensor:
    nodes = graph.train_mask if model.training else graph.val_mask
    return F.cross_entropy(model(graph)[nodes], graph.y[nodes])


def test_accuracy(graph: Data, seed: int) -> float:
    torch.manual_seed(seed)
    model = GCN(graph.num_features, int(graph.y.max()) + 1)

    def adam(_: list[nn.Parameter]) -> torch.optim.Adam:
        decayed = {"params": model.first.parameters(), "weight_decay": 5e-4}
        return torch.optim.Adam([decayed, {"params": model.second.parameters()}], lr=0.01)

    task = truefit.Task(model, graph, step=step, optimizer=adam, seed=seed)
    trainer = truefit.Trainer(max_epochs=200, progress=False)
    trainer.fit(task)
    metrics = {"accuracy": lambda logits, labels: (logits.argmax(1) == labels)[graph.test_mask]}
    return trainer.evaluate(replace(task, val_data=graph, metrics=metrics))["accuracy"]


if __name__ == "__main__":
    if len(sys.argv) != 2 or not Path(sys.argv[1]).is_file():
        raise SystemExit(__doc__)
    cora, accuracies = read(sys.argv[1]), []
    for seed in range(5):
        accuracies.append(test_accuracy(cora, seed))
        print(f"Seed {seed}: {accuracies[-1]:.1%}", flush=True)
    print(f"Mean test accuracy: {statistics.mean(accuracies):.1%}")

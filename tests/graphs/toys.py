"""Tiny graphs of unequal size, and a network with a place for the layer under test."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.nn import GCNConv, global_mean_pool

from tests.support import assert_same_state, fit, make_task, plain_loop

# Nodes and edges. Some have no edge, and one has a single node.
SIZES = ((4, 6), (9, 14), (3, 0), (1, 0), (6, 20), (5, 3), (12, 9), (2, 0), (7, 7))
LINK = ("user", "likes", "item")


def graph(nodes, edges):
    return Data(
        x=torch.randn(nodes, 3, dtype=torch.float64),
        edge_index=torch.randint(max(nodes, 1), (2, edges)),
        edge_attr=torch.randn(edges, 2, dtype=torch.float64),
        y=torch.randint(3, (1,)),
        node_label=torch.randint(3, (nodes,)),
        edge_label=torch.randint(3, (edges,)),
        chosen=torch.rand(nodes) < 0.4,
    )


def graphs(sizes=SIZES, target="y"):
    torch.manual_seed(1)
    made = [graph(*size) for size in sizes]
    for each in made:
        each.y = each[target]
    return made


def shops(sizes=((3, 2, 4), (1, 4, 2), (4, 1, 0), (2, 5, 7), (5, 3, 3), (2, 2, 1))):
    """Users, items, and edges from the first to the second."""
    torch.manual_seed(1)
    made = []
    for users, items, edges in sizes:
        shop = HeteroData()
        shop["user"].x, shop["item"].x = torch.randn(users, 3).double(), torch.randn(items, 3).double()
        shop["item"].y = torch.randint(3, (items,))
        shop[LINK].edge_index = torch.stack([torch.randint(max(count, 1), (edges,)) for count in (users, items)])
        made.append(shop)
    return made


class Network(nn.Module):
    """`use(layer, nodes, batch)` comes between two convolutions. The output has a row for each of `level`."""

    def __init__(self, level="graphs", layer=None, use=lambda layer, nodes, batch: nodes):
        torch.manual_seed(0)
        super().__init__()
        self.convolutions = nn.ModuleList([GCNConv(3, 4), GCNConv(4, 3)])
        self.level, self.layer, self.use = level, layer, use
        self.double()

    def forward(self, batch):
        nodes = self.convolutions[0](batch.x, batch.edge_index).tanh()
        nodes = self.convolutions[1](self.use(self.layer, nodes, batch), batch.edge_index)
        if self.level == "edges":
            return nodes[batch.edge_index[0]] * nodes[batch.edge_index[1]]
        return nodes if self.level == "nodes" else global_mean_pool(nodes, batch.batch)


def by_graph(model, batch):
    return F.cross_entropy(model(batch), batch.y)


def task_of(model=None, data=None, val_data=None, **options):
    options = ({} if "loss" in options else {"step": by_graph}) | {"batch_size": 6} | options
    return make_task(model or Network(), graphs() if data is None else data, val_data, **options)


def plain(task, epochs=2):
    """A hand-written loop's model and losses, on batches that PyG has collated."""
    step = task.step or (lambda model, batch: task.loss(model(batch), batch.y))
    return plain_loop(replace(task, loss=None, step=step, collate=task.collate or Batch.from_data_list), epochs)


def assert_exact(task, plan):
    model, losses = plain(task, 1)
    run = fit(task, plan)
    torch.testing.assert_close(run.losses, losses, rtol=1e-9, atol=1e-9)
    assert_same_state(task.model, model, 1e-9)

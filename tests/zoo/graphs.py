"""Batches of small graphs of unequal size. They have no dropout, whose masks a split of graphs does not keep."""

import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric import nn as gnn
from torch_geometric.data import Batch

from tests.graphs.toys import graph
from tests.zoo.case import ROWS, case, task


class Network(nn.Module):
    def __init__(self, layer, norm=nn.Identity):
        super().__init__()
        self.layers = nn.ModuleList([layer(3, 8), layer(8, 8)])
        self.norms, self.head = nn.ModuleList(norm(8) for _ in self.layers), nn.Linear(8, 3)

    def forward(self, batch):
        nodes = batch.x
        for layer, norm in zip(self.layers, self.norms, strict=True):
            nodes = norm(layer(nodes, batch.edge_index)).tanh()
        return self.head(nodes)


def on_graphs(model, step):
    data = [graph(*size) for size in torch.randint(2, 8, (ROWS, 2)).tolist()]
    return task(model, data, step=step, collate=Batch.from_data_list)


def by_graph(model, batch):
    return F.cross_entropy(gnn.global_mean_pool(model(batch), batch.batch), batch.y)


@case("graphs")
def gcn():
    return on_graphs(Network(gnn.GCNConv), by_graph)


@case("graphs")
def gat_on_chosen_nodes():
    def step(model, batch):
        return F.cross_entropy(model(batch)[batch.chosen], batch.node_label[batch.chosen])

    return on_graphs(Network(lambda inputs, outputs: gnn.GATConv(inputs, outputs // 2, heads=2)), step)


@case("graphs")
def sage_on_edges():
    def step(model, batch):
        nodes, (source, target) = model(batch), batch.edge_index
        return F.cross_entropy(nodes[source] * nodes[target], batch.edge_label)

    return on_graphs(Network(gnn.SAGEConv), step)


@case("graphs", batch_norm=True)
def gin():
    return on_graphs(Network(lambda *sizes: gnn.GINConv(nn.Linear(*sizes)), nn.BatchNorm1d), by_graph)

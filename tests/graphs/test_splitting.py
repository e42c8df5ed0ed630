import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric import nn as gnn
from torch_geometric.utils import negative_sampling, scatter, structured_negative_sampling, to_dense_batch

from tests.graphs.toys import LINK, Network, assert_exact, graphs, shops, task_of
from tests.support import fit
from truefit import Plan, verify

PLANS = [Plan(micro_batch=1), Plan(micro_batch=4, recompute=True), Plan(micro_nodes=12, micro_edges=20)]


def summed(model, batch):
    return F.cross_entropy(model(batch), batch.y, reduction="sum")


def three_levels(model, batch):
    nodes = model(batch)
    edges = nodes[batch.edge_index[0]] - nodes[batch.edge_index[1]]
    return (
        F.cross_entropy(gnn.global_add_pool(nodes, batch.batch), batch.y)
        + F.cross_entropy(nodes[batch.chosen], batch.node_label[batch.chosen])
        + 0.3 * F.cross_entropy(edges, batch.edge_label)
    )


STEPS = {
    "three levels": ("nodes", "y", three_levels),
    "by num_graphs": ("graphs", "y", lambda model, batch: summed(model, batch) / batch.num_graphs),
    "by num_nodes": ("nodes", "node_label", lambda model, batch: summed(model, batch) / batch.num_nodes),
    "by num_edges": ("edges", "edge_label", lambda model, batch: summed(model, batch) / batch.num_edges),
    "stated count": ("edges", "edge_label", lambda model, batch: (summed(model, batch), len(batch.y))),
}


@pytest.mark.parametrize("plan", PLANS[::2], ids=repr)
@pytest.mark.parametrize(("level", "target", "step"), STEPS.values(), ids=STEPS)
def test_each_term_has_its_own_denominator(level, target, step, plan):
    assert_exact(task_of(Network(level), graphs(target=target), step=step), plan)


@pytest.mark.parametrize("loss", [F.cross_entropy, lambda out, y: F.cross_entropy(out, y).sqrt()], ids=["mean", "root"])
@pytest.mark.parametrize(("level", "target"), [("graphs", "y"), ("nodes", "node_label"), ("edges", "edge_label")])
def test_a_loss_gets_the_output_and_y(level, target, loss):
    assert_exact(task_of(Network(level), graphs(target=target), loss=loss), Plan(micro_batch=2))


def attend(layer, nodes, batch):
    dense, real = to_dense_batch(nodes, batch.batch)
    return layer(dense, dense, dense, key_padding_mask=~real)[0][real]


def keep_the_best(layer, nodes, batch):
    best, *_, chosen, _ = layer(nodes, batch.edge_index, batch=batch.batch)
    return nodes.index_add(0, chosen, best)


APART = {
    "GraphNorm": (lambda: gnn.GraphNorm(4), lambda layer, nodes, batch: layer(nodes, batch.batch)),
    "GATConv": (lambda: gnn.GATConv(4, 2, heads=2), lambda layer, nodes, batch: layer(nodes, batch.edge_index)),
    "masked attention": (lambda: nn.MultiheadAttention(4, 2, batch_first=True), attend),
    "batch.max() + 1": (
        lambda: None,
        lambda _, nodes, batch: nodes + gnn.global_max_pool(nodes, batch.batch, batch.batch.max() + 1)[batch.batch],
    ),
}


@pytest.mark.parametrize(("layer", "use"), APART.values(), ids=APART)
def test_layers_that_keep_graphs_apart_are_split(layer, use):
    assert_exact(task_of(Network(layer=layer(), use=use)), Plan(micro_batch=2))


def over_padding(_, nodes, batch):
    return nodes + to_dense_batch(nodes, batch.batch)[0].mean(1)[batch.batch]


def with_strangers(_, nodes, batch):
    strangers = negative_sampling(batch.edge_index, batch.num_nodes, batch.num_nodes)
    return nodes.index_add(0, strangers[0], nodes[strangers[1]])


def with_redrawn_strangers(_, nodes, batch):
    sources, _, strangers = structured_negative_sampling(batch.edge_index, batch.num_nodes)
    return nodes.index_add(0, sources, nodes[strangers])


def contract_edges(layer, nodes, batch):
    merged, *_, record = layer(nodes, batch.edge_index, batch.batch)
    return merged[record.cluster]


MIXING = {
    "BatchNorm": (lambda: gnn.BatchNorm(4), lambda layer, nodes, _: layer(nodes), "BatchNorm"),
    "LayerNorm with no batch": (
        lambda: gnn.LayerNorm(4),
        lambda layer, nodes, _: layer(nodes),
        "goes back into its rows",
    ),
    "PairNorm with no batch": (gnn.PairNorm, lambda layer, nodes, _: layer(nodes), "goes back into its rows"),
    "GraphNorm with no batch": (lambda: gnn.GraphNorm(4), lambda layer, nodes, _: layer(nodes), "mixes rows"),
    "a mean over padding": (lambda: None, over_padding, "mixes rows"),
    "negative_sampling": (lambda: None, with_strangers, "rows are mixed"),
    "structured_negative_sampling": (lambda: None, with_redrawn_strangers, "mixes rows"),
    "TopKPooling": (lambda: gnn.TopKPooling(4), keep_the_best, "`sort`"),
    "EdgePooling": (lambda: gnn.EdgePooling(4), contract_edges, "`argsort`"),
    "random pairs": (lambda: None, lambda _, h, b: h * h[torch.randint(len(h), (len(h),))], "mixes rows"),
    "the number of nodes": (lambda: None, lambda _, nodes, batch: nodes / batch.num_nodes, "mixes rows"),
}


def assert_runs_whole(build, plan, cause, **options):
    """Against whole batches, which other tests hold to a plain loop, since some of these layers draw from Python."""

    def train(plan):
        torch.manual_seed(0)
        return fit(build(), plan, **options)

    whole, split = train(Plan()), train(plan)
    assert re.match(f"split calls, since .*({cause})", split.way), split.way
    torch.testing.assert_close(split.model.state_dict(), whole.model.state_dict(), rtol=1e-9, atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(("layer", "use", "cause"), MIXING.values(), ids=MIXING)
def test_layers_that_mix_graphs_run_whole(layer, use, cause):
    assert_runs_whole(lambda: task_of(Network(layer=layer(), use=use)), Plan(micro_batch=2), cause, max_steps=1)


@pytest.mark.parametrize("alike", [5, 14])
def test_dependence_on_the_largest_graph_shows_when_the_first_are_alike(alike):
    """After 14, the first unequal batch is the third, at which no check is due otherwise."""
    data = graphs([(4, 5)] * alike + [(9, 5)])
    assert_runs_whole(lambda: task_of(Network(use=over_padding), data), Plan(micro_batch=2), "mixes rows")


def test_pooling_that_misses_the_last_graph_of_a_piece_runs_whole():
    def step(model, batch):
        from_edges = scatter(batch.edge_attr.sum(1, keepdim=True), batch.batch[batch.edge_index[0]])
        return F.cross_entropy(model(batch) * from_edges, batch.y)

    data = graphs([(3, 4)] * 5 + [(3, 0)] + [(3, 4)] * 2)
    assert_runs_whole(lambda: task_of(data=data, step=step, batch_size=8), Plan(micro_batch=2), "size=batch.num_graphs")


def test_a_floor_on_a_count_is_not_taken_for_the_count():
    def step(model, batch):
        return summed(model, batch) / max(batch.num_edges, 1) + 0 * batch.num_nodes

    data = graphs([(3, 4)] * 5 + [(1, 0)], target="edge_label")
    assert_runs_whole(lambda: task_of(Network("edges"), data, step=step), Plan(micro_batch=1), "")


class Recommender(nn.Module):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__()
        self.convolution = gnn.SAGEConv((3, 3), 3)

    def forward(self, batch):
        return self.convolution((batch["user"].x, batch["item"].x), batch.edge_index_dict[LINK])


@pytest.mark.parametrize("plan", PLANS, ids=repr)
def test_graphs_of_several_types(plan):
    task = task_of(Recommender().double(), shops(), step=lambda model, b: F.cross_entropy(model(b), b["item"].y))
    assert_exact(task, plan)


def test_verify_takes_the_y_of_the_one_type_that_has_it():
    report = verify(task_of(Recommender().double(), shops(), loss=F.cross_entropy), Plan(micro_nodes=9))
    assert report.ok, report


class Overwriting(nn.Module):
    """It has no repeated block, so the whole is recomputed."""

    def __init__(self):
        super().__init__()
        self.convolution = gnn.GCNConv(3, 3).double()

    def forward(self, batch):
        batch.x = self.convolution(batch.x.mul_(2), batch.edge_index).tanh()
        return gnn.global_mean_pool(batch.x, batch.batch)


@pytest.mark.parametrize("plan", [Plan(micro_batch=2), Plan(recompute=True)], ids=repr)
def test_a_model_may_write_to_its_batch(plan):
    assert_exact(task_of(Overwriting(), loss=lambda out, y: F.cross_entropy(out, y).sqrt()), plan)

import pytest
import torch
from torch import nn
from torch_geometric.data import Batch as Joined
from torch_geometric.nn import BatchNorm
from torch_geometric.utils import to_dense_batch

from tests.graphs.toys import Network, graphs, plain, task_of
from tests.planner.hungry import CPU, room_for
from tests.support import fit
from truefit import BudgetError, Plan, find_plan
from truefit.batches.batch import Batch
from truefit.engine.probe_runner import ProbeRunner
from truefit.engine.runner import Runner
from truefit.memory.ledger import Ledger
from truefit.planner.batch_shape import BatchShape
from truefit.planner.forecast import Forecast

pytestmark = pytest.mark.slow  # they fill real memory

UNEQUAL = [(3 + number % 5, 4 + number % 7) for number in range(20)] + [(60, 30), (8, 200), (40, 90)]


def widened(rows, width=1000):
    """Keeps 8 × `width` bytes for each number until the backward pass."""
    return (rows[..., None] * torch.ones(width, dtype=rows.dtype)).relu_().mean(-1)


def by_nodes(_, nodes, batch):
    return widened(nodes)


def by_edges(_, nodes, batch):
    return nodes.index_add(0, batch.edge_index[1], widened(nodes[batch.edge_index[0]]))


def by_padded_pairs(_, nodes, batch):
    dense, real = to_dense_batch(nodes, batch.batch)
    return ((dense @ dense.mT).sin() @ dense)[real]


@pytest.mark.parametrize("use", [by_nodes, by_edges, by_padded_pairs])
def test_a_few_graphs_foretell_the_peak_of_a_batch(use):
    task, batch = task_of(Network(use=use)), Batch(Joined.from_data_list(graphs(UNEQUAL)))
    engine, batch_shape = Runner(task, Plan(), CPU), BatchShape(batch)
    foretold = Forecast(engine, 10**11).trace(batch_shape, Plan(), batch.rows).peak()
    with (ledger := Ledger()).following(task.model, task.model.parameters()):
        ProbeRunner(engine, Plan()).rehearse(batch)
    assert foretold == pytest.approx(ledger.trace().peak(), rel=0.05)


def hungry_task(sizes):
    """A node takes about half a megabyte at the peak."""
    return task_of(Network(use=lambda _, nodes, batch: widened(nodes, 5000)), graphs(sizes), batch_size=len(sizes))


def test_pieces_are_sized_by_nodes_however_the_graphs_are_dealt():
    task, seen = hungry_task([(2, 2)] * 20 + [(100, 50)] * 3 + [(2, 2)] * 17), []
    _, losses = plain(task, 1)
    task.model.register_forward_pre_hook(lambda _, inputs: seen.append((inputs[0].num_graphs, inputs[0].num_nodes)))
    budget = room_for(140e6)
    run = fit(task, memory=budget)
    assert run.losses == pytest.approx(losses, rel=1e-12)
    assert run.peak_memory <= budget
    assert max(graphs for graphs, _ in seen) > 5
    assert 100 <= max(nodes for _, nodes in seen) < 300


def test_a_plan_of_the_users_is_sized_for_the_largest_graphs():
    with pytest.raises(BudgetError, match="needs a budget"):
        fit(hungry_task([(2, 2)] * 10 + [(100, 50)] * 3), Plan(micro_batch=3), memory=room_for(110e6))


class Layer(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), BatchNorm(4) if norm else nn.Identity()

    def forward(self, nodes):
        return nodes + widened(self.norm(self.linear(nodes)), 2000)


@pytest.mark.parametrize(("sizes", "norm"), [([(100, 300)], False), ([(2, 3)] * 50, True)], ids=["one", "mixed"])
def test_what_cannot_be_cut_is_recomputed(sizes, norm):
    model = Network(layer=nn.Sequential(*(Layer(norm) for _ in range(10))), use=lambda layer, nodes, _: layer(nodes))
    plan = find_plan(task_of(model, graphs(sizes), batch_size=50), room_for(75e6))
    assert (bool(plan.recompute), plan.micro_batch) == (True, None)

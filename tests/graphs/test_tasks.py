import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader, DenseDataLoader, DynamicBatchSampler, NodeLoader, RandomNodeLoader
from torch_geometric.nn import DenseGCNConv
from torch_geometric.sampler import SamplerOutput
from torch_geometric.utils import k_hop_subgraph

from tests.graphs.toys import Network, by_graph, graphs, plain, task_of
from tests.support import assert_same_state, fit, sgd
from truefit import Callback, DataError, Plan, Task, Trainer, verify

RIGHT = {"right": lambda output, y: output.argmax(1) == y}


def evaluate(task, plan=None):
    return Trainer(progress=False, device="cpu").evaluate(task, plan)


@pytest.mark.parametrize(
    "form",
    [lambda data: data, lambda data: DataLoader(data, 6), lambda data: DataLoader(data, 6, num_workers=1)],
    ids=["list", "loader", "worker"],
)
def test_no_collate_is_needed_and_a_plain_plan_is_bit_identical(form):
    model, losses = plain(task_of())
    task = task_of(data=form(graphs()))
    assert fit(task, Plan(), max_epochs=2).losses == losses
    assert_same_state(task.model, model)


def test_graphs_inside_a_tuple():
    data = [(each, float(number)) for number, each in enumerate(graphs())]

    def step(model, batch):
        return (F.cross_entropy(model(batch[0]), batch[0].y, reduction="none") * batch[1]).mean()

    def collate(samples):
        return Batch.from_data_list([each for each, _ in samples]), torch.tensor([weight for _, weight in samples])

    _, losses = plain(task_of(data=data, step=step, collate=collate), 1)
    assert fit(task_of(data=data, step=step), Plan(micro_batch=2)).losses == pytest.approx(losses, rel=1e-12)


def test_dense_batches_are_split_too():
    data = [Data(x=torch.randn(4, 3), adj=torch.rand(4, 4), y=torch.randint(3, (4,))) for _ in range(6)]
    task = Task(DenseGCNConv(3, 3), DenseDataLoader(data, 6), step=lambda m, b: F.cross_entropy(m(b.x, b.adj).mT, b.y))
    assert verify(task, Plan(micro_batch=4)).ok


@pytest.mark.parametrize("plan", [Plan(), Plan(micro_batch=2)], ids=repr)
@pytest.mark.parametrize("form", [lambda data: DataLoader(data, 3), lambda data: list(DataLoader(data, 3))])
def test_an_epoch_loss_counts_graphs(form, plan):
    data = [Data(x=torch.zeros(nodes, 1), y=torch.tensor([loss])) for nodes, loss in [(2, 1.0)] * 3 + [(30, 5.0)]]
    task = Task(nn.Linear(1, 1), data, form(data), step=lambda model, batch: batch.y.mean())
    assert evaluate(task, plan)["loss"] == 2.0


@pytest.mark.parametrize("plan", [Plan(), Plan(micro_nodes=10)], ids=repr)
def test_every_node_counts_once_in_validation(plan):
    data = graphs(target="node_label")
    task = task_of(Network("nodes"), data, data, metrics=RIGHT, batch_size=4)
    whole = Batch.from_data_list(data)
    right = (task.model(whole).argmax(1) == whole.y).double().mean()
    assert evaluate(task, plan) == pytest.approx({"loss": by_graph(task.model, whole).item(), "right": right.item()})


@pytest.mark.parametrize("length", [None, 12])
def test_an_epoch_of_batches_by_size_ends_when_the_sampler_does(length):
    data, seen, validations = graphs([(5, 4)] * 12), [], []
    for number, each in enumerate(data):
        each.number = number

    def step(model, batch):
        seen.extend(batch.number.tolist() if model.training else ())
        return by_graph(model, batch)

    class Count(Callback):
        def on_validation_end(self, run):
            validations.append(run.steps)

    loader = DataLoader(data, batch_sampler=DynamicBatchSampler(data, 20, shuffle=True, num_steps=length))
    run = fit(Task(Network(), loader, data, step=step), Plan(), max_epochs=2, callbacks=[Count()])
    assert (run.steps, validations) == (6, [3, 6])
    assert sorted(seen[:12]) == sorted(seen[12:]) == list(range(12))


def citations():
    (whole,) = graphs([(12, 30)], target="node_label")
    whole.train_mask = whole.chosen
    return whole


def on_training_nodes(model, graph):
    return F.cross_entropy(model(graph)[graph.train_mask], graph.y[graph.train_mask])


@pytest.mark.parametrize("plan", [Plan(recompute=True), Plan(micro_batch=2)], ids=repr)
def test_one_graph_is_a_data_set(plan):
    model, losses = plain(task_of(Network("nodes"), [citations()], step=on_training_nodes))
    task = task_of(Network("nodes"), citations(), citations(), step=on_training_nodes)
    assert fit(task, plan, max_epochs=2).losses == losses
    assert_same_state(task.model, model)


def test_a_loss_is_not_given_labels_that_a_mask_holds_back():
    with pytest.raises(DataError, match="train_mask"):
        fit(task_of(Network("nodes"), citations(), loss=F.cross_entropy))


def test_a_loss_needs_a_y():
    data = graphs()
    for each in data:
        del each.y
    with pytest.raises(DataError, match=r"\.y .* has none"):
        fit(task_of(data=data, loss=F.cross_entropy))


class Neighbourhoods:
    """All that two convolutions see of the seed nodes, which come first. PyG's own samplers need compiled packages."""

    def __init__(self, whole):
        self.whole, self.edge_permutation = whole, None

    def sample_from_nodes(self, index):
        near, edges, _, kept = k_hop_subgraph(index.node, 3, self.whole.edge_index, num_nodes=self.whole.num_nodes)
        nodes = torch.cat([index.node, near[~torch.isin(near, index.node)]])
        place = torch.zeros(self.whole.num_nodes, dtype=torch.long).index_put((nodes,), torch.arange(len(nodes)))
        return SamplerOutput(nodes, *place[edges], kept.nonzero()[:, 0], metadata=(index.input_id, None))


@pytest.mark.parametrize("filter_per_worker", [True, False])
def test_sampled_neighbours_are_no_targets(filter_per_worker):
    whole = citations()
    seeds = {"input_nodes": whole.train_mask, "filter_per_worker": filter_per_worker}
    train, val = (NodeLoader(whole, Neighbourhoods(whole), batch_size=size, **seeds) for size in (12, 2))
    task = Task(Network("nodes"), train, val, loss=F.cross_entropy, optimizer=sgd, metrics=RIGHT)
    model, losses = plain(task_of(Network("nodes"), [whole], step=on_training_nodes))
    run = fit(task, max_epochs=2)
    assert run.losses == pytest.approx(losses, rel=1e-12)
    right = (model(whole).argmax(1) == whole.y)[whole.train_mask].double().mean()
    assert run.metrics == pytest.approx({"loss": on_training_nodes(model, whole).item(), "right": right.item()})
    task.model = Network("nodes")
    run = fit(task, Plan(micro_batch=2), max_epochs=2)
    assert "is one graph" in run.way
    assert run.losses == pytest.approx(losses, rel=1e-12)


def test_parts_of_a_graph_train_and_the_whole_validates():
    whole = citations()
    task = Task(Network("nodes"), RandomNodeLoader(whole, 2), [whole], step=by_graph)
    assert fit(task).metrics["loss"] == pytest.approx(by_graph(task.model, whole).item())


def test_a_split_run_resumes_to_the_same_bits(tmp_path):
    plan, straight, resumed = Plan(micro_nodes=12), task_of(shuffle=True), task_of(shuffle=True)
    fit(straight, plan, max_steps=4)
    fit(task_of(shuffle=True), plan, max_steps=1, run_dir=tmp_path, memory="100GB")
    fit(resumed, plan, max_steps=4, run_dir=tmp_path, memory="100GB")
    assert_same_state(resumed.model, straight.model)


@pytest.mark.slow
def test_truefit_works_without_pyg():
    script = """
import sys
sys.modules["torch_geometric"] = None
import torch, truefit
data = [(torch.ones(1), torch.ones(1))] * 4
task = truefit.Task(torch.nn.Linear(1, 1), data, loss=torch.nn.MSELoss())
assert truefit.verify(task, truefit.Plan(micro_batch=3)).ok
truefit.graphs.FixedSizeCollater(truefit.graphs.FixedSizeOptions(4))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert result.stderr.strip().endswith('is not installed. Run: pip install "truefit[graph]"')

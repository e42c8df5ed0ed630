import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, RandomSampler
from torch_geometric.data import Batch
from torch_geometric.nn import BatchNorm

from tests.graphs.toys import LINK, Network, by_graph, graphs, plain, shops, task_of
from tests.support import assert_same_state, fit
from truefit import ConfigError, DataError, Plan, Task, TruefitWarning
from truefit.graphs import FixedSizeCollater, FixedSizeOptions, StreamPackingSampler


def shapes(batch):
    return [{name: getattr(value, "shape", value) for name, value in store.items()} for store in batch.stores]


def test_options():
    assert FixedSizeOptions(5) == FixedSizeOptions(5, 20, 2)
    assert FixedSizeOptions.from_dataset(graphs(), 4) == FixedSizeOptions(12 * 3 + 1, 20 * 3 + 1, 4)
    assert FixedSizeOptions.from_dataset(shops(), 3) == FixedSizeOptions({"user": 11, "item": 11}, {LINK: 15}, 3)
    with pytest.raises(ValueError, match="padding"):
        FixedSizeOptions(5, num_graphs=1)


def test_padding_graphs_share_what_is_spare():
    real = graphs()[:2]
    batch = FixedSizeCollater(FixedSizeOptions(20, 28, 5), add_masks_to_batch=True)(real)
    padding = batch.to_data_list()[2:]
    assert [(each.num_nodes, each.num_edges) for each in padding] == [(2, 2), (2, 3), (3, 3)]
    assert not any(value.any() for each in padding for _, value in each)
    assert batch.graphs_mask.tolist() == [True] * 2 + [False] * 3
    assert batch.nodes_mask.tolist() == [True] * 13 + [False] * 7
    assert torch.equal(batch.edge_index[:, batch.edges_mask], Batch.from_data_list(real).edge_index)
    assert batch.edge_index[:, ~batch.edges_mask].min() == 13
    assert "nodes_mask" not in real[0]


@pytest.mark.parametrize("make", [graphs, shops])
def test_every_batch_has_one_shape(make):
    data = make()
    collater = FixedSizeCollater(FixedSizeOptions.from_dataset(data, 3), add_masks_to_batch=True)
    batches = [
        collater(data[start : start + count]) for start in range(5) for count in (1, 2) if count > 1 or start != 3
    ]
    assert all(shapes(batch) == shapes(batches[0]) and batch.validate() for batch in batches)


def test_levels_settle_what_a_length_cannot():
    collater = FixedSizeCollater(FixedSizeOptions(9, 7), levels={"y": "edges"})
    assert collater(graphs([(4, 4)], target="edge_label")).y.shape == (7,)


def test_the_last_graph_has_a_node_when_few_are_spare():
    batch = FixedSizeCollater(FixedSizeOptions(5, 9, 4))(graphs()[:1])
    assert (batch.ptr.tolist(), batch.edge_index[:, 6:].unique().tolist()) == ([0, 4, 4, 4, 5], [4])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ((12, 30, 3), "13 nodes, and room for 12"),
        ((20, 19, 3), "20 edges, and room for 19"),
        ((20, 30, 2), "batch size of 1"),
        ((13, 30, 3), "no spare node"),
    ],
)
def test_overflow(options, cause):
    with pytest.raises(DataError, match=cause):
        FixedSizeCollater(FixedSizeOptions(*options))(graphs()[:2])


def test_an_attribute_that_cannot_be_padded_is_named():
    data = graphs()[:2]
    data[0].faces, data[1].faces = torch.zeros(2), torch.zeros(5)
    with pytest.raises(DataError, match="'faces'.*exclude_keys"):
        FixedSizeCollater(FixedSizeOptions(20, 30, 3))(data)
    assert "faces" not in FixedSizeCollater(FixedSizeOptions(20, 30, 3), exclude_keys=["faces"])(data)


@pytest.mark.parametrize(
    ("masked", "plan"), [(False, Plan()), (False, Plan(micro_batch=3)), (True, Plan(micro_batch=5))]
)
@pytest.mark.parametrize(("level", "target"), [("graphs", "y"), ("nodes", "node_label"), ("edges", "edge_label")])
def test_padding_changes_neither_loss_nor_gradients_nor_metrics(level, target, masked, plan):
    def step(model, batch):
        real = batch[f"{level}_mask"]
        return (F.cross_entropy(model(batch), batch.y, reduction="none") * real).sum() / real.sum()

    data = graphs(target=target)
    model, losses = plain(task_of(Network(level), data), 1)
    options = {"step": step} if masked else {"loss": F.cross_entropy}
    options["collate"] = FixedSizeCollater(FixedSizeOptions(40, 60, 8), add_masks_to_batch=masked)
    task = task_of(Network(level), data, data, metrics={"right": lambda out, y: out.argmax(1) == y}, **options)
    run, whole = fit(task, plan), Batch.from_data_list(data)
    assert run.losses == pytest.approx(losses, rel=1e-12)
    assert_same_state(task.model, model, 1e-12)
    right = (model(whole).argmax(1) == whole.y).double().mean().item()
    assert run.metrics == pytest.approx({"loss": by_graph(model, whole).item(), "right": right})


def test_validation_graphs_need_no_packing():
    data, collater = graphs(), FixedSizeCollater(FixedSizeOptions(14, 21))
    task = Task(Network(), DataLoader(data, batch_sampler=[[0], [1]], collate_fn=collater), data, loss=F.cross_entropy)
    assert fit(task).metrics["loss"] == pytest.approx(by_graph(task.model, Batch.from_data_list(data)).item())


def test_batch_norm_over_padding_is_warned_of():
    model = Network(layer=BatchNorm(4), use=lambda layer, nodes, _: layer(nodes))
    with pytest.warns(TruefitWarning, match="padding changes"):
        fit(task_of(model, loss=F.cross_entropy, collate=FixedSizeCollater(FixedSizeOptions(40, 60, 8))))


def test_packing_is_greedy_and_keeps_room_for_each_unfilled_slot():
    data = graphs([(4, 1), (5, 1), (1, 1), (5, 1), (5, 1), (1, 8), (1, 2)])
    assert list(StreamPackingSampler(data, 3)) == [[0, 1, 2], [3, 4, 5], [6]]
    assert list(sampler := StreamPackingSampler(data, 3, 10, 10)) == [[0, 1, 2], [3], [4, 5], [6]]
    assert len(sampler) == 4
    assert list(StreamPackingSampler(data, 2, base_sampler=[6, 0, 3])) == [[6, 0], [3]]


def test_a_graph_too_large_by_itself():
    data = graphs([(2, 1), (9, 1), (3, 1)])
    with pytest.raises(DataError, match="Graph 1 has 9 nodes.*allow_skip_data"):
        list(StreamPackingSampler(data, 3, 10))
    assert list(StreamPackingSampler(data, 3, 10, allow_skip_data=True)) == [[0, 2]]
    with pytest.raises(ConfigError, match="no entry .* 'item'"):
        StreamPackingSampler(shops(), 2, {"user": 9})


def test_packed_batches_fit_the_collater_and_are_shuffled_anew_each_epoch():
    data, seen = graphs(), []

    def step(model, batch):
        seen.append((shapes(batch), batch.ptr.diff()[batch.graphs_mask].tolist()))
        return by_graph(model, batch)

    sampler = StreamPackingSampler(data, 4, 19, 29, RandomSampler(data))
    collater = FixedSizeCollater(FixedSizeOptions(20, 30, 5), add_masks_to_batch=True, levels={"chosen": "nodes"})
    fit(Task(Network(), DataLoader(data, batch_sampler=sampler, collate_fn=collater), step=step), Plan(), max_epochs=2)
    order = [nodes for _, batch in seen for nodes in batch]
    assert order[:9] != order[9:]
    assert sorted(order[:9]) == sorted(order[9:]) == sorted(each.num_nodes for each in data)
    assert all(shape == seen[0][0] for shape, _ in seen)

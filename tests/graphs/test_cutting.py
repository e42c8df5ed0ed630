import pytest
import torch
from torch_geometric import EdgeIndex
from torch_geometric.data import Batch as Joined
from torch_geometric.data import Data
from torch_geometric.transforms import AddSelfLoops
from torch_geometric.utils import to_torch_coo_tensor

from tests.graphs.toys import graph, graphs, shops
from truefit import Plan, PlanError
from truefit.batches.batch import Batch


class Pair(Data):
    def __inc__(self, key, value, *args, **kwargs):
        ends = torch.tensor([[len(self.x_s)], [len(self.x_t)]])
        return ends if key == "edge_index" else 7 if key == "slot" else super().__inc__(key, value, *args, **kwargs)

    def __cat_dim__(self, key, value, *args, **kwargs):
        return {"summary": None, "wide": 1}.get(key, super().__cat_dim__(key, value, *args, **kwargs))


def pairs():
    return [
        Pair(
            x_s=torch.randn(left, 2),
            x_t=torch.randn(right, 2),
            edge_index=torch.stack([torch.randint(left, (edges,)), torch.randint(right, (edges,))]),
            num_nodes=left + right,
            slot=torch.randint(7, (2,)),
            summary=torch.randn(3),
            wide=torch.randn(2, left),
            name=f"pair {left}",
            weight=0.5 * left,
            views=[torch.randn(left), torch.randn(right)],
            extra={"cycle_index": torch.randint(left, (1, 3)), "score": torch.tensor(1.0 * left)},
        )
        for left, right, edges in ((2, 3, 4), (4, 1, 0), (1, 5, 2), (3, 3, 6), (6, 2, 1))
    ]


def contents(batch):
    def plainly(value):
        if isinstance(value, dict | list):
            return {key: plainly(item) for key, item in (value.items() if type(value) is dict else enumerate(value))}
        return (value.dtype, value.shape, value.tolist()) if torch.is_tensor(value) else value

    return plainly([batch.to_dict(), [each.to_dict() for each in batch.to_data_list()], batch.num_graphs])


@pytest.mark.parametrize("make", [graphs, shops, pairs])
@pytest.mark.parametrize("rows", [[0], [1, 2, 3], [4], [0, 3], [4, 4, 1], [4, 2, 0]])
def test_a_piece_is_what_pyg_makes_of_its_graphs(make, rows):
    made = make()[:5]
    micro_batch = Batch(Joined.from_data_list(made, follow_batch=["x_s", "edge_attr"])).take(rows)
    expected = Joined.from_data_list([made[row] for row in rows], follow_batch=["x_s", "edge_attr"])
    assert contents(micro_batch.data) == contents(expected)
    assert micro_batch.rows == len(rows)


@pytest.mark.parametrize("sizes", [[(2, 2), (1, 0)], [(2, 0), (1, 0), (3, 0)]])
def test_graphs_with_no_edges_are_not_dropped(sizes):
    micro_batches = Batch(Joined.from_data_list(graphs(sizes))).split(1)
    assert [(micro_batch.data.num_nodes, micro_batch.data.edge_index.shape) for micro_batch in micro_batches] == [
        (n, (2, e)) for n, e in sizes
    ]


def test_an_edge_index_object_gets_the_size_of_its_piece():
    made = graphs()
    for each in made:
        each.edge_index = EdgeIndex(each.edge_index, sparse_size=(each.num_nodes, each.num_nodes))
    edges = Batch(Joined.from_data_list(made)).take(slice(1, 4)).data.edge_index
    assert (edges.sparse_size(), edges.as_tensor().tolist()) == ((13, 13), made[1].edge_index.as_tensor().tolist())


def test_two_batches_of_two_graphs_are_fields_not_rows():
    first, second = Batch([Joined.from_data_list(graphs()[start : start + 2]) for start in (0, 2)], 2).split(1)
    assert [[side.num_nodes for side in micro_batch.data] for micro_batch in (first, second)] == [[4, 3], [9, 1]]


def test_pieces_keep_the_limits_and_a_larger_graph_goes_alone():
    batch = Batch(Joined.from_data_list(graphs()))
    assert [micro_batch.rows for micro_batch in batch.micro_batches(Plan(micro_nodes=11))] == [1, 1, 3, 1, 1, 2]
    assert [micro_batch.rows for micro_batch in batch.micro_batches(Plan(micro_batch=3, micro_edges=20))] == [
        3,
        2,
        3,
        1,
    ]
    with pytest.raises(PlanError, match="micro_nodes"):
        Batch(torch.zeros(4)).micro_batches(Plan(micro_nodes=2))


def setting(name, value):
    def change(batch):
        setattr(batch, name, value(batch))
        return batch

    return change


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (setting("weights", lambda b: torch.ones(b.num_nodes)), "weights was added"),
        (setting("_weights", lambda b: torch.ones(b.num_nodes)), "_weights was added"),
        (setting("edge_index", lambda b: b.edge_index.flip(1)), "edge_index points outside"),
        (setting("edge_index", lambda b: b.edge_index[:, ::2]), "edge_index has changed"),
        (setting("batch", lambda b: b.batch // 2), "batch has changed"),
        (AddSelfLoops(), "has changed"),
        (lambda b: Data(**b.to_dict()), "is one graph"),
    ],
)
def test_a_batch_that_changed_after_collation_is_refused(change, cause):
    with pytest.raises(PlanError, match=cause):
        Batch(change(Joined.from_data_list(graphs())), 9).split(2)


def test_a_sparse_adjacency_is_refused():
    made = [graph(3, 4), graph(2, 2)]
    for each in made:
        each.adj = to_torch_coo_tensor(each.edge_index, size=each.num_nodes)
    with pytest.raises(PlanError, match="adj is a sparse"):
        Batch(Joined.from_data_list(made)).split(1)

import math

import pytest
import torch

pytest.importorskip("torch_geometric")
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import GCNConv
from torch_geometric.utils import scatter, softmax

from tests.testing.operator_table import NEED_A_PACKAGE, OPERATORS, case
from truefit.testing import op_harness


@pytest.mark.parametrize("name", [name for name in OPERATORS if name not in NEED_A_PACKAGE])
def test_operator(name):
    op_harness(*case(name))


class OnGraph(GCNConv):
    def forward(self, graph):
        graph.x = super().forward(graph.x, graph.edge_index)
        return graph


def test_a_graph_goes_in_and_comes_out():
    x, edges = case("SAGEConv")[1]
    op, graph = OnGraph(6, 6), Data(x=x, edge_index=edges, name="one")
    output = op_harness(op, (graph,))
    assert graph.x is x and not x.requires_grad
    assert torch.equal(output.x, GCNConv.forward(op, x, edges)) and output.name == "one"


def test_a_fault_is_named_by_its_place_in_the_graph():
    graph = HeteroData({"paper": {"x": torch.randn(3, 2)}})
    with pytest.raises(AssertionError, match=r"the gradient of inputs\[0\]\['paper'\].x is missing"):
        op_harness(lambda g: g["paper"].x * 2, graph, candidate=lambda g: g["paper"].x.detach() * 2)


def softmax_less(shift):
    def group_softmax(scores, groups):
        weights = (scores - shift(scores.detach(), groups)).exp()
        return weights / (scatter(weights, groups)[groups] + 1e-16)

    return group_softmax


def test_one_groups_large_score_does_not_spoil_anothers_softmax():
    inputs = (torch.tensor([2, 0, -math.inf, 80]), torch.tensor([0, 0, 1, 1]))
    by_group = softmax_less(lambda scores, groups: scatter(scores, groups, reduce="max")[groups])
    first = 1 / (1 + math.exp(-2))
    for options in ({}, {"candidate": by_group}):
        torch.testing.assert_close(op_harness(softmax, inputs, **options), torch.tensor([first, 1 - first, 0, 1]))
    with pytest.raises(AssertionError, match=r"output differs in 2 of 4 elements: at \[0\] it is .*, not 0.88079"):
        op_harness(softmax, inputs, candidate=softmax_less(lambda scores, _: scores.max()))

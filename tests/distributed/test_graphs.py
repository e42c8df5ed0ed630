import pytest

from truefit import Plan


@pytest.mark.parametrize("plan", [Plan(replicas=2), Plan(replicas=2, micro_nodes=10)], ids=str)
def test_replicas_share_out_graphs_of_unequal_size(on_ranks, plan):
    def train():
        from tests.graphs.toys import Network, assert_exact, graphs, task_of

        assert_exact(task_of(Network("nodes"), graphs(target="node_label")), plan)

    on_ranks(plan, train)

"""The replicas' all-reduce runs during the last backward pass, and changes no bit."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.distributed.layouts import adamw
from tests.distributed.test_updates import Experts, two_denominators
from tests.support import assert_same_state, assert_trains_like_plain_loop, fit, make_task, mlp, plain_loop, points
from truefit import Callback, Plan, TruefitWarning
from truefit.core.torch_private import in_backward
from truefit.distributed import all_reduce
from truefit.distributed.distributed_mesh import DistributedMesh


class Traffic(Callback):
    """For each update, the elements of each all-reduce and whether a backward pass was running."""

    every_rank = True

    def __init__(self):
        self.updates, self.sent = [], []

    def on_update(self, run):
        self.updates.append(self.sent)
        self.sent = []


@contextmanager
def traffic():
    """In buckets that are small enough for a tiny model to have several."""
    real, found = dist.all_reduce, Traffic()

    def noted(tensor, **options):
        found.sent.append((tensor.numel(), in_backward()))
        return real(tensor, **options)

    with mock.patch.object(all_reduce, "SMALLEST_BUCKET", 1), mock.patch.object(dist, "all_reduce", noted):
        yield found


@pytest.mark.parametrize("plan", [Plan(replicas=2), Plan(replicas=2, micro_batch=8, recompute=True)], ids=str)
def test_each_gradient_is_sent_once_and_in_the_backward_pass(on_ranks, plan):
    """With micro-batches, the first replica has three and the second two. The third update has no check."""
    task = make_task(data=points(99), batch_size=33)

    def train():
        with traffic() as found:
            assert_trains_like_plain_loop(task, plan, epochs=1, callbacks=[found])
        return found.updates[2]

    for sent in on_ranks(plan, train):
        assert len(sent) > 3
        assert all(early for _, early in sent)
        assert sum(size for size, _ in sent) == sum(p.numel() for p in task.model.parameters())


class Uneven(nn.Module):
    """A table whose gradient is sparse, one whose gradient is dense for a few rows, and experts that few rows use."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.mixed = nn.Embedding(1000, 4, sparse=True), nn.Parameter(torch.randn(2, 4))
        self.experts, self.head = Experts(), nn.Linear(4, 3)

    def forward(self, x):
        kind = (x[:, 1] > 0).long()
        x = x + self.table(kind) + F.embedding(kind, self.mixed, sparse=not (x[:, 2] > 1.5).any().item())
        return self.head(self.experts(x - 1.5))


@pytest.mark.parametrize("options", [{}, {"step": two_denominators}], ids=["mean", "two denominators"])
def test_replicas_that_differ_get_the_bits_of_an_all_reduce_afterwards(on_ranks, options):
    """Among four the order of a sum matters. The last batch leaves one with no rows."""
    plan = Plan(replicas=4, micro_batch=8)

    def train():
        first, second = (make_task(Uneven().double(), points(69), batch_size=33, **options) for _ in range(2))
        with traffic() as found:
            assert_trains_like_plain_loop(first, plan, epochs=1, callbacks=[found])
            with mock.patch.object(DistributedMesh, "_new_overlap", lambda _: None):
                fit(second, plan)
        assert_same_state(first.model, second.model)
        assert max(size for sent in found.updates for size, _ in sent) < first.model.table.weight.numel()
        return any(early for _, early in found.updates[2])

    assert on_ranks(plan, train) == [True, True, True, False]


def test_a_replica_runs_out_of_memory_between_two_buckets(on_ranks):
    plan = Plan(replicas=2)

    def train():
        def fail(gradients):
            if dist.get_rank() == 1 and len(found.updates) == 2 and len(gradients[0]) > 8:
                sent_before.extend(found.sent)
                raise torch.OutOfMemoryError("out of memory")

        def hook(module, inputs, output):
            if output.requires_grad:
                output.grad_fn.register_prehook(fail)

        task, sent_before = make_task(data=points(96), batch_size=32, optimizer=adamw), []
        expected, _ = plain_loop(task)
        task.model[1][2].register_forward_hook(hook)
        with traffic() as found, pytest.warns(TruefitWarning, match="Out of memory at step 3"):
            run = fit(task, plan, callbacks=[found])
        assert_same_state(task.model, expected, 1e-10)
        return run.plan.micro_batch, bool(sent_before)

    assert on_ranks(plan, train) == [(8, False), (8, True)]


class Meddling(nn.Module):
    """Its backward pass comes back to the head's gradient, after autograd has finished with that."""

    def __init__(self, way):
        super().__init__()
        self.layers, self.way = mlp(), way

    def forward(self, x):
        hidden, head = self.layers[0](x), self.layers[3]
        if hidden.requires_grad and self.way == "masks":
            hidden.register_hook(self.mask)
        elif hidden.requires_grad and self.way == "adds":
            hidden.grad_fn.register_prehook(lambda gradients: head.bias.backward(gradients[0].sum(0)[:3]))
        elif hidden.requires_grad:
            hidden = checkpoint(lambda h: h * head.bias.sum(), hidden, use_reentrant=True)
        else:
            hidden = hidden * head.bias.sum() if self.way == "checkpoints" else hidden
        return self.layers[1:](hidden)

    def mask(self, _):
        if (gradient := self.layers[3].bias.grad) is not None:
            gradient.data[0] = 0


@pytest.mark.parametrize("way", ["masks", "adds", "checkpoints"])
def test_a_pass_that_comes_back_to_a_gradient_is_reduced_afterwards(on_ranks, way):
    plan = Plan(replicas=2)

    def train():
        with traffic() as found:
            task = make_task(Meddling(way), points(96), batch_size=32)
            assert_trains_like_plain_loop(task, plan, epochs=1, callbacks=[found])
        return any(early for _, early in found.updates[2])

    assert on_ranks(plan, train) == [False, False]

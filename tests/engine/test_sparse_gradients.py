"""SparseAdam moves the rows that a gradient lists, even with zeros, so a split lists those that a plain loop does."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.distributed.layouts import REPLICAS
from tests.support import assert_trains_like_plain_loop, make_task, token_loss
from truefit import Plan, verify
from truefit.engine.microbatch import accumulate


def sparse_adam(parameters):
    return torch.optim.SparseAdam(parameters, 0.01)


def unlabelled_task(label=-100, weight=None):
    """The second half of each batch but the first has no target."""
    torch.manual_seed(0)
    labels = torch.randint(2, (96,)).masked_fill((torch.arange(96) % 32 >= 16) & (torch.arange(96) >= 32), label)
    rows = list(zip(torch.randint(200, (96, 5)), labels, strict=True))

    def loss(output, target):
        return F.cross_entropy(output, target, weight)

    return make_task(
        nn.EmbeddingBag(200, 3, sparse=True).double(), rows, loss=loss, optimizer=sparse_adam, batch_size=32
    )


@pytest.mark.parametrize("plan", [Plan(micro_batch=1), Plan(micro_batch=4)], ids=str)
@pytest.mark.parametrize("options", [(), (2, torch.tensor([1.0, 2.0, 0.0]).double())], ids=["ignored", "no weight"])
def test_micro_batches_with_no_target(plan, options):
    assert_trains_like_plain_loop(unlabelled_task(*options), plan)


def test_a_replica_with_no_target(on_ranks):
    on_ranks(REPLICAS, lambda: bool(assert_trains_like_plain_loop(unlabelled_task(), REPLICAS)))


def test_verify_sees_a_missing_row(monkeypatch):
    assert verify(unlabelled_task(), Plan(micro_batch=4)).ok
    monkeypatch.setattr(accumulate, "_for_sparse_rows", lambda _: [])
    assert not verify(unlabelled_task(), Plan(micro_batch=4)).ok


def test_positions_that_only_the_padding_looks_up():
    class Positions(nn.Embedding):
        def forward(self, tokens):
            return super().forward(torch.arange(tokens.shape[1]).expand_as(tokens))

    torch.manual_seed(0)
    masks = [torch.arange(16) < 3 + row % 4 + 8 * (row < 32) for row in range(64)]
    rows = [(mask.long(), torch.randint(3, (16,)).where(mask, -100)) for mask in masks]
    task = make_task(
        Positions(16, 3, sparse=True).double(), rows, loss=token_loss, optimizer=sparse_adam, batch_size=32
    )
    assert_trains_like_plain_loop(task, Plan(micro_batch=4, trim=True))


@pytest.mark.parametrize(
    ("options", "shape", "accumulates"),
    [
        ({"mode": "sum"}, lambda x: x, True),
        ({"mode": "max", "padding_idx": 3}, lambda x: x, True),
        ({"scale_grad_by_freq": True}, lambda x: x, False),
        ({}, lambda x: x.T.reshape(x.shape), False),
    ],
    ids=["sum", "max", "counts", "across rows"],
)
def test_bags_accumulate_if_each_is_a_row(options, shape, accumulates):
    torch.manual_seed(0)
    model = nn.Sequential(nn.EmbeddingBag(20, 4, **options), nn.Linear(4, 3)).double()
    rows = list(zip(torch.randint(20, (32, 5)), torch.randint(3, (32,)), strict=True))
    task = make_task(
        model, rows, step=lambda model, batch: F.cross_entropy(model(shape(batch[0])), batch[1]), batch_size=32
    )
    run = assert_trains_like_plain_loop(task, Plan(micro_batch=4))
    assert (run.way == "gradient accumulation") == accumulates

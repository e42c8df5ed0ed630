"""Under the libraries' own DDP, on two real processes. The right answer is the same run unattached."""

import itertools
import os
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from truefit import BudgetError, Plan, TruefitWarning
from truefit.core.errors import WorkerError

TWO = Plan(replicas=2)


@contextmanager
def launched():
    """As by torchrun. It yields a list with an item for each all-reduce of gradients."""
    rank, reductions, init = str(dist.get_rank()), [], DistributedDataParallel.__init__
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "CI": "1"}
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "TORCHELASTIC_RUN_ID": "0", "GROUP_RANK": "0"}

    def counted(self, *args, **kwargs):
        init(self, *args, **kwargs)
        self.register_comm_hook(None, lambda _, bucket: reductions.append(1) or allreduce_hook(None, bucket))

    with mock.patch.dict(os.environ, variables), mock.patch.object(DistributedDataParallel, "__init__", counted):
        yield reductions


def out_of_memory_once():
    """On rank 1, the first backward pass fails, which is after the step's own collectives."""
    function, calls = torch.autograd.backward, itertools.count()

    def failing(*args, **kwargs):
        if dist.get_rank() == 1 and not next(calls):
            raise torch.OutOfMemoryError("out of memory")
        return function(*args, **kwargs)

    return mock.patch.object(torch.autograd, "backward", failing)


def under_transformers(folder, name):
    from tests.attaching import test_attached_trl, toys

    options = {"gradient_accumulation_steps": 2, "ddp_backend": "gloo", "rows": 192}
    make = {
        "sft": partial(test_attached_trl.sft, adapter=True),
        "dpo": partial(test_attached_trl.dpo, adapter=True),
    }[name]
    with launched() as reductions:
        expected = toys.run(make(folder, **options))
        assert len(reductions) == 2
        warning = pytest.warns(TruefitWarning, match="Out of memory") if dist.get_rank() else nullcontext()
        with out_of_memory_once(), warning:
            found = toys.run(make(folder, **options), {"plan": Plan()})
        toys.assert_same(found, expected)
    return len(reductions) - 2, found.handle.plan.micro_batch


@pytest.mark.parametrize("name", ["sft", "dpo"])
def test_one_reduction_an_update_though_one_rank_runs_out_of_memory(on_ranks, tmp_path, name):
    assert on_ranks(TWO, partial(under_transformers, tmp_path, name)) == [(2, None), (2, 16)]


def with_no_plan_that_fits(folder):
    from tests.attaching import test_attached_trl, toys

    with launched():
        trainer = test_attached_trl.dpo(folder, adapter=True, ddp_backend="gloo")
        with pytest.raises((BudgetError, WorkerError)) as caught:
            toys.run(trainer, {"memory": "10MB"} if dist.get_rank() else {"plan": Plan()})
    return caught.type, str(caught.value)


def test_a_rank_that_nothing_fits_stops_the_others(on_ranks, tmp_path):
    (kind, message), (cause, _) = on_ranks(TWO, partial(with_no_plan_that_fits, tmp_path))
    assert (kind, cause) == (WorkerError, BudgetError)
    assert "Rank 1 has failed" in message


def under_lightning(folder):
    from tests.attaching import test_attached_lightning as toys

    class Gathering(toys.Plain):
        """Each row is compared with those of both ranks."""

        def training_step(self, batch, batch_idx):
            own = self.net(batch[0])
            scores = own @ self.all_gather(own, sync_grads=True).flatten(0, 1).T
            loss = F.cross_entropy(scores, torch.arange(len(own)) + self.global_rank * len(own))
            self.log("loss", loss, sync_dist=True)
            return loss

    counts = []
    with launched() as reductions:
        for kind in (toys.Plain, Gathering):
            options = {"strategy": "ddp", "devices": 2, "accumulate_grad_batches": 2}
            plan = Plan(micro_batch=7 + 5 * dist.get_rank())
            found = toys.assert_same_run(folder, kind, {"plan": plan}, options=options.copy)
            counts.append((len(reductions), found.way.partition(",")[0]))
    return counts


def test_lightning_with_another_plan_on_each_rank(on_ranks, tmp_path):
    expected = [(4, "gradient accumulation"), (8, "split calls")]  # two updates in each of two runs
    assert on_ranks(TWO, partial(under_lightning, tmp_path)) == [expected] * 2

"""Every layout makes the updates of a hand-written loop in one process."""

import dataclasses
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from tests.distributed.layouts import GRID, REPLICAS, SHARDS, STAGES, Block, TiedModel, adamw, contrastive, every_layout
from tests.engine.test_ways import Around
from tests.support import (
    assert_same_state,
    assert_trains_like_plain_loop,
    fit,
    make_task,
    mlp,
    plain_loop,
    points,
    sequences,
    token_loss,
    traces_of,
)
from truefit import Callback, Plan, PlanError, TruefitWarning, adapters, verify
from truefit.core.absent import is_absent


def masked_mean(output, target):
    mask = target != 0
    return (F.cross_entropy(output, target, reduction="none") * mask).sum() / max(mask.sum().item(), 1)


def two_denominators(model, batch):
    output, mask = model(batch[0]), batch[1] > 0
    return F.cross_entropy(output, batch[1]) + 0.3 * (output.square().sum(1) * mask).sum() / mask.sum().clamp(min=1)


def penalised(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1]) + 0.1 * sum(p.square().sum() for p in model.parameters())


LOSSES = {
    "mean": {},
    "sum": {"loss": partial(F.cross_entropy, reduction="sum"), "clip_norm": 0.5},
    "class weights": {"loss": partial(F.cross_entropy, weight=torch.tensor([1.0, 5.0, 0.1]).double())},
    "count in Python": {"step": lambda model, batch: masked_mean(model(batch[0]), batch[1])},
    "contrastive": {"loss": contrastive},
    "two denominators": {"step": two_denominators},
    "penalty on all weights": {"step": penalised},
}


@every_layout
@pytest.mark.parametrize("loss", LOSSES)
def test_uneven_pieces_and_a_last_batch_of_one_row(on_ranks, plan, loss):
    options = LOSSES[loss]
    on_ranks(plan, lambda: assert_trains_like_plain_loop(make_task(data=points(15), **options), plan, epochs=1).steps)


@every_layout
def test_tied_weights_and_unequal_token_counts(on_ranks, plan):
    """Cases E3 and E4. In the second batch, the first replica's rows have no target."""
    data = sequences([1, 0, 5, 4, 0, 0, 6, 1, 2])
    task = make_task(TiedModel(), data, loss=token_loss, optimizer=adamw, batch_size=4, clip_norm=0.1)

    class Copies(Callback):
        every_rank = True

        def on_update(self, run):
            weight = run.model.head.weight
            assert weight is run.model.embedding.weight
            self.last = None if is_absent(weight) else weight.tolist()

    def train():
        assert_trains_like_plain_loop(task, plan, callbacks=[copies := Copies()])
        return copies.last

    held = [copy for copy in on_ranks(plan, train) if copy is not None]
    assert len(held) == (1 if plan == SHARDS else 2)
    assert held[0] == held[-1]


def test_the_last_stage_gets_pieces_of_3_3_and_2_rows(on_ranks):
    """Case E1."""

    def train():
        task, seen = make_task(data=points(8), batch_size=8), []
        task.model[2][0].register_forward_hook(lambda _, inputs, output: seen.append(len(output)))
        assert_trains_like_plain_loop(task, STAGES, epochs=3)
        return seen[-3:]

    assert on_ranks(STAGES, train)[1] == [3, 3, 2]


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("size", [None, 4, 2])
def test_the_gradient_does_not_grow_with_the_number_of_pieces(on_ranks, size, reduction):
    """Case E2."""
    plan = dataclasses.replace(STAGES, micro_batch=size)
    task = make_task(data=points(8), batch_size=8, loss=partial(F.cross_entropy, reduction=reduction))
    on_ranks(plan, lambda: assert_trains_like_plain_loop(task, plan, epochs=1).steps)


def test_more_pieces_than_one_round_of_the_schedule_takes(on_ranks):
    plan = Plan(layers_per_stage=(1, 2, 1, 1), micro_batch=1)
    task = make_task(TiedModel(5), sequences([1, 2, 3] * 23), loss=token_loss, batch_size=69)
    on_ranks(plan, lambda: assert_trains_like_plain_loop(task, plan, epochs=1).steps)


def test_batches_that_outgrow_the_room_between_stages(on_ranks):
    class Squares(TiedModel):
        def forward(self, tokens):
            x = self.embedding(tokens)
            x = x[:, None] * x[:, :, None]
            return self.head(self.blocks[1](self.blocks[0](x)).mean(1))

    data = sequences([1, 2, 2, 1], length=2) + sequences([5, 30, 2, 9], length=40)
    task = make_task(Squares(), data, loss=token_loss, batch_size=4)
    on_ranks(STAGES, lambda: assert_trains_like_plain_loop(task, STAGES, epochs=1).steps)


class Experts(nn.Module):
    """Rows of one kind use `rare`, and no row uses `never`."""

    def __init__(self):
        super().__init__()
        self.common, self.rare, self.never = (nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        chosen, y = x[:, 0] > 0.5, self.common(x)
        return y.index_put((chosen,), self.rare(x[chosen]), accumulate=True) if chosen.any() else y


@every_layout
def test_parameters_that_some_or_all_pieces_do_not_use(on_ranks, plan):
    torch.manual_seed(0)
    model = nn.Sequential(Experts(), Experts(), nn.Linear(4, 3)).double()
    task = make_task(model, points(15), optimizer=adamw)
    on_ranks(plan, lambda: assert_trains_like_plain_loop(task, plan).steps)


class Skips(nn.Module):
    """Its blocks differ in width, the code between them works in place, and the first's output is used again."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.shared = nn.Parameter(torch.randn(6))
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(a, b), nn.ELU()) for a, b in [(4, 6), (6, 5), (5, 6), (12, 3)]
        )
        self.double()

    def forward(self, x):
        first = self.blocks[0](x).add_(self.shared)
        x = self.blocks[2](self.blocks[1](first).mul_(2)) * self.shared
        return self.blocks[3](torch.cat([x, first], 1))


@pytest.mark.parametrize("stages", [(1, 3), (3, 1), (1, 1, 1, 1)])
def test_outputs_that_skip_stages(on_ranks, stages):
    plan = Plan(layers_per_stage=stages, micro_batch=2)
    on_ranks(plan, lambda: assert_trains_like_plain_loop(make_task(Skips()), plan).steps)


@pytest.mark.parametrize(
    "plan",
    [
        REPLICAS,
        Plan(layers_per_stage=(1, 1)),
        Plan(replicas=4, recompute=True),
        dataclasses.replace(GRID, micro_batch=None),
    ],
    ids=str,
)
@pytest.mark.parametrize("loss", [F.cross_entropy, contrastive], ids=["mean", "contrastive"])
def test_batch_norm_has_the_statistics_of_the_whole_batch(on_ranks, plan, loss):
    """The last batch has three rows, which leaves one of four replicas without."""
    model = nn.Sequential(nn.BatchNorm1d(4), *mlp(norm=True)).double()
    on_ranks(plan, lambda: assert_trains_like_plain_loop(make_task(model, loss=loss), plan).steps)


@pytest.mark.parametrize("plan", [REPLICAS, Plan(layers_per_stage=(1, 1))], ids=str)
def test_sync_batch_norm(on_ranks, plan):
    expected, _ = plain_loop(make_task(mlp(norm=True)))

    def train():
        fit(task := make_task(nn.SyncBatchNorm.convert_sync_batchnorm(mlp(norm=True))), plan)
        assert_same_state(task.model, expected, 1e-9)

    on_ranks(plan, train)


def test_batch_norm_carries_gradients_to_a_replica_with_no_target(on_ranks):
    data = [(x, y if number >= 3 else torch.tensor(-100)) for number, (x, y) in enumerate(points(6))]
    on_ranks(REPLICAS, lambda: assert_trains_like_plain_loop(make_task(mlp(norm=True), data), REPLICAS).steps)


@pytest.mark.parametrize("plan", [STAGES, REPLICAS, SHARDS], ids=str)
def test_sparse_gradients(on_ranks, plan):
    model = TiedModel()
    model.embedding = nn.Embedding(7, 5, sparse=True).double()
    task = make_task(model, sequences([1, 2, 3, 4, 5]), loss=token_loss, batch_size=4)
    on_ranks(plan, lambda: assert_trains_like_plain_loop(task, plan).steps)


@every_layout
def test_adapters_on_a_frozen_base(on_ranks, plan):
    def train():
        model = TiedModel()
        adapters.add(model, "a", adapters.LoRA(rank=2, targets=["blocks.1.linear"]))
        task = make_task(model, sequences([1, 2, 3, 4, 5]), loss=token_loss, batch_size=4, optimizer=adamw)
        assert_trains_like_plain_loop(task, plan)

    on_ranks(plan, train)


@every_layout
@pytest.mark.parametrize("after", ["linear", r"blocks\.\d"])
def test_an_adapters_loss_term_is_added_once(on_ranks, plan, after):
    def train():
        model, strategy = TiedModel(), adapters.ResidualAddAdapterStrategy(l2_lambda=0.5)
        adapters.add(model, "a", adapters.Bottleneck(3, [after] if after == "linear" else after, 5, strategy))
        for parameter in model.parameters():
            if parameter.requires_grad:
                nn.init.normal_(parameter)
        return str(verify(make_task(model, sequences([1, 2, 3, 4, 5]), loss=token_loss, batch_size=5), plan))

    assert all(text.startswith("OK") for text in on_ranks(plan, train))


@every_layout
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision(on_ranks, plan, precision):
    task = make_task(mlp(dtype=torch.float32, dropout=0.2), points(dtype=torch.float32), clip_norm=0.5)
    reports = on_ranks(plan, lambda: verify(task, dataclasses.replace(plan, precision=precision), steps=2))
    assert all(reports), reports[0]


def test_dropout_between_blocks_has_one_mask_on_all_stages(on_ranks):
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks, self.seen = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Dropout()) for _ in range(4)), []

        def forward(self, x):
            side = F.dropout(self.blocks[0](x) * 0 + 1)
            self.seen.append(side.tolist())
            return self.blocks[3](self.blocks[2](self.blocks[1](side)) + side)

    def train():
        fit(task := make_task(Twice().double(), points(8), batch_size=8), plan, max_epochs=3)
        return task.model.seen[-2:]

    plan = Plan(layers_per_stage=(2, 2), replicas=2, micro_batch=2)
    masks = on_ranks(plan, train)
    assert masks[0] == masks[1] != masks[2] == masks[3]
    assert masks[0][0] != masks[0][1]


@pytest.mark.parametrize("plan", [REPLICAS, dataclasses.replace(SHARDS, micro_batch=None), GRID], ids=str)
@pytest.mark.parametrize("backward", [False, True])
def test_one_rank_out_of_memory_is_recovered_by_all(on_ranks, plan, backward):
    """Case E5."""
    plan = dataclasses.replace(plan, micro_batch=None)

    def train():
        def fail(rows):
            if dist.get_rank() == plan.processes - 1 and len(rows) > 2:
                raise torch.OutOfMemoryError("out of memory")

        def hook(module, inputs, output):
            if backward and output.requires_grad:
                output.register_hook(fail)
            elif not backward:
                fail(output)

        task = make_task(data=points(16), batch_size=16)
        expected, _ = plain_loop(task)
        task.model[2][0].register_forward_hook(hook)
        with pytest.warns(TruefitWarning, match="Out of memory"):
            run = fit(task, plan)
        assert_same_state(task.model, expected, 1e-10)
        return run.steps, run.plan.micro_batch

    assert set(on_ranks(plan, train)) == {(1, 2)}


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


class SideChannel(TiedModel):
    def forward(self, tokens):
        inner = []
        with self.blocks[0].linear.register_forward_hook(lambda _, __, output: inner.append(output)):
            x = self.blocks[1](self.blocks[0](self.embedding(tokens)))
        return self.head(x + inner[0] if inner else x)


class Looped(TiedModel):
    def forward(self, tokens):
        return super().forward(super().forward(tokens).argmax(-1))


class Counting(TiedModel):
    def forward(self, tokens):
        calls = []
        with self.blocks[0].linear.register_forward_hook(lambda *_: calls.append(1)):
            return super().forward(tokens) * (1 + len(calls))


class WarmingUp(TiedModel):
    def __init__(self, *, buffer):
        super().__init__()
        self.register_buffer("calls", torch.tensor(0)) if buffer else setattr(self, "calls", 0)

    def forward(self, tokens):
        output = self.head(self.blocks[1](self.blocks[0](self.embedding(tokens) * (1 + min(self.calls, 5)))))
        self.calls = self.calls + 1
        return output


class GlobalNorm(torch.optim.SGD):
    def step(self):
        nn.utils.clip_grad_norm_([p for group in self.param_groups for p in group["params"]], 1)
        super().step()


def clipping_in_a_hook(parameters):
    optimizer = torch.optim.SGD(parameters)
    optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_norm_(parameters, 1e-3) and None)
    return optimizer


def tied_task(kind=TiedModel, **options):
    return make_task(kind(), sequences([1, 2, 3, 4]), loss=token_loss, **options)


def on_32_rows(function):
    return make_task(Around(function), points(32), batch_size=32)


@pytest.mark.parametrize(
    ("build", "plan", "cause"),
    [
        (lambda: make_task(mlp(norm=True)), STAGES, "BatchNorm in '1.1'"),
        (lambda: make_task(mlp(norm=True)), SHARDS, "BatchNorm in '1.1'"),
        (lambda: make_task(nn.Sequential(Centred(), *mlp())), STAGES, "sum over the batch goes back"),
        (lambda: make_task(nn.Sequential(Centred(), *mlp())), REPLICAS, "sum over the batch goes back"),
        (lambda: on_32_rows(lambda h: h * (h.new_ones(len(h), 1).cumsum(0) < 20)), REPLICAS, "`cumsum` at"),
        (lambda: on_32_rows(lambda h: torch.cat([2 * h[:8], h[8:]])), STAGES, "`getitem` at"),
        (lambda: on_32_rows(lambda h: h / max(len(h), 24)), REPLICAS, "on 32 rows, the loss is"),
        (make_task, Plan(layers_per_stage=(1, 2)), "adds up to 3, and the model has 2 blocks"),
        (lambda: tied_task(SideChannel), STAGES, "'blocks.0' makes or changes"),
        (lambda: tied_task(Looped), STAGES, "'blocks.0' runs again after 'blocks.1'"),
        (lambda: tied_task(Counting), STAGES, "state in Python"),
        (lambda: tied_task(partial(WarmingUp, buffer=True)), STAGES, "the buffer 'calls' changes on a later stage"),
        (lambda: tied_task(partial(WarmingUp, buffer=False)), STAGES, "the attribute 'calls' changes on a later"),
        (lambda: tied_task(optimizer=clipping_in_a_hook), STAGES, "A hook of the optimizer changes gradients"),
        (lambda: tied_task(optimizer=GlobalNorm), SHARDS, "GlobalNorm cannot be used"),
    ],
)
def test_what_cannot_be_exact_is_refused_and_leaves_the_model_as_it_was(on_ranks, build, plan, cause):
    def train():
        before = traces_of((task := build()).model)
        with pytest.raises(PlanError, match=cause):
            fit(task, plan)
        assert traces_of(task.model) == before

    on_ranks(plan, train)


def test_a_buffer_that_follows_the_rows_is_refused_across_replicas(on_ranks):
    class Tracking(Block):
        def __init__(self):
            super().__init__(4)
            self.register_buffer("largest", torch.zeros(4))

        def forward(self, x):
            self.largest.copy_(x.detach()[-1])
            return super().forward(x)

    def train():
        with pytest.raises(PlanError, match="the buffer '0.largest' is updated from the rows"):
            fit(make_task(nn.Sequential(Tracking(), nn.Linear(4, 3)).double()), REPLICAS)

    on_ranks(REPLICAS, train)


@every_layout
def test_verify_sees_a_planted_fault(on_ranks, plan):
    def check():
        task = make_task()
        assert verify(task, plan)
        task.model[2][0].bias.register_hook(lambda gradient: gradient * (1.01 if dist.get_rank() else 1))
        return verify(task, plan)

    for report in on_ranks(plan, check):
        assert not report.ok
        assert "2.0.bias" in str(report)

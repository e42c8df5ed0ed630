"""Each step takes the fastest way that is shown to be exact, and learns what a plain loop learns."""

import itertools
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import default_collate

from tests.support import fit, make_task, mlp, points, slow
from truefit import Plan, PlanError, verify

ACCUMULATION, CACHING, CALLS = "gradient accumulation", "gradient caching", "split calls"
EPOCHS = 3  # of two updates


class Around(nn.Module):
    """A function between two parts that keep rows apart."""

    def __init__(self, function, dropout=0.0):
        super().__init__()
        self.first, self.function = mlp(outputs=8, dropout=dropout), function
        self.last = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 3)).double()

    def forward(self, inputs):
        return self.last(self.function(self.first(inputs)))


def trained_by_hand(task):
    """The Task's own model, since its step may close over it."""
    optimizer, losses = task.optimizer(task.model.parameters()), []
    torch.manual_seed(task.seed), random.seed(task.seed), np.random.seed(task.seed)
    for start in [*range(0, len(task.train_data), task.batch_size)] * EPOCHS:
        batch = (task.collate or default_collate)(task.train_data[start : start + task.batch_size])
        loss = task.loss(task.model(batch[0]), batch[1]) if task.loss else task.step(task.model, batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def assert_exact(build, way, plan=Plan(micro_batch=4), **options):  # noqa: B008
    plain, task = build(), build()
    losses = trained_by_hand(plain)
    run = fit(task, plan, max_epochs=EPOCHS, **options)
    assert run.losses == pytest.approx(losses, rel=1e-9)
    torch.testing.assert_close(task.model.state_dict(), plain.model.state_dict(), rtol=1e-9, atol=1e-11)
    assert run.way.startswith(way), run.way
    return run


def task_of(model=None, **options):
    return make_task(model, points(64), batch_size=32, **options)


class Normalised(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden):
        return hidden.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / gradient.norm()


class Ranked(Normalised):
    @staticmethod
    def backward(ctx, gradient):
        return gradient * (gradient.norm(dim=1).argsort().argsort() < 16)[:, None]


def hooked(hidden, hook=lambda gradient: gradient - gradient.mean(0)):
    hidden = hidden * 1
    if hidden.requires_grad:
        hidden.register_hook(hook)
    return hidden


def with_capacity(hidden):
    hot = F.one_hot(hidden[:, :2].argmax(1), 2)
    return hidden * (hot * (hot.cumsum(0) <= 12)).sum(1, keepdim=True)


def first_eight_chosen(hidden):
    chosen = (hidden[:, 0] > hidden[:, 0].new_tensor(-9)).nonzero()[:8, 0]
    return hidden.index_add(0, chosen, hidden[chosen].tanh())


MIXERS = {
    "a capacity": with_capacity,
    "the first that are chosen": first_eight_chosen,
    "groups by place": lambda h: h + (torch.arange(len(h)) // 8)[:, None],
    "a count of ones": lambda h: h * (torch.ones(len(h)).cumsum(0) < 20)[:, None],
    "a branch on the number of rows": lambda h: 2 * h if len(h) > 8 else h,
    "a number of rows with a floor": lambda h: h / max(len(h), 16),
    "a branch on a value": lambda h: h - h.mean(0) if h.abs().max() > 100 else h,
    "a branch on a count": lambda h: 2 * h if (h > 0).sum() > 100 else h,
    "a layer that is dropped": lambda h: h.tanh() if torch.rand(()) < 0.5 else h,
    "one drawn by NumPy": lambda h: h.tanh() if np.random.rand() < 0.5 else h,
    "one noise for all rows": lambda h: h + torch.randn(8),
    "a shuffle": lambda h: h + h[torch.randperm(len(h))],
    "the order of values": lambda h: h + h[h[:, 0].argsort()],
    "an unknown operator": lambda h: h + torch.renorm(h, 2, 1, 1e3),
    "a custom backward": Normalised.apply,
    "a gradient hook": hooked,
    "a hook on the later rows": lambda h: hooked(h, lambda gradient: torch.cat([gradient[:8], gradient[8:] / 2])),
    "a backward that ranks rows": Ranked.apply,
    "a branch on the number picked": lambda h: 2 * h if len(h[h[:, 0] > -9]) > 40 + h.shape[1] else h,
    "a branch for the gradient alone": lambda h: h.detach() + 0 * h if len(h) > 8 else h,
    "a gradient scaled by the rows": lambda h: h * len(h) - h.detach() * (len(h) - 1),
    "centring": lambda h: h - h.mean(0),
    "attention over rows": lambda h: (h @ h.T).softmax(1) @ h,
    "through NumPy": lambda h: h * float(h.detach().numpy().std()),
}
APART = {
    "transposed and back": lambda h: h.T.tanh().softmax(0).T,
    "masked by lengths": lambda h: h * (torch.arange(8) < (h > 0).sum(1, keepdim=True)),
    "flattened": lambda h: h.reshape(-1, 2).flip(1).reshape(len(h), 8),
    "picked and put back": lambda h: h.masked_scatter(h > 0, 2 * h[h > 0]),
    "an index for each row": lambda h: h + h[torch.arange(len(h)), h.argmax(1)][:, None],
    "noise for each row": lambda h: h + torch.randn(len(h), 8) * torch.rand_like(h),
    "drawn by its own chances": lambda h: h * torch.bernoulli(h.sigmoid()),
    "dropout with the rows last": lambda h: F.dropout(h.T.contiguous(), 0.3).T,
    "complex": lambda h: torch.view_as_real(torch.view_as_complex(h.view(-1, 4, 2)) * 1j).flatten(1),
    "written in place": lambda h: torch.zeros(len(h), 8, dtype=h.dtype).copy_(h).mul_(2),
}


@pytest.mark.parametrize("name", MIXERS)
def test_what_mixes_rows_in_a_model_runs_whole_between_split_calls(name):
    assert_exact(lambda: task_of(Around(MIXERS[name], dropout=0.2)), CALLS)


@pytest.mark.parametrize("name", APART)
def test_what_keeps_them_apart_is_accumulated_with_the_noise_of_a_plain_loop(name):
    assert_exact(lambda: task_of(Around(APART[name], dropout=0.2)), ACCUMULATION)


def rare_pairs(out, x, y):
    labels = (x[:, 0] * 40).long()
    pairs = (labels[:, None] == labels[None]) & ~torch.eye(len(y), dtype=torch.bool)
    return ((out[:, None] - out[None]).square().sum(2) * pairs).sum() / pairs.sum().clamp(min=1)


def mean_of_each_user(out, x, y):
    users = (x[:, 0] * 40).long() + 250
    sums = out.new_zeros(500, 3).index_add(0, users, out)
    return (sums[users] - out).square().mean()


def rare_class(out, x, y):
    chosen = out[x[:, 0] > 1.2]
    return (chosen - chosen.mean(0)).square().sum()


TERMS = {
    "the first rows": (CALLS, lambda out, x, y: F.cross_entropy(out[:8], y[:8])),
    "the first rows and all columns": (CALLS, lambda out, x, y: out[:8, :].square().mean()),
    "a count with a cap": (CALLS, lambda out, x, y: out.square().sum() / min(len(y), 6)),
    "rare pairs": (CALLS, rare_pairs),
    "a mean for each user": (CALLS, mean_of_each_user),
    "a rare class": (CALLS, rare_class),
    "picked in NumPy": (CALLS, lambda out, x, y: out[np.argsort(out[:, 0].detach().numpy())[:8]].sum()),
    "the longest row": (CALLS, lambda out, x, y: out[:, : y.max() + 1].square().sum(1).mean()),
    "stacked pairs": (CALLS, lambda out, x, y: F.softplus(torch.sub(*out[:, 0].chunk(2))).mean()),
    "sampled": (CALLS, lambda out, x, y: F.cross_entropy(out, torch.multinomial(out.softmax(1), 1)[:, 0])),
    "a root of a mean": (ACCUMULATION, lambda out, x, y: out.square().mean().sqrt()),
    "dice": (ACCUMULATION, lambda out, x, y: (out.sigmoid()[:, 0] * y).sum() / (out.sigmoid().sum() + y.sum())),
    "a balance": (ACCUMULATION, lambda out, x, y: (out.softmax(1).mean(0) * F.one_hot(y, 3).double().mean(0)).sum()),
    "a count in Python": (ACCUMULATION, lambda out, x, y: out.square().sum() / max((y > 0).sum().item(), 1)),
}


@pytest.mark.parametrize(
    "plan", [Plan(micro_batch=4), slow(Plan(micro_batch=1)), slow(Plan(micro_batch=5, recompute=True))], ids=str
)
@pytest.mark.parametrize("name", TERMS)
def test_a_term_of_the_step(name, plan):
    way, term = TERMS[name]

    def step(model, batch):
        return F.cross_entropy(out := model(batch[0]), batch[1]) + 0.1 * term(out, *batch)

    assert_exact(lambda: task_of(mlp(dropout=0.2), step=step), way, plan)


def test_a_loss_of_the_outputs_is_cached_and_draws_after_the_model():
    def loss(out, y):
        return F.cross_entropy(out @ F.dropout(out, 0.1).T, torch.arange(len(y)))

    assert_exact(lambda: task_of(mlp(dropout=0.2), loss=loss), CACHING)


def test_the_way_names_the_line_that_mixes():
    run = fit(task_of(Around(with_capacity)), Plan(micro_batch=4))
    line = with_capacity.__code__.co_firstlineno + 2
    assert run.way == f"split calls, since `cumsum` at test_ways.py:{line} works across the rows of the batch"


def mixup(model, batch, active):
    x, y = batch
    if not active:
        return F.cross_entropy(model(x), y)
    out = model(0.7 * x + 0.3 * x.flip(0))
    return 0.7 * F.cross_entropy(out, y) + 0.3 * F.cross_entropy(out, y.flip(0))


def counter_in_a_cell():
    calls = 0

    def step(model, batch):
        nonlocal calls
        calls += 1
        return mixup(model, batch, calls >= 3)

    return task_of(step=step)


def counter_in_an_iterator():
    numbers = itertools.count(1)
    return task_of(step=lambda model, batch: mixup(model, batch, next(numbers) >= 3))


def counter_in_an_object():
    class Step:
        calls = 0

        def __call__(self, model, batch):
            Step.calls += 1
            return mixup(model, batch, self.calls >= 3)

    return task_of(step=Step())


def counter_in_the_model():
    def step(model, batch):
        model.calls = getattr(model, "calls", 0) + 1
        return mixup(model, batch, model.calls >= 3)

    return task_of(step=step)


def carried_state():
    torch.manual_seed(0)
    model, state = nn.ModuleList([nn.LSTM(2, 8, batch_first=True), nn.Linear(8, 3)]).double(), {}

    def step(model, batch):
        kept = state.get("h") if state.get("rows") == len(batch[0]) else None
        out, last = model[0](batch[0].view(-1, 2, 2), kept)
        state.update(h=tuple(part.detach() for part in last), rows=len(batch[0]))
        return F.cross_entropy(model[1](out[:, -1]), batch[1])

    return task_of(model, step=step)


def kept_features():
    model, features = mlp(), []
    model[1].register_forward_hook(lambda _, __, out: features.append(out))
    return task_of(model, step=lambda m, batch: F.cross_entropy(m(batch[0]), batch[1]) + features.pop().std(0).sum())


def own_generator():
    generator = torch.Generator().manual_seed(5)
    return task_of(Around(lambda h: h + torch.randn(h.shape, generator=generator)))


def drawn_mixup():
    return task_of(step=lambda model, batch: mixup(model, batch, torch.rand(()) < 0.5))


def rebound_teacher():
    teacher = mlp(seed=1).requires_grad_(False)

    def step(model, batch):
        for old, new in zip(teacher.parameters(), model.parameters(), strict=True):
            old.data = 0.9 * old.data + 0.1 * new.data
        return F.mse_loss(model(batch[0]), teacher(batch[0]))

    return task_of(step=step)


def counter_in_a_nested_attribute():
    class Annealed(nn.Module):
        def __init__(self):
            super().__init__()
            self.state = {"anneal": {"calls": 0}}

        def forward(self, hidden):
            self.state["anneal"]["calls"] += 1
            return hidden * min(1, self.state["anneal"]["calls"] / 10)

    return task_of(Around(Annealed()))


def counter_in_a_hook():
    model, calls = mlp(), []

    def hook(module, inputs, output):
        calls.append(None)
        return output * min(1, len(calls) / 10)

    model[1].register_forward_hook(hook)
    return task_of(model)


def stream_in_a_dict():
    streams = {"unlabelled": itertools.cycle(torch.randn(7, 5, 4, generator=torch.Generator().manual_seed(0)).double())}
    return task_of(step=lambda m, batch: mixup(m, batch, False) + m(next(streams["unlabelled"])).square().mean())


def second_optimizer():
    critic = mlp(seed=1)
    optimizer = torch.optim.Adam(critic.parameters(), 0.01)

    def step(model, batch):
        optimizer.zero_grad()
        F.cross_entropy(critic(batch[0]), batch[1]).backward()
        optimizer.step()
        return F.mse_loss(model(batch[0]), critic(batch[0]).detach())

    return task_of(step=step)


STATEFUL = [
    rebound_teacher,
    counter_in_a_nested_attribute,
    counter_in_a_hook,
    stream_in_a_dict,
    second_optimizer,
    counter_in_a_cell,
    counter_in_an_iterator,
    counter_in_an_object,
    counter_in_the_model,
    carried_state,
    kept_features,
    own_generator,
    drawn_mixup,
]


@pytest.mark.parametrize("build", STATEFUL)
def test_a_step_with_state_runs_once_for_each_update(build):
    assert_exact(build, CALLS)


@pytest.mark.slow
@pytest.mark.parametrize("build", STATEFUL)
def test_planning_and_verify_put_that_state_back(build):
    def verified():
        report = verify(task := build(), Plan(micro_batch=4), device="cpu")
        assert report.ok, report
        return task

    builds = iter([build, verified])
    assert_exact(lambda: next(builds)(), "", None, memory="8GB")


@pytest.mark.parametrize("term", [lambda out: 0, lambda out: out.std(0).sum()], ids=["accumulated", "split calls"])
def test_mixing_that_starts_between_two_checks(term):
    def build():
        updates = []
        model = Around(lambda h: with_capacity(h) if len(updates) >= 2 else h)

        def optimizer(parameters):
            made = torch.optim.SGD(parameters, 0.1)
            made.register_step_post_hook(lambda *_: updates.append(1))
            return made

        def step(model, batch):
            return F.cross_entropy(out := model(batch[0]), batch[1]) + term(out)

        return task_of(model, step=step, optimizer=optimizer)

    assert_exact(build, CALLS)


def test_split_calls_keep_no_more_than_a_micro_batch_for_the_backward_pass():
    def most_rows_saved(plan):
        rows = []

        def note(tensor):
            rows.extend(tensor.shape[:1] if tensor.shape[1:] == (8,) and tensor.grad_fn else ())
            return tensor

        task = task_of(step=lambda model, batch: (out := model(batch[0])).std(0).sum() + out.mean())
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            fit(task, plan)
        return max(rows, default=0)

    assert most_rows_saved(Plan(micro_batch=4)) <= 8 < most_rows_saved(Plan())


@pytest.mark.parametrize("reads", [False, True])
def test_a_list_in_the_batch_is_an_obstacle_only_if_it_is_read(reads):
    def step(model, batch):
        weights = [1 / batch[2].count(name) for name in batch[2]] if reads else 1
        return (F.cross_entropy(model(batch[0]), batch[1], reduction="none") * torch.tensor(weights)).mean()

    data = [(*pair, f"user {row % 25}") for row, pair in enumerate(points(64))]
    assert_exact(lambda: make_task(data=data, step=step, batch_size=32), CALLS if reads else ACCUMULATION)


@pytest.mark.parametrize("plan", [Plan(micro_batch=4), Plan(recompute=True)], ids=str)
def test_weights_that_are_frozen_after_a_call(plan):
    def step(model, batch):
        first = model(batch[0])
        model[1].requires_grad_(False)
        second = model(batch[0] + 1)
        model[1].requires_grad_(True)
        return (first @ second.T).square().mean()

    assert_exact(lambda: task_of(step=step), "", plan)


def test_one_module_is_called_in_ways_that_differ_in_a_number_or_a_shared_tensor():
    class Head(nn.Linear):
        def forward(self, queries, keys, dim):
            return (super().forward(queries) * (keys if keys is queries else keys[:1])).softmax(dim)

    def step(model, batch):
        hidden, keys = batch[0], batch[0].flip(0)
        return sum(model(hidden, k, dim).std(0).sum() for k, dim in ((keys, 1), (hidden, 1), (hidden, 0)))

    assert_exact(lambda: (torch.manual_seed(0), task_of(Head(4, 4).double(), step=step))[1], CALLS)


def test_a_cut_that_failed_on_many_rows_is_not_taken_at_a_later_check():
    """With as many positions as rows, the first study ends on a cut along the positions."""

    class ByPlace(nn.Linear):
        def forward(self, inputs):
            return torch.stack([row if place < 8 else row.sin() for place, row in enumerate(super().forward(inputs))])

    def build():
        torch.manual_seed(0)
        data = list(torch.randn(64, 32, 4, dtype=torch.float64))
        return make_task(ByPlace(4, 3).double(), data, step=lambda model, x: model(x).square().mean(), batch_size=32)

    assert_exact(build, CALLS)


def test_function_transforms_are_not_checkpointed():
    def step(model, batch):
        slopes = torch.func.vmap(torch.func.jacrev(model))(batch[0])
        return F.cross_entropy(model(batch[0]), batch[1]) + slopes.square().mean()

    assert_exact(lambda: task_of(step=step), "whole", Plan(recompute=True))
    assert_exact(lambda: task_of(step=step), "", Plan(micro_batch=4, recompute=True))


def test_weights_that_are_lent_to_a_call():
    def step(model, batch):
        lent = {name: 0.5 * parameter for name, parameter in model.named_parameters()}
        return model(batch[0]).std(0).sum() + torch.func.functional_call(model, lent, batch[0]).std(0).sum()

    assert_exact(lambda: task_of(step=step), CALLS)


def test_a_mode_that_is_changed_after_a_call():
    def step(model, batch):
        calm = model.eval()(batch[0])
        return (model.train()(batch[0]) - calm).std(0).sum()

    assert_exact(lambda: task_of(mlp(dropout=0.3), step=step), CALLS)


@pytest.mark.parametrize("recompute", [False, True])
def test_a_batch_norm_in_the_head_runs_whole(recompute):
    def build():
        return task_of(nn.Sequential(mlp(outputs=8, dropout=0.2), nn.BatchNorm1d(8).double()))

    assert_exact(build, CALLS, Plan(micro_batch=4, recompute=recompute))


def test_one_in_every_block_leaves_nothing_to_save():
    with pytest.raises(PlanError, match=r"BatchNorm in '1\.1'.*recompute=True"):
        fit(task_of(mlp(norm=True)), Plan(micro_batch=4))


@pytest.mark.parametrize("in_the_model", [False, True])
@pytest.mark.parametrize("factor", [lambda rows: 0.1 if rows >= 16 else 0, lambda rows: rows // 16 + 1.0])
def test_a_number_of_rows_that_changes_the_gradient_alone(in_the_model, factor):
    def steeper(hidden):
        return hidden + factor(len(hidden)) * (hidden - hidden.detach())

    def build():
        if in_the_model:
            torch.manual_seed(0)
            return task_of(Around(steeper))
        return task_of(loss=None, step=lambda model, batch: F.cross_entropy(steeper(model(batch[0])), batch[1]))

    assert_exact(build, CALLS)


def test_a_loss_with_a_learned_weight_is_accumulated():
    def build():
        model = mlp()
        model.weight = nn.Parameter(torch.tensor(0.5, dtype=torch.float64))
        return task_of(model, loss=None, step=lambda m, b: F.cross_entropy(m(b[0]), b[1]) * m.weight - m.weight.log())

    assert_exact(build, ACCUMULATION)

"""Offloading alone changes no bit of a plain loop's weights, buffers and losses."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import (
    assert_same_state,
    assert_trains_like_plain_loop,
    fit,
    make_task,
    mlp,
    points,
    slow,
    with_copied_model,
)
from truefit import Callback, ConfigError, Engine, NonFiniteError, Plan, PlanError, Task, WeightAverage, verify
from truefit.core.absent import Offloaded
from truefit.optim import Lamb

KINDS = ("weights", "gradients", "optimizer", "activations")
SOME = [kinds for count in range(1, 5) for kinds in itertools.combinations(KINDS, count)]


def adamw(parameters):
    parameters = list(parameters)
    groups = [{"params": parameters[:2], "lr": 0.05}, {"params": parameters[2:], "weight_decay": 0.3}]
    return torch.optim.AdamW(groups, lr=0.01)


def task_of(model=None, **options):
    model = mlp(dropout=0.2, norm=True, dtype=torch.float32) if model is None else model
    scheduler = lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)  # noqa: E731
    defaults = {"optimizer": adamw, "scheduler": scheduler, "batch_size": 32, "clip_norm": 0.1}
    return make_task(model, points(64, dtype=torch.float32), **defaults | options)


class Places(Callback):
    def on_update(self, run):
        weight = run.model[0].weight
        found = (weight, weight.grad, run.optimizer.state[weight]["exp_avg"])
        self.offloaded = {kind for kind, tensor in zip(KINDS, found, strict=False) if isinstance(tensor, Offloaded)}


@pytest.mark.parametrize("kinds", SOME, ids="+".join)
def test_each_choice_with_dropout_batch_norm_clipping_groups_and_a_schedule(kinds, tmp_path):
    task, places = task_of(), Places()
    weights = list(task.model.parameters())
    assert_trains_like_plain_loop(task, Plan(offload=kinds), tolerance=0, callbacks=[places], offload_dir=tmp_path)
    assert places.offloaded == set(kinds) - {"activations"}
    assert all(type(a) is nn.Parameter and a is b for a, b in zip(task.model.parameters(), weights, strict=True))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "others",
    [
        {"micro_batch": 8},
        {"recompute": True},
        {"precision": "bf16"},
        {"fused": True},
        {"micro_batch": 8, "recompute": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, slow(torch.bfloat16)])
def test_other_settings_make_what_they_make_in_memory(others, dtype):
    task = task_of(mlp(dropout=0.2, dtype=dtype), step=lambda model, b: F.cross_entropy(model(b[0].to(dtype)), b[1]))
    resident = with_copied_model(task)
    assert fit(task, Plan(offload=KINDS, **others)).losses == fit(resident, Plan(**others)).losses
    assert_same_state(task.model, resident.model)


class ScaledByAll(torch.optim.Optimizer):
    """It counts its steps, looks at all gradients at once, and keeps using the tensor that it put in its state."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self.count = 0

    @torch.no_grad()
    def step(self):
        self.count += 1
        parameters = self.param_groups[0]["params"]
        total = sum(p.grad.square().sum() for p in parameters).sqrt()
        for p in parameters:
            velocity = self.state[p].setdefault("velocity", torch.zeros(p.shape))
            velocity.view(-1).add_(p.grad.flatten() / total)
            p.data = p.data - self.param_groups[0]["lr"] / self.count * velocity


def muon(parameters):
    return torch.optim.Muon([p for p in parameters if p.ndim == 2])


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, nesterov=True),
        lambda p: torch.optim.Adam(p, 0.01, amsgrad=True),
        lambda p: torch.optim.AdamW(p, 0.01, foreach=True),
        lambda p: torch.optim.AdamW(p, 0.01, fused=True),
        torch.optim.Adagrad,
        torch.optim.Adafactor,
        torch.optim.Rprop,
        Lamb,
        ScaledByAll,
    ],
)
@pytest.mark.parametrize("kinds", [("optimizer",), KINDS], ids="+".join)
def test_any_optimizer(optimizer, kinds):
    assert_trains_like_plain_loop(task_of(optimizer=optimizer, clip_norm=None), Plan(offload=kinds), tolerance=0)


def assert_like_resident(task, kinds, callbacks=list, **options):
    resident = with_copied_model(task)
    runs = [
        fit(each, plan, callbacks=callbacks(), max_epochs=2, **options)
        for each, plan in ((task, Plan(offload=kinds)), (resident, Plan()))
    ]
    assert (runs[0].losses, runs[0].metrics) == (runs[1].losses, runs[1].metrics)
    assert_same_state(task.model, resident.model)


def test_muon_beside_adamw():
    def both(parameters):
        parameters = list(parameters)
        return [muon(parameters), torch.optim.AdamW([p for p in parameters if p.ndim != 2])]

    assert_like_resident(task_of(optimizer=both, scheduler=None), KINDS)


def test_validation_with_averaged_and_schedule_free_weights():
    import schedulefree

    validated = {"val_data": points(32, dtype=torch.float32, seed=5), "scheduler": None}
    assert_like_resident(task_of(**validated), KINDS, lambda: [WeightAverage(0.5)])
    assert_like_resident(task_of(**validated, optimizer=schedulefree.AdamWScheduleFree), KINDS)


class Awkward(nn.Module):
    """Tied weights, weights that are read elsewhere or changed in the pass, a block called twice, and a recurrence."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(9, 8, max_norm=1.5)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.convolution = nn.utils.parametrizations.spectral_norm(nn.Conv1d(8, 8, 3, padding=1))
        self.recurrence = nn.LSTM(8, 8, batch_first=True)
        self.first, self.head = nn.Linear(8, 8), nn.Linear(8, 8)
        self.head.weight, self.filter = self.first.weight, nn.Parameter(torch.randn(5, 2))
        self.head.weight.register_hook(lambda gradient: gradient * 0.5)

    def forward(self, x):
        hidden = self.block(self.block(self.first(self.table((x.abs() * 2).long().clamp(max=8)))))
        hidden = self.recurrence(self.convolution(hidden.mT).mT)[0].tanh()
        hidden.data.mul_(0.9)  # after autograd has saved it
        spectrum = torch.fft.rfft(hidden.mean(1)) * torch.view_as_complex(self.filter)
        hidden = torch.view_as_real(spectrum).flatten(1)[:, :8]
        kept, self.head.weight.data = self.head.weight.data, self.head.weight.data.sign()
        output = self.head(hidden).tanh()
        self.head.weight.data, hidden.data = kept, hidden.data.sign()
        return output @ self.block.linear1.weight[:3].T + self.first.weight.tolist()[0][0]


@pytest.mark.parametrize("kinds", [("weights",), KINDS], ids="+".join)
def test_an_awkward_model(kinds):
    tasks = [task_of(Awkward()) for _ in range(2)]
    assert fit(tasks[0], Plan(offload=kinds), max_epochs=2).losses == fit(tasks[1], Plan(), max_epochs=2).losses
    assert_same_state(tasks[0].model, tasks[1].model)


def test_a_weight_whose_memory_something_else_has_stays_with_it():
    def task():
        model = mlp(dtype=torch.float32)
        alias = model[0].weight.detach()
        return task_of(model, step=lambda m, b: F.cross_entropy(m(b[0]) * alias.sum(), b[1]))

    assert fit(task(), Plan(offload=KINDS), max_epochs=2).losses == fit(task(), Plan(), max_epochs=2).losses


def test_an_activation_that_is_changed_in_place_is_the_error_that_it_is_in_a_plain_loop():
    task = task_of(step=lambda model, batch: F.cross_entropy(model(batch[0]).exp().add_(1), batch[1]))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        fit(task, Plan(offload=("activations",)))


def test_a_gradient_that_is_not_finite_changes_no_weight():
    task = task_of(step=lambda model, b: F.cross_entropy(model(b[0]), b[1]) + (model[0].weight * 0).sqrt().sum())
    before = copy.deepcopy(task.model)
    with pytest.raises(NonFiniteError, match="0.weight"):
        fit(task, Plan(offload=KINDS))
    assert_same_state(task.model, before)


@pytest.mark.parametrize("kinds", [("weights", "activations"), KINDS], ids="+".join)
@pytest.mark.parametrize("own_step", [False, True])
def test_in_the_users_own_loop_with_its_own_accumulation(kinds, own_step):
    x, y = map(torch.stack, zip(*points(64, dtype=torch.float32), strict=True))
    states = []
    for is_plain in (True, False):
        model = mlp(dropout=0.2, norm=True, dtype=torch.float32)
        optimizer = adamw(model.parameters())
        engine = Engine(model, loss=F.cross_entropy, optimizer=optimizer, plan=Plan(offload=kinds))
        for _ in range(3):
            for batch in zip(x.split(32), y.split(32), strict=True):
                F.cross_entropy(model(batch[0]), batch[1]).backward() if is_plain else engine.backward(batch)
            if is_plain or own_step:
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
            else:
                engine.step(clip_norm=0.1)
        assert isinstance(model[0].weight, Offloaded) != is_plain
        with torch.inference_mode():
            states.append([model.eval()(x), *(tensor.tolist() for tensor in model.state_dict().values())])
    assert torch.equal(states[0][0], states[1][0]) and states[0][1:] == states[1][1:]


@pytest.mark.parametrize("hold", ["one flat buffer", "a hook", "a wider dtype"])
def test_gradients_that_the_user_has_arranged(hold):
    x, y = map(torch.stack, zip(*points(32, dtype=torch.bfloat16), strict=True))
    models = [mlp(dtype=torch.bfloat16) for _ in range(2)]
    for model, plan in zip(models, (None, Plan(offload=KINDS)), strict=True):
        weight, held = model[0].weight, []
        if hold == "one flat buffer":
            held.append(torch.zeros(64, dtype=torch.bfloat16))
            weight.grad = held[0][:32].view(8, 4)
        elif hold == "a hook":
            weight.register_post_accumulate_grad_hook(lambda p, held=held: held.append(p.grad))
        else:
            weight.grad_dtype = torch.float32
        engine = Engine(model, loss=F.cross_entropy, plan=plan)
        for _ in range(3):
            engine.backward((x, y)) if plan else F.cross_entropy(model(x), y).backward()
            with torch.no_grad():
                for gradient in held:
                    gradient.mul_(0.5)
                weight.sub_(weight.grad)
    assert models[0][0].weight.tolist() == models[1][0].weight.tolist()
    assert models[0][0].weight.grad.dtype == models[1][0].weight.grad.dtype


def test_verify_compares_with_weights_in_memory_and_can_fail(monkeypatch):
    from truefit.offload.blocks import FileBlock

    task = task_of()
    before = copy.deepcopy(task.model)
    assert verify(task, Plan(offload=KINDS), device="cpu").ok
    assert_same_state(task.model, before)
    assert all(type(weight) is nn.Parameter for weight in task.model.parameters())
    monkeypatch.setattr("truefit.offload.operators._PRODUCTS", ())
    read = FileBlock.read
    monkeypatch.setattr(
        FileBlock, "read", lambda self, start, out: (read(self, start, out), out.is_floating_point() and out.mul_(1.01))
    )
    assert not verify(task, Plan(offload=("weights",)), device="cpu").ok


def test_what_is_refused():
    with pytest.raises(ConfigError, match="offload must list some of 'weights'"):
        Plan(offload=("weight",))
    assert Plan.from_json('{"offload": ["optimizer", "weights"]}') == Plan(offload={"weights", "optimizer"})
    model, batch = mlp(), tuple(map(torch.stack, zip(*points(32), strict=True)))
    search = torch.optim.LBFGS(model.parameters())
    with pytest.raises(PlanError, match="LBFGS cannot be offloaded"):
        Engine(model, loss=F.cross_entropy, optimizer=search, plan=Plan(offload="optimizer")).backward(batch)
    with pytest.raises(PlanError, match="offload cannot be combined with compile"):
        fit(task_of(), Plan(offload=KINDS, compile=True))
    step = lambda model, b: torch.func.grad(lambda x: model(x).sum())(b[0]).square().mean()  # noqa: E731
    with pytest.raises(PlanError, match="torch.func"):
        fit(Task(mlp(), points(32), step=step), Plan(offload="activations"))

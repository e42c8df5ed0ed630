"""A run that is saved, built afresh and restored must go on as one that never stopped."""

import copy
import inspect

import pytest
import torch
from safetensors.torch import load_file
from torch import nn, optim
from torch.optim import lr_scheduler as schedulers

from tests.checkpoint.toys import assert_same, contents_of, frozen_base, mlp, reloaded, train
from truefit.checkpoint.store import Contents, Store
from truefit.core.errors import CheckpointError

OPTIMIZERS = [kind for kind in vars(optim).values() if inspect.isclass(kind) and kind is not optim.Optimizer]
SCHEDULER_ARGUMENTS = {
    "LambdaLR": lambda _: [lambda step: 0.9**step],
    "MultiplicativeLR": lambda _: [lambda step: 0.9],
    "StepLR": lambda _: [2],
    "MultiStepLR": lambda _: [[2, 4, 4]],
    "ExponentialLR": lambda _: [0.9],
    "SequentialLR": lambda o: [[schedulers.LinearLR(o), schedulers.MultiStepLR(o, [1])], [4]],
    "CosineAnnealingLR": lambda _: [5],
    "CosineAnnealingWarmRestarts": lambda _: [2],
    "CyclicLR": lambda _: [0.01, 0.1, 2],
    "OneCycleLR": lambda _: [0.1, 10],
    "ReduceLROnPlateau": lambda _: ["min", 0.5, 3],
}


def assert_resumes(run_dir, build, inputs=None):
    """`build` takes a seed. Returns the resumed and the uninterrupted contents."""
    whole, resumed = train(build(0), range(6), inputs), build(1)
    reloaded(run_dir, train(build(0), range(3), inputs), resumed)
    train(resumed, range(3, 6), inputs)
    assert_same(resumed.modules["model"].state_dict(), whole.modules["model"].state_dict())
    found, expected = (side.optimizer.state_dict() for side in (resumed, whole))
    assert_same(found["state"], expected["state"])
    assert found["param_groups"] == expected["param_groups"]
    return resumed, whole


def tokens(generator):
    return torch.randint(4, (9,), generator=generator)


@pytest.mark.parametrize("kind", OPTIMIZERS, ids=lambda kind: kind.__name__)
def test_every_optimizer(tmp_path, kind):
    def build(seed):
        torch.manual_seed(seed)
        # In float64, where a state of another dtype would show if it were cast.
        model = nn.Embedding(4, 3, sparse=kind is optim.SparseAdam, dtype=torch.float64)
        return contents_of(model, kind(model.parameters(), lr=0.01 * (1 + seed)))

    assert_resumes(tmp_path, build, tokens)


def test_momentum_of_sparse_gradients(tmp_path):
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Embedding(4, 3, sparse=True)
        return contents_of(model, optim.SGD(model.parameters(), lr=0.1, momentum=0.9))

    assert_resumes(tmp_path, build, tokens)


def test_an_optimizer_with_its_own_state_dict(tmp_path):
    class Counting(optim.Adam):
        calls = 0

        def state_dict(self):
            return {**super().state_dict(), "calls": self.calls}

        def load_state_dict(self, state):
            self.calls = state["calls"]
            super().load_state_dict(state)

    saved, fresh = (contents_of(model, Counting(model.parameters())) for model in (mlp(), mlp(1)))
    saved.optimizer.calls, saved.optimizer.state["shared"] = 7, {"k": 2}
    reloaded(tmp_path, train(saved, range(2)), fresh)
    assert fresh.optimizer.calls == 7
    assert fresh.optimizer.state_dict()["state"].keys() == saved.optimizer.state_dict()["state"].keys()


@pytest.mark.parametrize("name", sorted(set(schedulers.__all__) - {"LRScheduler"}))
def test_every_scheduler(tmp_path, name):
    def build():
        optimizer = (contents := contents_of(mlp())).optimizer
        if name == "ChainedScheduler":
            parts = [schedulers.ConstantLR(optimizer), schedulers.MultiStepLR(optimizer, [4])]
            return contents, schedulers.ChainedScheduler(parts)
        return contents, getattr(schedulers, name)(optimizer, *SCHEDULER_ARGUMENTS.get(name, lambda _: [])(optimizer))

    def rates(contents, scheduler):
        for _ in range(3):
            contents.optimizer.step()
            scheduler.step(*[1.0] * (name == "ReduceLROnPlateau"))
            yield contents.optimizer.param_groups[0]["lr"]

    (contents, scheduler), (fresh, fresh_scheduler) = build(), build()
    list(rates(contents, scheduler))
    contents.state = {"scheduler": scheduler.state_dict()}
    state = reloaded(tmp_path, contents, fresh)
    assert_same(state, contents.state)
    fresh_scheduler.load_state_dict(state["scheduler"])
    assert list(rates(fresh, fresh_scheduler)) == list(rates(contents, scheduler))


def tied_language_model(seed, tied=True):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(4, 3), nn.Tanh(), nn.Linear(3, 4))
    if tied:
        model[2].weight = model[0].weight
    return contents_of(model)


def test_tied_weights_are_saved_once_and_stay_one_parameter(tmp_path):
    resumed, _ = assert_resumes(tmp_path, tied_language_model, tokens)
    model = resumed.modules["model"]
    assert model[2].weight is model[0].weight and len(resumed.optimizer.state) == 2
    assert load_file(tmp_path / "checkpoints/step-1/weights.safetensors").keys() == {"model.0.weight", "model.2.bias"}


def convolutions(seed, memory_format):
    torch.manual_seed(seed)
    return contents_of(nn.Sequential(nn.Conv2d(3, 4, 2), nn.Conv2d(4, 2, 1)).to(memory_format=memory_format))


def images(generator):
    return torch.randn(2, 3, 4, 4, generator=generator)


def strides(contents):
    return [(p.stride(), contents.optimizer.state[p]["exp_avg"].stride()) for p in contents.parameters.values()]


def test_memory_layout_is_that_of_an_uninterrupted_run(tmp_path):
    resumed, whole = assert_resumes(tmp_path, lambda seed: convolutions(seed, torch.channels_last), images)
    assert strides(resumed) == strides(whole)


def test_optimizer_state_follows_a_model_in_another_layout(tmp_path):
    saved, fresh = train(convolutions(0, torch.contiguous_format), [0], images), convolutions(1, torch.channels_last)
    reloaded(tmp_path, saved, fresh)
    assert strides(fresh) == strides(train(convolutions(0, torch.channels_last), [0], images))
    assert_same(fresh.optimizer.state_dict()["state"], saved.optimizer.state_dict()["state"])


def test_optimizer_state_is_found_by_name(tmp_path):
    saved, model = train(contents_of(mlp()), range(2)), mlp(1)
    fresh = contents_of(model, optim.Adam(reversed(list(model.parameters()))))
    reloaded(tmp_path, saved, fresh)
    for name, parameter in fresh.parameters.items():
        assert_same(fresh.optimizer.state[parameter], saved.optimizer.state[saved.parameters[name]])


class Remembering(nn.Linear):
    """Its output depends on every kind of state that a module can have."""

    def __init__(self):
        super().__init__(3, 2)
        self.register_buffer("history", torch.zeros(0))
        self.register_buffer("drift", torch.zeros(()), persistent=False)
        self.register_buffer("first", None)
        self.register_buffer("until_used", torch.ones(()), persistent=False)
        self.register_buffer("positions", torch.rand(2).expand(5, 2), persistent=False)
        self.calls = 0

    def forward(self, x):
        if self.first is None:
            self.register_buffer("late", x.std(), persistent=False)
            self.first = x.mean()
        bonus, self.until_used = self.until_used or 0, None
        self.history = torch.cat([self.history, x.sum().view(1)])
        self.drift += x.max()
        self.calls += 1
        shift = self.history.sum() + self.drift + self.first + self.late + self.calls + bonus
        return super().forward(x) + shift + self.positions

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def test_buffers_of_every_kind_and_extra_state(tmp_path):
    def build(seed):
        torch.manual_seed(seed)
        return contents_of(Remembering())

    assert_resumes(tmp_path, build)


def test_buffers_are_restored_in_place(tmp_path):
    saved, fresh = train(contents_of(mlp()), [0]), contents_of(mlp(1))
    held = fresh.modules["model"][1].running_mean
    reloaded(tmp_path, saved, fresh)
    assert torch.equal(held, saved.modules["model"][1].running_mean)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
@pytest.mark.parametrize("trains", [True, False])
def test_a_sparse_parameter_with_other_entries(tmp_path, layout, trains):
    saved, fresh = mlp(), mlp(1)
    for model, values in ((saved, torch.eye(3)), (fresh, torch.ones(3, 3))):
        model.graph = nn.Parameter(values.to_sparse(layout=layout), requires_grad=trains)
    reloaded(tmp_path, contents_of(saved), contents_of(fresh))
    assert torch.equal(fresh.graph.detach().to_dense(), torch.eye(3))


def test_the_loss_and_parameters_of_no_module(tmp_path):
    def build(seed):
        model, loss, temperature = mlp(seed), nn.CrossEntropyLoss(torch.rand(2)), nn.Parameter(torch.rand(()))
        parameters = {**dict(model.named_parameters()), "temperature": temperature}
        return Contents({"model": model, "loss": loss}, optim.Adam(parameters.values()), parameters, {}, {})

    saved, fresh = build(0), build(1)
    saved.parameters["temperature"].backward()
    saved.optimizer.step()
    reloaded(tmp_path, saved, fresh)
    assert_same(fresh.parameters, saved.parameters)
    assert_same(fresh.modules["loss"].weight, saved.modules["loss"].weight)
    assert_same(fresh.optimizer.state_dict()["state"], saved.optimizer.state_dict()["state"])


def with_buffer():
    model = mlp(1)
    model.register_buffer("extra", torch.ones(1))
    return contents_of(model)


def in_groups(*slices):
    parameters = list((model := mlp(1)).parameters())
    return contents_of(model, optim.Adam([{"params": parameters[part]} for part in slices]))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: contents_of(mlp(1), identity={"batch size": 16}), "batch size is 32 in the checkpoint and 16 now"),
        (lambda: contents_of(mlp(1), identity={"seed": 1}), "seed is not set in the checkpoint and 1 now"),
        (lambda: contents_of(mlp(1, width=5)), "model.0.weight has shape [4, 3] in the checkpoint and [5, 3] now"),
        (lambda: contents_of(mlp(1).double()), "model.2.bias has dtype float32 in the checkpoint and float64 now"),
        (lambda: contents_of(mlp(1)[:2]), "parameter model.2.bias is in the checkpoint, but not here"),
        (lambda: contents_of(frozen_base(1)), "model.0.weight is trained in the checkpoint and frozen now"),
        (with_buffer, "buffer model.extra is here, but not in the checkpoint"),
        (lambda: in_groups(slice(2), slice(2, 6)), "optimizer groups is 1 in the checkpoint and 2 now"),
        (lambda: in_groups(slice(5)), "in optimizer group 0, 2.bias is in the checkpoint, but not here"),
    ],
)
def test_another_task_is_refused_before_anything_changes(tmp_path, build, message):
    Store(tmp_path).save(1, train(contents_of(mlp(), identity={"batch size": 32}), [0]))
    checkpoint, other = Store(tmp_path).latest(), build()
    before = copy.deepcopy(other.modules["model"].state_dict())
    for call in (checkpoint.require, checkpoint.restore):
        with pytest.raises(CheckpointError) as caught:
            call(other)
        assert message in str(caught.value)
    assert_same(other.modules["model"].state_dict(), before)
    assert not other.optimizer.state


@pytest.mark.parametrize("tied", [True, False])
def test_a_change_of_ties_is_refused(tmp_path, tied):
    with pytest.raises(CheckpointError, match="model.2.weight is tied to model.0.weight"):
        reloaded(tmp_path, tied_language_model(0, tied), tied_language_model(0, not tied))

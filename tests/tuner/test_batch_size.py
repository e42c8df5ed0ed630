import re
import weakref
from types import SimpleNamespace

import lightning
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import truefit
from tests.support import assert_same_state, make_task, mlp, points, traces_of
from tests.tuner.toys import Data, Sized, trainer
from truefit import BudgetError, ConfigError, Plan, Tuner
from truefit.memory import gauge, heap

CPU = torch.device("cpu")


def scale(model, datamodule=None, **options):
    return Tuner(trainer()).scale_batch_size(model, datamodule, **options)


@pytest.mark.parametrize(
    ("module", "options", "tried", "found"),
    [
        ({"room": 8}, {"max_trials": 3}, [2, 4, 8, 16], 8),
        ({"samples": 50}, {}, [2, 4, 8, 16, 32, 50], 50),
        ({"room": 11}, {"mode": "binsearch"}, [2, 4, 8, 16, 12, 10, 11], 11),
        ({"batch_size": 40}, {"mode": "binsearch", "init_val": 4, "max_trials": 2}, [4, 8, 16], 16),
        ({}, {"init_val": 5, "max_trials": 0}, [5], 5),
        ({}, {"init_val": 4, "max_trials": 5}, [4, 8, 16, 32, 64], 64),
        ({}, {"init_val": 4, "max_trials": 5, "mode": "binsearch"}, [4, 8, 16, 32, 64], 64),
        ({}, {"init_val": 100}, [64], 64),
        ({"room": 5}, {"init_val": 16}, [16, 8, 4], 4),
        ({"room": 5}, {"init_val": 16, "mode": "binsearch"}, [16, 8, 4, 6, 5], 5),
        ({"samples": 9, "norm": True}, {}, [2, 4, 8, 9], 9),
    ],
)
def test_the_sizes_tried_and_the_size_found(module, options, tried, found):
    model = Sized(**module)
    size = scale(model, **options)
    assert (model.tried(), size, type(size), model.batch_size) == (tried, found, int, found)
    assert model.seen().count(found) == 3


def test_steps_per_trial_and_another_attribute():
    model = type("Own", (Sized,), {"train_dataloader": lambda self: DataLoader(self.rows, self.width)})(None)
    model.width = 1
    assert scale(model, steps_per_trial=2, max_trials=1, batch_arg_name="width") == model.width == 4
    assert model.seen() == [2, 2, 4, 4]


def test_the_plan_applies_to_the_trials():
    assert scale(Sized(room=5), init_val=32, plan=Plan(micro_batch=5)) == 64
    task, dtypes = make_task(mlp(dtype=torch.float32), points(dtype=torch.float32)), set()
    task.model.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
    assert scale(task, max_trials=0, plan=Plan(precision="bf16")) == task.batch_size == 2
    assert dtypes == {torch.bfloat16}


def test_data_with_no_length_caps_the_size_too():
    stream = type("Stream", (IterableDataset,), {"__iter__": lambda self: iter(points(10))})()
    assert scale(make_task(data=stream), init_val=4) == 10


def test_when_one_row_fails():
    model = Sized(room=0)
    with pytest.raises(BudgetError, match="batch of 1"):
        scale(model)
    assert (model.tried(), model.batch_size) == ([2, 1], 3)


def test_other_errors_propagate_and_leave_no_trace():
    class Failing(Sized):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            return loss if (len(batch[0]), batch_idx) != (4, 2) else {}["mine"]

    model = Failing(norm=True, dropout=0.5)
    before = traces_of(model)
    with pytest.raises(KeyError, match="mine"):
        scale(model)
    assert (traces_of(model), model.batch_size) == (before, 3)


def test_every_holder_is_written_and_the_datamodules_loader_wins():
    model, data, own = Sized(), Data(), trainer(auto_scale_batch_size=True)
    assert own.tune(model, data, scale_batch_size_kwargs={"init_val": 32}) == {"scale_batch_size": 48}
    assert (model.batch_size, data.batch_size, own.datamodule) == (48, 48, data)
    for loader in (own.train_dataloader, own.val_dataloaders[0]):
        assert (type(loader), loader.batch_size) == (DataLoader, 48)
    assert own.train_dataloader.dataset is data.rows
    assert scale(model := Sized(None), Data(), max_trials=0) == 2
    assert not hasattr(model, "batch_size")


def test_hparams_of_a_lightning_module():
    class Saved(lightning.LightningModule):
        def __init__(self, batch_size):
            super().__init__()
            self.save_hyperparameters()
            self.net = mlp()

        def training_step(self, batch):
            return F.cross_entropy(self.net(batch[0]), batch[1])

        def train_dataloader(self):
            return DataLoader(points(), self.hparams.batch_size)

        configure_optimizers = Sized.configure_optimizers

    model = Saved(3)
    assert scale(model, init_val=8) == model.hparams.batch_size == 10


@pytest.mark.parametrize("hparams", [dict, SimpleNamespace])
def test_a_size_held_twice_is_warned_about(hparams):
    model = type("Deaf", (Sized,), {"train_dataloader": lambda self: DataLoader(self.rows)})()
    model.hparams = hparams(batch_size=3)
    message = "Field `model.batch_size` and `model.hparams.batch_size` are mutually exclusive!"
    with pytest.warns(UserWarning, match=re.escape(message)):
        assert scale(model, init_val=32) == model.batch_size == 64
    assert model.hparams == hparams(batch_size=64)


def test_wrong_arguments():
    with pytest.raises(ConfigError, match="batch_size is not in"):
        scale(Sized(None))
    own = trainer(auto_scale_batch_size="bisect")
    for call in (lambda: own.tune(Sized()), lambda: own.tuner.scale_batch_size(Sized(), mode="bisect")):
        with pytest.raises(ValueError, match="could either be `power` or `binsearch`"):
            call()
    message = "The batch scaling feature cannot be used with dataloaders passed directly.*find_plan"
    with pytest.raises(ConfigError, match=message):
        trainer(auto_scale_batch_size=True).tune(Sized(), train_dataloaders=DataLoader(points()))


@pytest.mark.parametrize(
    ("setting", "options", "found"), [(True, {}, 8), ("binsearch", {}, 9), ("binsearch", {"mode": "power"}, 8)]
)
def test_the_mode_of_tune(setting, options, found):
    results = trainer(auto_scale_batch_size=setting).tune(
        Sized(room=9), scale_batch_size_kwargs={"init_val": 8, **options}, lr_find_kwargs={"num_training": 2}
    )
    assert list(results) == ["scale_batch_size", "lr_find"]
    assert results["scale_batch_size"] == found


def test_tune_runs_only_what_is_asked_for():
    model = Sized()
    assert trainer().tune(model) == {}
    assert list(trainer().tune(model, DataLoader(points(), 5), lr_find_kwargs={"num_training": 2})) == ["lr_find"]
    assert model.seen() == [5, 5]


def test_no_trace_is_left_and_fit_works(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    steps = []
    callback = type("Counting", (truefit.Callback,), {"on_update": lambda self, run: steps.append(run.steps)})()
    own = trainer(max_steps=2, limit_train_batches=1, limit_val_batches=1.0, callbacks=[callback], run_dir="run")
    model = Sized(room=8, norm=True, dropout=0.5).eval()
    model.net[0].weight.grad = torch.ones_like(model.net[0].weight)
    before = traces_of(model)
    assert isinstance(own.tuner, Tuner)
    assert own.tuner.scale_batch_size(model, init_val=8) == 8
    assert (traces_of(model), steps, list(tmp_path.iterdir())) == (before, [], [])
    state = own.callbacks, own.current_epoch, own.global_step, own.limit_train_batches, own.max_steps
    assert state == ([callback], 0, 0, 1, 2)
    fresh = Sized(8, norm=True, dropout=0.5)
    assert own.fit(model).losses == trainer(max_steps=2, limit_train_batches=1).fit(fresh).losses
    assert_same_state(model, fresh)


def test_nothing_of_a_failed_trial_stays_alive():
    made, alive = [], []

    class Hungry(Sized):
        def training_step(self, batch, batch_idx):
            activation = self.net(batch[0]).repeat(1, 1000).tanh()
            made.append(weakref.ref(activation))
            alive.append(sum(found.nbytes for reference in made if (found := reference()) is not None))
            return super().training_step(batch, batch_idx) + activation.mean()

    model = Hungry(room=24)
    assert scale(model, mode="binsearch", init_val=16) == 24
    assert all(reference() is None for reference in made)
    alive.clear()
    trainer(max_steps=2, limit_val_batches=0).fit(model)
    assert alive == [24 * 3000 * 8] * 2


def test_a_size_that_is_not_expected_to_fit_is_not_run():
    """A row takes some 8 MB of activations, and there is room for about 20."""
    rows, model = [], nn.Sequential(nn.Linear(4, 512), nn.Tanh(), nn.Linear(512, 1))
    model.register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))
    data = TensorDataset(torch.randn(256, 1300, 4), torch.randn(256, 1300, 1))
    task = make_task(model, data, loss=F.mse_loss)
    scale(task, max_trials=0, steps_per_trial=1)  # what torch loads on first use is then part of the baseline
    heap.release(CPU, collect=True)
    size = trainer(memory=gauge.used(CPU) + 200e6).tuner.scale_batch_size(task, init_val=256, steps_per_trial=1)
    assert 4 <= size <= 16
    assert max(rows) == size


def test_with_no_budget_what_is_free_is_the_limit(monkeypatch):
    class Huge(torch.utils.data.Dataset):
        def __len__(self):
            return 512

        def __getitem__(self, index):
            return torch.zeros(1, 4).expand(200_000, 4), torch.zeros(1, 1).expand(200_000, 1)

    task = make_task(nn.Linear(4, 1), Huge(), loss=F.mse_loss)
    monkeypatch.setattr(gauge, "free", lambda _: 120_000_000)
    with gauge.PeakMeter(CPU) as meter:
        start = gauge.used(CPU)
        assert 1 <= scale(task, init_val=512, steps_per_trial=1) <= 8
    assert meter.peak < start + 400e6

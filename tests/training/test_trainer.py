import copy
import random
import sys

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau, StepLR
from torch.utils.data import DataLoader, IterableDataset

from tests.support import assert_same_state, assert_trains_like_plain_loop, fit, make_task, mlp, points
from truefit import Callback, Plan, Trainer, TruefitWarning


class Log(Callback):
    def __init__(self):
        self.events, self.rates = [], []

    def on_start(self, run):
        self.events.append("start")
        self.rates.append(run.optimizer.param_groups[0]["lr"])

    def on_update(self, run):
        self.events.append(run.steps)
        self.rates.append(run.optimizer.param_groups[0]["lr"])

    def on_validation_start(self, run):
        self.events.append("(")

    def on_validation_end(self, run):
        self.events.append(")")

    def on_end(self, run):
        self.events.append("end")


class Stream(IterableDataset):
    def __iter__(self):
        return iter(points())


@pytest.mark.parametrize("plan", [None, Plan()])
def test_the_plain_plan_is_bit_identical_to_a_hand_written_loop(plan):
    model, data = mlp(dropout=0.3, norm=True, dtype=torch.float32).eval(), points(dtype=torch.float32)
    options = {"optimizer": torch.optim.AdamW, "scheduler": lambda optimizer: StepLR(optimizer, 2), "clip_norm": 0.3}
    run = assert_trains_like_plain_loop(make_task(model, data, data, seed=5, **options), plan, epochs=3, tolerance=0)
    assert (run.plan, run.steps, run.epoch) == (Plan(), 6, 3)
    assert run.peak_memory > 50e6


@pytest.mark.parametrize(
    ("limits", "events"),
    [
        ({}, [1, 2, "(", ")"]),
        ({"max_steps": 3}, [1, 2, "(", ")", 3, "(", ")"]),
        ({"max_steps": 2, "max_epochs": 5}, [1, 2, "(", ")"]),
        ({"max_steps": 50, "max_epochs": 1, "limit_val_batches": 0}, [1, 2]),
        ({"max_epochs": 2, "limit_train_batches": 1}, [1, "(", ")", 2, "(", ")"]),
        ({"limit_train_batches": 0.5}, [1, "(", ")"]),
        ({"limit_train_batches": 1.0}, [1, 2, "(", ")"]),
    ],
)
@pytest.mark.parametrize("data", [points(), Stream()])
def test_limits_and_the_order_of_hooks(limits, events, data):
    fit(make_task(data=data, val_data=points()), callbacks=[log := Log()], **limits)
    assert log.events == ["start", *events, "end"]


def test_a_callback_stops_the_run():
    class Stop(Callback):
        def on_update(self, run):
            assert run.model[0].weight.grad is not None
            run.stop()

    run = fit(make_task(val_data=points()), callbacks=[Stop()], max_epochs=9)
    assert (run.steps, list(run.metrics)) == (1, ["loss"])


def test_a_hook_that_would_never_be_called_is_warned_about():
    class Foreign(Callback):
        def on_train_epoch_end(self, run): ...

    with pytest.warns(TruefitWarning, match="on_train_epoch_end"):
        Trainer(callbacks=[Foreign()])


@pytest.mark.parametrize("data", [points(), Stream()])
def test_a_scheduler_is_told_the_total_steps(data):
    task = make_task(data=data, scheduler=lambda opt, total_steps: LambdaLR(opt, lambda k: 1 - k / total_steps))
    fit(task, Plan(micro_batch=2), callbacks=[log := Log()], max_epochs=3)
    assert log.rates == pytest.approx([0.1 * (1 - k / 6) for k in range(7)])


def test_a_scheduler_that_steps_after_each_epoch():
    task = make_task(scheduler=lambda optimizer: StepLR(optimizer, 1, 0.5), scheduler_interval="epoch")
    fit(task, callbacks=[log := Log()], max_epochs=3)
    assert log.rates[1:] == pytest.approx([0.1, 0.1, 0.05, 0.05, 0.025, 0.025])


def test_a_plateau_scheduler_follows_validation():
    task = make_task(val_data=points(), scheduler=lambda opt: ReduceLROnPlateau(opt, patience=0, threshold=0.9))
    fit(task, callbacks=[log := Log()], max_epochs=3)
    assert log.rates[1:] == pytest.approx([0.1] * 4 + [0.01] * 2)


def test_an_epoch_ends_when_its_data_does():
    class Packing:
        def __iter__(self):
            return iter([[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]])

        def __len__(self):
            return 10

    task = make_task(
        data=DataLoader(points(), batch_sampler=Packing()), val_data=points(), batch_size=None, shuffle=None
    )
    fit(task, callbacks=[log := Log()], max_epochs=2)
    assert log.events == ["start", 1, 2, 3, "(", ")", 4, 5, 6, "(", ")", "end"]


def test_validation_leaves_frozen_layers_in_eval_mode():
    model = mlp(norm=True, dropout=0.5)
    model[1].requires_grad_(False).eval()
    before, modes = copy.deepcopy(model[1]), [module.training for module in model.modules()]
    fit(make_task(model, val_data=points()), max_epochs=2)
    assert [module.training for module in model.modules()] == modes
    assert_same_state(model[1], before)


def test_the_users_generators_are_left_alone():
    task = make_task(mlp(dropout=0.5))
    before = (torch.get_rng_state().tolist(), random.getstate())
    fit(task)
    assert (torch.get_rng_state().tolist(), random.getstate()) == before


def test_lazy_layers_take_their_shape_and_train():
    task = make_task(nn.Sequential(nn.LazyLinear(3, dtype=torch.float64)), batch_size=10)
    losses = fit(task, Plan(micro_batch=3), max_epochs=2).losses
    assert losses[1] < losses[0]


def test_plain_lines_when_stderr_is_no_terminal(capsys):
    fit(make_task(val_data=points()), memory="100GB", progress=True)
    out, err = capsys.readouterr()
    assert (out, "\x1b" in err, "\r" in err) == ("", False, False)
    assert err.startswith("Plan: whole batches")
    for part in ("step 2/2", "loss", "samples/s", "of 100.00 GB", "left", "validation"):
        assert part in err


def test_a_bar_in_a_terminal_names_each_phase(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    fit(make_task(val_data=points()), Plan(micro_batch=2), progress=True, run_dir=tmp_path)
    err = capsys.readouterr().err
    assert "━" in err
    assert "samples/s" in err
    places = [err.index(phase) for phase in ("Planning  0:00", "Checking the split", "Validating", "Saving a check")]
    assert places == sorted(places)


def test_no_progress_is_silent(capsys):
    fit(make_task(val_data=points()))
    assert capsys.readouterr() == ("", "")

import copy
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import default_collate

from tests.support import assert_same_state, fit, make_task, mlp, points, sgd, traces_of, with_copied_model
from tests.tuner.toys import Sized, trainer
from truefit import BudgetError, ConfigError, Plan, TruefitWarning
from truefit.training.tuning.rate import RateCurve


def find(model, **options):
    return trainer().tuner.lr_find(model, **options)


def scripted(losses):
    """A module whose loss at each step is given."""

    def training_step(self, batch):
        return 0 * self.net(batch[0]).mean() + losses[self.global_step]

    return type("Scripted", (Sized,), {"training_step": training_step})()


@pytest.mark.parametrize("plan", [None, Plan(micro_batch=2)], ids=repr)
@pytest.mark.parametrize("mode", ["exponential", "linear"])
def test_the_curve_is_that_of_a_plain_loop(mode, plan):
    task = make_task(scheduler=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1))
    model = copy.deepcopy(task.model)
    optimizer, average, rates, losses = sgd(model.parameters()), 0, [], []
    for k, rows in zip(range(1, 9), itertools.cycle([points()[:7], points()[7:]])):
        rate = 1e-3 if k == 1 else 1e-3 + k / 8 * (0.5 - 1e-3) if mode == "linear" else 1e-3 * 500 ** (k / 8)
        optimizer.param_groups[0]["lr"] = rate
        inputs, labels = default_collate(rows)
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(inputs), labels)).backward()
        optimizer.step()
        average = 0.98 * average + 0.02 * loss.item()
        rates, losses = [*rates, rate], [*losses, average / (1 - 0.98**k)]
    curve = find(task, min_lr=1e-3, max_lr=0.5, num_training=8, mode=mode, plan=plan)
    assert curve.results == {"lr": pytest.approx(rates, rel=1e-12), "loss": pytest.approx(losses, rel=1e-9)}


def test_the_defaults():
    rates = find(scripted([1.0] * 100)).results["lr"]
    assert rates == pytest.approx([1e-8, *(10 ** (-8 + 8 * k / 100) for k in range(2, 101))], rel=1e-9, abs=0)


@pytest.mark.parametrize(("threshold", "steps"), [(4.0, 4), (2.0, 3), (None, 6), (0.1, 2)])
def test_it_stops_when_the_smoothed_loss_has_risen(threshold, steps):
    curve = find(scripted([1.0, 1.0, 7.0, 20.0, 20.0, 20.0]), num_training=6, early_stop_threshold=threshold)
    assert len(curve.results["lr"]) == len(curve.results["loss"]) == steps


def test_the_suggestion_is_the_steepest_fall_per_step():
    # Per unit of rate the fall at 1e-6 would win, and by forward differences the one from 1e-3.
    curve = RateCurve(results={"lr": [10.0**k for k in range(-7, 1)], "loss": [99, 9, 8.9, 8.8, 8.7, 6, 5, -99]})
    assert curve.suggestion(skip_begin=1) == 1e-2
    assert curve.suggestion(skip_begin=1, skip_end=0) == 1
    assert curve.suggestion(skip_begin=6) is None
    assert curve.suggestion() is None


def test_losses_that_are_not_finite_are_not_suggested():
    losses = [2 - math.tanh((k - 20) / 2) for k in range(1, 35)] + [math.nan] * 6
    curve = find(scripted(losses), num_training=40)
    assert [math.isfinite(loss) for loss in curve.results["loss"]] == [True] * 34 + [False] * 6
    cut = RateCurve(results={name: values[:34] for name, values in curve.results.items()})
    assert curve.suggestion() == cut.suggestion()
    assert curve.suggestion() in curve.results["lr"][19:26]


def test_with_too_few_points_the_rate_is_left_alone():
    model = scripted([1.0] * 11 + [math.nan] * 4)
    model.lr = 0.1
    with pytest.warns(TruefitWarning, match="not enough points"):
        assert find(model, num_training=15, update_attr=True).suggestion() is None
    assert model.lr == 0.1


def test_update_attr():
    model = Sized()
    with pytest.raises(ConfigError, match="`lr` or `learning_rate`"):
        find(model, update_attr=True)
    assert not model.seen()
    model.hparams = {"learning_rate": 7}
    find(model, num_training=14)
    assert model.hparams["learning_rate"] == 7
    assert find(model, num_training=14, update_attr=True).suggestion() == model.hparams["learning_rate"]
    model.lr = model.hparams["learning_rate"] = 7
    assert find(model, num_training=14, update_attr=True).suggestion() == model.lr
    assert model.hparams["learning_rate"] == 7


@pytest.mark.parametrize("own_optimizer", [False, True])
def test_a_diverging_sweep_leaves_no_trace(own_optimizer):
    def prepared():
        task = make_task(mlp(norm=True, dropout=0.2), optimizer=lambda parameters: torch.optim.Adam(parameters))
        if own_optimizer:
            optimizer = torch.optim.Adam(task.model.parameters())
            task.optimizer = lambda _: optimizer
        return task, fit(task).optimizer

    (task, optimizer), (untuned, _), own = prepared(), prepared(), trainer(max_steps=5)
    before, state = traces_of(task.model), copy.deepcopy(optimizer.state_dict())
    first, second = (own.tuner.lr_find(task, 1e-3, 1e4, 30).results for _ in range(2))
    assert first == second
    assert len(first["lr"]) < 30
    assert traces_of(task.model) == before
    assert optimizer.state_dict()["param_groups"] == state["param_groups"]
    torch.testing.assert_close(optimizer.state_dict()["state"], state["state"], rtol=0, atol=0)
    assert own.fit(task).losses == fit(untuned, max_steps=5).losses
    assert_same_state(task.model, untuned.model)


def test_an_error_in_the_users_code_leaves_no_trace():
    model = scripted([1.0] * 3)
    model.large = torch.nn.Parameter(torch.randn(1_100_000))  # its copy goes to a file
    model.configure_optimizers = lambda: torch.optim.AdamW(model.parameters())
    model.net.register_forward_hook(lambda _, __, output: output + model.large.mean())
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(IndexError):
        find(model, min_lr=0.1)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_it_plans_as_fit_does():
    with pytest.raises(BudgetError, match="smallest budget"):
        trainer(memory="10MB").tuner.lr_find(with_copied_model(make_task()))
    with pytest.warns(TruefitWarning, match="Out of memory"):
        tight = find(Sized(8, room=4), num_training=5)
    assert tight.results["loss"] == pytest.approx(find(Sized(8), num_training=5).results["loss"])


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"mode": "log"}, "`exponential` or `linear`"), ({"min_lr": 2}, "above min_lr"), ({"num_training": 0}, "num_tr")],
)
def test_wrong_arguments(options, cause):
    with pytest.raises(ConfigError, match=cause):
        find(Sized(), **options)


def test_it_needs_one_optimizer():
    model = Sized()
    model.configure_optimizers = lambda: [sgd(model.parameters())] * 2
    with pytest.raises(ConfigError, match="one optimizer"):
        find(model)

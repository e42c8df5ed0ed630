"""State that a forward pass changes: in buffers, attributes, weights and tensors outside the model."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.engine.test_refusals import assert_refused
from tests.support import assert_same_state, assert_trains_like_plain_loop, fit, make_task, mlp, points
from truefit import Plan, PlanError, verify


class Stateful(nn.Module):
    def __init__(self, rule):
        super().__init__()
        self.net, self.rule = mlp(), rule
        self.calls, self.scale, self.log = 0, 1.0, []
        self.centre = torch.zeros(3, dtype=torch.float64)
        self.codes = nn.Parameter(torch.zeros(3, dtype=torch.float64), requires_grad=False)
        self.register_buffer("table", torch.zeros(0, dtype=torch.float64), persistent=False)

    def forward(self, inputs):
        return self.rule(self, self.net(inputs))


def warm_up(model, output):
    model.calls += 1
    return output * (2 if model.calls > 50 else 1)


def faint_average(name):
    def rule(model, output):
        result = output - 1e-12 * getattr(model, name)
        getattr(model, name).data.lerp_(output.detach().mean(0), 0.1)
        return result

    return rule


def faint_number(model, output):
    result = output + 1e-12 * model.scale
    model.scale = 0.9 * model.scale + 0.1 * output.abs().sum().item()
    return result


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        (warm_up, "the attribute 'calls'"),
        (faint_number, "the attribute 'scale'"),
        (faint_average("codes"), "the weight 'codes'"),
        (faint_average("centre"), r"a tensor of shape \(3,\)"),
    ],
)
def test_state_that_only_later_updates_would_show_is_refused(rule, cause):
    task = make_task(Stateful(rule))
    assert_refused(task, Plan(micro_batch=2), cause)
    assert not task.model.centre.any()


def logs(model, output):
    model.calls += 1
    model.log.append(output.sum().item())
    model.centre += output.detach().mean(0)
    model.last = output.detach()
    return output


def cached_table(model, output):
    if model.calls < 3:
        model.calls, model.table = 3, torch.arange(3.0).double()
    return output + model.table


def clamped_weights(model, output):
    model.net[0].weight.data.clamp_(-0.6, 0.6)
    return output


@pytest.mark.parametrize("plan", [Plan(micro_batch=2), Plan(recompute=True)])
@pytest.mark.parametrize("rule", [logs, cached_table, clamped_weights])
def test_logs_caches_and_constraints_are_no_obstacle(rule, plan):
    assert_trains_like_plain_loop(make_task(Stateful(rule)), plan)


def mean_teacher():
    model = mlp(dtype=torch.float32)
    teacher = mlp(dtype=torch.float32, seed=1).requires_grad_(False)

    def step(model, batch):
        for mine, theirs in zip(teacher.parameters(), model.parameters(), strict=True):
            mine.lerp_(theirs.detach(), 1e-5)
        return F.mse_loss(model(batch[0]), teacher(batch[0]))

    return make_task(model, points(dtype=torch.float32), step=step), teacher


def test_a_teacher_that_the_step_averages_is_refused():
    with pytest.raises(PlanError, match="changed by each piece.*on_update"):
        fit(mean_teacher()[0], Plan(micro_batch=2))


def test_verify_leaves_a_teacher_as_it_was():
    task, teacher = mean_teacher()
    before = copy.deepcopy(teacher)
    assert verify(task, Plan(recompute=True)).ok
    assert_same_state(teacher, before)


def test_gradients_scaled_by_frequency_are_refused():
    data = [(torch.tensor(token), torch.tensor(token % 3)) for token in (0, 1, 2, 3, 4, 0, 1)]
    task = make_task(nn.Embedding(5, 3, scale_grad_by_freq=True).double(), data)
    assert_refused(task, Plan(micro_batch=2), "scale_grad_by_freq")


def test_a_shared_tuple_as_long_as_a_piece_is_not_cut():
    def collate(samples):
        return {"pair": torch.utils.data.default_collate(samples), "weights": (1.0, 2.0, 3.0)}

    def step(model, batch):
        inputs, labels = batch["pair"]
        return F.cross_entropy(model(inputs), labels, torch.tensor(batch["weights"]).double())

    assert_trains_like_plain_loop(make_task(data=points(14), step=step, collate=collate), Plan(micro_batch=2))


def test_an_error_about_shapes_says_that_it_met_a_piece():
    def step(model, batch):
        return F.binary_cross_entropy_with_logits(model(batch[0]).squeeze(), (batch[1] > 0).double())

    with pytest.raises(ValueError, match=r"(?s)Target size.*squeeze\(\)"):
        fit(make_task(mlp(outputs=1), step=step), Plan(micro_batch=1))


@pytest.mark.parametrize("size", [2, 4])
def test_a_step_that_needs_two_rows_runs_if_every_piece_has_them(size):
    def step(model, batch):
        return F.binary_cross_entropy_with_logits(model(batch[0]).squeeze(), (batch[1] > 0).double())

    assert_trains_like_plain_loop(make_task(mlp(outputs=1), step=step, batch_size=6), Plan(micro_batch=size))


def test_a_last_piece_of_one_row_is_checked():
    def step(model, batch):
        scores = model(batch[0]).squeeze()
        return (scores / scores.ndim).square().mean()

    task = make_task(data=points(37), step=step, batch_size=10)
    with pytest.raises(PlanError, match="cannot be split exactly"):
        fit(task, Plan(micro_batch=6), max_epochs=1)


def test_verify_leaves_the_statistics_of_a_teacher_as_they_were():
    teacher = mlp(norm=True, seed=1).requires_grad_(False)
    before = copy.deepcopy(teacher)
    assert verify(make_task(step=lambda model, batch: F.mse_loss(model(batch[0]), teacher(batch[0]))), Plan()).ok
    assert_same_state(teacher, before)


def unread_average(model, output):
    model.codes.data.lerp_(output.detach().mean(0), 0.1)
    return output


def tensor_counter(model, output):
    model.centre += 1
    return output * (2 if model.centre[0] > 50 else 1)


@pytest.mark.parametrize("plan", [Plan(micro_batch=2), Plan(recompute=True)])
@pytest.mark.parametrize("rule", [warm_up, unread_average, tensor_counter])
def test_state_that_would_advance_twice_is_refused_in_a_block(rule, plan):
    model = nn.Sequential(Stateful(rule), nn.Linear(3, 4).double(), Stateful(rule))
    with pytest.raises(PlanError, match="in a buffer"):
        fit(make_task(model), plan, max_steps=1)


def test_a_block_may_count_its_calls():
    def count(model, output):
        model.calls += 1
        return output

    model = nn.Sequential(Stateful(count), nn.Linear(3, 4).double(), Stateful(count))
    assert_trains_like_plain_loop(make_task(model), Plan(recompute=True), tolerance=0)


def test_a_hook_that_clips_the_gradient_of_a_weight_is_refused_before_it_first_clips():
    model = mlp()
    model[0].weight.register_hook(lambda gradient: gradient.clamp(-5, 5))
    assert_refused(make_task(model), Plan(micro_batch=2), "the gradient of '0.weight'")

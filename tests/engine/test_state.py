"""State that a forward pass changes: in buffers, attributes, weights and tensors outside the model."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.engine.test_refusals import assert_refused, assert_takes_split_calls
from tests.support import assert_same_state, assert_trains_like_plain_loop, fit, make_task, mlp, plain_loop, points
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
        (faint_number, "into Python"),
        (faint_average("codes"), "the weight 'codes'"),
        (faint_average("centre"), r"a tensor of shape \(3,\)"),
    ],
)
def test_state_that_only_later_updates_would_show_is_changed_once(rule, cause):
    task = make_task(Stateful(rule))
    plain = plain_loop(task, 2)[0]
    assert_takes_split_calls(task, Plan(micro_batch=2), cause)
    assert (task.model.calls, task.model.scale) == pytest.approx((plain.calls, plain.scale))
    torch.testing.assert_close(task.model.centre, plain.centre)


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


def test_a_teacher_that_the_step_averages_is_averaged_once():
    (plain_task, plain_teacher), (task, teacher) = mean_teacher(), mean_teacher()
    plain_loop(plain_task)
    fit(task, Plan(micro_batch=2))
    assert_same_state(teacher, plain_teacher, 1e-7)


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


def test_a_step_that_fails_on_one_row_gets_the_whole_batch():
    def step(model, batch):
        return F.binary_cross_entropy_with_logits(model(batch[0]).squeeze(), (batch[1] > 0).double())

    assert_takes_split_calls(make_task(mlp(outputs=1), step=step), Plan(micro_batch=1), "Target size")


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
    assert_takes_split_calls(task, Plan(micro_batch=6), epochs=1)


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


def in_blocks(rule):
    return make_task(nn.Sequential(Stateful(rule), nn.Linear(3, 4).double(), Stateful(rule)))


@pytest.mark.slow
@pytest.mark.parametrize("rule", [warm_up, unread_average, tensor_counter])
def test_state_in_a_block_advances_once_between_split_calls(rule):
    assert_takes_split_calls(in_blocks(rule), Plan(micro_batch=2), epochs=27)


def test_a_counter_is_put_back_for_a_block_to_be_recomputed():
    assert_trains_like_plain_loop(in_blocks(warm_up), Plan(recompute=True), epochs=27, tolerance=0)


@pytest.mark.parametrize("rule", [unread_average, tensor_counter])
def test_a_tensor_that_recomputing_would_change_twice_is_refused(rule):
    with pytest.raises(PlanError, match="in a buffer"):
        fit(in_blocks(rule), Plan(recompute=True), max_steps=1)


def test_a_block_may_count_its_calls():
    def count(model, output):
        model.calls += 1
        return output

    model = nn.Sequential(Stateful(count), nn.Linear(3, 4).double(), Stateful(count))
    assert_trains_like_plain_loop(make_task(model), Plan(recompute=True), tolerance=0)


def test_a_hook_that_clips_the_gradient_of_a_weight_clips_it_once():
    def clipped():
        model = mlp()
        model[0].weight.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))
        return model

    plain, (inputs, labels) = clipped(), torch.utils.data.default_collate(points(32))
    F.cross_entropy(plain(inputs), labels).backward()
    run = fit(make_task(clipped(), points(32), batch_size=32), Plan(micro_batch=2))
    torch.testing.assert_close(list(run.model.parameters()), [p - 0.1 * p.grad for p in plain.parameters()])

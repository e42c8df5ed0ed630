import copy
import itertools
import json

import pytest
import torch
from torch.utils.data import DataLoader

from tests.support import assert_same_state, fit, make_task, mlp, traces_of
from truefit import ConfigError, Plan, Task
from truefit.testing import ConvNet, ParityModel, assert_parity
from truefit.training.task_engine import TaskEngine


class Short(ConvNet):
    num_steps = 5


def test_a_parity_model_is_abstract():
    assert (ParityModel.batch_size, ParityModel.num_steps) == (1, 1)
    with pytest.raises(TypeError, match="get_dataloader, get_loss_function, get_optimizer|'get_dataloader'"):
        ParityModel()


@pytest.mark.parametrize("precision", [None, "bf16"])
@pytest.mark.slow
def test_convnets_1000_steps_are_those_of_a_plain_loop_to_the_bit(precision):
    torch.manual_seed(1)
    model = ConvNet()
    start, plain, task = copy.deepcopy(model), copy.deepcopy(model), Task.of(model)
    optimizer, loss_of, losses = plain.get_optimizer(), plain.get_loss_function(), []
    assert len(task.train_data.dataset) == 32_000
    for images, labels in itertools.islice(DataLoader(task.train_data.dataset, 4), 1000):
        with torch.autocast("cpu", torch.bfloat16, enabled=precision is not None):
            loss = loss_of(plain(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert fit(task, Plan(precision=precision)).losses == losses
    assert_same_state(model, plain)
    assert not any(map(torch.equal, start.parameters(), model.parameters()))


@pytest.mark.parametrize("plan", [None, Plan(precision="bf16"), Plan(micro_batch=3, recompute=True)], ids=repr)
def test_it_compares_the_models_steps_and_leaves_no_trace(plan):
    model = Short()
    before = traces_of(model)
    report = assert_parity(model, plan)
    assert {comparison.step for comparison in report.comparisons} == {1, 2, 3, 4, 5}
    assert traces_of(model) == before and not torch.are_deterministic_algorithms_enabled()


def test_the_plain_plan_must_agree_to_the_bit(monkeypatch):
    backward = TaskEngine.backward

    def rounded_otherwise(engine, batch):
        loss = backward(engine, batch)
        engine.task.model.fc3.bias.grad.mul_(1 + 1e-6)
        return loss

    monkeypatch.setattr(TaskEngine, "backward", rounded_otherwise)
    assert_parity(Short(), Plan(micro_batch=2), steps=1)
    with pytest.raises(AssertionError, match="the gradient of 'fc3.bias' at step 1"):
        assert_parity(Short(), steps=1)


def test_weights_must_move():
    with pytest.raises(AssertionError, match="No weight moved in 3 steps"):
        assert_parity(make_task(optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0)))


def test_a_refused_plan_fails():
    with pytest.raises(AssertionError, match="BatchNorm"):
        assert_parity(make_task(mlp(norm=True)), Plan(micro_batch=2))


def test_step_time_and_peak_memory():
    task = make_task(mlp(norm=True, dropout=0.1), scheduler=lambda o: torch.optim.lr_scheduler.StepLR(o, 1))
    before = traces_of(task.model)
    assert assert_parity(task).cost is None
    report = assert_parity(task, Plan(recompute=True), measure=True)
    assert all(cost.step_seconds > 0 and cost.peak_memory > 1e7 for cost in (report.cost, report.plain_cost))
    assert "a plain loop takes" in str(report)
    assert json.loads(json.dumps(report.to_dict()))["plain_cost"]["peak_memory"] == report.plain_cost.peak_memory
    assert traces_of(task.model) == before


def test_bad_input():
    with pytest.raises(ConfigError, match="times one process"):
        assert_parity(make_task(), Plan(replicas=2), measure=True)
    with pytest.raises(ConfigError, match="steps must be"):
        assert_parity(make_task(), steps=0)

"""Loops that change something between the updates at which the Engine checks itself, or keep state in odd places."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from truefit import Engine, Plan

CALLS, CHANGE_AT = 7, 4  # checks come at the calls 0, 1, 3 and 7


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, factor):
        ctx.factor = factor
        return hidden.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor, None


def ce(logits, batch):
    return F.cross_entropy(logits, batch[1])


def coefficient(own, model, batch):
    logits = model(batch[0])
    return ce(logits, batch) + own.late * logits.square().mean()


def tensor_coefficient(own, model, batch):
    logits = model(batch[0])
    return ce(logits, batch) + torch.tensor(own.late) * logits.square().mean()


def coefficient_by_rows(own, model, batch):
    logits = model(batch[0])
    return ce(logits, batch) + own.late / len(logits) ** 0.5 * logits.square().sum()


def logged_schedule(own, model, batch):
    return {"loss": ce(model(batch[0]), batch), "late": own.late, "many rows": len(batch[0]) > 16}


def factor_by_rows(own, model, batch):
    return ce(model(batch[0]) * (1 + 8 * own.late / len(batch[0])), batch)


def backward_by_rows(own, model, batch):
    return ce(Scaled.apply(model(batch[0]), 1 + 8 * own.late / len(batch[0])), batch)


def backward_beyond_a_threshold(own, model, batch):
    return ce(Scaled.apply(model(batch[0]), -1.0 if len(batch[0]) >= 16 else 1.0), batch)


def hook_beyond_a_threshold(own, model, batch):
    logits, factor = model(batch[0]), min(1.0, 16 / len(batch[0]))
    logits.register_hook(lambda gradient: gradient * factor)
    return ce(logits, batch)


def threshold_inside_a_hook(own, model, batch):
    logits = model(batch[0])
    logits.register_hook(lambda gradient: gradient / max(1, gradient.shape[0] // 16))
    return ce(logits, batch)


def average_before_a_scheduled_layer(own, model, batch):
    own.second[0].bias.data.lerp_(model[-1].bias.data, 0.5)
    model[2].p = 0.1 + own.late / 2
    return ce(model(batch[0]), batch)


def no_gradient_beyond_a_threshold(own, model, batch):
    with torch.set_grad_enabled(len(batch[0]) <= 16):
        hidden = model[0](batch[0])
    return ce(model[1:](hidden), batch)


def weight_of_the_gradient_alone(own, model, batch):
    penalty = (logits := model(batch[0])).square().mean()
    return ce(logits, batch) + min(1.0, 16 / len(logits)) * (penalty - penalty.detach())


def dropout_rate(own, model, batch):
    return ce(F.dropout(model(batch[0]), own.late), batch)


def second_network_starts_training(own, model, batch):
    return ce(own.second(model(batch[0])), batch)


def average_that_the_loss_ignores(own, model, batch):
    own.second[0].bias.data.lerp_(model[-1].bias.data, own.late)
    return ce(model(batch[0]), batch)


def late_write(own, model, batch):
    if own.late:
        with torch.no_grad():
            model[0].weight.mul_(0.9)
    return ce(model(batch[0]), batch)


def clears_its_own_gradients(own, model, batch):
    model.zero_grad()
    return ce(model(batch[0]), batch)


def reads_a_gradient(own, model, batch):
    earlier = model[-1].bias.grad
    return ce(model(batch[0]), batch) * (1 if earlier is None else 1 + earlier.norm())


def state_in_the_batch(own, model, batch):
    logits = model(batch[0]) + batch[2]["state"] + batch[3]
    batch[2]["state"] = logits.detach() / 2
    batch[3].copy_(logits.detach() / 3)
    return ce(logits, batch)


def attack(own, model, batch):
    inputs = batch[0].requires_grad_()
    ce(model(inputs), batch).backward()
    return ce(model((inputs + 0.1 * inputs.grad.sign()).detach()), batch)


def penalty_on_the_weights_by_rows(own, model, batch):
    return ce(model(batch[0]), batch) + torch.tensor(own.late) * model[0].weight.square().sum() / len(batch[0])


def late_hooks(own, model, batch):
    return ce(model(batch[0]), batch)


def add_hooks(own, model):
    optimizer = torch.optim.Adam([model[-1].bias], 0.01)
    model[0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    model[0].bias.register_hook(lambda gradient: own.seen.append(gradient.clone()))
    model[-1].weight.register_post_accumulate_grad_hook(lambda weight: (weight.grad.clamp_(-0.1, 0.1), None)[1])
    model[-1].bias.register_post_accumulate_grad_hook(lambda _: optimizer.step())


def train(function, plan):
    """With a plain loop if the plan is False. The gradients are never cleared."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 3)).double()
    own = SimpleNamespace(late=0.0, seen=[], second=nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.3)).double().eval())
    state, carried, history = {"state": torch.zeros(32, 3).double()}, torch.zeros(32, 3).double(), []

    def step(model, batch):
        return function(own, model, batch)

    engine = Engine(model, step, plan=plan or None)
    for call in range(CALLS):
        if call == CHANGE_AT:
            own.late = 0.5
            own.second.train()
            add_hooks(own, model) if function is late_hooks else None
        batch = (torch.randn(32, 6).double(), torch.randint(3, (32,)), state, carried)
        if plan is False:
            logs = result if isinstance(result := step(model, batch), dict) else {"loss": result}
            logs["loss"].backward()
        else:
            engine.backward(batch)
            logs = engine.logs
        weights = [*model.parameters(), *own.second.parameters()]
        numbers = {name: float(torch.as_tensor(value, dtype=torch.float64).detach()) for name, value in logs.items()}
        gradients = [None if weight.grad is None else weight.grad.clone() for weight in weights]
        history.append((numbers, gradients, [weight.detach().clone() for weight in weights]))
    return history, own.seen, torch.rand(1)


@pytest.mark.parametrize("plan", [None, Plan(micro_batch=4)], ids=str)
@pytest.mark.parametrize(
    "function",
    [
        coefficient,
        tensor_coefficient,
        coefficient_by_rows,
        logged_schedule,
        factor_by_rows,
        backward_by_rows,
        backward_beyond_a_threshold,
        hook_beyond_a_threshold,
        no_gradient_beyond_a_threshold,
        weight_of_the_gradient_alone,
        threshold_inside_a_hook,
        average_before_a_scheduled_layer,
        dropout_rate,
        second_network_starts_training,
        average_that_the_loss_ignores,
        late_write,
        clears_its_own_gradients,
        reads_a_gradient,
        state_in_the_batch,
        attack,
        penalty_on_the_weights_by_rows,
        late_hooks,
    ],
)
def test_it_stays_the_plain_loop(function, plan):
    torch.testing.assert_close(train(function, plan), train(function, False), rtol=1e-9, atol=1e-11)


def test_a_schedule_is_accumulated_and_seldom_checked():
    torch.manual_seed(0)
    model, own = nn.Linear(6, 3), SimpleNamespace(late=0.0)
    passes = []
    model.register_forward_hook(lambda _, inputs, output: passes.append(len(output)))
    engine, costs = Engine(model, lambda model, batch: coefficient(own, model, batch), plan=Plan(micro_batch=8)), []
    for call in range(64):
        own.late, start = max(call - 4, 0) / 100, len(passes)
        engine.backward((torch.randn(32, 6), torch.randint(3, (32,))))
        costs.append(len(passes) - start)
    assert engine.way == "gradient accumulation"
    assert costs[32:].count(4) >= 29


def test_a_failure_puts_back_the_batch_and_a_second_networks_buffers():
    torch.manual_seed(0)
    model, second, own = nn.Linear(6, 3), nn.BatchNorm1d(3), SimpleNamespace(fails=False)

    def step(model, batch):
        if own.fails:
            second(model(batch["x"].mul_(2)))
            del batch["x"]
            raise KeyError("mine")
        return model(batch["x"]).mean()

    engine, batch = Engine(model, step), {"x": torch.ones(32, 6)}
    for _ in range(4):
        engine.backward(batch)
    own.fails = True
    with pytest.raises(KeyError):
        engine.backward(batch)
    assert batch["x"].eq(1).all() and second.num_batches_tracked == 0

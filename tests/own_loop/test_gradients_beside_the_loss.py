"""Gradients that do not come from the returned loss. In float32 and below, a comparison of numbers may miss them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from truefit import Engine, Plan


class AddAuxiliaryLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, loss):
        return hidden.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, torch.ones(())


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.expert = nn.Linear(6, 4), nn.Linear(6, 3)

    def forward(self, inputs):
        scores = self.gate(inputs)
        return AddAuxiliaryLoss.apply(self.expert(inputs) * scores[:, :3], 0.01 * scores.logsumexp(1).square().mean())


def mlp():
    return nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 3))


def plain(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def with_its_own_backward(model, batch):
    (0.03 * model(batch[0]).float().square().mean()).backward()
    return plain(model, batch)


def clearing(model, batch):
    model.zero_grad()
    return plain(model, batch)


def clipped():
    model = mlp()
    model[0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return model


def error_of(build, step, plan, inputs=lambda model: torch.randn(32, 6)):
    found = []
    for is_plain in (True, False):
        torch.manual_seed(0)
        model = build()
        engine = Engine(model, step, plan=plan)
        for _ in range(3):
            batch = inputs(model), torch.randint(3, (32,))
            step(model, batch).backward() if is_plain else engine.backward(batch)
        found.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))
    return (found[1] - found[0]).norm() / found[0].norm()


@pytest.mark.parametrize(("build", "step"), [(Routed, plain), (mlp, with_its_own_backward)])
def test_they_count_once(build, step):
    assert error_of(build, step, Plan(micro_batch=4)) < 1e-5


@pytest.mark.parametrize("size", [None, 4])
@pytest.mark.parametrize(("build", "step"), [(clipped, plain), (mlp, clearing), (mlp, with_its_own_backward)])
def test_the_scale_of_fp16_stays_hidden(build, step, size):
    assert error_of(build, step, Plan(micro_batch=size, precision="fp16")) < 1e-2


def test_a_hook_fires_once_for_a_weight_that_also_made_the_batch():
    assert error_of(clipped, plain, Plan(micro_batch=4), lambda model: model[0](torch.randn(32, 6))) < 1e-5

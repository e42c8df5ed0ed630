import copy
from functools import partial

import pytest
import torch
from torch import nn

from tests.support import assert_trains_like_plain_loop, make_task
from truefit import ConfigError, Plan
from truefit.optim import Lamb


def drawn(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def by_formula(weight, gradients, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01, max_weight_norm=65500):
    m = v = 0
    for step, gradient in enumerate(gradients, 1):
        m, v = betas[0] * m + (1 - betas[0]) * gradient, betas[1] * v + (1 - betas[1]) * gradient**2
        u = m / (1 - betas[0] ** step) / ((v / (1 - betas[1] ** step)).sqrt() + eps)
        if weight.ndim > 1:
            u = u + weight_decay * weight
        capped = min(weight.norm(), max_weight_norm or torch.inf)
        weight = weight - lr * u * (capped / u.norm() if weight.norm() and u.norm() else 1)
    return weight


def stepped(optimizer, gradients):
    (parameter,) = optimizer.param_groups[0]["params"]
    for gradient in gradients:
        parameter.grad = gradient.to(parameter.dtype)
        optimizer.step()
    return parameter.detach()


WEIGHTS = {
    "matrix": drawn(3, 4),
    "bias": drawn(4),
    "scalar": drawn(),
    "zero": torch.zeros(3, 4, dtype=torch.float64),
    "beyond the default cap": drawn(3, 4) * 1e5,
}
SETTINGS = {
    "defaults": {},
    "others": {"lr": 0.1, "betas": (0.5, 0.8), "eps": 0.1, "weight_decay": 0.3, "max_weight_norm": 1.5},
    "no cap": {"max_weight_norm": None},
}


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
@pytest.mark.parametrize("weight", WEIGHTS.values(), ids=WEIGHTS)
def test_steps_follow_the_formula(weight, settings):
    gradients = drawn(4, *weight.shape, seed=1)
    found = stepped(Lamb([nn.Parameter(weight.clone())], **settings), gradients)
    torch.testing.assert_close(found, by_formula(weight, gradients, **settings), rtol=1e-12, atol=1e-14)


def test_a_zero_gradient_decays_a_matrix_alone_and_no_gradient_changes_nothing():
    matrix, bias, unused = (nn.Parameter(torch.ones(shape)) for shape in ((2, 2), (2,), (2, 2)))
    matrix.grad, bias.grad = torch.zeros(2, 2), torch.zeros(2)
    Lamb([matrix, bias, unused], lr=0.25).step()
    torch.testing.assert_close(matrix.detach(), torch.full((2, 2), 0.75))
    assert bias.eq(1).all() and unused.eq(1).all()


def test_each_group_has_its_own_settings_and_a_closure_gives_the_loss():
    first, second = nn.Parameter(drawn(2, 2)), nn.Parameter(drawn(2, 2))
    optimizer = Lamb([{"params": [first]}, {"params": [second], **SETTINGS["others"]}])

    def closure():
        (loss := (first + second).sum()).backward()
        return loss

    assert optimizer.step(closure) == 2 * drawn(2, 2).sum()
    ones = torch.ones(1, 2, 2, dtype=torch.float64)
    torch.testing.assert_close(first.detach(), by_formula(drawn(2, 2), ones))
    torch.testing.assert_close(second.detach(), by_formula(drawn(2, 2), ones, **SETTINGS["others"]))


def test_a_sparse_gradient_counts_as_its_dense_form():
    gradients = drawn(2, 3, 4, seed=1).relu()
    found = stepped(Lamb([nn.Parameter(drawn(3, 4))]), [gradient.to_sparse() for gradient in gradients])
    torch.testing.assert_close(found, by_formula(drawn(3, 4), gradients))


def test_float16_survives_gradients_whose_squares_it_cannot_hold():
    weight, gradients = drawn(3, 4).half(), (drawn(3, 3, 4, seed=1) * 1e-5).half()
    found = stepped(Lamb([nn.Parameter(weight.clone())], lr=0.1), gradients)
    torch.testing.assert_close(found, by_formula(weight.double(), gradients.double(), lr=0.1).half(), rtol=0, atol=3e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_its_state_dict_carries_it_on(dtype):
    gradients = drawn(4, 3, 4, seed=1) * 1e-4
    first = Lamb([nn.Parameter(drawn(3, 4).to(dtype))], lr=0.1)
    second = Lamb([nn.Parameter(stepped(first, gradients[:2]).clone())])
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    assert torch.equal(stepped(second, gradients[2:]), stepped(first, gradients[2:]))


def test_a_split_batch_trains_like_a_plain_loop():
    assert_trains_like_plain_loop(make_task(optimizer=partial(Lamb, lr=0.05)), Plan(micro_batch=3))


@pytest.mark.parametrize(
    ("name", "value"),
    [("lr", -1), ("betas", (0.9, 1)), ("betas", 0.9), ("eps", 0), ("weight_decay", "0.1"), ("max_weight_norm", 0)],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(ConfigError, match=name):
        Lamb([nn.Parameter(drawn(2))], **{name: value})
    with pytest.raises(ConfigError, match=name):
        Lamb([{"params": [nn.Parameter(drawn(2))], name: value}])


def test_complex_parameters_are_refused():
    with pytest.raises(ConfigError, match="view_as_real"):
        stepped(Lamb([nn.Parameter(torch.ones(2, dtype=torch.complex64))]), drawn(1, 2))

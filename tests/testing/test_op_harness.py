import copy
import functools
import random
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import traces_of
from truefit import ConfigError, Plan, PlanError
from truefit.testing import op_harness


class HandNorm(nn.BatchNorm1d):
    def forward(self, x):
        mean, variance = x.mean(0), x.var(0, correction=0)
        with torch.no_grad():
            self.running_mean.lerp_(mean, 0.1)
            self.running_var.lerp_(x.var(0), 0.1)
            self.num_batches_tracked += 1
        return (x - mean) / (variance + self.eps).sqrt() * self.weight + self.bias


def hand_attention(q, k, v):
    scores = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(torch.ones(9, 9).triu(1).bool(), -torch.inf)
    weights = (scores - scores.detach().amax(-1, keepdim=True)).exp()
    return weights @ v / weights.sum(-1, keepdim=True)


def hand_layer_norm(x):
    centred = x - x.mean(-1, keepdim=True)
    return centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt()


def in_float64(function):
    return lambda *inputs: function(*(x.double() for x in inputs)).float()


def two_layers(x, first, second):
    return (x @ first).relu() @ second


def network(norm):
    return nn.Sequential(nn.Linear(5, 8), norm(8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 3))


# An operator, the same with other rounding, and its inputs.
RIGHT = {
    "a bias before a norm": lambda: (network(nn.BatchNorm1d), network(HandNorm), torch.randn(7, 5)),
    "sharp attention": lambda: (
        functools.partial(F.scaled_dot_product_attention, is_causal=True),
        hand_attention,
        tuple(4 * torch.randn(3, 2, 9, 4)),
    ),
    "a norm far from zero": lambda: (lambda x: F.layer_norm(x, [6]), hand_layer_norm, 1000 + torch.randn(4, 6)),
    "a saturated softmax": lambda: (nn.Softmax(0), in_float64(nn.Softmax(0)), 30 * torch.randn(4)),
    "a sum that cancels": lambda: (torch.sum, in_float64(torch.sum), hand_layer_norm(torch.randn(500))),
}


@pytest.mark.parametrize("name", RIGHT)
def test_no_false_alarm_over_100_seeds(name):
    for seed in range(100):
        torch.manual_seed(seed)
        op, candidate, inputs = RIGHT[name]()
        op_harness(op, inputs, candidate=candidate, seed=seed)


def test_a_relu_that_rounding_flips():
    torch.manual_seed(0)
    x, first, second = torch.randn(40, 30), torch.randn(30, 20), torch.randn(20, 3)
    x -= (x @ first[:, :1]) * first[:, 0] / first[:, 0].square().sum()  # one unit is at its kink in every row
    assert not torch.equal(x @ first > 0, x.double() @ first.double() > 0)
    op_harness(two_layers, (x[:3], first, second), candidate=in_float64(two_layers))


def test_it_returns_the_output_from_before_the_step_and_leaves_no_trace():
    op, x, seen = network(nn.BatchNorm1d), torch.randn(7, 5), []
    torch.manual_seed(3)
    expected = copy.deepcopy(op)(x)
    before = traces_of(op)
    output = op_harness(op, [x], lambda *outputs: seen.extend(outputs), seed=3)
    assert traces_of(op) == before and x.grad is None and not x.requires_grad
    assert len(seen) == 2 and all(torch.equal(each, expected) for each in (*seen, output))


def test_assert_func_gets_the_reference_first_and_may_fail():
    with pytest.raises(AssertionError, match="stricter"):

        def stricter(reference, output):
            assert not reference.item() < output.item(), "stricter"

        op_harness(lambda x: x * 1, torch.ones(1), stricter, candidate=lambda x: x * 1.00001)


def test_inference_is_eval_mode_without_gradients():
    op, x = network(nn.BatchNorm1d), torch.randn(7, 5)
    output = op_harness(op, (x,), inference=True)
    assert op.training and torch.equal(output, op.eval()(x))
    op_harness(torch.sin, x, inference=True, candidate=lambda x: x.detach().sin())


def test_the_second_run_is_recomputed():
    calls = []
    op_harness(lambda x: (calls.append(torch._C._current_graph_task_id() != -1), x.sin())[1], torch.randn(3))
    assert any(calls)


def test_lazy_parameters():
    op = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())
    assert op_harness(op, torch.randn(4, 5)).shape == (4, 3)
    op_harness(op, torch.randn(4, 5), candidate=nn.Sequential(nn.Linear(5, 3), HandNorm(3)))
    assert op[0].has_uninitialized_params()


def test_nested_inputs_and_outputs():
    Pair = namedtuple("Pair", "total index")

    def op(named, scale, nothing):
        total = named["a"] * scale + named["b"][0]
        return {"pair": Pair(total, total.argmax()), "count": len(total), "none": nothing}

    a, b = torch.randn(2, 4)
    output = op_harness(op, ({"a": a, "b": [b]}, 2.0, None))
    assert torch.equal(output["pair"].total, 2 * a + b) and output["count"] == 4


GLOBAL_LAYER = nn.Linear(3, 3)
HOLDERS = {
    "closure": lambda layer: lambda x: layer(x).tanh(),
    "list in a closure": lambda layer: (lambda layers: lambda x: layers[0](x))([layer]),
    "function in a closure": lambda layer: (lambda inner: lambda x: inner(x))(lambda x: layer(x)),
    "parameters in a closure": lambda layer: (lambda w, b: lambda x: F.linear(x, w, b))(layer.weight, layer.bias),
    "default": lambda layer: lambda x, layer=layer: layer(x),
    "global": lambda _: lambda x: GLOBAL_LAYER(x),
    "method": lambda layer: layer.forward,
    "partial": lambda layer: functools.partial(F.linear, weight=layer.weight, bias=layer.bias),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_the_weights_that_a_function_holds_are_copied_and_checked(name):
    op, x = HOLDERS[name](GLOBAL_LAYER), torch.randn(4, 3)
    before = traces_of(GLOBAL_LAYER)
    assert torch.equal(op_harness(op, x), op(x))
    with pytest.raises(AssertionError, match="gets no gradient"):
        op_harness(lambda x: op(x).detach(), x)
    assert traces_of(GLOBAL_LAYER) == before


def through_a_global_function(x):
    return GLOBAL_LAYER(x)


def test_a_parameter_out_of_reach_is_refused():
    with pytest.raises(ConfigError, match="out of op_harness's reach"):
        op_harness(lambda x: through_a_global_function(x), torch.randn(4, 3))
    assert GLOBAL_LAYER.weight.grad is None


def with_unused_weight():
    layer = nn.Linear(4, 4)
    layer.spare = nn.Parameter(torch.ones(2))
    return layer


class Ranks(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight)[(x @ self.bias).argsort()]


def packed():
    return nn.utils.rnn.pack_padded_sequence(torch.randn(3, 2, 4), [3, 2])


AWKWARD = {
    "in place": lambda: (nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 2)), torch.randn(3, 4)),
    "an unused weight": lambda: (with_unused_weight(), torch.randn(3, 4)),
    "a weight that only ranks": lambda: (Ranks(4, 4), torch.randn(6, 4)),
    "frozen": lambda: (nn.Linear(4, 4).requires_grad_(False), torch.randn(3, 4)),
    "only integers": lambda: ((lambda layer: lambda x: layer(x).argmax(1))(nn.Linear(4, 4)), torch.randn(3, 4)),
    "sparse gradients": lambda: (nn.Embedding(5, 3, sparse=True), torch.tensor([1, 1, 4])),
    "class weights": lambda: (F.cross_entropy, (torch.randn(3, 4), torch.tensor([0, 1, 3]), torch.rand(4))),
    "one tensor thrice": lambda: (nn.MultiheadAttention(4, 2, 0.1), (torch.randn(3, 4),) * 3),
    "a packed sequence": lambda: (nn.LSTM(4, 3), packed()),
    "complex": lambda: (torch.fft.rfft, torch.randn(6)),
    "float16": lambda: (nn.Linear(4, 4).half(), torch.randn(3, 4).half()),
    "empty": lambda: (torch.relu, torch.randn(0, 4)),
    "minus infinity": lambda: (lambda x: x.masked_fill(x < 0, -torch.inf).log_softmax(0), torch.tensor([1.0, -1, 2])),
    "Python's generator": lambda: (lambda x: (x * random.random()).sin(), torch.randn(3)),
    "spectral norm": lambda: (nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)), torch.randn(3, 4)),
    "a module as an input": lambda: (lambda layer, x: layer(x), (nn.Linear(4, 4), torch.randn(3, 4))),
    "a distribution": lambda: (lambda x: torch.distributions.Normal(x, x.exp()), torch.randn(3)),
    "statistics as inputs": lambda: (
        functools.partial(F.batch_norm, training=True),
        (torch.randn(5, 3), *torch.rand(2, 3)),
    ),
    "a stopped target": lambda: (lambda x, y: F.mse_loss(x, y.detach()), tuple(torch.randn(2, 3))),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_an_awkward_operator_passes(name):
    torch.manual_seed(0)
    op_harness(*AWKWARD[name]())


@pytest.mark.parametrize("plan", [Plan(), Plan(micro_batch=3), Plan(recompute=1), Plan(precision="bf16")], ids=repr)
def test_plans(plan):
    output = op_harness(network(nn.LayerNorm), torch.randn(7, 5), plan=plan)
    assert output.shape == (7, 3) and output.dtype == (torch.bfloat16 if plan.precision else torch.float32)


def test_under_no_grad_gradients_are_still_compared():
    with torch.inference_mode(), pytest.raises(AssertionError, match="gradient"):
        op_harness(torch.sin, torch.randn(3), candidate=lambda x: x.detach().sin())


def test_a_stated_tolerance():
    options = {"candidate": functools.partial(F.gelu, approximate="tanh")}
    op_harness(F.gelu, torch.linspace(-3, 3, 50), tolerance=1e-2, **options)
    with pytest.raises(AssertionError):
        op_harness(F.gelu, torch.linspace(-3, 3, 50), **options)


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"op": nn.ReLU}, ConfigError, "Pass an instance"),
        ({"op": None}, ConfigError, "op must be a module or a function"),
        ({"candidate": 3}, ConfigError, "candidate must be"),
        ({"plan": "bf16"}, ConfigError, "plan must be a truefit.Plan"),
        ({"tolerance": -1}, ConfigError, "tolerance must be"),
        ({"plan": Plan(replicas=2)}, PlanError, "one process"),
        ({"op": torch.sum, "plan": Plan(micro_batch=2)}, PlanError, "one result for each row"),
        ({"op": nn.Linear(2, 2)}, RuntimeError, "cannot be multiplied"),
    ],
)
def test_bad_input(options, error, text):
    with pytest.raises(error, match=text):
        op_harness(**{"op": torch.sin, "inputs": torch.randn(4, 3)} | options)

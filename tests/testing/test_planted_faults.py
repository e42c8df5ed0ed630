"""Each fault is planted in an implementation that passes without it."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from truefit import Plan
from truefit.testing import op_harness


class Backward(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, change):
        context.change = change
        return tensor.clone()

    @staticmethod
    def backward(context, gradient):
        return context.change(gradient), None


def backward(tensor, change):
    return Backward.apply(tensor, change)


def forward_only(tensor, changed):
    return tensor + (changed - tensor).detach()


def one_element(tensor, amount):
    return tensor + amount * (torch.arange(tensor.numel()) == 77).view(tensor.shape)


class Layer(nn.Linear):
    """A linear layer computed by a function of (layer, x, weight, bias)."""

    def __init__(self, compute):
        super().__init__(16, 16)
        self.compute = compute
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("mean", torch.zeros(16))

    def forward(self, x):
        self.calls += 1
        self.mean.lerp_(x.detach().mean(0), 0.1)
        return self.compute(self, x, self.weight, self.bias)


def right(layer, x, w, b):
    return torch.einsum("bi,oi->bo", x, w) + b


def after(change):
    return lambda layer, x, w, b: change(F.linear(x, w, b))


def also(effect):
    return lambda layer, x, w, b: (effect(layer, x.detach()), F.linear(x, w, b))[1]


def stale(layer, x, w, b):
    old = vars(layer).setdefault("old", w.detach().clone())
    return F.linear(x, forward_only(w, old), b)


def spoils_its_input(layer, x, w, b):
    output = F.linear(x.clone(), w, b)
    x.zero_()
    return output


ALTERNATING = torch.tensor([1e-2, -1e-2] * 8)
OF_X, OF_WEIGHT, OF_BIAS = "gradient of inputs[0]", "gradient of 'weight'", "gradient of 'bias'"
FAULTS = {
    "an output off by 0.1%": (after(lambda y: forward_only(y, y * 1.001)), "output differs"),
    "one wrong element": (after(lambda y: one_element(y, 2e-3)), "output differs in 1 of 1024 elements: at [4, 13]"),
    "errors that cancel in a sum": (after(lambda y: y + ALTERNATING), "output differs"),
    "rows in another order": (after(lambda y: y.flip(0)), "output differs"),
    "a NaN": (after(lambda y: y.index_fill(0, torch.tensor(3), torch.nan)), "it is nan"),
    "an infinity": (after(lambda y: y.index_fill(0, torch.tensor(3), torch.inf)), "it is inf"),
    "a shape that broadcasts": (after(lambda y: y[None]), "has shape [1, 64, 16], not [64, 16]"),
    "another dtype": (after(lambda y: y.double()), "is torch.float64, not torch.float32"),
    "a detour through float16": (after(lambda y: y.half().float()), "output differs"),
    "an output too many": (after(lambda y: (y, y)), "output is missing"),
    "a transposed weight": (lambda _, x, w, b: x @ w + b, "output differs"),
    "a forgotten bias": (lambda _, x, w, b: F.linear(x, w), "output differs"),
    "a dead operator": (after(lambda y: y.detach()), f"{OF_X} is missing"),
    "an input's gradient off by 1%": (lambda _, x, w, b: F.linear(backward(x, lambda g: g * 1.01), w, b), OF_X),
    "a weight's gradient off by 1%": (lambda _, x, w, b: F.linear(x, backward(w, lambda g: g * 1.01), b), OF_WEIGHT),
    "a gradient with the wrong sign": (lambda _, x, w, b: F.linear(x, w, backward(b, torch.neg)), OF_BIAS),
    "a mean for a sum in backward": (lambda _, x, w, b: F.linear(x, w, backward(b, lambda g: g / 64)), OF_BIAS),
    "a transposed gradient": (lambda _, x, w, b: F.linear(x, backward(w, torch.t), b), OF_WEIGHT),
    "a backward that is right for a plain sum": (after(lambda y: backward(y, lambda g: g.flip(0))), OF_X),
    "a clipped gradient": (after(lambda y: backward(y, lambda g: g.clamp(-2, 2))), OF_X),
    "a NaN in a gradient": (lambda _, x, w, b: F.linear(x, w, backward(b, lambda g: g * torch.nan)), OF_BIAS),
    "a detached bias": (lambda _, x, w, b: F.linear(x, w, b.detach()), f"{OF_BIAS} is missing"),
    "a detached input": (lambda _, x, w, b: F.linear(x.detach(), w, b), f"{OF_X} is missing"),
    "a buffer updated twice": (also(lambda layer, x: layer.mean.lerp_(x.mean(0), 0.1)), "the buffer 'mean'"),
    "a buffer left as it was": (also(lambda layer, x: layer.mean.zero_()), "the buffer 'mean'"),
    "a counter advanced twice": (also(lambda layer, x: layer.calls.add_(1)), "the buffer 'calls' is 2, not 1"),
    "an input overwritten": (spoils_its_input, "inputs[0] after the call"),
    "a stale copy of the weights": (stale, "output of the next call"),
    "dropout left on": (after(lambda y: F.dropout(y, 0.01)), "output differs"),
}


def layers(compute):
    torch.manual_seed(0)
    return Layer(after(lambda y: y)), Layer(compute), (torch.randn(64, 16),)


def failure(*arguments, **options):
    with pytest.raises(AssertionError) as caught:
        op_harness(*arguments, **options)
    return str(caught.value)


def test_the_layer_passes_without_a_fault():
    op, candidate, inputs = layers(right)
    op_harness(op, inputs, candidate=candidate)
    op_harness(op, inputs)


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_in_a_candidate(name):
    compute, text = FAULTS[name]
    op, candidate, inputs = layers(compute)
    assert text in failure(op, inputs, candidate=candidate)


def counting(layer, x, w, b):
    layer.count = getattr(layer, "count", 0) + 1
    return F.linear(x * layer.count, w, b)


ALONE = {
    "a detached bias": (FAULTS["a detached bias"][0], "'bias' affects the output and gets no gradient"),
    "a detached input": (FAULTS["a detached input"][0], "inputs[0] affects the output and gets no gradient"),
    "weights that are not used": (lambda _, x, w, b: x * 2, "op is dead"),
    "gradients of zero": (lambda _, x, w, b: x + 0 * F.linear(x, w, b), "op is dead"),
    "gradients that are only rounding": (lambda _, x, w, b: (x + b[0]).softmax(1), "op is dead"),
    "a NaN output": (after(torch.sqrt), "output holds NaN"),
    "a NaN gradient": (after(lambda y: torch.where(y > 0, y.sqrt(), 0)), "gradient of inputs[0] holds NaN"),
    "a counter in Python": (counting, "when it is recomputed"),
    "a weight changed in forward": (also(lambda layer, _: layer.bias.data.mul_(0.9)), "when it is recomputed"),
}


@pytest.mark.parametrize("name", ALONE)
def test_a_fault_that_needs_no_candidate(name):
    compute, text = ALONE[name]
    _, op, (x,) = layers(compute)
    assert text in failure(op, (x.requires_grad_(),))


def test_a_hook_on_a_weight_and_a_patched_forward():
    op, hooked, patched, x = *(nn.Linear(3, 3) for _ in range(3)), torch.randn(4, 3)
    hooked.weight.register_hook(lambda gradient: gradient * 1.01)
    assert OF_WEIGHT in failure(op, x, candidate=hooked)
    forward = patched.forward
    patched.forward = lambda x: forward(x) * 1.001
    assert "output differs" in failure(op, x, candidate=patched)


def test_state_outside_the_operator_is_not_taken_for_rounding():
    ticks = itertools.count()
    assert "does not repeat itself" in failure(lambda x: x + next(ticks), torch.randn(3))


def test_an_index_off_by_one():
    assert "output[1]" in failure(
        lambda x: x.max(1), torch.randn(3, 9), candidate=lambda x: (x.amax(1), x.argmax(1) + 1)
    )


def test_a_gradient_far_smaller_than_the_others():
    def op(x, y):
        return x + 1e-5 * y

    inputs = tuple(torch.randn(2, 30))
    assert "inputs[1]" in failure(op, inputs, candidate=lambda x, y: op(x, backward(y, lambda g: g * 1.01)))


def test_an_error_beside_the_filling_of_a_mask():
    def masked(factor):
        return lambda x: forward_only(x, x * factor).masked_fill(torch.arange(8) > 5, -1e9)

    assert "output differs" in failure(masked(1), torch.randn(4, 8), candidate=masked(1.001))


def test_a_gradient_behind_a_softmax():
    text = failure(nn.Softmax(1), torch.randn(4, 8), candidate=lambda x: backward(x, lambda g: g * 1.01).softmax(1))
    assert OF_X in text


def test_a_kernel_that_forgets_strides():
    def forgetful(x):
        return x.as_strided(x.shape, (x.shape[1], 1)) * 2

    op_harness(lambda x: x * 2, torch.randn(4, 3), candidate=forgetful)
    assert "output differs" in failure(lambda x: x * 2, torch.randn(4, 6)[:, ::2], candidate=forgetful)


def test_a_wrong_constant_is_not_overwritten():
    op, candidate = nn.BatchNorm1d(3), nn.BatchNorm1d(3)
    candidate.running_var.fill_(1.01)
    assert "'running_var' from the start" in failure(op, torch.randn(4, 3), inference=True, candidate=candidate)


def test_rows_that_mix_in_pieces():
    assert "output differs" in failure(nn.BatchNorm1d(3), torch.randn(6, 3), plan=Plan(micro_batch=3))


def test_a_missing_parameter():
    assert "only op has a parameter like 'bias'" in failure(
        nn.Linear(3, 3), torch.randn(2, 3), candidate=nn.Linear(3, 3, bias=False)
    )


WHERE = ["an output off by 0.1%", "an input's gradient off by 1%", "a detached bias", "a buffer updated twice"]


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("name", WHERE)
def test_the_module_where_the_difference_starts(name, wrapped):
    layer, faulty, inputs = layers(FAULTS[name][0])
    op = nn.Sequential(nn.Linear(16, 16), nn.Sequential(nn.Tanh(), layer), nn.Linear(16, 2))
    candidate = copy.deepcopy(op)
    candidate[1][1] = faulty
    text = failure(op, inputs, candidate=nn.Sequential(nn.Identity(), candidate) if wrapped else candidate)
    assert f"starts in the module '{'1.' * wrapped}1.1' (Layer)" in text


def test_a_fault_between_two_modules_is_their_parents():
    class Between(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x) * 1.001)

    op = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    assert "starts in Between itself" in failure(op, torch.randn(4, 3), candidate=Between(*op))


def test_a_fault_of_compiled_code():
    def op(factor):
        return lambda x: x.sin() * (factor if torch.compiler.is_compiling() else 1)

    with torch.compiler.set_stance("default", force_backend="aot_eager"):
        op_harness(op(1), torch.randn(5), plan=Plan(compile=True))
        assert "op under Plan(compile=True)" in failure(op(1.001), torch.randn(5), plan=Plan(compile=True))

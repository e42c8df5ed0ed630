"""With `onednn`, large products take another kernel, and nothing else changes."""

import copy
import threading
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tests.engine.test_transformers import build, padded_task
from tests.support import assert_same_state, fit, make_task, plain_loop, token_loss
from truefit import Plan
from truefit.core import torch_private
from truefit.engine.levers import onednn
from truefit.engine.levers.onednn import Products

pytestmark = pytest.mark.skipif(not torch_private.has_onednn_linear(), reason="this torch has no oneDNN")


@pytest.fixture
def calls(monkeypatch):
    """The left matrices that oneDNN is given. Small ones count as large."""
    seen, real = [], torch_private.onednn_linear
    monkeypatch.setattr(onednn, "_NARROWEST", 2)
    monkeypatch.setattr(onednn, "_FEWEST_MULTIPLICATIONS", 1)
    monkeypatch.setattr(torch_private, "onednn_linear", lambda *args: seen.append(args[0].shape) or real(*args))
    return seen


def whole_numbers(*shape):
    """Their products are exact in any order."""
    return torch.randint(-9, 9, shape).float()


def operands(rows):
    shapes = {"x": (rows, 5), "g": (rows, 12), "w": (12, 5), "b": (24,), "y": (rows, 12), "t": (12, 5)}
    return SimpleNamespace(**{name: whole_numbers(*shape) for name, shape in shapes.items()})


TAKEN = {
    "linear": lambda o: nn.functional.linear(o.x, o.w, o.b[:12]),
    "a strided bias": lambda o: nn.functional.linear(o.x, o.w, o.b[::2]),
    "the input's gradient": lambda o: o.g @ o.w,
    "the weight's gradient": lambda o: o.g.T @ o.x,
    "its transpose": lambda o: o.x.T @ o.g,
    "strided rows": lambda o: o.g[:, 1:6] @ o.w.T,
    "expanded rows": lambda o: o.x[:1].expand_as(o.x) @ o.w.T,
    "transposed rows with a bias": lambda o: torch.addmm(o.b[:12], o.x.T.contiguous().T, o.w.T),
    "into a tensor": lambda o: (torch.mm(o.x, o.w.T, out=o.y), o.y),
    "into a tensor, with a bias": lambda o: (torch.addmm(o.b[:12], o.x, o.w.T, out=o.y), o.y),
    "added": lambda o: (o.t.addmm_(o.g.T, o.x), o.t),
    "negated lazily": lambda o: torch.complex(o.x, o.x).conj().imag @ o.w.T,
    "mapped": lambda o: torch.vmap(lambda row: row @ o.w.T)(o.x),
}
LEFT = {
    "no weight's shape": lambda o: o.x @ o.x.T,
    "a strided weight": lambda o: o.x @ o.w.repeat(1, 2)[:, :5].T,
    "scaled": lambda o: torch.addmm(o.b[:12], o.x, o.w.T, beta=2, alpha=3),
    "scaled in place": lambda o: o.t.addmm_(o.g.T, o.x, beta=2),
    "a matrix for a bias": lambda o: torch.addmm(o.g, o.x, o.w.T),
    "an empty out": lambda o: torch.mm(o.x, o.w.T, out=torch.empty(0)),
    "float64": lambda o: o.x.double() @ o.w.T.double(),
    "complex": lambda o: (o.x * 1j) @ (o.w * 1j).mH,
    "sparse": lambda o: o.x.to_sparse() @ o.w.T,
}


@pytest.mark.parametrize("rows", [7, 32, 301])
@pytest.mark.parametrize("name", TAKEN | LEFT)
def test_each_form_of_product(name, rows, calls):
    product, given = (TAKEN | LEFT)[name], operands(rows)
    right = product(copy.deepcopy(given))
    with Products(nn.Linear(5, 12)).applied():
        found = product(given)
    torch.testing.assert_close(found, right, rtol=0, atol=0, check_stride=True)
    assert bool(calls) == (name in TAKEN)


def test_errors_and_what_is_not_finite_are_as_in_torch(calls):
    rows, weight = whole_numbers(7, 5), whole_numbers(12, 5)
    weight[0, 0], rows[1, 1] = torch.inf, torch.nan
    with Products(nn.Linear(5, 12)).applied():
        found = rows @ weight.T
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            rows @ weight
    torch.testing.assert_close(found, rows @ weight.T, equal_nan=True)
    assert len(calls) == 1


def test_other_threads_and_later_code_are_left_alone(calls):
    layer, rows = nn.Linear(5, 12), torch.ones(7, 5)
    with Products(layer).applied():
        (thread := threading.Thread(target=layer, args=[rows])).start()
        thread.join()
    layer(rows)
    assert not calls


def test_the_kernels_are_few_for_any_number_of_rows(calls):
    layer = nn.Linear(2, 3)
    with Products(layer).applied():
        for rows in range(257, 1025):
            layer(torch.ones(rows, 2))
    assert len(set(calls)) == 16
    assert all(rows <= padded <= 1.125 * rows for rows, (padded, _) in enumerate(calls, 257))


def tagging():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(11, 6), nn.Linear(6, 8), nn.Dropout(0.2), nn.Tanh(), nn.Linear(8, 11))
    return make_task(model, list(torch.randint(11, (10, 2, 9))), step=lambda m, b: token_loss(m(b[:, 0]), b[:, 1]))


@pytest.mark.parametrize("others", [{}, {"recompute": True}, {"chunked_loss": True}, {"im2col": True}])
def test_the_update_is_that_of_a_plain_loop(others, calls):
    model, losses = plain_loop(task := tagging(), 2)
    assert fit(task, Plan(onednn=True, **others), max_epochs=2).losses == pytest.approx(losses, rel=1e-6)
    assert_same_state(task.model, model, 1e-6)
    assert calls


@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_transformers_in_trimmed_pieces(name, calls):
    model, losses = plain_loop(task := padded_task(build(name).float()))
    run = fit(task, Plan(onednn=True, micro_batch=2, trim=True, chunked_loss=True))
    assert run.losses == pytest.approx(losses, rel=1e-5)
    assert_same_state(task.model, model, 1e-5)
    assert calls


def test_it_resumes_to_the_same_bits(tmp_path, calls):
    plan = Plan(onednn=True, micro_batch=3)
    fit(tagging(), plan, max_steps=2, run_dir=tmp_path)
    fit(stopped := tagging(), plan, max_steps=5, run_dir=tmp_path), fit(straight := tagging(), plan, max_steps=5)
    assert_same_state(stopped.model, straight.model)

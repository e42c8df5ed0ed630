"""`engine.backward(batch)` against `step(model, batch).backward()`."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import truefit
from truefit import ConfigError, Engine, NonFiniteError, Plan, TruefitWarning

SPLIT = Plan(micro_batch=5)
PLANS = [{}, {"plan": SPLIT}, {"plan": Plan(micro_batch=5, recompute=True)}, {"memory": "100GB"}]


def parts(seed=0):
    """A model, and things beside it that a step may close over."""
    torch.manual_seed(seed)
    blocks = (nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Dropout(0.2)) for _ in range(2))
    model, head = nn.Sequential(*blocks).double(), nn.Linear(8, 4).double()
    return SimpleNamespace(model=model, head=head, scale=torch.tensor(0.3).double().requires_grad_(), made=None)


def batch_of(rows=32):
    return torch.randn(rows, 8, dtype=torch.float64), torch.randint(4, (rows,))


def gradients(own):
    leaves = [*own.model.parameters(), *own.head.parameters(), own.scale]
    return [None if leaf.grad is None else leaf.grad.clone() for leaf in leaves]


def compare(make_step, options, *, batches=batch_of, calls=3):
    """No gradient is cleared between calls, so they must add up. It returns the Engine."""
    results = []
    for is_plain in (True, False):
        own, seen = parts(), []
        step = make_step(own)
        engine = None if is_plain else Engine(own.model, step, **options)
        for _ in range(calls):
            own.made = own.scale.exp()
            batch = batches(own) if batches is not batch_of else batch_of()
            if is_plain:
                result = step(own.model, batch)
                logs = result if isinstance(result, dict) else {"loss": result}
                (loss := logs["loss"]).backward()
                logs = {name: float(torch.as_tensor(value).detach()) for name, value in logs.items()}
            else:
                loss, logs = engine.backward(batch), engine.logs
                assert not loss.requires_grad
            seen.append((loss.detach(), logs, gradients(own), torch.rand(1)))
        results.append(seen)
    torch.testing.assert_close(results[1], results[0], rtol=1e-6, atol=1e-7)
    torch.testing.assert_close(
        [each[2] for each in results[1]], [each[2] for each in results[0]], rtol=1e-9, atol=1e-12
    )
    return engine


def masked(own):
    """Its denominator is known only at the end, so the gradients so far are rescaled."""
    return lambda model, b: F.cross_entropy(own.head(model(b[0])) * own.scale, b[1], ignore_index=0)


def contrastive(own):
    def step(model, batch):
        z = own.head(model(batch[0]))
        return F.cross_entropy(z @ z.T * own.scale, torch.arange(len(z)))

    return step


STEPS = {
    "a second network and a temperature": masked,
    "in-batch negatives": contrastive,
    "a graph that was built before the step": lambda own: lambda m, b: F.cross_entropy(m(b[0]) * own.made, b[1]),
    "a penalty on a tensor outside": lambda own: lambda m, b: F.cross_entropy(m(b[0]), b[1]) + own.scale**2,
    "a network behind a reentrant checkpoint": lambda own: (
        lambda m, b: F.cross_entropy(checkpoint(own.head, m(b[0]), use_reentrant=True), b[1], ignore_index=0)
    ),
}


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("options", PLANS, ids=str)
@pytest.mark.parametrize("name", STEPS)
def test_every_leaf_gets_its_gradient(name, options):
    compare(STEPS[name], options)


def test_a_second_network_is_accumulated():
    assert compare(masked, {"plan": SPLIT}).way == "gradient accumulation"


@pytest.mark.parametrize("options", PLANS, ids=str)
def test_the_gradient_goes_on_into_what_made_the_batch(options):
    def made(own):
        x, y = batch_of()
        return F.pad(own.head(x).tanh(), (0, 4)), y

    compare(lambda own: lambda model, b: F.cross_entropy(model(b[0]), b[1], ignore_index=0), options, batches=made)


def test_a_cached_loss_gives_its_own_temperature_the_gradient():
    def loss(own):
        return lambda z, y: F.cross_entropy(z @ z.T * own.scale, torch.arange(len(z)))

    plain, own = parts(), parts()
    batch, engine = batch_of(), Engine(own.model, loss=loss(own), plan=SPLIT)
    torch.manual_seed(1)
    loss(plain)(plain.model(batch[0]), batch[1]).backward()
    torch.manual_seed(1)
    engine.backward(batch)
    assert engine.way.startswith("gradient caching")
    torch.testing.assert_close(gradients(own), gradients(plain), rtol=1e-9, atol=1e-12)


def test_a_hook_on_a_tensor_outside_sees_the_whole_gradient():
    def clipped(own):
        own.scale.register_hook(lambda gradient: gradient.sign())
        return masked(own)

    compare(clipped, {"plan": SPLIT})


def logging(extra):
    def make(own):
        def step(model, batch):
            logits = model(batch[0])
            return {"loss": F.cross_entropy(logits, batch[1], ignore_index=0), **extra(own, logits, batch[1])}

        return step

    return make


def of_sums(own, logits, y):
    right = logits.argmax(1) == y
    return {
        "accuracy": right.double().mean(),
        "by hand": right.sum() / len(y),
        "targets": (y != 0).sum(),
        "rms": logits.square().mean().sqrt(),
        "rows": len(y),
        "constant": 0.5,
        "reached by a log alone": own.head(logits).mean() * own.scale,
    }


@pytest.mark.parametrize(
    ("extra", "way"),
    [
        (of_sums, "gradient accumulation"),
        (lambda own, logits, y: {"largest": logits.max()}, "split calls, since `max` at test_engine.py"),
        (lambda own, logits, y: {"spread": logits.std()}, "split calls"),
        (lambda own, logits, y: {"first": logits[0, 0]}, "split calls"),
        (lambda own, logits, y: {"in Python": logits.mean().item()}, "split calls"),
    ],
)
def test_logs_have_the_values_of_the_whole_batch(extra, way):
    assert compare(logging(extra), {"plan": SPLIT}).way.startswith(way)


def test_logs_are_given_up_where_no_slower_way_is_open():
    own, plain = parts(), parts()
    step, batch = logging(lambda own, logits, y: {"largest": logits.max()})(own), batch_of()
    engine = Engine(own.model.eval(), step, plan=Plan(micro_batch=5, exact=False))
    with pytest.warns(TruefitWarning, match=r"logs \(largest\) are left out"):
        engine.backward(batch)
    step(plain.model.eval(), batch)["loss"].backward()
    assert list(engine.logs) == ["loss"]
    torch.testing.assert_close(gradients(own), gradients(plain), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("options", PLANS, ids=str)
@pytest.mark.parametrize("fault", [NonFiniteError, KeyError])
def test_a_failure_leaves_the_gradients_and_generators_as_they_were(options, fault):
    own = parts()

    def step(model, batch):
        loss = masked(own)(model, batch)
        if fault is KeyError and batch[0].isnan().any():
            raise KeyError("mine")
        return loss

    engine, (x, y) = Engine(own.model, step, **options), batch_of()
    engine.backward((x, y))
    before, state = gradients(own), torch.get_rng_state()
    x[-1], y[-1] = torch.nan, 1
    with pytest.raises(fault):
        engine.backward((x, y))
    torch.testing.assert_close(gradients(own), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_batch_with_no_target_adds_nothing():
    own, (x, y) = parts(), batch_of()
    engine = Engine(own.model, masked(own), plan=SPLIT)
    assert engine.backward((x, y * 0)).isnan() and engine.logs == {}
    assert gradients(own) == [None] * 7


def test_it_follows_the_modes_and_what_is_frozen():
    results = []
    for is_plain in (True, False):
        own, seen = parts(), []
        engine = Engine(own.model, step := masked(own), plan=SPLIT)
        for training, frozen in [(False, False)] * 4 + [(True, False), (True, True), (False, False)]:
            own.model.train(training)[0].requires_grad_(not frozen)
            step(own.model, batch_of()).backward() if is_plain else engine.backward(batch_of())
            assert own.model.training == training
            seen.append(gradients(own))
        results.append(seen)
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("options", PLANS, ids=str)
def test_between_calls_the_model_is_as_it_was_given(options):
    own = parts()
    before = [dict(vars(module)) for module in own.model.modules()]
    Engine(own.model, contrastive(own), **options).backward(batch_of())
    assert [dict(vars(module)) for module in own.model.modules()] == before
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in own.model.modules())


def test_an_autocast_around_it_is_the_plans_precision():
    model, plain, (x, y) = parts().model.float().eval(), parts().model.float().eval(), batch_of()
    engine = Engine(model, loss=F.cross_entropy)
    with torch.autocast("cpu", torch.bfloat16):
        loss, expected = engine.backward((x.float(), y)), F.cross_entropy(plain(x.float()), y)
    expected.backward()
    assert engine.plan == Plan(precision="bf16") and torch.equal(loss, expected)
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(model.parameters(), plain.parameters(), strict=True))


def test_step_clips_steps_and_clears():
    results = []
    for is_plain in (True, False):
        own = parts()
        trained = [*own.model.parameters(), own.scale]
        optimizers = [torch.optim.AdamW(own.model.parameters(), 0.1), torch.optim.SGD([own.scale], 0.1)]
        engine = Engine(own.model, step := masked(own), optimizer=optimizers, plan=SPLIT)
        for _ in range(3):
            if is_plain:
                step(own.model, batch_of()).backward()
                nn.utils.clip_grad_norm_(trained, 0.01)
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
            else:
                engine.backward(batch_of())
                engine.step(clip_norm=0.01)
        results.append((trained, gradients(own)))
    torch.testing.assert_close(*results, rtol=1e-8, atol=1e-10)


def test_it_recovers_from_running_out_of_memory():
    def scarce(own):
        def refuse_many(_, inputs):
            if len(inputs[0]) > 10 and _callers():
                raise torch.OutOfMemoryError("out of memory")

        own.model.register_forward_pre_hook(refuse_many)
        return masked(own)

    with pytest.warns(TruefitWarning, match="Out of memory"):
        assert compare(scarce, {}).plan.micro_batch == 8


@pytest.mark.parametrize("options", PLANS[:2] + PLANS[3:], ids=str)
@pytest.mark.parametrize("batch_dim", [1, (1, 0)])
@pytest.mark.parametrize("by_loss", [False, True])
def test_time_first_batches(options, batch_dim, by_loss):
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru = nn.GRU(3, 4)

        def forward(self, x):
            return self.gru(x.view(35, -1, 3))[0].mean(0)

    torch.manual_seed(0)
    model, batch = Tagger().double(), (torch.randn(35, 32, 3).double(), torch.randint(4, (32,)))
    expected = torch.autograd.grad(F.cross_entropy(model(batch[0]), batch[1]), list(model.parameters()))
    how = {"loss": F.cross_entropy} if by_loss else {"step": lambda model, b: F.cross_entropy(model(b[0]), b[1])}
    engine = Engine(model, batch_dim=batch_dim, **how, **options)
    engine.backward(batch)
    torch.testing.assert_close([p.grad for p in model.parameters()], expected, rtol=1e-9, atol=1e-12)
    assert engine.way == ("gradient accumulation" if "plan" in options else "whole batches")


@pytest.mark.parametrize("size", [5, 1])
@pytest.mark.parametrize("batch_dim", [0, {"weight": None}])
def test_a_part_of_the_batch_that_all_rows_share(batch_dim, size):
    def batches(own):
        return {"weight": torch.rand(8).double(), **dict(zip("xy", batch_of(), strict=True))}

    def make_step(own):
        return lambda model, batch: F.cross_entropy(model(batch["x"]), batch["y"], weight=batch["weight"])

    engine = compare(make_step, {"plan": Plan(micro_batch=size), "batch_dim": batch_dim}, batches=batches)
    assert engine.way.startswith("gradient accumulation" if batch_dim else "split calls")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"step": lambda m, b: (m(b[0]), m(b[0]).mean())},
            r"\(a tensor of shape \(32, 8\), a number\).*\(logits, loss",
        ),
        ({"step": lambda m, b: (m(b[0]).mean(), m(b[0]))}, r"\(logits, loss\). Return the loss alone"),
        ({"step": lambda m, b: {"total": m(b[0]).mean()}}, "the keys 'total', and one must be \"loss\""),
        ({"step": lambda m, b: {"loss": m(b[0]).mean(), "out": m(b[0])}}, "'out' beside its loss.*one number"),
        ({"loss": F.cross_entropy, "batch_dim": (0, 0, 1)}, "does not match the batch"),
        ({"loss": F.cross_entropy, "batch_dim": -1}, "batch_dim must be"),
        ({"loss": F.cross_entropy, "optimizer": torch.optim.SGD}, "not the class SGD"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(ConfigError, match=message):
        Engine(parts().model, **options).backward(batch_of())


def test_step_needs_an_optimizer():
    with pytest.raises(ConfigError, match="has no optimizer"):
        Engine(parts().model).step()


@pytest.mark.parametrize(("plan", "make_step"), [(Plan(), masked), (SPLIT, masked), (SPLIT, contrastive)])
def test_the_way_to_autograd_is_short(plan, make_step, monkeypatch):
    own, backward, paths = parts(), torch.autograd.backward, []
    engine = Engine(own.model, make_step(own), plan=plan)
    for _ in range(2):  # at these it checks itself
        engine.backward(batch_of())
    monkeypatch.setattr(torch.autograd, "backward", lambda *a, **k: (paths.append(_callers()), backward(*a, **k)))
    engine.backward(batch_of())
    assert paths and all(len(path) <= 6 and len(set(path)) <= 3 for path in paths)


def _callers():
    """The files of truefit's frames."""
    frame, files = sys._getframe(), []
    while frame := frame.f_back:
        files += [frame.f_code.co_filename] * frame.f_code.co_filename.startswith(str(Path(truefit.__file__).parent))
    return files

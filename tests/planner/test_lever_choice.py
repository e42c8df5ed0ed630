"""The planner turns a lever on where it gains, and only there. The gains here are so large that noise is nothing."""

import functools
import time
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from torch import nn

from tests.engine.test_chunked_loss import Doubled
from tests.planner.hungry import room_for
from tests.support import assert_same_state, fit, make_task, plain_loop, points, sequences, tagger, token_loss
from truefit import BudgetError, Callback, Plan, TruefitWarning, find_plan
from truefit.core import torch_private
from truefit.engine.levers.onednn import _shapes
from truefit.planner import speed
from truefit.planner.forecast import Forecast

pytestmark = pytest.mark.slow  # they time real passes

LONG = 10_000  # updates, which are still too few to compile for


class SlowWithOneDnn(nn.Module):
    def __init__(self, factor=1.0):
        super().__init__()
        self.factor = factor

    def forward(self, inputs):
        time.sleep(0.005 * torch.backends.mkldnn.enabled)
        return inputs if torch.backends.mkldnn.enabled else inputs * self.factor


def convolution_task(last, channels=2, side=4):
    torch.manual_seed(0)
    layers = [nn.Conv2d(channels, channels, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 3), last]
    return make_task(nn.Sequential(*layers), [(torch.randn(channels, side, side), label) for _, label in points(7)])


def test_matrix_products_are_for_small_convolutions_that_they_leave_the_same():
    assert find_plan(convolution_task(SlowWithOneDnn()), steps=LONG).im2col
    assert not find_plan(convolution_task(SlowWithOneDnn(1.01)), steps=LONG).im2col
    assert not find_plan(convolution_task(SlowWithOneDnn(), channels=64, side=40), steps=LONG).im2col


@pytest.mark.parametrize(("later", "chosen"), [(1.0, False), (1.2, True)], ids=["noise", "real"])
def test_a_small_gain_is_timed_again(later, chosen, monkeypatch):
    plain_times = iter([1.2, 1.2])

    def measure(engine, plan, batch, passes, blocks=None):
        return 1.0 if plan.channels_last else next(plain_times, later)

    monkeypatch.setattr(speed, "measure", measure)
    assert find_plan(convolution_task(nn.Identity()), steps=LONG).channels_last == chosen


@pytest.mark.parametrize("roomy", [16, 32])
def test_the_time_of_one_piece_does_not_win_for_pieces_that_fill_the_heap(roomy, monkeypatch):
    def footprint(self, plan, real=Forecast.footprint, **options):
        rows, found = plan.micro_batch or 64, real(self, plan, **options)
        return replace(found, returned=int(rows > roomy), bound=self.budget + (rows == 64))

    monkeypatch.setattr(Forecast, "footprint", footprint)
    monkeypatch.setattr(speed, "estimate", lambda *_: 1.0)
    monkeypatch.setattr(speed, "measure", lambda engine, plan, *_: 1 / plan.micro_batch)
    assert find_plan(make_task(data=points(64), batch_size=64), steps=1000).micro_batch == roomy


@pytest.mark.skipif(not torch_private.has_onednn_linear(), reason="this torch has no oneDNN")
@pytest.mark.parametrize(
    ("blas", "onednn", "width", "chosen"), [(0.02, 0, 512, True), (0, 0.02, 512, False), (0.02, 0, 48, False)]
)
def test_onednn_is_for_large_products_where_it_is_faster(blas, onednn, width, chosen, monkeypatch):
    def slowed(function, seconds):
        def slow(*args, **kwargs):
            time.sleep(seconds())
            return function(*args, **kwargs)

        return slow

    def outside():
        return 0 if _shapes.get() else blas

    monkeypatch.setattr(torch_private, "onednn_linear", slowed(torch_private.onednn_linear, lambda: onednn))
    monkeypatch.setattr(torch.Tensor, "__matmul__", slowed(torch.matmul, outside))
    monkeypatch.setattr(nn.functional, "linear", slowed(nn.functional.linear, outside))
    model = nn.Sequential(nn.Linear(width, width), nn.Linear(width, width))
    task = make_task(model, [(torch.randn(64, width), torch.randn(64, width))] * 7, loss=nn.functional.mse_loss)
    assert find_plan(task, "20GB", steps=LONG).onednn == chosen


def wide_task(classes, length, loss=token_loss, rows=4):
    """Few positions have a label."""
    return make_task(tagger(classes), sequences([2] * rows, length, classes), loss=loss, batch_size=4)


def test_chunks_are_for_a_wide_head_whose_logits_are_not_read():
    assert find_plan(wide_task(4000, 256), steps=LONG).chunked_loss
    assert not find_plan(wide_task(7, 256), steps=LONG).chunked_loss
    assert not find_plan(wide_task(4000, 256, lambda z, y: token_loss(Doubled.apply(z), y)), steps=LONG).chunked_loss


def test_a_job_that_fits_only_in_chunks():
    task = wide_task(20_000, 500)  # a row's logits take 80 MB
    short = make_task(task.model, [(tokens[:2], labels[:2]) for tokens, labels in task.train_data], loss=token_loss)
    model, _ = plain_loop(short)  # each position stands alone, so the rest do not count
    budget = room_for(130e6)
    run = fit(task, memory=budget)
    assert run.plan.chunked_loss
    assert run.peak_memory <= budget
    assert_same_state(task.model, model, 1e-9)


def test_the_smallest_budget_counts_on_chunks():
    task, held = wide_task(20_000, 500), room_for(0)
    with pytest.raises(BudgetError) as refusal:
        find_plan(task, held // 2)
    assert refusal.value.needed < held + 130e6


def unbearable(logits):
    assert type(logits) is torch.Tensor
    return logits


@pytest.mark.parametrize("use", [lambda z: Doubled.apply(z) / 2, lambda z: z + 0 * z.argmax(), unbearable])
def test_chunks_end_when_the_step_comes_to_need_the_logits(use):
    class Switch(Callback):
        on = False

        def on_update(self, run):
            self.on, self.first_plan = True, getattr(self, "first_plan", run.plan)
            if run.steps == 2:
                run.stop()

    def loss(logits, labels):
        return token_loss(use(logits) if switch.on else logits, labels)

    switch = Switch()
    model, _ = plain_loop(task := wide_task(4000, 256, loss, rows=8))
    with pytest.warns(TruefitWarning, match="can no longer be taken in chunks"):
        run = fit(task, memory="20GB", max_steps=LONG, callbacks=[switch])
    assert (switch.first_plan.chunked_loss, run.plan.chunked_loss) == (True, False)
    assert_same_state(task.model, model, 1e-9)


def test_a_wide_layer_before_the_blocks_does_not_keep_them_from_being_recomputed():
    class Block(nn.Sequential):
        def forward(self, inputs):
            return inputs + super().forward(inputs.sin().cos().tanh())

    blocks = [Block(nn.Linear(1000, 2), nn.Linear(2, 1000)) for _ in range(12)]
    model = nn.Sequential(nn.Linear(4, 1000), *blocks, nn.Linear(1000, 3))
    task = make_task(model, [(torch.randn(1500, 4), 0)], loss=lambda z, y: nn.functional.cross_entropy(z.mean(1), y))
    plan = find_plan(task, room_for(220e6))  # the blocks keep 290 MB
    assert (bool(plan.recompute), plan.chunked_loss) == (True, False)


class SlowUnlessCompiled(nn.Module):
    def __init__(self, factor=1.0):
        super().__init__()
        self.factor = factor

    def forward(self, inputs):
        if torch.compiler.is_compiling():
            return inputs * self.factor
        time.sleep(0.05)
        return inputs


@pytest.fixture
def compilable(monkeypatch):
    monkeypatch.setattr("truefit.planner.bench._SECONDS_OF_UPDATES", 0)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))  # C++ takes seconds
    torch.manual_seed(0)
    return make_task(nn.Sequential(nn.Linear(4, 3), SlowUnlessCompiled()).double(), points(14))


def no_compiler():
    return torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)})


@pytest.mark.parametrize(
    ("factor", "steps", "has_compiler", "chosen"),
    [(1.0, 10**9, True, True), (1.0, 50, True, False), (1.01, 10**9, True, False), (1.0, 10**9, False, False)],
)
def test_compiling_is_for_a_long_run_that_it_leaves_the_same(factor, steps, has_compiler, chosen, compilable):
    compilable.model[1].factor = factor
    with nullcontext() if has_compiler else no_compiler():
        assert find_plan(compilable, "20GB", steps=steps).compile == chosen


class Cancel(Callback):
    def __init__(self, step):
        self.step = step

    def on_update(self, run):
        if run.steps == self.step:
            raise TimeoutError(run.plan)


def test_a_run_that_was_compiled_goes_on_where_there_is_no_compiler(compilable, tmp_path):
    model, _ = plain_loop(compilable, 2)
    options = {"memory": "20GB", "max_steps": 10**9, "run_dir": tmp_path, "checkpoint_every": 1}
    with pytest.raises(TimeoutError, match="compile=True"):
        fit(compilable, callbacks=[Cancel(3)], **options)
    with no_compiler(), pytest.warns(TruefitWarning, match="does not work here"), pytest.raises(TimeoutError):
        fit(compilable, callbacks=[Cancel(4)], **options)
    assert_same_state(compilable.model, model, 1e-9)


def test_compiling_ends_when_the_loss_comes_to_take_a_gradient_of_its_own(compilable):
    class Switch(Callback):
        on = False

        def on_update(self, run):
            self.on = True

    def loss(output, labels):
        value = nn.functional.cross_entropy(output, labels)
        if switch.on:
            value = value + 0 * torch.autograd.grad(value, network[0].weight, create_graph=True)[0].sum()
        return value

    switch, network = Switch(), nn.Sequential(nn.Linear(4, 4), nn.Tanh(), compilable.model).double()
    model, _ = plain_loop(task := make_task(network, points(14), loss=loss))
    with pytest.warns(TruefitWarning, match="compile=True no longer works"), pytest.raises(TimeoutError):
        fit(task, memory="20GB", max_steps=10**9, callbacks=[switch, Cancel(2)])
    assert_same_state(task.model, model, 1e-9)


def test_channels_last_ends_when_the_model_comes_to_call_view():
    class Fickle(nn.Module):
        views = False

        def forward(self, inputs):
            time.sleep(0.005 * inputs.is_contiguous())
            return inputs.view(len(inputs), -1) if self.views else inputs.flatten(1)

    class Switch(Callback):
        def on_start(self, run):
            assert run.plan.channels_last
            run.model[1].views = True

    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(2, 2, 3), Fickle(), nn.Linear(8, 3)).double()
    task = make_task(network, [(torch.randn(2, 4, 4).double(), label) for _, label in points(14)])
    model, _ = plain_loop(task)
    with pytest.warns(TruefitWarning, match="channels_last=True no longer works"), pytest.raises(TimeoutError):
        fit(task, memory="20GB", max_steps=LONG, callbacks=[Switch(), Cancel(2)])
    assert_same_state(task.model, model, 1e-9)


def test_a_short_run_is_not_worth_any_trial():
    assert find_plan(convolution_task(SlowWithOneDnn()), steps=3) == Plan()

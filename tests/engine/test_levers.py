"""Each lever makes the update of a plain loop, and stays off where it would not."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import truefit
from tests.engine.test_transformers import build, padded_task
from tests.support import (
    assert_same_state,
    assert_trains_like_plain_loop,
    fit,
    make_task,
    mlp,
    plain_loop,
    points,
    token_loss,
)
from truefit import ConfigError, Plan, PlanError, TruefitWarning, find_plan, verify

TRIM = Plan(micro_batch=2, trim=True)
LENGTHS = (3, 24, 5, 2, 9, 4, 6, 3, 7, 2, 5, 4, 8, 3)


class Tagger(nn.Module):
    """Each position sees those before it, or all."""

    def __init__(self, *, both_ways=False, width=6):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.both_ways = nn.Embedding(7, width), both_ways
        self.head = nn.Sequential(nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 7))
        self.double()

    def forward(self, tokens):
        x = self.embedding(tokens)
        return self.head(x + 0.1 * (x.sum(1, keepdim=True) if self.both_ways else x.cumsum(1)))


def padded(lengths=LENGTHS, width=24):
    generator, rows = torch.Generator().manual_seed(0), []
    for length in lengths:
        tokens, labels = torch.randint(1, 7, (2, width), generator=generator)
        tokens[length:], labels[length:] = 0, -100
        rows.append((tokens, labels))
    return rows


def test_trimmed_pieces_hold_rows_of_like_length_and_no_more_tokens():
    task, shapes = make_task(Tagger(), padded(LENGTHS[:7]), loss=token_loss), []
    task.model.embedding.register_forward_hook(lambda _, inputs, __: shapes.append(tuple(inputs[0].shape)))
    assert_trains_like_plain_loop(task, TRIM, epochs=3)
    assert shapes[-2:] == [(2, 24), (5, 6)]


@pytest.mark.parametrize("name", ["gpt2", "bert", "t5", "llama"])
def test_trimming_transformers(name):
    assert_trains_like_plain_loop(padded_task(build(name)), TRIM, epochs=1, tolerance=2e-6)


def test_a_label_in_the_padding_of_a_later_batch_is_kept():
    rows = padded(LENGTHS[:7] * 3)
    rows[16][1][20] = 3
    assert_trains_like_plain_loop(make_task(Tagger(), rows, loss=token_loss), TRIM, epochs=1)


def mean_over_all_positions(logits, labels):
    return token_loss(logits, labels, reduction="none").mean()


@pytest.mark.parametrize(("both_ways", "loss"), [(True, token_loss), (False, mean_over_all_positions)])
def test_padding_that_counts_is_not_trimmed(both_ways, loss):
    task = make_task(Tagger(both_ways=both_ways, width=128), padded(width=400), loss=loss, batch_size=14)
    with pytest.raises(PlanError, match="The padding cannot be trimmed"):
        fit(task, TRIM)
    assert not find_plan(task, steps=5000).trim


def test_a_model_that_strides_over_positions_is_not_trimmed():
    def step(model, batch):
        pairs = batch[1].shape[1] // 2 * 2
        return token_loss(model(batch[0])[:, :pairs], batch[1][:, :pairs])

    with pytest.raises(PlanError, match="The padding cannot be trimmed"):
        fit(make_task(Tagger(), padded((2, 4, 4, 6, 6, 8, 9)), step=step), TRIM)


def test_the_planner_trims_and_stops_when_longer_rows_take_another_course():
    class Stretching(Tagger):
        def forward(self, tokens):
            return super().forward(tokens) * (2 if tokens.shape[1] > 400 else 1)

    class Growing(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield from padded(LENGTHS * 3, 400)
            if self.grown:
                yield from padded(LENGTHS, 401)

    class Grow(truefit.Callback):
        def on_start(self, run):
            assert run.plan.trim
            data.grown = True

    (data := Growing()).grown = True
    task = make_task(Stretching(width=128), list(data), loss=token_loss, batch_size=14)
    expected, _ = plain_loop(task)
    data.grown, task.train_data = False, data
    stop = type("Stop", (truefit.Callback,), {"on_update": lambda _, run: run.steps == 4 and run.stop()})()
    with pytest.warns(TruefitWarning, match="can no longer be trimmed"):
        run = fit(task, memory="20GB", max_steps=1000, callbacks=[Grow(), stop])
    assert not run.plan.trim
    assert_same_state(task.model, expected, 1e-9)


def test_trimming_resumes_to_the_same_bits(tmp_path):
    def train(steps, folder):
        task = make_task(Tagger(), padded(), loss=token_loss, shuffle=True)
        fit(task, TRIM, max_steps=steps, run_dir=tmp_path / folder)
        return task.model

    train(2, "stopped")
    assert_same_state(train(5, "stopped"), train(5, "straight"))


class Viewing(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1)


def images_task(flatten=nn.Flatten, dropout=0.0):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(dropout), nn.MaxPool2d(2), flatten(), nn.Linear(36, 3)]
    data = [(torch.randn(3, 8, 8).double(), label) for _, label in points(10)]
    return make_task(nn.Sequential(*layers).double(), data)


@pytest.mark.parametrize("recompute", [False, True])
def test_channels_last(recompute):
    task, layouts = images_task(), []
    task.model[3].register_forward_hook(lambda _, __, output: layouts.append(output.is_contiguous()))
    assert_trains_like_plain_loop(task, Plan(channels_last=True, recompute=recompute))
    assert (layouts[0], layouts[-1]) == (True, False)
    assert all(parameter.is_contiguous() for parameter in task.model.parameters())


def test_channels_last_stays_off_for_a_view_and_for_dropout():
    with pytest.raises(PlanError, match=r"calls view\(\)"):
        fit(images_task(Viewing), Plan(channels_last=True))
    for task in (images_task(Viewing), images_task(dropout=0.5)):
        assert not find_plan(task, steps=10**5).channels_last


def convolutions_task(**options):
    torch.manual_seed(0)
    layers = [
        nn.Conv2d(4, 6, 3, **options),
        nn.Dropout(0.2),
        nn.Flatten(2),
        nn.Conv1d(6, 3, 3),
        nn.AdaptiveAvgPool1d(1),
    ]
    data = [(torch.randn(4, 9, 9), label) for _, label in points(10)]
    return make_task(nn.Sequential(*layers, nn.Flatten()), data)


@pytest.mark.parametrize("options", [{}, {"stride": 2, "padding": 1}, {"groups": 2}, {"dilation": 2, "bias": False}])
@pytest.mark.parametrize("recompute", [False, True])
def test_convolutions_as_matrix_products(options, recompute):
    with torch.profiler.profile() as profile:
        plan = Plan(im2col=True, recompute=recompute)
        run = fit(task := convolutions_task(**options), plan, max_epochs=2)
    model, losses = plain_loop(convolutions_task(**options), 2)
    assert run.losses == pytest.approx(losses, rel=1e-6)
    assert_same_state(task.model, model, 1e-6)
    names = {event.name for event in profile.events()}
    assert any("slow_conv" in name for name in names)
    assert not any("mkldnn" in name for name in names)


def test_convolutions_of_volumes_do_not_run_as_matrix_products():
    with pytest.raises(PlanError, match="3-D convolutions"):
        fit(make_task(nn.Sequential(nn.Conv3d(1, 1, 1))), Plan(im2col=True))


def test_onednn_is_back_on_after_a_pass_that_fails():
    def step(model, batch):
        raise KeyError(torch.backends.mkldnn.enabled)

    with pytest.raises(KeyError, match="False"):
        fit(make_task(step=step), Plan(im2col=True))
    assert torch.backends.mkldnn.enabled


OPTIMIZERS = {
    "momentum": lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9, weight_decay=0.01, nesterov=True),
    "adam": lambda p: torch.optim.Adam(p, weight_decay=0.1, amsgrad=True),
    "adamw": lambda p: torch.optim.AdamW(p, lr=0.01),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_fused_step(name):
    def step(model, batch):  # the last bias has no gradient, and so no state, until the short batch
        hidden = F.linear(model[:-1](batch[0]), model[-1].weight, model[-1].bias if len(batch[0]) < 7 else None)
        return F.cross_entropy(hidden, batch[1])

    run = assert_trains_like_plain_loop(make_task(step=step, optimizer=OPTIMIZERS[name]), Plan(fused=True), epochs=3)
    assert run.optimizer.param_groups[0]["fused"] is None
    task = make_task(mlp(dtype=torch.float32), points(dtype=torch.float32), optimizer=OPTIMIZERS[name])
    assert (report := verify(task, Plan(fused=True))), report


def test_what_a_lever_needs_is_named():
    task = make_task(optimizer=torch.optim.RMSprop)
    with pytest.raises(PlanError, match="the optimizer is RMSprop"):
        fit(task, Plan(fused=True))
    assert not find_plan(task, steps=10**5).fused
    with pytest.raises(ConfigError, match="needs micro_batch"):
        Plan(trim=True)

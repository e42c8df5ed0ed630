import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import nn

from tests.support import assert_same_state, fit, make_task, plain_loop
from truefit import ConfigError, TruefitWarning
from truefit.optim import warmup_cosine


def two_groups():
    return torch.optim.SGD([{"params": [nn.Parameter(torch.ones(1))], "lr": rate} for rate in (1.0, 0.1)])


@pytest.mark.parametrize(
    ("warmup", "total", "factors"),
    [
        (2, 5, [0, 0.5, 1, 0.75, 0.25, 0, 0, 0]),
        (0, 2, [1, 0.5, 0]),
        (2, 2, [0, 0.5, 1, 0]),
        (4, 2, [0, 0.25, 0.5]),
    ],
)
def test_the_rates_of_each_group(warmup, total, factors):
    scheduler = warmup_cosine(optimizer := two_groups(), warmup, total)
    for factor in factors:
        assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([factor, 0.1 * factor])
        optimizer.step()
        scheduler.step()


def test_a_task_supplies_the_length_and_the_schedule_is_that_of_transformers():
    peer = pytest.importorskip("transformers").get_cosine_schedule_with_warmup
    model, _ = plain_loop(make_task(scheduler=lambda optimizer: peer(optimizer, 2, 8)), epochs=4)
    fit(task := make_task(scheduler=partial(warmup_cosine, warmup_steps=2)), max_epochs=4)
    assert_same_state(task.model, model, 1e-12)


def test_a_resumed_run_notices_another_warm_up(tmp_path):
    def task(warmup):
        return make_task(scheduler=lambda optimizer: warmup_cosine(optimizer, warmup, 20))

    fit(task(4), max_steps=2, run_dir=tmp_path)
    with pytest.warns(TruefitWarning, match="warmup_steps has changed"):
        run = fit(task(10), max_steps=3, run_dir=tmp_path)
    assert run.optimizer.param_groups[0]["lr"] == pytest.approx(0.1 * 3 / 10)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((two_groups(), 0.1, 5), "warmup_steps"),
        ((two_groups(), 1, None), "total_steps"),
        ((1, 5, 5), "optimizer first"),
    ],
)
def test_a_bad_argument_is_named(arguments, cause):
    with pytest.raises(ConfigError, match=cause):
        warmup_cosine(*arguments)


def test_importing_truefit_alone_reaches_the_parts_of_pre_training():
    script = "import truefit as t; t.optim.Lamb, t.optim.warmup_cosine, t.data.Mixup, t.models.ViT"
    subprocess.run([sys.executable, "-c", script], check=True)

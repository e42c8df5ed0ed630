import json
import os
import random
import signal

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau, StepLR
from torch.utils.data import Dataset, IterableDataset

from tests.support import assert_same_state, fit, make_task, mlp, plain_loop, points, sequences, token_loss
from truefit import Callback, CheckpointError, Plan, TruefitWarning, load_weights
from truefit.planner.planner import Planner
from truefit.training import saving


class Crash(Callback):
    def __init__(self, step):
        self.step = step

    def on_update(self, run):
        if run.steps == self.step:
            raise ConnectionError


class Recorded(Dataset):
    def __init__(self, count):
        self.samples, self.read = points(count), []

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        self.read.append(index)
        return self.samples[index]


class Stream(IterableDataset):
    def __iter__(self):
        return ((x + torch.rand(()), y) for x, y in points(12))


class Stateful(IterableDataset):
    def __init__(self, count=10):
        self.count, self.position, self.read = count, 0, 0

    def __iter__(self):
        while self.position < self.count:
            self.position, self.read = self.position + 1, self.read + 1
            yield points(self.count)[self.position - 1]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def noisy_task(data=None, *, norm=True, **options):
    model = mlp(dropout=0.3, norm=norm)
    model.register_forward_pre_hook(lambda _, inputs: inputs[0] + np.random.rand() + random.random() if norm else None)
    defaults = {"batch_size": 4, "shuffle": None, "optimizer": torch.optim.AdamW, "scheduler": lambda o: StepLR(o, 2)}
    return make_task(model, data, points(), **defaults | options)


def steps_in(run_dir):
    return sorted(int(path.name.removeprefix("step-")) for path in (run_dir / "checkpoints").iterdir())


def two_denominators(output, target):
    return F.cross_entropy(output, target, weight=torch.tensor([1.0, 2, 7]).double()) + output.square().mean()


JOBS = {
    "shuffled": (noisy_task, None),
    "stream": (lambda: noisy_task(Stream()), None),
    "stateful stream": (lambda: noisy_task(Stateful()), None),
    "stateful stream of full batches": (lambda: noisy_task(Stateful(12)), None),
    "by epochs": (lambda: noisy_task(scheduler=lambda o: StepLR(o, 1), scheduler_interval="epoch"), Plan(recompute=1)),
    "plateau": (lambda: noisy_task(scheduler=lambda o: ReduceLROnPlateau(o, patience=1, threshold=0.9)), None),
    "micro-batches": (lambda: noisy_task(norm=False, loss=two_denominators), Plan(micro_batch=1)),
}


@pytest.mark.parametrize("name", JOBS)
def test_stopping_after_every_step_changes_no_bit(name, tmp_path):
    build, plan = JOBS[name]
    whole = fit(build(), plan, max_epochs=3)
    for limit in range(1, 11):
        run = fit(build(), plan, max_epochs=3, max_steps=limit, run_dir=tmp_path)
    assert (run.losses, run.metrics, run.epoch) == (whole.losses, whole.metrics, 3)
    assert_same_state(run.model, whole.model)


@pytest.mark.parametrize("name", JOBS)
def test_a_crash_after_every_step_changes_no_bit(name, tmp_path):
    build, plan = JOBS[name]
    options = {"max_epochs": 3, "validate_every": 2}
    whole = fit(build(), plan, **options)
    for step in range(2, 10):
        with pytest.raises(ConnectionError):
            fit(build(), plan, **options, run_dir=tmp_path, checkpoint_every=1, callbacks=[Crash(step)])
    run = fit(build(), plan, **options, run_dir=tmp_path)
    assert run.losses == whole.losses
    assert_same_state(run.model, whole.model)
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [row["loss"] for row in rows] == whole.losses
    assert [row["step"] for row in rows if "validation" in row] == [2, 3, 4, 6, 8, 9]


def test_mid_epoch_resume_loads_only_what_is_left(tmp_path, capsys):
    whole, resumed = Recorded(40), Recorded(40)
    fit(noisy_task(whole), Plan(), max_epochs=2)
    fit(noisy_task(Recorded(40)), Plan(), max_steps=2, run_dir=tmp_path)
    assert fit(noisy_task(resumed), Plan(), max_epochs=2, run_dir=tmp_path).steps == 20
    assert resumed.read == whole.read[8:]
    assert sorted(whole.read[:40]) == sorted(whole.read[40:]) == list(range(40))
    assert "Resuming from step 2" in capsys.readouterr().err


def test_a_stream_with_a_state_is_not_replayed(tmp_path):
    fit(noisy_task(Stateful()), max_steps=2, run_dir=tmp_path)
    fit(noisy_task(stream := Stateful()), run_dir=tmp_path)
    assert stream.read == 2


def test_another_plan_and_budget_go_on_from_the_same_place(tmp_path):
    model, losses = plain_loop(make_task(data=points(32), batch_size=4))
    fit(make_task(data=points(32), batch_size=4), Plan(micro_batch=1), max_steps=4, run_dir=tmp_path)
    run = fit(make_task(data=points(32), batch_size=4), Plan(micro_batch=4), memory="100GB", run_dir=tmp_path)
    assert (run.steps, run.plan, run.losses) == (8, Plan(micro_batch=4), pytest.approx(losses, rel=1e-12))
    assert_same_state(run.model, model, 1e-12)


def test_a_resumed_run_does_not_plan_again(tmp_path, monkeypatch):
    fit(make_task(), memory="100GB", max_steps=1, run_dir=tmp_path)
    monkeypatch.delattr(Planner, "choose")
    monkeypatch.delattr("truefit.planner.probes.Prober.trace")
    assert fit(make_task(), memory="100GB", max_steps=4, run_dir=tmp_path).steps == 4


def test_tied_weights(tmp_path):
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(7, 5), nn.Linear(5, 7, bias=False))
        model[1].weight = model[0].weight
        return make_task(model, sequences([6, 2]), loss=token_loss, optimizer=torch.optim.Adam)

    fit(build(), max_steps=3, run_dir=tmp_path)
    run = fit(build(), max_steps=6, run_dir=tmp_path)
    assert run.model[0].weight is run.model[1].weight
    assert len(run.optimizer.state) == 1
    assert_same_state(run.model, plain_loop(build(), 6)[0])


def test_the_fp16_scale_is_kept(tmp_path):
    def build():
        data = points(dtype=torch.float32)
        return make_task(mlp(dtype=torch.float32), data, loss=lambda out, y: out.square().sum() * 30 ** (len(y) == 7))

    whole = fit(build(), Plan(precision="fp16"), max_steps=2)
    fit(build(), Plan(precision="fp16"), max_steps=1, run_dir=tmp_path)
    assert_same_state(fit(build(), Plan(precision="fp16"), max_steps=2, run_dir=tmp_path).model, whole.model)


def test_a_finished_run_does_nothing_more(tmp_path):
    first = fit(noisy_task(), run_dir=tmp_path)
    written = [path.stat().st_mtime_ns for path in (tmp_path / "checkpoints").rglob("*")]
    again = fit(noisy_task(), run_dir=tmp_path)
    assert (again.losses, again.metrics) == (first.losses, first.metrics)
    assert [path.stat().st_mtime_ns for path in (tmp_path / "checkpoints").rglob("*")] == written


def test_a_higher_limit_stretches_a_schedule_that_knows_its_length(tmp_path):
    def build():
        return make_task(scheduler=lambda optimizer, total_steps: OneCycleLR(optimizer, 0.1, total_steps))

    fit(build(), max_steps=4, run_dir=tmp_path)
    with pytest.warns(TruefitWarning, match="for 4 steps"):
        assert fit(build(), max_steps=10, run_dir=tmp_path).lr == fit(build(), max_steps=10).lr


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model": mlp(outputs=4)}, "3.weight"),
        ({"batch_size": 5}, "batch size"),
        ({"data": points(11)}, "length of train_data"),
        ({"seed": 1}, "seed"),
        ({"shuffle": True}, "order"),
        ({"optimizer": torch.optim.Adam}, "Adam"),
        ({"optimizer": lambda parameters: torch.optim.SGD(parameters, 0.2)}, "lr"),
        ({"scheduler": lambda optimizer: StepLR(optimizer, 1)}, "StepLR"),
    ],
)
def test_another_task_is_refused_by_name(change, named, tmp_path):
    fit(make_task(), run_dir=tmp_path)
    with pytest.raises(CheckpointError, match=named):
        fit(make_task(**change), run_dir=tmp_path, max_epochs=2)
    assert len((tmp_path / "metrics.jsonl").read_text().splitlines()) == 2


def test_a_cut_checkpoint_is_passed_over(tmp_path):
    fit(make_task(), max_steps=8, run_dir=tmp_path, checkpoint_every=4)
    os.truncate(tmp_path / "checkpoints/step-8/weights.safetensors", 100)
    with pytest.warns(TruefitWarning, match="step-8"):
        run = fit(make_task(), max_steps=12, run_dir=tmp_path, checkpoint_every=4)
    assert_same_state(run.model, plain_loop(make_task(), 6)[0])
    assert steps_in(tmp_path) == [4, 8, 12]


def test_the_last_three_and_the_best_are_kept(tmp_path):
    scores = iter([0.1, 0.9, 0.3, 0.2, 0.4, 0.5])
    task = make_task(val_data=points(2), metrics={"accuracy": lambda out, y: torch.tensor([next(scores)])})
    fit(task, max_epochs=6, run_dir=tmp_path, checkpoint_every=3, best="max accuracy")
    assert steps_in(tmp_path) == [4, 6, 9, 12]
    model = mlp(seed=9)
    assert load_weights(model, tmp_path, "best") == 4
    assert_same_state(model, plain_loop(make_task(), 2)[0])


def test_with_no_interval_it_saves_by_the_clock(tmp_path, monkeypatch):
    fit(make_task(), max_steps=3, run_dir=tmp_path / "quick")
    monkeypatch.setattr(saving, "_SECONDS_BETWEEN_SAVES", 0)
    fit(make_task(), max_steps=3, run_dir=tmp_path / "slow")
    assert (steps_in(tmp_path / "quick"), steps_in(tmp_path / "slow")) == ([3], [1, 2, 3])


def test_a_signal_drops_the_validation_in_hand(tmp_path):
    class Signal(Callback):
        def on_validation_start(self, run):
            signal.raise_signal(signal.SIGINT)

    build = JOBS["plateau"][0]
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        fit(build(), max_epochs=4, run_dir=tmp_path, callbacks=[Signal()])
    assert (steps_in(tmp_path), signal.getsignal(signal.SIGINT)) == ([3], handler)
    assert_same_state(fit(build(), max_epochs=4, run_dir=tmp_path).model, fit(build(), max_epochs=4).model)


def test_lost_lines_of_the_log_are_filled_in(tmp_path):
    fit(make_task(), max_steps=4, run_dir=tmp_path)
    log = tmp_path / "metrics.jsonl"
    os.truncate(log, log.stat().st_size // 3)
    run = fit(make_task(), max_steps=5, run_dir=tmp_path)
    assert [json.loads(line)["loss"] for line in log.read_text().splitlines()] == run.losses


def test_without_a_run_dir_no_file_remains(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fit(noisy_task(), memory="100GB")
    assert not list(tmp_path.iterdir())

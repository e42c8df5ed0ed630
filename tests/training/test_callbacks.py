import pytest
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import default_collate

from tests.distributed.layouts import REPLICAS
from tests.support import assert_same_state, fit, make_task, mlp, plain_loop, points
from tests.training.test_resume import Crash
from truefit import Callback, ConfigError, EarlyStopping, TensorBoard, TruefitWarning, WeightAverage, load_weights


class Scripted(Callback):
    def on_validation_end(self, run):
        run.metrics["loss"] = [1.0, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0][run.epoch - 1]


@pytest.mark.parametrize("first_limit", [{"max_epochs": 4}, {"max_steps": 7}, {"max_epochs": 7}])
def test_early_stopping_keeps_its_patience_across_a_resume(first_limit, tmp_path):
    for limit in (first_limit, {"max_epochs": 7}):
        run = fit(make_task(val_data=points()), run_dir=tmp_path, callbacks=[Scripted(), EarlyStopping(3)], **limit)
    assert (run.epoch, run.steps) == (5, 10)


def test_early_stopping_needs_its_metric():
    with pytest.raises(ConfigError, match="val_data"):
        fit(make_task(), callbacks=[EarlyStopping()])
    with pytest.raises(ConfigError, match="'accuracy'.*It has loss"):
        fit(make_task(val_data=points()), callbacks=[EarlyStopping(best="max accuracy")])


def test_early_stopping_with_validation_turned_off():
    with pytest.warns(TruefitWarning, match="never stop"):
        fit(make_task(val_data=points()), callbacks=[EarlyStopping()], limit_val_batches=0)


def test_the_average_is_torchs_own_and_does_not_disturb_training(tmp_path):
    expected = AveragedModel(mlp(), multi_avg_fn=get_ema_multi_avg_fn(0.8))
    for epochs in range(1, 6):
        model, losses = plain_loop(make_task(batch_size=10), epochs)
        expected.update_parameters(model)
    for limit in (2, 5):
        task = make_task(val_data=points(), batch_size=10)
        run = fit(task, max_epochs=limit, run_dir=tmp_path, callbacks=[WeightAverage(0.8)])
    assert run.losses == losses
    assert_same_state(task.model, expected.module, 1e-12)
    inputs, labels = default_collate(points())
    assert run.metrics["loss"] == pytest.approx(F.cross_entropy(expected(inputs), labels).item(), rel=1e-12)
    load_weights(loaded := mlp(seed=3), tmp_path)
    assert_same_state(loaded, model)
    WeightAverage.load_weights(loaded, tmp_path)
    assert_same_state(loaded, expected.module, 1e-12)
    with pytest.warns(TruefitWarning, match="WeightAverage"):
        fit(make_task(val_data=points(), batch_size=10), max_epochs=5, run_dir=tmp_path)


def test_tensorboard_shows_each_step_once_after_a_resume(tmp_path):
    options = {"max_steps": 6, "run_dir": tmp_path, "checkpoint_every": 2}
    with pytest.raises(ConnectionError):
        fit(make_task(), callbacks=[TensorBoard(), Crash(4)], **options)
    run = fit(make_task(), callbacks=[TensorBoard()], **options)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("train/loss")
    assert [event.step for event in events] == [1, 2, 3, 4, 5, 6]
    assert [event.value for event in events] == torch.tensor(run.losses).tolist()


class Events(Callback):
    """It stops the run at one of them."""

    def __init__(self, stop_at=None):
        self.seen, self.stop_at = [], stop_at

    def note(self, run, event):
        self.seen.append(event)
        if event == self.stop_at:
            run.stop()

    def on_epoch_start(self, run):
        self.note(run, f"start {run.epoch}")

    def on_update(self, run):
        self.note(run, run.steps)

    def on_epoch_end(self, run):
        self.note(run, f"end {run.epoch}")
        assert run.metrics["loss"] == pytest.approx(LOSSES[run.epoch - 1], rel=1e-12)

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def two_batches():
    return make_task(data=points(64), val_data=points(64), batch_size=32)


def loss_after(epochs):
    inputs, labels = default_collate(points(64))
    return F.cross_entropy(plain_loop(two_batches(), epochs)[0](inputs), labels).item()


LOSSES = [loss_after(1), loss_after(2)]
EVENTS = ["start 0", 1, 2, "end 1", "start 1", 3, 4, "end 2"]


@pytest.mark.parametrize("stop_at", EVENTS)
def test_each_epoch_starts_and_ends_once_wherever_the_run_resumes(stop_at, tmp_path):
    fit(two_batches(), max_epochs=2, run_dir=tmp_path, callbacks=[first := Events(stop_at)])
    assert first.seen == EVENTS[: EVENTS.index(stop_at) + 1 + (stop_at in (2, 4))]
    fit(two_batches(), max_epochs=2, run_dir=tmp_path, callbacks=[second := Events()])
    assert second.seen == EVENTS


def test_epoch_hooks_on_several_ranks(on_ranks, tmp_path):
    def train():
        for stop_at in ("start 1", None):
            own, everywhere = Events(stop_at), Events()
            everywhere.every_rank = True
            fit(two_batches(), REPLICAS, max_epochs=2, run_dir=tmp_path, callbacks=[everywhere, own])
        return own.seen, everywhere.seen

    assert on_ranks(REPLICAS, train) == [(EVENTS, EVENTS), ([], EVENTS)]

"""The right answer is Lightning's own run, with its batches whole."""

import collections
import pickle
from typing import NamedTuple

import lightning
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader

from tests.support import mlp, points
from truefit import Plan, attach

SPLIT = {"plan": Plan(micro_batch=12)}


class Plain(lightning.LightningModule):
    def __init__(self, dropout=0.2):
        super().__init__()
        self.net = mlp(dropout=dropout, dtype=torch.float32)

    def training_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        loss = F.cross_entropy(logits, batch[1])
        self.log("fit", loss, on_epoch=True, batch_size=len(logits))
        loss += 0.1 * logits.square().mean()
        self.log_dict({"loss": loss, "right": (logits.argmax(1) == batch[1]).float().sum()}, reduce_fx="sum")
        return {"loss": loss, "index": batch_idx, "size": logits.detach().abs().mean()}

    def validation_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        self.log_dict({"val_loss": F.cross_entropy(logits, batch[1]), "median": logits.median()})
        return logits

    test_step = validation_step

    def predict_step(self, batch):
        return self.net(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.3, momentum=0.5)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class Stateful(Plain):
    """It keeps metrics and outputs, writes to the logger, reads gradients, and skips a batch."""

    def __init__(self):
        super().__init__()
        self.accuracy, self.val_accuracy = (torchmetrics.Accuracy("multiclass", num_classes=3) for _ in range(2))
        self.outputs, self.rows = [], 0

    def training_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        self.accuracy(logits, batch[1])
        self.log("accuracy", self.accuracy, on_epoch=True)
        self.outputs.append(len(logits))
        self.rows += len(logits)
        self.logger.experiment.add_scalar("rows", self.rows)
        if (gradient := self.net[0].weight.grad) is not None:
            self.log("earlier", gradient.norm())
        if batch_idx == 1 and self.trainer.world_size == 1:
            return None
        return {"loss": F.cross_entropy(logits, batch[1]), "predictions": logits.detach()}

    def validation_step(self, batch, batch_idx):
        self.val_accuracy.update(self.net(batch[0]), batch[1])
        self.log("val_accuracy", self.val_accuracy)
        self.outputs.append(-len(batch[0]))

    def on_train_epoch_end(self):
        self.log("outputs", float(sum(self.outputs)))


class Book(Logger):
    name, version = "book", 0

    def __init__(self):
        super().__init__()
        self.entries = []

    @property
    def experiment(self):
        return self

    def add_scalar(self, name, value):
        self.entries.append({name: value})

    def log_metrics(self, metrics, step=None):
        self.entries.append({**metrics, "step": step})

    def log_hyperparams(self, *_, **__):
        pass


class Events(lightning.Callback):
    def __init__(self):
        self.counts, self.outputs = collections.Counter(), []

    def __getattribute__(self, name):
        if not name.startswith("on_"):
            return super().__getattribute__(name)

        def note(*args, **_):
            self.counts[name] += 1
            if name.endswith("_batch_end"):
                self.outputs.append(args[2])

        return note


class Run(NamedTuple):
    seen: dict
    events: dict
    way: str


def make_trainer(folder, **options):
    defaults = {"max_epochs": 2, "accelerator": "cpu", "log_every_n_steps": 1, "gradient_clip_val": 0.5}
    quiet = dict.fromkeys(("enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    return lightning.Trainer(default_root_dir=folder, **defaults | quiet | {"logger": Book()} | options)


def loader(count=107, seed=1):
    return DataLoader(points(count, dtype=torch.float32, seed=seed), 32)


def run(folder, module, attached=None, *, checkpoint=None, **options):
    trainer, start = make_trainer(folder, callbacks=[events := Events()], **options), module.net[0].weight.clone()
    handle = None if attached is None else attach(trainer, **attached)
    trainer.fit(module, loader(), loader(40, seed=2), ckpt_path=checkpoint)
    assert not torch.allclose(module.net[0].weight, start, atol=1e-3)
    seen = {"weights": module.state_dict(), "logs": trainer.logger.entries, "outputs": events.outputs}
    seen["scaler"] = trainer.precision_plugin.state_dict()
    return Run(seen, dict(events.counts), handle and handle.way)


def assert_same_run(folder, kind, attached=SPLIT, tolerance=1e-5, options=dict):
    expected = run(folder, kind(), **options())
    found = run(folder, kind(), attached, **options())
    torch.testing.assert_close(found.seen, expected.seen, rtol=tolerance, atol=tolerance, equal_nan=True)
    assert found.events == expected.events
    return found


@pytest.mark.parametrize("accumulation", [1, 3])
def test_a_step_that_logs_is_accumulated(tmp_path, accumulation):
    found = assert_same_run(tmp_path, Plain, options=lambda: {"accumulate_grad_batches": accumulation})
    assert found.way == "gradient accumulation"


@pytest.mark.parametrize(
    ("skips", "attached", "way"),
    [
        (lambda rows, index: index in (0, 2), SPLIT, "gradient accumulation"),
        (lambda rows, index: index == 0, {"memory": "1000GB"}, "whole batches"),
        (lambda rows, index: rows < 32, SPLIT, "split calls"),
    ],
    ids=["by its number", "while planning", "by its size"],
)
def test_a_step_that_skips_a_batch_unseen(tmp_path, skips, attached, way):
    class Skipping(Plain):
        def training_step(self, batch, batch_idx):
            self.log("index", batch_idx)
            return None if skips(len(batch[0]), batch_idx) else super().training_step(batch, batch_idx)

    assert assert_same_run(tmp_path, Skipping, attached).way.startswith(way)


def test_a_step_with_state_runs_once_for_each_batch(tmp_path):
    assert assert_same_run(tmp_path, Stateful).way.startswith("split calls")


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Plain, Stateful])
def test_planning_leaves_nothing_behind(tmp_path, kind):
    assert_same_run(tmp_path, kind, {"memory": "1000GB"})


@pytest.mark.slow
def test_bf16(tmp_path):
    found = assert_same_run(tmp_path, Plain, tolerance=2e-2, options=lambda: {"precision": "bf16-mixed"})
    assert found.seen["outputs"][0].dtype == torch.bfloat16


@pytest.mark.slow
def test_the_fp16_scaler_skips_the_same_updates(tmp_path):
    def options():
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**50, backoff_factor=2.0**-20)
        return {"plugins": [MixedPrecision("16-mixed", "cpu", scaler)], "accumulate_grad_batches": 2}

    assert assert_same_run(tmp_path, Plain, tolerance=5e-3, options=options).seen["scaler"]["scale"] == 2.0**10


@pytest.mark.slow
def test_a_checkpoint_holds_nothing_of_it_and_resumes(tmp_path):
    def saved(name, attached):
        trainer = make_trainer(tmp_path, max_epochs=1)
        if attached:
            attach(trainer, **attached)
        trainer.fit(Plain(dropout=0), loader())
        trainer.save_checkpoint(tmp_path / name)
        return torch.load(tmp_path / name)

    plain, ours = saved("plain", None), saved("ours", SPLIT)
    assert (ours.keys(), ours["callbacks"]) == (plain.keys(), plain["callbacks"])
    expected = run(tmp_path, Plain(dropout=0), checkpoint=tmp_path / "plain")
    found = run(tmp_path, Plain(dropout=0), SPLIT, checkpoint=tmp_path / "ours")
    torch.testing.assert_close(found.seen, expected.seen)


@pytest.mark.slow
def test_validate_test_and_predict(tmp_path):
    def results(attached):
        trainer = make_trainer(tmp_path)
        if attached:
            attach(trainer, **attached)
        scores = trainer.validate(Stateful(), loader(), verbose=False), trainer.test(Plain(), loader(), verbose=False)
        return scores, trainer.predict(Plain(), loader())

    torch.testing.assert_close(results(SPLIT), results(None))


@pytest.mark.slow
@pytest.mark.parametrize("diverges", [False, True])
def test_a_loss_that_is_nan_has_the_gradient_that_it_would_have(tmp_path, diverges):
    class TwoTasks(Plain):
        def training_step(self, batch, batch_idx):
            logits = self.net(batch[0]) * (torch.nan if diverges and batch_idx == 2 else 1)
            rare = batch[1] * (batch_idx != 1) - 100 * (batch_idx == 1)  # no target in one batch
            return F.cross_entropy(logits, batch[1]) + F.cross_entropy(-logits, rare)

    found = assert_same_run(tmp_path, TwoTasks, options=lambda: {"max_epochs": 1})
    assert found.seen["outputs"][2]["loss"].isfinite() and found.seen["outputs"][3]["loss"].isnan()
    assert found.seen["weights"]["net.0.weight"].isnan().any() == diverges
    assert found.way == "gradient accumulation"


def test_an_attached_trainer_can_be_sent_to_spawned_processes(tmp_path):
    attach(trainer := make_trainer(tmp_path, max_epochs=1), **SPLIT)
    copy = pickle.loads(pickle.dumps(trainer))
    copy.fit(Plain(), loader(32))
    assert copy.strategy.connect.wrapper.__self__.way == "gradient accumulation"


def test_detach_leaves_the_trainer_as_it_was(tmp_path):
    def fitted(attached):
        trainer, module = make_trainer(tmp_path, max_epochs=1), Plain()
        handle = attached and attach(trainer, **attached)
        trainer.fit(module, loader(32))
        if handle:
            handle.detach()
        return [set(vars(part)) for part in (trainer, trainer.strategy, module)], trainer.test_loop.inference_mode

    assert fitted(SPLIT) == fitted(None)

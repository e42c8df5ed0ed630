import math

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch.utils.data import DataLoader

from tests.lightning_modules.modules import Lit, assert_like_lightning, variant
from tests.support import fit, sequences, tagger, token_loss
from truefit import Plan, Trainer, TruefitWarning

PLANS = [Plan(), Plan(micro_batch=3), Plan(micro_batch=1)]


def evaluate(module, plan=None):
    return Trainer(progress=False, device="cpu").evaluate(module, plan)


class Measured(Lit):
    def __init__(self):
        super().__init__()
        kind = {"task": "multiclass", "num_classes": 3, "average": "macro"}
        self.train_accuracy, self.f1 = torchmetrics.Accuracy(**kind), torchmetrics.F1Score(**kind)
        self.several = torchmetrics.MetricCollection([torchmetrics.Precision(**kind), torchmetrics.Recall(**kind)])
        self.rows, self.labels = torchmetrics.SumMetric(), torchmetrics.CatMetric()
        self.outputs, self.train_auroc = [], torchmetrics.AUROC(**kind)

    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.train_accuracy(logits, batch[1])
        self.train_auroc.update(logits.softmax(1).detach(), batch[1])
        self.log("train_accuracy", self.train_accuracy)
        return F.cross_entropy(logits, batch[1])

    def validation_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.f1(logits, batch[1])
        self.several.update(logits, batch[1])
        self.rows.update(len(logits))
        self.labels.update(batch[1])
        self.outputs.append(logits)
        self.log_dict({"f1": self.f1, "rows": self.rows})
        self.log_dict(self.several)

    def on_validation_epoch_end(self):
        self.log("spread", torch.cat(self.outputs).std())
        self.log("labels", float(len(self.labels.compute())))
        self.outputs.clear()
        self.labels.reset()


@pytest.mark.parametrize("plan", PLANS, ids=repr)
def test_metric_objects_and_lists_count_each_row_once(plan):
    run = assert_like_lightning(Measured(), plan, memory="100GB")
    assert run.metrics["rows"] == run.metrics["labels"] == 11
    assert {"f1", "spread", "MulticlassPrecision", "MulticlassRecall"} < run.metrics.keys()


def test_a_validation_that_starts_again_counts_nothing_twice():
    def validation_step(self, batch, batch_idx):
        Measured.validation_step(self, batch, batch_idx)
        if batch_idx == 1 and len(batch[0]) > 2:
            raise torch.OutOfMemoryError

    with pytest.warns(TruefitWarning, match="Out of memory"):
        metrics = evaluate(variant(Measured, validation_step=validation_step))
    assert metrics["rows"] == metrics["labels"] == 11


@pytest.mark.parametrize("plan", PLANS, ids=repr)
def test_values_of_a_split_batch_are_those_of_the_whole(plan):
    def validation_step(self, batch, batch_idx):
        logits, labels = self(batch[0]), batch[1]
        loss, targets = token_loss(logits, labels), (labels >= 0).sum()
        self.log("val_loss", loss)
        assert len(labels.unique()) <= 8  # as torchmetrics checks its input
        self.log("perplexity", loss.exp())
        self.log("by_tokens", loss, batch_size=int(targets))
        self.log("by_batches", loss, batch_size=1)
        self.log("accuracy", (logits.argmax(2) == labels).sum() / targets)
        self.log("per_row", logits.sum() / len(logits))
        self.log("python", logits.mean().item())
        self.log("targets", targets.double(), reduce_fx="sum")
        self.log("largest", logits.max(), reduce_fx=torch.max)

    def loader(self):
        return DataLoader(sequences([1, 6, 2, 5, 6, 1, 3, 6, 2]), batch_size=7)

    module = variant(
        training_step=lambda self, batch: token_loss(self(batch[0]), batch[1]),
        validation_step=validation_step,
        train_dataloader=loader,
        val_dataloader=loader,
    )
    module.net = tagger()
    assert_like_lightning(module, plan, epochs=1)


def test_a_value_that_pieces_cannot_give_is_warned_about():
    module = variant(validation_step=lambda self, batch: self.log("spread", self(batch[0]).std()))
    with pytest.warns(TruefitWarning, match="'spread'.*depends on micro_batch"):
        evaluate(module, Plan(micro_batch=3))


@pytest.mark.parametrize("wrap", [lambda loss: loss, lambda loss: {"loss": loss}, lambda loss: {"val_loss": loss}])
def test_the_loss_that_validation_step_returns(wrap):
    module = variant(validation_step=lambda self, batch: wrap(F.cross_entropy(self(batch[0]), batch[1])))
    inputs, labels = next(iter(DataLoader(module.val_dataloader().dataset, 11)))
    expected = F.cross_entropy(module(inputs), labels).item()
    assert evaluate(module, Plan(micro_batch=2)) == {"loss": pytest.approx(expected)}


def test_with_no_loss_in_validation_it_is_nan(tmp_path):
    assert math.isnan(fit(variant(validation_step=lambda self, batch: None), run_dir=tmp_path).metrics["loss"])

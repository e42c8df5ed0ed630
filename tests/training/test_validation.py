import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.data import default_collate

from tests.support import make_task, mlp, points, sequences, tagger, token_loss
from truefit import ConfigError, Plan, Trainer


def evaluate(task, plan=None, **options):
    return Trainer(progress=False, device="cpu", **options).evaluate(task, plan)


@pytest.mark.parametrize("plan", [None, Plan(micro_batch=3)])
@pytest.mark.parametrize("batch_size", [1, 4, 10])
def test_every_row_counts_once(batch_size, plan):
    right = [1, 1, 0, 0, 1, 1, 0, 0, 1, 1]
    data = [(torch.tensor([0.0, 1.0]), label) for label in right]
    metrics = {
        "values": lambda out, y: out.argmax(1) == y,
        "mean": lambda out, y: (out.argmax(1) == y).float().mean(),
        "object": torchmetrics.Accuracy("multiclass", num_classes=2),
    }
    found = evaluate(make_task(nn.Identity(), data, data, batch_size=batch_size, metrics=metrics), plan)
    loss = F.cross_entropy(*default_collate(data)).item()
    assert found == pytest.approx({"loss": loss, "values": 0.6, "mean": 0.6, "object": 0.6})


@pytest.mark.parametrize("plan", [None, Plan(micro_batch=1)])
@pytest.mark.parametrize("batch_size", [2, 3])
def test_the_loss_is_weighted_by_tokens_across_batches(batch_size, plan):
    data = sequences([6, 6, 0, 0, 1, 2, 1])
    task = make_task(tagger(), data, data, loss=token_loss, batch_size=batch_size)
    tokens, labels = default_collate(data)
    assert evaluate(task, plan)["loss"] == pytest.approx(token_loss(task.model(tokens), labels).item(), rel=1e-12)


@pytest.mark.parametrize("options", [{}, {"memory": "100GB"}])
def test_batch_norm_is_split_in_validation_and_keeps_its_mode(options):
    task = make_task(mlp(norm=True, dropout=0.5), val_data=points())
    found = evaluate(task, Plan(micro_batch=2), **options)
    assert task.model[1][1].training
    inputs, labels = default_collate(points())
    assert found["loss"] == pytest.approx(F.cross_entropy(task.model.eval()(inputs), labels).item(), rel=1e-12)


def test_a_metric_that_cannot_be_added_up():
    with pytest.raises(ConfigError, match="one value for each sample"):
        evaluate(make_task(val_data=points(), metrics={"worst": lambda out, y: out.max()}))


def test_nothing_to_evaluate():
    with pytest.raises(ConfigError, match="val_data"):
        evaluate(make_task())

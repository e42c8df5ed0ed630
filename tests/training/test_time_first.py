"""Batches whose rows are in the second dimension."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from tests.support import assert_trains_like_plain_loop, fit, make_task, slow, token_loss
from truefit import ConfigError, Plan, Task, Trainer, verify


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.lstm, self.head = nn.Embedding(7, 4), nn.LSTM(4, 4), nn.Linear(4, 7)
        self.double()

    def forward(self, tokens):
        return self.head(self.lstm(self.embedding(tokens))[0])


def rows(count=64):
    generator = torch.Generator().manual_seed(0)
    return [tuple(torch.randint(7, (2, 35 - row % 4), generator=generator)) for row in range(count)]


def collate(samples):
    tokens, labels = zip(*samples, strict=True)
    return pad_sequence(tokens), pad_sequence(labels, padding_value=-100)


def hardest_rows(logits, labels):
    return F.cross_entropy(logits.permute(1, 2, 0), labels.T, reduction="none").sum(1).softmax(0).square().sum()


@pytest.mark.parametrize(
    ("how", "way"),
    [
        ({"loss": token_loss}, "gradient accumulation"),
        ({"step": lambda model, b: F.cross_entropy(model(b[0]).view(-1, 7), b[1].view(-1))}, "gradient accumulation"),
        ({"loss": hardest_rows}, "gradient caching"),
    ],
)
@pytest.mark.parametrize("batch_size", [32, slow(35)])
def test_they_train_and_validate_like_a_plain_loop(how, way, batch_size):
    right = {"right": lambda logits, labels: (logits.argmax(2) == labels)[labels >= 0]}
    options = {"collate": collate, "batch_dim": 1, "batch_size": batch_size, "metrics": right}
    task = make_task(Tagger(), rows(), rows(32), **how, **options)
    assert verify(task, Plan(micro_batch=6), steps=1).ok
    run = assert_trains_like_plain_loop(task, Plan(micro_batch=6), epochs=1)
    assert run.way.startswith(way)
    tokens, labels = collate(rows(32))
    logits = task.model(tokens)
    expected = {"loss": how.get("loss", token_loss)(logits, labels), "right": right["right"](logits, labels).double()}
    assert run.metrics == pytest.approx({name: value.mean().item() for name, value in expected.items()})


def test_a_module_with_its_own_steps_and_ready_batches():
    class Own(Tagger):
        def training_step(self, batch):
            return token_loss(self(batch[0]), batch[1])

        def validation_step(self, batch):
            self.log("val_loss", self.training_step(batch))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

        def train_dataloader(self):
            return DataLoader([collate(rows(32))], batch_size=None)

        val_dataloader = train_dataloader

    task, batch = Task.of(Own(), batch_dim=1), collate(rows(32))
    expected = pytest.approx(task.model.training_step(batch).item())
    assert Trainer(progress=False).evaluate(task, Plan(micro_batch=6))["loss"] == expected
    run = fit(task, Plan(micro_batch=6))
    assert run.losses == [expected] and run.way == "gradient accumulation"


def test_stacked_samples_have_their_rows_first():
    with pytest.raises(ConfigError, match="batch_dim=1 says where collate puts the rows"):
        fit(make_task(batch_dim=1))

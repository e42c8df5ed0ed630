"""Small Lightning-style modules, and the real Lightning Trainer as the peer."""

import copy
import warnings

import lightning
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.support import assert_same_state, fit, mlp, points


class Methods:
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, inputs):
        return self.net(inputs)

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.log("val_loss", F.cross_entropy(logits, batch[1]), prog_bar=True)
        self.log_dict({"accuracy": (logits.argmax(1) == batch[1]).double().mean()})

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)

    def train_dataloader(self):
        return DataLoader(points(17), batch_size=7)

    def val_dataloader(self):
        return DataLoader(points(11, seed=5), batch_size=7)


class Lit(Methods, lightning.LightningModule):
    pass


class Plain(Methods, nn.Module):
    pass


def variant(base=Lit, **methods):
    return type("Variant", (base,), methods)()


def peer(module, datamodule=None, **limits):
    """Trains a copy with Lightning. Returns it, and its last validation."""
    module = copy.deepcopy(module)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    with warnings.catch_warnings(action="ignore"):
        trainer = lightning.Trainer(accelerator="cpu", num_sanity_val_steps=0, **quiet, **limits)
        trainer.fit(module, datamodule=datamodule)
    return module, {name: value.item() for name, value in trainer.callback_metrics.items() if "train" not in name}


def assert_like_lightning(module, plan=None, *, twin=None, epochs=2, **options):
    expected, logged = peer(twin or module, max_epochs=epochs)
    before = dict(vars(module))
    run = fit(module, plan, max_epochs=epochs, **options)
    assert_same_state(module, expected, 1e-9)
    assert {name: run.metrics[name] for name in logged} == pytest.approx(logged, rel=1e-6)
    assert vars(module).keys() == before.keys()
    assert vars(module).get("_trainer") is None
    return run

"""Modules for the finders."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from tests.support import mlp, points, sgd
from truefit import Trainer


def trainer(**options):
    return Trainer(**{"progress": False, "device": "cpu"} | options)


class Sized(nn.Module):
    """It runs out of memory above `room` rows. The finders put attributes back, so `seen` is kept in a closure."""

    def __init__(self, batch_size=3, *, samples=64, room=None, **options):
        super().__init__()
        self.net, self.rows, self.room = mlp(**options), points(samples), room
        if batch_size is not None:
            self.batch_size = batch_size
        seen = []
        self.seen = lambda: seen

    def training_step(self, batch, batch_idx):
        self.seen().append(len(batch[0]))
        loss = F.cross_entropy(self.net(batch[0]), batch[1])
        if self.room is not None and len(batch[0]) > self.room:
            raise torch.OutOfMemoryError("out of memory")
        return loss

    def validation_step(self, batch, batch_idx):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return sgd(self.parameters())

    def train_dataloader(self):
        return DataLoader(self.rows, batch_size=getattr(self, "batch_size", 1))

    val_dataloader = train_dataloader

    def tried(self):
        return list(dict.fromkeys(self.seen()))


class Data:
    def __init__(self, batch_size=3, samples=48):
        self.batch_size, self.rows = batch_size, points(samples)

    def train_dataloader(self):
        return DataLoader(self.rows, batch_size=self.batch_size)

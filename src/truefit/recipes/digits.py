"""The bundled digits, and the Task that the demo trains on them."""

import gzip
from importlib.resources import files

import numpy as np
import torch
import torch.nn.functional as F
from torch.optim.lr_scheduler import OneCycleLR
from torch.utils.data import TensorDataset

from truefit.core import randomness
from truefit.models import ViT
from truefit.task import Task

BATCH_SIZE = 480
_HELD_OUT = 357


def load_digits() -> tuple[TensorDataset, TensorDataset]:
    """8×8 images of handwritten digits, for training and for validation. digits.txt, beside this file, credits them."""
    text = gzip.decompress(files(__package__).joinpath("digits.csv.gz").read_bytes()).decode()
    table = torch.from_numpy(np.loadtxt(text.splitlines(), delimiter=",", dtype=np.float32))
    table = table[torch.randperm(len(table), generator=torch.Generator().manual_seed(0))]
    images, labels = table[:, :-1].view(-1, 1, 8, 8) / 8 - 1, table[:, -1].long()
    return TensorDataset(images[_HELD_OUT:], labels[_HELD_OUT:]), TensorDataset(images[:_HELD_OUT], labels[:_HELD_OUT])


def digits_task() -> Task:
    with randomness.aside():
        randomness.seed_all(0)
        model = ViT(
            image_size=8,
            patch_size=2,
            num_channels=1,
            num_classes=10,
            hidden_size=64,
            num_layers=8,
            num_heads=4,
            mlp_size=256,
        )
        torch.nn.init.normal_(model.embeddings.positions, std=0.5)
    return Task(
        model,
        *load_digits(),
        loss=F.cross_entropy,
        batch_size=BATCH_SIZE,
        optimizer=torch.optim.AdamW,
        scheduler=lambda optimizer, total_steps: OneCycleLR(optimizer, 2e-3, total_steps),
        clip_norm=1.0,
        metrics={"accuracy": lambda logits, labels: logits.argmax(1) == labels},
    )

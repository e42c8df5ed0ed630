"""What an entry of the zoo is, and the data that the entries are built from."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from tests.support import sgd
from truefit import Task

BATCH = 32
ROWS = 2 * BATCH
VOCABULARY = 30
SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
# With the default of 0.02, attention and routers get so little of the gradient that an error there would hide.
SMALL |= {"initializer_range": 0.2}
SHALLOW = SMALL | {"num_hidden_layers": 1}
SEQ2SEQ = {"d_model": 16, "dropout": 0.1} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 16}.items()
}


@dataclass(frozen=True)
class Case:
    """Each call builds the same Task afresh, closures included.

    Attributes:
        dtype: float64, unless the model computes a part in float32 whatever it is given.
        batch_norm: whether every block has BatchNorm, so that micro-batches can save nothing and may be refused.
        parallel: whether it is also run on replicas and stages. It then has two blocks.
    """

    build: Callable[[], Task]
    family: str
    dtype: torch.dtype = torch.float64
    batch_norm: bool = False
    parallel: bool = False

    def __call__(self):
        default = torch.get_default_dtype()
        torch.set_default_dtype(self.dtype)
        torch.manual_seed(0)
        try:
            return self.build()
        finally:
            torch.set_default_dtype(default)

    @property
    def tolerance(self):
        return 1e-9 if self.dtype == torch.float64 else 1e-4


def case(family, dtype=torch.float64, **marks):
    return lambda build: Case(build, family, dtype, **marks)


def task(model, data, **options):
    """`data` is a dict or a tuple of columns, or a list of samples."""
    if isinstance(data, dict):
        data = [dict(zip(data, row, strict=True)) for row in zip(*data.values(), strict=True)]
    elif isinstance(data, tuple):
        data = list(zip(*data, strict=True))
    return Task(model, data, **{"optimizer": sgd, "batch_size": BATCH, "shuffle": False} | options)


def normal(*shape):
    return torch.randn(ROWS, *shape)


def classes(count, *shape):
    return torch.randint(count, (ROWS, *shape))


def padding_mask(length, shortest=2):
    return torch.arange(length) < torch.randint(shortest, length + 1, (ROWS, 1))


def text(length=6):
    """Rows of unequal length. The first three ids are left for special tokens."""
    mask = padding_mask(length)
    return {"input_ids": torch.randint(3, VOCABULARY, mask.shape) * mask, "attention_mask": mask.long()}


def labels_of(tokens):
    return tokens["input_ids"].masked_fill(tokens["attention_mask"] == 0, -100)


def labelled_text(length=6):
    tokens = text(length)
    return tokens | {"labels": labels_of(tokens)}


def mean_pool(hidden, mask):
    return (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def mlp(inputs, outputs, width=8, dropout=0.1):
    blocks = [nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Dropout(dropout)) for _ in range(2)]
    return nn.Sequential(nn.Linear(inputs, width), *blocks, nn.Linear(width, outputs))


def without_zeros(model):
    """A token that starts at zero gets so large a gradient from LayerNorm that it would hide every other."""
    for parameter in model.parameters():
        if not parameter.any():
            nn.init.normal_(parameter, std=0.2)
    return model


def without_dropout(task):
    """For plans that draw other masks than a plain loop does."""
    for module in task.model.modules():
        for name, value in vars(module).items():
            if isinstance(value, float) and (name == "p" or "drop" in name):
                setattr(module, name, 0.0)
    return task

"""Drawn models, losses, masks, batch sizes and plans, each against a plain loop."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.support import assert_trains_like_plain_loop, make_task, sequences, token_loss
from truefit import Plan

pytestmark = pytest.mark.slow  # a random search

CLASS_WEIGHTS = torch.linspace(0.2, 3, 7, dtype=torch.float64)


class Recurrent(nn.GRU):
    def forward(self, inputs):
        return super().forward(inputs)[0]


class TimeFirst(nn.MultiheadAttention):
    def forward(self, inputs):
        inputs = inputs.transpose(0, 1)
        return super().forward(inputs, inputs, inputs)[0].transpose(0, 1)


LAYERS = {
    "linear": lambda: nn.Sequential(nn.Linear(4, 4), nn.GELU()),
    "norm": lambda: nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)),
    "convolution": lambda: nn.Sequential(nn.Conv1d(6, 6, 3, padding=1), nn.GroupNorm(2, 6), nn.ReLU(inplace=True)),
    "encoder": lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True),
    "recurrent": lambda: Recurrent(4, 4, batch_first=True),
    "time first": lambda: TimeFirst(4, 2),
}
TERMS = {
    "tokens": token_loss,
    "weighted": lambda out, y: token_loss(out, y, weight=CLASS_WEIGHTS),
    "summed": lambda out, y: token_loss(out, y, reduction="sum") / 20,
    "classes second": lambda out, y: F.cross_entropy(out.transpose(1, 2), y),
    "picked": lambda out, y: out[y >= 0].square().mean(),
    "masked": lambda out, y: (out[..., 0] * (y > 2)).sum() / ((y > 2).sum() + 1e-3),
    "by row": lambda out, y: ((out[..., 1] * (y >= 0)).sum(1) / (y >= 0).sum(1).clamp(min=1)).mean(),
    "every element": lambda out, y: F.smooth_l1_loss(out, torch.ones_like(out)),
}
MIXING_TERMS = {
    "root": lambda out, y: out.square().mean().sqrt(),
    "pairs": lambda out, y: (out[:, 0] @ out[:, 1].T).logsumexp(1).mean(),
}


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_every_plan_makes_the_update_of_a_plain_loop(data):
    as_step = data.draw(st.booleans(), "as a step")
    terms = TERMS if as_step else TERMS | MIXING_TERMS
    chosen = data.draw(st.lists(st.sampled_from(list(terms)), min_size=1, max_size=3), "terms")
    layers = data.draw(st.lists(st.sampled_from(list(LAYERS)), min_size=1, max_size=3), "layers")
    batch_size = data.draw(st.integers(2, 7), "batch size")
    targets = data.draw(st.lists(st.integers(0, 6), min_size=3, max_size=12), "targets")
    for start in range(0, len(targets), batch_size):
        targets[start] += not any(targets[start : start + batch_size])
    plan = Plan(micro_batch=data.draw(st.integers(1, batch_size), "micro-batch"), recompute=data.draw(st.booleans()))

    def loss(output, target):
        return sum(terms[name](output, target) / (1 + place) for place, name in enumerate(chosen))

    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(7, 4), *(LAYERS[name]() for name in layers), nn.Linear(4, 7)).double()
    form = {"step": lambda model, batch: loss(model(batch[0]), batch[1])} if as_step else {"loss": loss}
    assert_trains_like_plain_loop(make_task(model, sequences(targets), batch_size=batch_size, **form), plan, epochs=1)

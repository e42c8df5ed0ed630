"""A probe through four of the repeated blocks gives the trace of a pass through all."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.support import make_task, points
from truefit import Plan, adapters
from truefit.data.source import Source
from truefit.engine.runner import Runner
from truefit.planner.batch_shape import BatchShape
from truefit.planner.probes import Prober


class Block(nn.Module):
    def __init__(self, widening=4):
        super().__init__()
        self.up, self.down, self.widening = nn.Linear(16, 64), nn.Linear(64, 16), widening

    def forward(self, hidden):
        wide = self.up(hidden)[..., None].repeat(1, 1, self.widening).sin().mean(-1)
        return hidden + nn.functional.dropout(self.down(wide), 0.1)


def stack(blocks):
    model = nn.Sequential(nn.Linear(4, 16), nn.Sequential(*blocks), nn.Linear(16, 4))
    return make_task(model, points(32, dtype=torch.float32), batch_size=32), model[1]


def twice():
    task, blocks = stack([Block() for _ in range(9)])
    task.loss, task.step = None, lambda model, batch: (model(batch[0]) * model(batch[0] + 1)).mean()
    return task, blocks


def half_frozen():
    task, blocks = stack([Block() for _ in range(14)])
    task.model[0].requires_grad_(False), blocks[:7].requires_grad_(False)
    return task, blocks


def llama(lora=False, **settings):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 12, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes, **settings))
    if lora:
        adapters.add(model, "default", adapters.LoRA(2))
    data = [{"input_ids": row, "labels": row} for row in torch.randint(50, (32, 6))]
    return make_task(model, data, step=None, batch_size=32), model.model.layers


CASES = {
    "plain": (lambda: stack([Block() for _ in range(10)]), Plan()),
    "two kinds": (lambda: stack([Block(4 + 4 * (n > 5)) for n in range(12)]), Plan()),
    "one that differs": (lambda: stack([Block(4 + 40 * (n == 9)) for n in range(11)]), Plan()),
    "called twice": (twice, Plan()),
    "half frozen": (half_frozen, Plan()),
    "with a cache": (llama, Plan(precision="bf16")),
    "LoRA, some checkpointed": (lambda: llama(lora=True, use_cache=False), Plan(recompute=6)),
    "offloaded activations": (lambda: llama(use_cache=False), Plan(offload=("activations",))),
}


@pytest.mark.parametrize(("build", "plan"), CASES.values(), ids=CASES)
def test_it_is_the_trace_of_all_blocks(build, plan):
    task, _ = build()
    runner, shape, traces = Runner(task, Plan(), torch.device("cpu")), BatchShape(Source(task).first()), []
    shape.rows = 2
    for skips in (True, False):
        prober = Prober(runner, lambda: 1e9)
        prober.blocks = prober.blocks if skips else None
        traces.append(prober.trace(shape, plan).by_rows[2])
        assert bool(prober.blocks) == skips
    few, every = traces
    for name in ("flops", "traffic", "gradients", "drawn", "offloaded", "output", "loss_span"):
        np.testing.assert_array_equal(getattr(few, name), getattr(every, name), name)
    assert few.peak() == every.peak()
    if build not in (twice, half_frozen):  # there, a few gradients that wait in the backward pass go unseen
        np.testing.assert_array_equal(few.live(), every.live())

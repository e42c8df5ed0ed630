"""The planner offloads what a budget needs, and real memory stays inside it."""

import pytest
import torch
from torch import nn

import truefit
from tests.planner.hungry import room_for
from tests.support import assert_same_state, fit, make_task, plain_loop, points
from truefit import BudgetError, Plan, find_plan
from truefit.memory import gauge, heap
from truefit.memory.gauge import PeakMeter

pytestmark = pytest.mark.slow  # they fill real memory
CPU = torch.device("cpu")


def deep_task():
    """100 MB of weights, as much in gradients, and twice as much in AdamW's state."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 1024), *(nn.Sequential(nn.Linear(1024, 1024), nn.Tanh()) for _ in range(24)))
    return make_task(model, points(64, dtype=torch.float32), batch_size=32, optimizer=torch.optim.AdamW, clip_norm=0.1)


@pytest.mark.parametrize(
    ("room", "offload"),
    [
        (420e6, ()),
        (200e6, ("optimizer",)),
        (100e6, ("weights", "optimizer")),
        (10e6, ("weights", "gradients", "optimizer")),
    ],
)
def test_it_offloads_no_more_than_the_budget_needs(room, offload):
    task = deep_task()
    assert find_plan(task, room_for(room), steps=1).offload == offload
    assert all(type(weight) is nn.Parameter for weight in task.model.parameters())


def test_the_budget_holds_through_a_resume(tmp_path):
    task = deep_task()
    for epochs in (1, 2):
        run = fit(task, memory=(budget := room_for(110e6)), run_dir=tmp_path, max_epochs=epochs)
        assert "optimizer" in run.plan.offload and run.peak_memory <= budget
        losses, run = run.losses, None
    expected, plain_losses = plain_loop(deep_task(), 2)
    assert losses == plain_losses
    assert_same_state(task.model, expected)


@pytest.mark.skipif(not heap.is_adjustable(CPU), reason="it needs glibc")
def test_weights_that_come_back_do_not_add_to_the_holes_of_the_heap():
    task, blocks, peak = deep_task(), [], []

    class Holes(truefit.Callback):
        def on_end(self, run):  # 150 MB that are free and resident, in parts too small for a weight
            blocks.extend(b"x" * 100_000 for _ in range(1600))
            blocks[:] = blocks[::16]
            peak.append(gauge.used(CPU))

    fit(task, Plan(offload=("weights", "optimizer")), callbacks=[Holes()])
    assert gauge.used(CPU) < peak[0]


class NoBlocks(nn.Linear):
    """Nothing in it can be split or recomputed. A plain update holds 17 tensors of 20 MB."""

    def forward(self, inputs):
        hidden = super().forward(inputs)
        for _ in range(8):
            hidden = nn.functional.batch_norm(hidden, None, None, training=True).tanh() * 2
        return hidden.view(len(inputs), 4, -1).mean(2)


def test_batch_norm_keeps_its_batch_whole_with_offloaded_activations():
    task = make_task(NoBlocks(4, 20_000).double(), points(128), batch_size=128)
    _, losses = plain_loop(task, 2)
    run = fit(task, memory=(budget := room_for(170e6)), max_epochs=2)
    assert (run.plan.offload, run.plan.micro_batch, run.losses) == (("activations",), None, losses)
    assert run.peak_memory <= budget


def test_a_model_that_is_never_in_memory_from_loading_to_its_export(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=64_000, tie_word_embeddings=True, **sizes)  # a table of 131 MB
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(tmp_path / "base")
    data = [{"input_ids": row, "labels": row} for row in torch.randint(64_000, (64, 2))]

    def task_of(load):
        model = load(transformers.AutoModelForCausalLM, tmp_path / "base", dtype=torch.float32)
        return make_task(model, data, step=None, batch_size=32, optimizer=torch.optim.AdamW, clip_norm=1.0)

    budget = room_for(300e6)  # a plain loop takes 900 MB
    with PeakMeter(CPU) as meter:
        run = fit(task := task_of(truefit.from_pretrained), memory=budget, run_dir=tmp_path / "run", keep_last=1)
        task.model.save_pretrained(tmp_path / "export")
    assert meter.peak <= budget and "weights" in run.plan.offload
    _, losses = plain_loop(task_of(lambda cls, *args, **kwargs: cls.from_pretrained(*args, **kwargs)))
    assert run.losses == pytest.approx(losses, rel=1e-5)

    whole = task_of(truefit.from_pretrained)
    whole.optimizer = torch.optim.Adafactor
    with pytest.raises(BudgetError):  # it needs the table whole
        fit(whole, Plan(offload=run.plan.offload, chunked_loss=True), memory=room_for(300e6))

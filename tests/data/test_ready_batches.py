"""A list of batches where samples belong gets an error that names the mistake, and a way out that works."""

import copy
import dataclasses

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils.data import DataLoader

from tests.support import assert_same_state, fit, loss_of, make_task, mlp, sequences, sgd, tagger, token_loss, traces_of
from truefit import Callback, DataError, Plan, Task, Trainer, find_plan, verify

WAY_OUT = r"ready batches.*DataLoader\(train_data, batch_size=None\)"


def pairs(sizes):
    return [(torch.randn(size, 4, dtype=torch.float64), torch.randint(3, (size,))) for size in sizes]


def with_loss(sizes):
    return Task(mlp(norm=True), pairs(sizes), loss=F.cross_entropy, optimizer=sgd)


def with_step(sizes):
    return Task(
        mlp(), pairs(sizes), step=lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]), optimizer=sgd
    )


def with_mappings(sizes):
    torch.manual_seed(0)
    config = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=20, **config))
    tokens = [torch.randint(20, (size, 6)) for size in sizes]
    return Task(model, [{"input_ids": ids, "labels": ids} for ids in tokens], optimizer=sgd)


@pytest.mark.parametrize("sizes", [(32, 32, 32), (32, 32, 7)], ids=["equal", "unequal"])
@pytest.mark.parametrize("build", [with_loss, with_step, with_mappings])
def test_the_mistake_is_named_and_the_way_out_trains_like_a_plain_loop(build, sizes):
    task = build(sizes)
    with pytest.raises(DataError, match=WAY_OUT):
        fit(task)

    model, losses = copy.deepcopy(task.model), []
    optimizer = sgd(model.parameters())
    for batch in task.train_data:
        optimizer.zero_grad()
        (loss := loss_of(task, model, batch)).backward()
        optimizer.step()
        losses.append(loss.item())
    run = fit(dataclasses.replace(task, train_data=DataLoader(task.train_data, batch_size=None)), Plan())
    assert run.losses == losses
    assert_same_state(run.model, model)


@pytest.mark.parametrize(
    "call",
    [
        lambda task: fit(task, memory="100GB"),
        lambda task: fit(task, Plan(micro_batch=2)),
        lambda task: find_plan(task, "100GB", device="cpu"),
        lambda task: verify(task, Plan(micro_batch=2), device="cpu"),
        lambda task: Trainer(progress=False, device="cpu").tuner.lr_find(task),
    ],
    ids=["budget", "split", "find_plan", "verify", "lr_find"],
)
def test_it_is_named_wherever_the_task_is_first_run_and_leaves_no_trace(call):
    task = with_step((32, 32, 32))
    before = traces_of(task.model)
    with pytest.raises(DataError, match=WAY_OUT):
        call(task)
    assert traces_of(task.model) == before


@pytest.mark.parametrize("call", [fit, Trainer(device="cpu").evaluate], ids=["fit", "evaluate"])
def test_it_is_named_in_the_validation_data(call):
    with pytest.raises(DataError, match=r"DataLoader\(val_data, batch_size=None\)"):
        call(make_task(val_data=pairs((32, 32))))


def test_samples_that_look_like_batches_train_and_keep_their_own_errors():
    class Failing(Callback):
        def on_update(self, run):
            raise RuntimeError("a wrong shape")

    assert fit(make_task(data=pairs([6] * 14), loss=token_loss)).steps == 2
    with pytest.raises(RuntimeError, match="a wrong shape"):
        fit(make_task(data=pairs([6] * 14), loss=token_loss), callbacks=[Failing()])


@pytest.mark.parametrize("task", [make_task(tagger(), sequences([6] * 4)), make_task(tagger(), pairs([6] * 4))])
def test_a_failure_with_another_cause_passes_unchanged(task):
    with pytest.raises(RuntimeError):
        fit(task)


def test_rows_of_tokens_that_cannot_be_stacked_are_only_told_to_pad():
    with pytest.raises(DataError, match="\nGive the Task a collate function that pads"):
        fit(make_task(tagger(), sequences([3], length=3) + sequences([5], length=5), loss=token_loss))

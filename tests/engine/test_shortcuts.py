"""Checks run two of a library's like blocks, on a few tokens. Whatever that could hide still trains as a plain loop."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.data import default_collate

from tests.support import assert_same_state, assert_trains_like_plain_loop, fit, make_task, plain_loop
from truefit import Callback, Engine, Plan, PlanError
from truefit.batches.batch import Batch
from truefit.batches.short_rows import shortened
from truefit.engine.microbatch.self_check import sketch_of
from truefit.engine.repeated_blocks import RepeatedBlocks, is_stock

transformers = pytest.importorskip("transformers")
SIZES = {"vocab_size": 30, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 6, "num_attention_heads": 2}
WIDTH, SPLIT = 40, Plan(micro_batch=8)


def rows():
    generator, found = torch.Generator().manual_seed(0), []
    for length in torch.linspace(5, WIDTH, 32).long()[torch.randperm(32, generator=generator)]:
        mask = torch.arange(WIDTH) < length
        ids = torch.randint(1, 30, (WIDTH,), generator=generator) * mask
        found.append({"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)})
    return found


def bert(dropout=0.0, **options):
    torch.manual_seed(0)
    config = transformers.BertConfig(**SIZES, hidden_dropout_prob=dropout, attention_probs_dropout_prob=dropout)
    task = make_task(
        transformers.BertForMaskedLM(config).double(), rows(), **{"step": None, "batch_size": 32} | options
    )
    return task, task.model.bert.encoder.layer


def across_rows(module, inputs, output):
    return output + output.mean(0)


def test_checks_take_two_blocks_and_eight_tokens():
    task, blocks = bert()
    calls = dict.fromkeys(blocks, 0)
    kind = type(blocks[0].output)

    def count(module, inputs):
        if isinstance(module, kind):
            seen.append(inputs[0])  # asking for its shape here would be a line of the user's
            calls[next(block for block in blocks if block.output is module)] += 1

    seen = []
    with nn.modules.module.register_module_forward_pre_hook(count):
        Engine(task.model, plan=SPLIT).backward(default_collate(task.train_data))
    assert list(calls.values())[2:] == [4] * 4  # the micro-batches alone
    assert [hidden.shape[:2] for hidden in seen if hidden.shape[1] != 8] == [(8, WIDTH)] * 24


@pytest.mark.parametrize("plan", [SPLIT, Plan(micro_batch=8, recompute=3), Plan(micro_batch=8, trim=True)], ids=str)
def test_it_accumulates_as_a_plain_loop(plan):
    assert assert_trains_like_plain_loop(bert()[0], plan).way == "gradient accumulation"


def test_each_block_gets_the_masks_of_a_plain_loop():
    assert assert_trains_like_plain_loop(bert(0.2)[0], SPLIT).way == "gradient accumulation"


def test_blocks_with_the_adapters_of_peft_are_alike():
    peft = pytest.importorskip("peft")
    task, _ = bert()
    lora = peft.LoraConfig(r=2, lora_dropout=0.2, target_modules=["query", "dense"], init_lora_weights=False)
    task.model = peft.get_peft_model(task.model, lora)
    assert len(RepeatedBlocks(task.model, 2, is_stock)) == 6
    assert assert_trains_like_plain_loop(task, SPLIT).way == "gradient accumulation"


@pytest.mark.parametrize("hooked", [slice(4, 5), slice(None)], ids=["one", "all"])
def test_a_hook_that_mixes_rows_is_seen_in_a_late_block(hooked):
    task, blocks = bert()
    for number, block in list(enumerate(blocks))[hooked]:
        block.output.register_forward_hook(across_rows if number == 4 else lambda *_: None)
    assert "split calls" in assert_trains_like_plain_loop(task, SPLIT).way


def test_a_late_block_with_another_library_module_is_checked():
    task, blocks = bert()
    for number, block in enumerate(blocks):
        block.intermediate.intermediate_act_fn = nn.Softmax(0 if number == 5 else -1)
    assert "split calls" in assert_trains_like_plain_loop(task, SPLIT).way


def test_an_attention_of_the_users_that_goes_by_the_number_of_the_block():
    def attention(module, query, key, value, mask, **_):
        weights = (query @ key.mT).softmax(0 if module.layer_idx == 4 else -1)
        return (weights @ value).transpose(1, 2).contiguous(), None

    task, _ = bert()
    transformers.AttentionInterface.register("across rows in one block", attention)
    task.model.config._attn_implementation = "across rows in one block"
    assert "split calls" in assert_trains_like_plain_loop(task, SPLIT).way


@pytest.mark.filterwarnings("ignore:std")
def test_a_step_that_mixes_only_long_rows():
    def step(model, batch):
        output = model(**batch)
        return output.loss + output.logits[:, 20:].std(0).sum()

    assert "split calls" in assert_trains_like_plain_loop(bert(step=step)[0], SPLIT).way


def test_a_step_that_takes_another_branch_for_long_rows():
    def step(model, batch):
        output = model(**batch)
        return output.loss + output.logits.std(0).mean() if len(batch["labels"][0]) > 20 else output.loss

    assert "split calls" in assert_trains_like_plain_loop(bert(step=step)[0], SPLIT).way


def test_a_loop_that_mixes_rows_between_two_blocks():
    def step(model, batch):
        hidden = model.bert.embeddings(batch["input_ids"])
        for number, block in enumerate(model.bert.encoder.layer):
            hidden = block(hidden.transpose(0, 1)).transpose(0, 1) if number == 4 else block(hidden)
        return model.cls(hidden).square().mean()

    assert "split calls" in assert_trains_like_plain_loop(bert(step=step)[0], SPLIT).way


def test_a_term_between_late_blocks_that_counts_the_padding_is_not_trimmed():
    def step(model, batch):
        output = model(**batch, output_hidden_states=True)
        return output.loss + 1e3 * nn.functional.mse_loss(output.hidden_states[3], output.hidden_states[-1].detach())

    with pytest.raises(PlanError, match="padding cannot be trimmed"):
        fit(bert(step=step)[0], Plan(micro_batch=8, trim=True))


def test_a_model_that_replaces_its_parts_on_short_rows_gets_them_back():
    torch.manual_seed(0)
    rates = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BigBirdConfig(**SIZES | {"num_hidden_layers": 1}, block_size=4, num_random_blocks=1, **rates)
    task = make_task(transformers.BigBirdForMaskedLM(config), rows(), step=None, batch_size=32)
    assert_trains_like_plain_loop(task, SPLIT, tolerance=1e-5)


def test_a_hook_on_a_late_weight_sees_the_whole_gradient():
    task, _ = bert()
    expected, batch = copy.deepcopy(task.model), default_collate(task.train_data)
    for model in (task.model, expected):
        model.bert.encoder.layer[5].output.dense.weight.register_hook(lambda gradient: gradient.clamp(-1e-4, 1e-4))
    expected(**batch).loss.backward()
    Engine(task.model, plan=SPLIT).backward(batch)
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (task.model, expected)))


def test_the_planners_check_does_not_stand_for_a_model_that_a_callback_has_changed():
    class Mixes(Callback):
        def on_start(self, run):
            blocks[5].intermediate.intermediate_act_fn.dim = 0

    task, blocks = bert()
    for block in blocks:
        block.intermediate.intermediate_act_fn = nn.Softmax(-1)
    expected = copy.deepcopy(task)
    expected.model.bert.encoder.layer[5].intermediate.intermediate_act_fn.dim = 0
    model, _ = plain_loop(expected)
    fit(task, SPLIT, memory="100GB", callbacks=[Mixes()])
    assert_same_state(task.model, model, 1e-9)


def test_short_rows_are_the_ends_of_the_rows_and_still_differ_in_length():
    batch = default_collate(rows())
    short = shortened(Batch(batch)).data
    assert short["input_ids"].shape == (32, 8) and len(set(short["attention_mask"].sum(1).tolist())) > 1
    for name, fill in (("input_ids", 0), ("labels", -100)):
        for row, mask, whole, length in zip(
            short[name], short["attention_mask"].bool(), batch[name], batch["attention_mask"].sum(1), strict=True
        ):
            assert row[mask].equal(whole[length - mask.sum() : length]) and row[~mask].eq(fill).all()


@pytest.mark.parametrize(("shape", "sparse_dim"), [((3, 5), 1), ((900, 13), 1), ((70, 80), 2)])
def test_a_sparse_gradient_is_summed_as_its_dense_tensor_would_be(shape, sparse_dim):
    dense = torch.randn(shape, dtype=torch.float64) * (torch.rand(shape[0], 1) < 0.6)
    torch.testing.assert_close(sketch_of(dense.to_sparse(sparse_dim)), sketch_of(dense))

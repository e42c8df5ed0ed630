"""Real transformers models, unmodified, on padded batches."""

import pytest
import torch
import transformers

from tests.support import assert_trains_like_plain_loop, make_task
from truefit import Plan, verify

SMALL = {"vocab_size": 30, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}


def build(name, dropout=0.0):
    torch.manual_seed(0)
    if name == "gpt2":
        rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
        config = transformers.GPT2Config(vocab_size=30, n_embd=16, n_layer=2, n_head=2, n_positions=16, **rates)
        return transformers.GPT2LMHeadModel(config)
    if name == "bert":
        rates = dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), dropout)
        return transformers.BertForMaskedLM(transformers.BertConfig(**SMALL, **rates))
    if name == "t5":
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2}
        config = transformers.T5Config(vocab_size=30, **sizes, dropout_rate=dropout, decoder_start_token_id=0)
        return transformers.T5ForConditionalGeneration(config)
    if name == "llama":
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL, attention_dropout=dropout))
    options = {"num_key_value_heads": 2, "num_local_experts": 4, "output_router_logits": name == "balanced mixtral"}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**SMALL, **options))


def padded_task(model):
    generator, rows = torch.Generator().manual_seed(0), []
    for length in (8, 2, 5, 1, 8, 3, 7, 4, 6):
        mask = torch.arange(8) < length
        tokens = torch.randint(1, 30, (8,), generator=generator) * mask
        rows.append({"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.masked_fill(~mask, -100)})
    return make_task(model, rows, rows, loss=None)


@pytest.mark.parametrize("plan", [Plan(micro_batch=1), Plan(micro_batch=3, recompute=True)])
@pytest.mark.parametrize("name", ["gpt2", "bert", "t5", "llama", "mixtral"])
def test_split_equals_whole(name, plan):
    task = padded_task(build(name))
    run = assert_trains_like_plain_loop(task, plan, epochs=1, tolerance=2e-6)
    whole = task.model.eval()(**torch.utils.data.default_collate(task.val_data)).loss
    assert run.metrics["loss"] == pytest.approx(whole.item(), rel=1e-5)


@pytest.mark.parametrize("name", ["gpt2", "bert", "t5", "llama"])
def test_recomputation_is_bit_identical_with_dropout(name):
    assert_trains_like_plain_loop(padded_task(build(name, 0.2)), Plan(recompute=True), epochs=1, tolerance=0)


@pytest.mark.parametrize("name", ["gpt2", "bert", "t5", "llama"])
def test_verify_passes_a_split_with_dropout(name):
    report = verify(padded_task(build(name, 0.2)), Plan(micro_batch=2, recompute=1), steps=2)
    assert report.ok, report
    assert "Dropout" not in str(report)


def test_a_load_balancing_term_is_accumulated_and_exact_when_recomputed():
    run = assert_trains_like_plain_loop(padded_task(build("balanced mixtral")), Plan(micro_batch=2), tolerance=1e-5)
    assert run.way == "gradient accumulation"
    task = padded_task(build("balanced mixtral"))
    assert_trains_like_plain_loop(task, Plan(recompute=True), epochs=1, tolerance=0)

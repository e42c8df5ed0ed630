"""The right answer is TRL's own run, with its batches whole."""

import pytest
import torch
import transformers

from tests.attaching import toys
from tests.attaching.toys import arguments, assert_same_run
from truefit import Plan
from truefit.attaching.token_head import token_statistics

pytestmark = pytest.mark.slow


def dataset(count, seed, *columns, **others):
    from datasets import Dataset

    return Dataset.from_dict({name: toys.texts(count, seed + n) for n, name in enumerate(columns)} | others)


def lora():
    import peft

    return peft.LoraConfig(r=2, init_lora_weights=False, target_modules=["q_proj", "down_proj"])


def sft(folder, *, kind=None, model=None, adapter=False, rows=75, **options):
    import trl

    data = {"train_dataset": dataset(rows, 0, "prompt", "completion")}
    data["eval_dataset"] = dataset(40, 5, "prompt", "completion")
    config = arguments(folder, trl.SFTConfig, eval_strategy="epoch", **options)
    return (kind or trl.SFTTrainer)(
        model or toys.llama(),
        config,
        processing_class=toys.tokenizer(),
        peft_config=lora() if adapter else None,
        **data,
    )


def dpo(folder, *, model=None, adapter=False, rows=32, **options):
    import trl

    columns = ("prompt", "chosen", "rejected")
    return trl.DPOTrainer(
        model or toys.llama(),
        None if adapter else toys.llama(seed=1),
        arguments(folder, trl.DPOConfig, eval_strategy="epoch", **options),
        train_dataset=dataset(rows, 0, *columns),
        eval_dataset=dataset(32, 5, *columns),
        processing_class=toys.tokenizer(),
        peft_config=lora() if adapter else None,
    )


def test_sft_is_accumulated_without_its_padding(tmp_path):
    found = assert_same_run(lambda: sft(tmp_path, gradient_accumulation_steps=2), plan=Plan(micro_batch=8, trim=True))
    assert found.handle.way == "gradient accumulation"
    assert {"entropy", "mean_token_accuracy", "num_tokens"} <= found.logs[0].keys()


def test_sft_with_a_loss_of_the_users(tmp_path):
    import trl

    class Squared(trl.SFTTrainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) ** 2

    found = assert_same_run(lambda: sft(tmp_path, kind=Squared, rows=40), plan=Plan(micro_batch=12))
    assert found.handle.way.startswith("split calls")


@pytest.mark.parametrize(
    "options", [{"use_weighting": True}, {"adapter": True, "precompute_ref_log_probs": True}], ids=str
)
def test_dpo_keeps_its_pairs(tmp_path, options):
    found = assert_same_run(lambda: dpo(tmp_path, **options), plan=Plan(micro_batch=12))
    assert found.handle.way.startswith("split calls")


def test_rewards_with_a_margin_for_each_pair(tmp_path):
    import trl

    def make():
        data = dataset(43, 0, "chosen", "rejected", margin=[n / 10 for n in range(43)])
        return trl.RewardTrainer(
            toys.llama(transformers.LlamaForSequenceClassification, num_labels=1),
            arguments(tmp_path, trl.RewardConfig, eval_strategy="epoch", center_rewards_coefficient=0.1),
            train_dataset=data,
            eval_dataset=data,
            processing_class=toys.tokenizer(),
        )

    assert assert_same_run(make, plan=Plan(micro_batch=12)).handle.way.startswith("split calls")


def test_grpo(tmp_path):
    import trl

    def make():
        options = {"num_generations": 4, "max_completion_length": 5, "eval_strategy": "epoch"}
        return trl.GRPOTrainer(
            toys.llama(),
            lambda completions, **_: [float(text.count("w1")) for text in completions],
            arguments(tmp_path, trl.GRPOConfig, **options),
            dataset(16, 0, "prompt"),
            dataset(8, 1, "prompt"),
            toys.tokenizer(),
        )

    assert assert_same_run(make, plan=Plan(micro_batch=12)).handle.way.startswith("split calls")


@pytest.mark.parametrize("trained", [True, False])
@pytest.mark.parametrize("entropy_weight", [0, 0.3])
def test_the_output_layer_against_the_formulas(trained, entropy_weight):
    torch.manual_seed(0)
    hidden, layer = torch.randn(600, 8, requires_grad=True), torch.nn.Linear(8, 50).requires_grad_(trained)
    labels, seeds = torch.randint(50, (600,)), torch.randn(600)
    logits = 1.7 * layer(hidden)
    logs = logits.log_softmax(1)
    expected = [
        logs[range(600), labels],
        -(logs.exp() * logs).sum(1),
        (2 * logs).logsumexp(1),
        logits.mean(1),
        logits.argmax(1) == labels,
    ]
    names = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
    found = token_statistics(hidden, layer.weight, layer.bias, labels, 1.7, names)
    torch.testing.assert_close(found, expected)

    def gradients(logs, entropy, *_):
        loss = ((logs + entropy_weight * entropy if entropy_weight else logs) * seeds).mean()
        return torch.autograd.grad(loss, [hidden, *(layer.parameters() if trained else ())])

    torch.testing.assert_close(gradients(*found), gradients(*expected), rtol=1e-4, atol=1e-7)

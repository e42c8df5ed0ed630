"""The right answer is the Trainer's own run, with its batches whole."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers import DataCollatorForSeq2Seq, DataCollatorWithPadding, Trainer

from tests.attaching import toys
from tests.attaching.toys import arguments, assert_same, assert_same_run, run
from truefit import Plan, attach

ACCUMULATED = "gradient accumulation"


def classifier(folder, kind=Trainer, model=None, rows=75, extra=None, **options):
    collate = DataCollatorWithPadding(toys.tokenizer())
    data = toys.labelled(rows), toys.labelled(40, seed=1)
    return kind(model or toys.bert(), arguments(folder, **options), collate, *data, **extra or {})


def language_model(folder, kind=Trainer, model=None, data=None, rows=75, extra=None, **options):
    collate = DataCollatorForSeq2Seq(toys.tokenizer())
    data = data or toys.continued(rows), toys.continued(40, seed=1)
    return kind(model or toys.llama(), arguments(folder, **options), collate, *data, **extra or {})


def accuracy(prediction):
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


def test_a_classifier_with_dropout_and_metrics(tmp_path):
    def make():
        extra = {"compute_metrics": accuracy}
        return classifier(tmp_path, model=toys.bert(dropout=0.2), extra=extra, eval_strategy="epoch")

    assert assert_same_run(make, plan=Plan(micro_batch=12)).handle.way == ACCUMULATED


@pytest.mark.slow
@pytest.mark.parametrize(
    "plan",
    [Plan(micro_batch=12, trim=True, chunked_loss=True, recompute=True), None],
    ids=str,
)
def test_a_language_model_with_the_users_accumulation(tmp_path, plan):
    options = {"gradient_accumulation_steps": 2, "eval_strategy": "epoch", "activation_checkpointing": True}
    found = assert_same_run(lambda: language_model(tmp_path, **options), plan=plan)
    assert found.handle.way == (ACCUMULATED if plan else "whole batches")
    assert found.trainer.model.is_activation_checkpointing


@pytest.mark.slow
def test_label_smoothing_pops_the_labels(tmp_path):
    assert_same_run(lambda: language_model(tmp_path, rows=32, label_smoothing_factor=0.1), plan=Plan(micro_batch=12))


class Weighted(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        output = model(**inputs)
        loss = F.cross_entropy(output.logits, labels, weight=torch.tensor([1.0, 5.0, 0.2]))
        return (loss, output) if return_outputs else loss


class Stateful(Trainer):
    """It counts its calls, keeps a moving mean that the loss reads, and logs."""

    calls, baseline = 0, 0.0

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        output = model(**inputs)
        self.calls += 1
        self.baseline = 0.5 * self.baseline + 0.5 * output.loss.item()
        self.state.kept = [*getattr(self.state, "kept", ()), len(output.logits)]
        self.log({"largest": output.logits.max().item(), "calls": self.calls})
        loss = output.loss * (1 + self.baseline) + output.logits.mean(0).square().sum()
        return (loss, output) if return_outputs else loss


@pytest.mark.slow
def test_a_subclass_with_class_weights(tmp_path):
    found = assert_same_run(
        lambda: classifier(tmp_path, Weighted, rows=64, gradient_accumulation_steps=2), plan=Plan(micro_batch=12)
    )
    assert found.handle.way == ACCUMULATED


def test_a_subclass_with_state_runs_once_for_each_batch(tmp_path):
    found = assert_same_run(lambda: classifier(tmp_path, Stateful, eval_strategy="epoch"), plan=Plan(micro_batch=12))
    assert found.handle.way.startswith("split calls")
    assert (found.trainer.calls, found.trainer.state.kept) == (5, [32, 32, 11, 32, 8])


class Distilling(Trainer):
    def __init__(self, *args):
        super().__init__(*args)
        self.teacher = toys.llama(seed=1).eval()

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        with torch.no_grad():
            target = self.teacher(**inputs).logits.softmax(-1)
        return F.cross_entropy(model(**inputs).logits.flatten(0, 1), target.flatten(0, 1))


@pytest.mark.slow
def test_a_teacher_on_the_trainer(tmp_path):
    found = assert_same_run(lambda: language_model(tmp_path, Distilling, rows=32), plan=Plan(micro_batch=12))
    assert all(weight.grad is None for weight in found.trainer.teacher.parameters())


@pytest.mark.slow
def test_peft(tmp_path):
    import peft

    def make():
        config = peft.LoraConfig(r=2, lora_dropout=0.1, init_lora_weights=False, task_type="CAUSAL_LM")
        return language_model(tmp_path, model=peft.get_peft_model(toys.llama(), config), rows=32)

    assert assert_same_run(make, plan=Plan(micro_batch=12)).handle.way == ACCUMULATED


@pytest.mark.slow
def test_seq2seq_with_generation(tmp_path):
    def make():
        torch.manual_seed(0)
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
        config = transformers.T5Config(vocab_size=toys.WORDS, decoder_start_token_id=0, **sizes)
        model = transformers.T5ForConditionalGeneration(config)
        rows = [{"input_ids": a, "labels": b} for a, b in zip(toys.tokens(40), toys.tokens(40, 1), strict=True)]
        options = {"predict_with_generate": True, "generation_max_length": 5, "eval_strategy": "epoch"}
        return transformers.Seq2SeqTrainer(
            model,
            arguments(tmp_path, transformers.Seq2SeqTrainingArguments, **options),
            DataCollatorForSeq2Seq(toys.tokenizer(), model),
            rows,
            rows[:32],
            compute_metrics=lambda prediction: {"sum": prediction.predictions.sum(), "n": prediction.label_ids.size},
        )

    assert assert_same_run(make, plan=Plan(micro_batch=12)).handle.way == ACCUMULATED


@pytest.mark.slow
def test_a_batch_with_no_label_steps_as_it_would(tmp_path):
    data = toys.continued(96)
    for row in data[32:64]:
        row["labels"] = [-100] * len(row["labels"])

    def make():
        trainer = language_model(tmp_path, data=data, train_sampling_strategy="sequential")
        trainer.optimizer = torch.optim.SGD(trainer.model.parameters(), 0.1, momentum=0.9, weight_decay=0.1)
        return trainer

    assert_same_run(make, plan=Plan(micro_batch=12))


@pytest.mark.slow
def test_bf16(tmp_path):
    expected = run(language_model(tmp_path, rows=32, bf16=True))
    found = run(language_model(tmp_path, rows=32, bf16=True), {"plan": Plan(micro_batch=12)})
    assert_same(found, expected, 2e-3)
    assert found.handle.way == ACCUMULATED
    # The forward pass is the same row by row, and float32's is another.
    wide = run(language_model(tmp_path, rows=32)).logs[0]["loss"]
    assert abs(found.logs[0]["loss"] - expected.logs[0]["loss"]) < abs(wide - expected.logs[0]["loss"]) / 5


@pytest.mark.slow
def test_the_fp16_scaler_skips_the_same_updates(tmp_path, monkeypatch):
    def make():
        trainer = classifier(tmp_path, rows=128, gradient_accumulation_steps=2)
        # accelerate sets these up on a GPU alone.
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**30, backoff_factor=2.0**-20)
        trainer.accelerator.native_amp = True
        monkeypatch.setattr(trainer.accelerator.state, "_mixed_precision", "fp16")
        return trainer

    found = assert_same_run(make, 2e-3, plan=Plan(micro_batch=12))
    assert found.trainer.accelerator.scaler.get_scale() == 2.0**10


@pytest.mark.slow
def test_resuming_from_the_trainers_checkpoint(tmp_path):
    def make(name):
        options = {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 2}
        return classifier(tmp_path / name, model=toys.bert(dropout=0.2), **options)

    expected = run(make("plain"))
    run(make("first"), {"plan": Plan(micro_batch=12)})
    found = run(make("second"), {"plan": Plan(micro_batch=16)}, resume_from_checkpoint=tmp_path / "first/checkpoint-2")
    torch.testing.assert_close(found.weights, expected.weights, rtol=2e-5, atol=2e-5)
    torch.testing.assert_close(found.logs[:-1], expected.logs[:-1], rtol=1e-4, atol=2e-5)


@pytest.mark.slow
def test_a_weights_hook_sees_each_gradient_once(tmp_path):
    def seen(attached):
        trainer, norms = classifier(tmp_path, gradient_accumulation_steps=2), []
        trainer.model.classifier.weight.register_hook(lambda gradient: norms.append(gradient.norm()))
        run(trainer, attached)
        return norms

    torch.testing.assert_close(seen({"plan": Plan(micro_batch=12)}), seen(None))


def test_detach_leaves_the_trainer_as_it_was(tmp_path):
    trainer = classifier(tmp_path, rows=32)
    before = dict(vars(trainer))
    attach(trainer, plan=Plan(micro_batch=12)).detach()
    assert vars(trainer).keys() == before.keys()
    assert all(vars(trainer)[name] is value for name, value in before.items())

    found, expected = run(trainer, {"plan": Plan(micro_batch=12)}), run(classifier(tmp_path, rows=32))
    found.handle.detach()
    assert vars(trainer).keys() == vars(expected.trainer).keys()
    assert [vars(m).keys() for m in trainer.model.modules()] == [
        vars(m).keys() for m in expected.trainer.model.modules()
    ]

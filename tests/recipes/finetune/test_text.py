import json

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf

import truefit
from tests.recipes.finetune import toys
from tests.recipes.finetune.toys import ids, write_rows
from truefit.recipes.finetune.tokens import Encoder


def chat(*turns):
    return [{"role": role, "content": content} for role, content in turns]


def marked(text):
    """Tokens, and labels for the words that start with a star."""
    tokens = ids(text.replace("*", ""))
    return tokens, [token if word[0] == "*" else -100 for token, word in zip(tokens, text.split(), strict=True)]


def plain_loss(model, rows):
    """Row by row, with no padding."""
    total = count = 0
    for tokens, labels in map(marked, rows):
        logits, targets = model(torch.tensor([tokens])).logits[0, :-1], torch.tensor(labels[1:])
        total, count = total + F.cross_entropy(logits, targets, reduction="sum"), count + (targets != -100).sum()
    return total / count


ROWS = {
    "text": ([{"text": "a b c"}, {"text": "the film is good"}], ["a *b *c *<end>", "the *film *is *good *<end>"]),
    "prompt": (
        [{"prompt": "the film is", "completion": "good"}, {"Prompt": "a", "Completion": "b c <end>"}],
        ["the film is *good *<end>", "a *b *c *<end>"],
    ),
    "messages": (
        [
            {"messages": chat(("system", "a"), ("user", "yes"), ("assistant", " yes "))},
            {"messages": chat(("user", "a b"), ("assistant", "c"), ("user", "d"), ("assistant", "no no"))},
        ],
        [
            "<system> a <end> <user> yes <end> <assistant> *yes *<end>",
            "<user> a b <end> <assistant> *c *<end> <user> d <end> <assistant> *no *no *<end>",
        ],
    ),
}


@pytest.mark.parametrize("kind", ROWS)
def test_trains_like_a_plain_loop_with_loss_on_the_answers(kind, finetune, model, tmp_path):
    rows, expected = ROWS[kind]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    done = finetune("text", model(toys.gpt), data, "--val-data", data, "--steps", 3, "--lr", 0.01)

    plain = hf.AutoModelForCausalLM.from_pretrained(model(toys.gpt))
    groups = [{"params": [p], "weight_decay": 0.01 * (p.ndim > 1)} for p in plain.parameters()]
    optimizer = torch.optim.AdamW(groups, lr=0.01)
    schedule, losses = hf.get_cosine_schedule_with_warmup(optimizer, 0, 3), []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(plain_loss(plain, expected))
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1)
        optimizer.step()
        schedule.step()
    logged = [json.loads(line)["loss"] for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert logged == pytest.approx([loss.item() for loss in losses], rel=1e-5)
    exported = hf.AutoModelForCausalLM.from_pretrained("run/model")
    after = plain_loss(plain, expected).item()
    assert plain_loss(exported, expected).item() == pytest.approx(after, rel=1e-5)
    assert done.record["before"]["loss"] == pytest.approx(losses[0].item(), rel=1e-5)
    assert done.stdout.splitlines()[1].split() == ["loss", f"{losses[0]:.4f}", f"{done.record['after']['loss']:.4f}"]
    assert exported.config.use_cache
    assert hf.AutoTokenizer.from_pretrained("run/model").chat_template == toys.TEMPLATE


def test_lora_on_running_text_exports_what_peft_loads(finetune, model, tmp_path):
    (tmp_path / "train.txt").write_text("a b c d\n" * 40)
    (tmp_path / "held.txt").write_text("b c d a b")
    flags = ("--val-data", "held.txt", "--lora", 2, "--steps", 4, "--lr", 0.05)
    done = finetune("text", model(toys.gpt), "train.txt", *flags)
    assert "167 tokens, in blocks of 16" in done.stderr
    assert done.record["after"]["loss"] < done.record["before"]["loss"]
    for loaded in (
        hf.AutoModelForCausalLM.from_pretrained("run/model"),
        peft.AutoPeftModelForCausalLM.from_pretrained("run/adapter"),
    ):
        loss = plain_loss(loaded, ["b *c *d *a *b *<end>"]).item()
        assert loss == pytest.approx(done.record["after"]["loss"], rel=1e-5)


@pytest.mark.parametrize("build", [toys.roberta, toys.gpt])
def test_labels_train_a_classifier(build, finetune, model, tmp_path):
    rows = [*toys.reviews(), ("good " * 40, "pos")]
    (tmp_path / "reviews.csv").write_text("text,label\n" + "".join(f"{text},{label}\n" for text, label in rows))
    done = finetune("text", model(build), "reviews.csv", "--lora", 4, "--lr", 0.02, "--steps", 30, "--batch-size", 32)
    assert f"Cut 1 of 25 rows to the maximum length of {10 if build is toys.roberta else 16} tokens" in done.stderr
    assert done.record["after"]["accuracy"] == 1

    auto, words = hf.AutoModelForSequenceClassification, hf.AutoTokenizer.from_pretrained("run/model")
    merged, batch = auto.from_pretrained("run/model"), words(["d bad", "the film is good"], padding=True)
    batch = {name: torch.tensor(batch[name]) for name in ("input_ids", "attention_mask")}
    logits = merged(**batch).logits
    assert [merged.config.id2label[number] for number in logits.argmax(1).tolist()] == ["neg", "pos"]
    adapted = peft.PeftModel.from_pretrained(auto.from_pretrained(model(build), config=merged.config), "run/adapter")
    torch.testing.assert_close(adapted(**batch).logits, logits)


@pytest.mark.parametrize(
    ("prompt", "completion", "expected"),
    [
        ("a b", "c d c d c d", "a b *c *d *c *d"),
        ("the film is a b c d", "yes", "a b c d *yes *<end>"),
        ("the film is a b c", "yes no yes no", "a b c *yes *no *yes"),
        ("d " * 10_000 + "a", "yes", "d d d a *yes *<end>"),
    ],
)
def test_a_long_row_keeps_the_start_of_its_answer(prompt, completion, expected):
    assert Encoder(toys.tokenizer(), 6).completion([prompt, completion]) == (*marked(expected), True)


def test_an_end_that_the_template_adds_once_is_no_part_of_earlier_answers():
    template = "{% for m in messages %}<{{ m.role }}> {{ m.content }} {% endfor %}<end>"
    row = Encoder(toys.tokenizer(template), 16).chat(chat(*[("user", "a"), ("assistant", "b")] * 2))
    assert row == (*marked("<user> a <assistant> *b <user> a <assistant> *b *<end>"), False)


def test_an_interrupted_run_resumes_to_the_same_model(finetune, model, tmp_path, monkeypatch):
    data = write_rows(tmp_path / "rows.jsonl", [{"text": text, "label": label} for text, label in toys.reviews()])
    command = ("text", model(toys.roberta), data, "--lora", 2, "--steps", 8, "--batch-size", 4)
    whole = finetune(*command, out="whole")

    def die(self, run):
        if run.steps == 7:
            raise SystemExit(137)

    with monkeypatch.context() as patch:
        patch.setattr(truefit.Callback, "on_update", die)
        finetune(*command, code=137)
    assert not (tmp_path / "run/model").exists()
    assert "lr 0.0005 (now 0.1)" in finetune(*command, "--lr", 0.1, code=2).stderr
    assert "other weights" in finetune("text", model(toys.gpt), *command[2:], code=2).stderr
    other = tmp_path / "other.jsonl"
    other.write_text(data.read_text().replace("very", "a", 1))
    assert "other data" in finetune(*command[:2], other, *command[3:], code=2).stderr
    for step in (5, 8):
        resumed = finetune(*command)
        assert f"Resuming from step {step}" in resumed.stderr
        assert resumed.record == whole.record
        for file in ("model/model.safetensors", "adapter/adapter_model.safetensors"):
            assert (tmp_path / "run" / file).read_bytes() == (tmp_path / "whole" / file).read_bytes()

"""DPO, against TRL's DPOTrainer and a plain loop."""

import json
import math

import datasets
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
import trl

import truefit
from tests.recipes.finetune import toys
from tests.recipes.finetune.toys import assistant, user
from truefit.recipes.finetune.preferences import Preferences
from truefit.recipes.finetune.rows import RowReader

TEXTS = [("q" * n + " ", "a yes" + "!" * (n % 3), "no" * (1 + n % 5)) for n in range(1, 33)]
PLAIN = [{"prompt": prompt, "chosen": chosen, "rejected": rejected} for prompt, chosen, rejected in TEXTS]
CHATS = [{"prompt": [user(p)], "chosen": [assistant(c)], "rejected": [assistant(r)]} for p, c, r in TEXTS]


def losses_in(folder):
    return [json.loads(line)["loss"] for line in (folder / "metrics.jsonl").read_text().splitlines()]


def noisy():
    model, tokenizer = toys.llama()
    model.config.attention_dropout = 0.5
    return model, tokenizer


@pytest.mark.parametrize(
    "row",
    [
        {"chosen": [user("q"), assistant("a")], "rejected": [user("q"), assistant("b")]},
        {"prompt": "q", "chosen": [user("q"), assistant("a")], "rejected": [user("q"), assistant("b")], "messages": []},
        {"prompt": [user("q")], "chosen": "a", "rejected": "b"},
        {"instruction": "q", "input": "", "chosen": "a", "rejected": "b"},
        {"conversations": [{"from": "human", "value": "q"}], "chosen": {"from": "gpt", "value": "a"}, "rejected": "b"},
    ],
    ids=range(5),
)
def test_each_layout_of_a_pair(row):
    assert [chat["messages"] for chat in RowReader().read(row).value] == [[user("q"), assistant(a)] for a in "ab"]


@pytest.mark.parametrize("rows", [CHATS, pytest.param(PLAIN, marks=pytest.mark.slow)], ids=["chats", "texts"])
def test_the_losses_and_the_ranking_are_those_of_trl(rows, model, tmp_path):
    data, shared = datasets.Dataset.from_list(rows), {"beta": 0.3, "weight_decay": 0}
    sizes = {"per_device_train_batch_size": 32, "per_device_eval_batch_size": 32, "max_steps": 3, "logging_steps": 1}
    settings = trl.DPOConfig(
        tmp_path / "trl", use_cpu=True, bf16=False, learning_rate=2e-4, save_strategy="no", **sizes, **shared
    )
    peer = trl.DPOTrainer(str(model(toys.llama)), args=settings, train_dataset=data, eval_dataset=data)
    peer.train()
    expected, scores = [entry["loss"] for entry in peer.state.log_history if "loss" in entry], peer.evaluate()

    options = {"steps": 3, "batch_size": 32, "lr": 2e-4, "schedule": "linear", "answers": 0, "device": "cpu"}
    done = truefit.finetune(model(toys.llama), data, tmp_path / "run", val_data=data, **options, **shared)
    assert done.before == {"loss": pytest.approx(math.log(2), abs=1e-5), "accuracy": 0}
    assert losses_in(tmp_path / "run") == pytest.approx(expected, abs=1e-5)
    assert expected[2] < 0.9 * expected[0]
    assert done.after == pytest.approx(
        {"loss": scores["eval_loss"], "accuracy": scores["eval_rewards/accuracies"]}, abs=1e-5
    )


@pytest.mark.slow
def test_lora_resumes_with_the_reference_that_was_kept(finetune, model, tmp_path, monkeypatch):
    toys.write_rows(
        tmp_path / "held.jsonl",
        [*CHATS[:3], CHATS[3] | {"chosen": CHATS[3]["rejected"], "rejected": CHATS[3]["chosen"]}],
    )
    data = toys.write_rows(tmp_path / "pairs.jsonl", CHATS)
    command = ("text", model(noisy), data, "--val-data", "held.jsonl", "--lora", 2, "--steps", 7, "--lr", 0.003)
    whole = finetune(*command, out="whole")
    assert losses_in(tmp_path / "whole")[0] == pytest.approx(math.log(2), abs=1e-5)
    assert whole.stdout.splitlines()[2].split() == ["accuracy", "0.0%", "75.0%"]

    tokenizer, tuned = toys.byte_tokenizer(), peft.AutoPeftModelForCausalLM.from_pretrained("whole/adapter")

    def gain(row, side):
        ids = tokenizer.apply_chat_template(row["prompt"] + row[side], return_tensors="pt")["input_ids"]
        return sum(sign * each(ids, labels=ids).loss * (ids.numel() - 1) for sign, each in ((1, base), (-1, tuned)))

    base, held = (
        hf.AutoModelForCausalLM.from_pretrained(model(noisy)),
        map(json.loads, (tmp_path / "held.jsonl").read_text().splitlines()),
    )
    margins = torch.stack([0.1 * (gain(row, "chosen") - gain(row, "rejected")) for row in held])
    assert whole.record["after"]["loss"] == pytest.approx(-F.logsigmoid(margins).mean().item(), abs=1e-4)

    def die(self, run):
        if run.steps == 6:
            raise SystemExit(137)

    with monkeypatch.context() as patch:
        patch.setattr(truefit.Callback, "on_update", die)
        finetune(*command, code=137)
    assert "beta 0.1 (now 0.2)" in finetune(*command, "--beta", 0.2, code=2).stderr
    monkeypatch.delattr(Preferences, "compute_reference")
    assert finetune(*command).record == whole.record
    assert losses_in(tmp_path / "run") == losses_in(tmp_path / "whole")


def test_beta_needs_pairs(finetune, tmp_path):
    data = toys.write_rows(tmp_path / "a.jsonl", [{"text": "a"}] * 2)
    assert "beta is for rows with 'chosen'" in finetune("text", "m", data, "--beta", 0.2, code=2).stderr

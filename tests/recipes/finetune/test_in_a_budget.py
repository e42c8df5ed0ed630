"""--dry-run, and whole commands on a model that their budget cannot hold, with the peak read from outside."""

import json
import math
import re
import shutil
import subprocess
import sys

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

import truefit
from tests.recipes.finetune import toys
from tests.recipes.finetune.toys import assistant, user
from truefit.core.arguments import parse_memory
from truefit.recipes.finetune.wording import printable

CHATS = [{"messages": [user("q" * (n % 4 + 1)), assistant("r")]} for n in range(32)]
PAIRS = [{"prompt": [user("q" * (n % 4 + 1))], "chosen": "y", "rejected": "n"} for n in range(4)]
# A child starts with its parent's peak, so a small process stands between.
MEASURE = "import os, subprocess, sys; _, s, u = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0); print(s, u.ru_maxrss)"


def test_a_dry_run_needs_no_weights_and_writes_nothing(finetune, model, tmp_path):
    (shutil.copytree(model(toys.llama), tmp_path / "base") / "model.safetensors").unlink()
    rows = [{"messages": [user("q\x1b"), assistant("no", weight=0), user("p"), assistant("é" * n)]} for n in (1, 2, 40)]
    toys.write_rows(tmp_path / "a.jsonl", rows)
    files = set(tmp_path.rglob("*"))
    shown = finetune("text", "base", "a.jsonl", "--val-data", "a.jsonl", "--max-length", 100, "--dry-run").stdout
    assert set(tmp_path.rglob("*")) == files
    start = r"<|im_start|>user\nq\x1b<|im_end|>\n<|im_start|>assistant\nno<|im_end|>\n<|im_start|>user\np<|im_end|>\n"
    assert f"1: 49 tokens, 4 scored\n  {start}" + r"<|im_start|>assistant\n⟦é<|im_end|>\n⟧" in shown
    assert "shortest 49, median 51, 90% up to 100, longest 100. Cut: 2 of 6." in shown
    size = (model(toys.llama) / "model.safetensors").stat().st_size
    for name in ("weights", "export"):
        assert parse_memory(re.search(rf"(\d+ kB)  {name}", shown)[1]) == pytest.approx(size, rel=0.03)
    assert "The smallest budget that works is" in shown


@pytest.mark.slow
def test_a_dry_run_on_pictures_and_on_classes(finetune, model, tmp_path):
    assert (
        "smallest budget"
        in finetune("image", model(toys.resnet), toys.write_pictures(tmp_path / "p"), "--dry-run").stdout
    )
    data = toys.write_rows(tmp_path / "a.jsonl", [{"text": text, "label": label} for text, label in toys.reviews()])
    assert re.search(
        r"class (pos\n.* good|neg\n.* bad)", finetune("text", model(toys.roberta), data, "--dry-run").stdout
    )


def large():
    """200 MB in float32."""
    shape = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 3, "num_attention_heads": 8}
    config = hf.LlamaConfig(**shape, vocab_size=261, bos_token_id=1, eos_token_id=0)
    return hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16), toys.byte_tokenizer()


def command(*arguments):
    words = [sys.executable, "-c", MEASURE, sys.executable, "-m", "truefit", *map(str, arguments), "--device", "cpu"]
    done = subprocess.run(words, capture_output=True, text=True)
    *output, last = done.stdout.splitlines()
    assert last.split()[0] == "0", done.stderr
    return "\n".join(output), done.stderr, int(last.split()[1]) * 1024


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak as Linux gives it")
def test_the_smallest_budget_of_a_dry_run_holds_dpo_with_its_export_and_generate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    toys.saved(large, "base")
    toys.write_rows(tmp_path / "a.jsonl", PAIRS)
    (tmp_path / "a.yaml").write_text("answers: 0")
    flags = ("--model", "base", "--data", "a.jsonl", "--out", "run", "--lora", 2, "--steps", 1, "--config", "a.yaml")
    shown, _, idle = command("finetune", "text", *flags, "--dry-run")
    budget = parse_memory(re.search("that works is (.*B)", shown)[1])
    assert budget < idle + 150e6

    _, said, peak = command("finetune", "text", *flags, "--lr", 0.001, "--memory", budget, "--offload-dir", "scratch")
    assert peak <= budget and "as it came" in said
    exported, base = (load_file(f"{folder}/model.safetensors") for folder in ("run/model", "base"))
    adapter, path = load_file("run/adapter/adapter_model.safetensors"), "model.layers.2.mlp.down_proj"
    a, b = (adapter[f"base_model.model.{path}.lora_{name}.weight"] for name in "AB")
    assert not torch.equal(exported[f"{path}.weight"], base[f"{path}.weight"])
    torch.testing.assert_close(exported[f"{path}.weight"], (base[f"{path}.weight"] + 2 * b @ a).bfloat16())
    record = json.loads((tmp_path / "run/finetune.json").read_text())
    assert record["after"]["loss"] < record["before"]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert record["after"]["accuracy"] == 1

    answer, _, peak = command("generate", "run", "q", "--max-tokens", 3, "--memory", budget)
    plain, tokenizer = hf.AutoModelForCausalLM.from_pretrained("run/model", dtype=torch.float32), toys.byte_tokenizer()
    prompt = tokenizer.apply_chat_template([user("q")], add_generation_prompt=True, return_tensors="pt")
    assert peak <= budget
    assert answer == printable(tokenizer.decode(plain.generate(**prompt, max_new_tokens=3)[0, -3:]))


@pytest.mark.parametrize("options", [{"lora": 2, "export_dtype": "float16"}, pytest.param({}, marks=pytest.mark.slow)])
def test_weights_that_stay_in_their_files_give_the_same_run(options, model, tmp_path, monkeypatch):
    options = options | {"steps": 2, "lr": 0.01, "answers": 1, "device": "cpu"}
    loaded = truefit.finetune(model(toys.llama), CHATS, tmp_path / "loaded", **options)
    monkeypatch.setattr("truefit.recipes.finetune.pretrained.LOADED_AT_ONCE", 0)
    left = truefit.finetune(model(toys.llama), CHATS, tmp_path / "left", **options)
    assert (left.before, left.after, left.answers) == (loaded.before, loaded.after, loaded.answers)
    records = [json.loads((tmp_path / name / "finetune.json").read_text()) for name in ("loaded", "left")]
    assert records[0]["identity"] == records[1]["identity"]
    if loaded.adapter:
        assert (left.adapter / "truefit_base.json").read_text() == (loaded.adapter / "truefit_base.json").read_text()
    torch.testing.assert_close(*(load_file(run.model / "model.safetensors") for run in (left, loaded)), atol=0, rtol=0)

"""What a run leaves: answers, exports, logs, and `truefit generate`."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import truefit
from tests.recipes.finetune import toys
from tests.recipes.finetune.toys import assistant, user
from truefit.cli.main import main
from truefit.recipes.finetune import precision
from truefit.training.run_report.page import write_report

ANSWER = "<b>é\x1b"
CHATS = [{"messages": [user("q"), assistant(ANSWER)]}] * 32


@pytest.fixture
def generate(monkeypatch, capsys):
    def call(*arguments, code=0):
        monkeypatch.setattr(sys, "argv", ["truefit", "generate", *map(str, arguments), "--device", "cpu"])
        capsys.readouterr()
        with pytest.raises(SystemExit) as end:
            main()
        found = capsys.readouterr()
        assert end.value.code == code, found.err
        return found.err if code else found.out

    return call


@pytest.fixture(scope="module")
def taught(model, tmp_path_factory):
    out = tmp_path_factory.mktemp("taught")
    return truefit.finetune(model(toys.llama), CHATS, out, steps=30, lr=0.02, checkpoint_every=30, device="cpu")


def greedy(folder, most=20):
    tokenizer, exported = hf.AutoTokenizer.from_pretrained(folder), hf.AutoModelForCausalLM.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template([user("q")], add_generation_prompt=True, return_tensors="pt")
    return tokenizer.decode(exported.generate(**prompt, max_new_tokens=most)[0, prompt["input_ids"].shape[1] :])


def test_a_base_model_learns_to_stop(taught):
    assert greedy(taught.model) == f"{ANSWER}<|im_end|>"


def test_the_answers_before_and_after_stay_text(taught, model):
    [answer] = taught.answers
    assert answer["prompt"] == "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n"
    assert answer["before"][:10] == greedy(model(toys.llama))[:10]
    assert answer["after"] == ANSWER
    page = write_report(taught.model.parent).read_text("utf-8")
    assert "&lt;b&gt;é" in page and "<b>é" not in page


def test_generate_streams_the_answer(taught, generate, monkeypatch):
    run = taught.model.parent
    assert generate(run, "q") == "<b>é\\x1b\n"
    assert generate(run, "q", "--max-tokens", 2) == "<b\n"
    assert generate(run, "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n", "--plain", "--max-tokens", 1)
    assert "has no finetune.json" in generate(taught.model, "q", code=2)
    assert "the model takes 512" in generate(run, "q" * 600, code=2)

    passes, forward = [], hf.LlamaModel.forward
    monkeypatch.setattr(hf.LlamaModel, "forward", lambda *a, **k: (passes.append(print(end="|")), forward(*a, **k))[1])
    assert generate(run, "q") == "|<|b|>||é|\\x1b|\n"


@pytest.mark.slow
def test_an_end_of_turn_that_is_no_token(finetune, generate, model, tmp_path):
    (tmp_path / "a.yaml").write_text(json.dumps({"chat_template": toys.CHATML.replace("<|im_end|>", "[X]")}))
    flags = ("--steps", 40, "--lr", 0.02, "--config", "a.yaml")
    done = finetune("text", model(toys.llama), toys.write_rows(tmp_path / "a.jsonl", CHATS), *flags)
    assert "ends a turn with '[X]', which is no token" in done.stderr
    assert "after     <b>é\\x1b\n" in done.stdout
    assert generate("run", "q") == "<b>é\\x1b\n"


def test_only_the_adapter_or_a_narrow_export(finetune, generate, model, tmp_path):
    command = (
        "text",
        model(toys.llama),
        toys.write_rows(tmp_path / "a.jsonl", CHATS),
        "--lora",
        4,
        "--steps",
        4,
        "--lr",
        0.05,
    )
    finetune(*command, "--adapter-only")
    assert not (tmp_path / "run/model").exists()
    answer = generate("run", "q", "--max-tokens", 8)
    finetune(*command)
    assert generate("run", "q", "--max-tokens", 8) == answer
    wide = load_file("run/model/model.safetensors")
    wide = {name: weight.clone() for name, weight in wide.items()}
    assert {weight.dtype for weight in wide.values()} == {torch.float32}
    finetune(*command, "--export-dtype", "bf16")
    torch.testing.assert_close(
        load_file("run/model/model.safetensors"), {n: w.bfloat16() for n, w in wide.items()}, atol=0, rtol=0
    )
    assert hf.AutoModelForCausalLM.from_pretrained("run/model").dtype == torch.bfloat16
    assert "no effect without LoRA" in finetune(*command[:3], "--adapter-only", code=2).stderr


@pytest.mark.parametrize(("schedule", "warmup"), [("linear", 0.3), ("constant", 2), ("cosine", 2)])
def test_the_schedule_validation_and_tensorboard(schedule, warmup, model, tmp_path):
    options = {"schedule": schedule, "warmup": warmup, "validate_every": 2, "log": "tensorboard", "answers": 0}
    truefit.finetune(model(toys.llama), CHATS * 2, tmp_path, steps=6, lr=0.1, device="cpu", **options)
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.1)
    peer = hf.get_scheduler(schedule.replace("constant", "constant_with_warmup"), optimizer, 2, 6)
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [row["lr"] for row in rows] == pytest.approx([0.1 * peer.lr_lambdas[0](step) for step in range(6)])
    assert [row["step"] for row in rows if "validation" in row] == [2, 4, 6]
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("train/loss")
    assert [event.value for event in events] == pytest.approx([row["loss"] for row in rows])


@pytest.mark.slow
def test_lora_dropout_acts_and_is_exported(model, tmp_path):
    options = {"steps": 2, "lr": 0.1, "lora": 2, "answers": 0, "device": "cpu"}
    runs = [truefit.finetune(model(toys.llama), CHATS, tmp_path / str(p), lora_dropout=p, **options) for p in (0, 0.5)]
    assert runs[0].before == runs[1].before and runs[0].after != runs[1].after
    assert json.loads((runs[1].adapter / "adapter_config.json").read_text())["lora_dropout"] == 0.5


@pytest.mark.slow
def test_weights_and_biases_offline(model, tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    for name in ("CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for steps in (2, 3):
        options = {"log": ["wandb"], "schedule": "constant", "answers": 0, "device": "cpu"}
        with pytest.warns(truefit.TruefitWarning) if steps == 3 else monkeypatch.context():
            done = truefit.finetune(model(toys.llama), CHATS, tmp_path / "run", steps=steps, **options)
    wandb.teardown()
    logs = sorted((tmp_path / "run/wandb").glob("offline-run-*/*.wandb"))
    assert len({log.name for log in logs}) == 1
    assert b"validation/loss" in logs[-1].read_bytes() and repr(done.after["loss"]).encode() in logs[-1].read_bytes()


def test_bad_arguments_from_python(tmp_path, monkeypatch):
    for arguments, message in [
        ({"learning_rate": 1}, r"There is no setting 'learning_rate'. Did you mean lr\?"),
        ({"model": torch.nn.Linear(1, 1)}, "must be a name or a folder"),
        ({"warmup": 1.5}, "a share of the run below 1"),
        ({"data": {"text": ["a"]}}, "Give a list of rows"),
        ({"data": ["a"]}, "<data>, row 1: it is a str"),
    ]:
        with pytest.raises(truefit.TruefitError, match=message):
            truefit.finetune(**{"model": "m", "data": CHATS, "out": tmp_path} | arguments)
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(truefit.ConfigError, match="pip install wandb"):
        truefit.finetune("m", CHATS, tmp_path, log="wandb")


def test_the_gain_of_bf16_is_told_where_there_is_one(monkeypatch):
    layer, cpu = torch.nn.Linear(8, 8), torch.device("cpu")
    assert precision.seconds_of_products(8, torch.bfloat16, cpu) > 0
    for seconds, expected in ((0.25, "ran 4.0 times as fast"), (0.9, "None")):
        times = {torch.float32: 1, torch.bfloat16: seconds}
        monkeypatch.setattr(precision, "seconds_of_products", lambda _, dtype, __, times=times: times[dtype])
        assert expected in str(precision.bf16_advice(layer, cpu))


def test_a_run_of_the_first_release_resumes(finetune, generate, tmp_path):
    """Its template has a part that is now scored, and its rows have keys that now make a pair."""
    shutil.copytree(Path(__file__).parent / "format-1", tmp_path, dirs_exist_ok=True)
    expected = json.loads((tmp_path / "uninterrupted.json").read_text())
    for step in (5, 8):
        done = finetune("text", "base", "rows.jsonl", "--lora", 2, "--steps", 8, "--lr", 0.01)
        assert f"Resuming from step {step}" in done.stderr
        assert done.record["after"] == pytest.approx(expected["after"], rel=1e-4)
    assert generate("run", "a")
    assert (
        "schedule cosine (now linear)" in finetune("text", "base", "rows.jsonl", "--schedule", "linear", code=2).stderr
    )

import json
import shutil
import sys

import pytest

from tests.recipes.finetune import toys
from truefit import ConfigError
from truefit.recipes.finetune.settings import TextSettings, read_settings

GIVEN = {"model": "m", "data": "d", "out": "o"}


@pytest.fixture
def prose(tmp_path):
    (tmp_path / "prose.txt").write_text("a b c d\n" * 20)
    return "prose.txt"


def test_flags_win_over_the_file(tmp_path):
    text = "# mine\nBatch-Size: 4\nlr: 1e-3\nlora: 8\nepochs:\nlabel_column: no\nlora_targets: [q, v]\nmemory: 2 GB"
    (file := tmp_path / "a.yaml").write_text(text.replace("\n", "\r\n"), "utf-16")
    expected = {"batch_size": 4, "lr": 0.001, "lora": 2, "label_column": "no", "lora_targets": ["q", "v"]}
    found = read_settings(TextSettings, GIVEN | {"lora": 2, "lr": None}, file)
    assert found == TextSettings(**GIVEN, **expected, memory=2 * 10**9)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr: 1\nepohcs: 3", r"a\.yaml, line 2: there is no setting 'epohcs'. Did you mean epochs\?"),
        ("\nepochs: true", "line 2: epochs is 'true'. It should be a valid integer"),
        ("lr: nan", "line 1: lr is 'nan'"),
        ("lr: 1\nlr: 2", "line 2: lr is set a second time"),
        ("lora: {rank: 8}", "line 1: lora must be one plain value"),
        ("lr: 1\n  b: [", "line 2: this is not YAML"),
        ("lr: " + "[" * 5000, "nested over 64"),
        ("- lr", "write `key: value` lines"),
        ("trust_remote_code: true", "Pass --trust-remote-code"),
        ("lora_alpha: 4", "no effect without LoRA"),
    ],
    ids=lambda value: value[:12],
)
def test_a_fault_in_the_config_is_named(text, message, tmp_path):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        read_settings(TextSettings, GIVEN, tmp_path / "a.yaml")


def test_a_model_that_cannot_do_the_job(finetune, model, prose, tmp_path):
    assert "neither a folder nor a name" in finetune("text", "./absent", prose, code=2).stderr
    assert "needs a causal language model" in finetune("text", model(toys.roberta), prose, code=2).stderr
    assert "takes 16 tokens at most" in finetune("text", model(toys.gpt), prose, "--max-length", 17, code=2).stderr
    assert (
        "no image classifier" in finetune("image", model(toys.gpt), toys.write_pictures(tmp_path / "p"), code=2).stderr
    )
    assert "--image-size" in finetune("image", model(toys.vit), "p", "--image-size", 8, code=2).stderr
    bare = toys.saved(lambda: toys.gpt()[:1], tmp_path / "bare")
    assert "tokenizer" in finetune("text", bare, prose, code=2).stderr
    toys.tokenizer(None).save_pretrained(bare)
    chats = toys.write_rows(tmp_path / "a.jsonl", [{"messages": [{"role": "assistant", "content": "a"}]}] * 2)
    assert "no chat template" in finetune("text", bare, chats, code=2).stderr
    (bare / "model.safetensors").write_bytes(b"cut short")
    assert "Cannot load the weights" in finetune("text", bare, prose, code=2).stderr
    assert not (tmp_path / "run").exists()


def test_a_models_own_code_does_not_run_unasked(finetune, model, prose, tmp_path):
    folder = shutil.copytree(model(toys.gpt), tmp_path / "custom")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    assert "--trust-remote-code" in finetune("text", folder, prose, code=2).stderr
    assert not (tmp_path / "ran").exists()


def test_nothing_of_the_users_is_replaced(finetune, model, prose, tmp_path):
    (tmp_path / "mine/model").mkdir(parents=True)
    assert "did not write" in finetune("text", model(toys.gpt), prose, out="mine", code=2).stderr
    (tmp_path / "mine/finetune.json").touch()
    assert "no checkpoint to go on from" in finetune("text", model(toys.gpt), prose, out="mine", code=2).stderr
    assert "inside the data" in finetune("text", model(toys.gpt), ".", code=2).stderr
    assert "is a file" in finetune("text", model(toys.gpt), prose, out=prose, code=2).stderr


def test_a_model_too_large_for_the_budget_is_not_loaded(finetune, model, prose, tmp_path):
    file = shutil.copytree(model(toys.gpt), tmp_path / "vast") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"vocab_size": 10**9}))
    assert "Loading vast takes 6" in finetune("text", "vast", prose, "--memory", "8GB", code=1).stderr


def test_a_missing_extra_gives_the_install_command(finetune, prose, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert 'pip install "truefit[hf]"' in finetune("text", "m", prose, code=2).stderr

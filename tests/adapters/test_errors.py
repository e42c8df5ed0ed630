import json
import re
import sys
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from tests.adapters.toys import TOKENS, portrait, shake, tied
from truefit import AdapterError, TruefitWarning, adapters
from truefit.adapters import Bottleneck, LoRA

CONFIG, TENSORS = "adapter_config.json", "adapter_model.safetensors"


@contextmanager
def refused(model, text):
    before = portrait(model)
    with pytest.raises(AdapterError, match=re.escape(text)):
        yield
    assert portrait(model) == before


@pytest.fixture
def folder(tmp_path):
    model = tied()
    adapters.add(model, "a", LoRA(targets=["square", "block.0"]))
    adapters.save(shake(model), tmp_path)
    return tmp_path


def edit(folder, **settings):
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | settings))


@pytest.mark.parametrize(
    ("spec", "text"),
    [
        (LoRA(targets=["square", "sqaure"]), "'sqaure'. A list could name: 'embed', 'square', 'block.0', 'block.2'"),
        (LoRA(targets="squ"), "a regular expression for the whole path"),
        (LoRA(targets=[]), "no module to adapt"),
        (LoRA(targets=["head"], train=["head"]), "no module to adapt"),
        (LoRA(train=["haed"]), "'haed'"),
        (LoRA(targets=["square", "norm"]), "'norm' (BatchNorm1d)"),
        (Bottleneck(2, after=["blok"]), "'blok'"),
        (Bottleneck(2, after=["block.1"]), "width="),
        ({"r": 8}, "spec must be"),
    ],
)
def test_a_spec_that_does_not_fit(spec, text):
    with refused(model := tied(), text):
        adapters.add(model, "a", spec)


@pytest.mark.parametrize(
    ("layer", "text"),
    [
        (nn.Embedding(3, 3, max_norm=1), "max_norm"),
        (nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)), "not a plain"),
        (nn.Conv1d(3, 3, 1, groups=3), "3 groups"),
        (nn.MultiheadAttention(4, 2, kdim=3), "in_proj_weight"),
    ],
)
def test_a_layer_that_lora_cannot_adapt(layer, text):
    with refused(model := nn.Sequential(layer), text):
        adapters.add(model, "a", LoRA(targets=["0"]))


def test_a_convolution_with_groups_is_not_merged():
    adapters.add(model := nn.Sequential(nn.Linear(2, 2), nn.Conv1d(2, 2, 1, groups=2)), "a", LoRA(targets=["0", "1"]))
    with refused(shake(model), "'1'"):
        adapters.merge(model)


@pytest.mark.parametrize(
    "settings", [{"rank": 0}, {"rank": -1}, {"dropout": 2}, {"alpha": "8"}, {"targets": "("}, {"init": "pissa"}]
)
def test_a_bad_setting_is_a_value_error(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        LoRA(**settings)


@pytest.mark.parametrize("name", ["a", "", "../up", "global_cfg", "keys", 3])
def test_a_duplicate_or_unusable_name(name, folder):
    adapters.add(model := tied(), "a", LoRA())
    with refused(model, repr(name)):
        adapters.add(model, name, LoRA())
    with refused(model, repr(name)):
        adapters.load(model, folder, name)


def test_an_unknown_or_missing_name(tmp_path):
    model = tied()
    for name in "ab":
        adapters.add(model, name, LoRA())
    for call in (adapters.enable, adapters.disable, adapters.remove, lambda m, n: adapters.save(m, tmp_path, n)):
        with refused(model, "no adapter named 'c'. It has: 'a', 'b'"):
            call(model, "c")
    with refused(model, "name="):
        adapters.save(model, tmp_path)


def test_the_name_has_no_say_in_files_or_keys(tmp_path):
    adapters.add(model := tied(), name := "nested/name", LoRA(targets=["square"]))
    adapters.save(model, tmp_path / "out", name)
    files = sorted(str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*"))
    assert files == ["out", f"out/{CONFIG}", f"out/{TENSORS}", "out/truefit_base.json"]
    assert set(load_file(tmp_path / "out" / TENSORS)) == {f"base_model.model.square.lora_{x}.weight" for x in "AB"}
    with refused(model, "Cannot save"):
        adapters.save(model, tmp_path / "out" / CONFIG)


@pytest.mark.parametrize("file", [CONFIG, TENSORS])
def test_a_cut_or_absent_file(file, folder):
    (folder / file).write_bytes((folder / file).read_bytes()[:-9])
    with refused(model := tied(), file):
        adapters.load(model, folder)
    (folder / file).unlink()
    with refused(model, file):
        adapters.load(model, folder)


def test_a_missing_or_spare_tensor(folder):
    tensors, key = load_file(folder / TENSORS), "base_model.model.square.lora_B.weight"
    save_file(tensors | {"spare": torch.ones(1)}, folder / "more")
    save_file({name: tensor for name, tensor in tensors.items() if name != key}, folder / "less")
    for file, text in (("less", f"missing {key!r}"), ("more", "no place for 'spare'")):
        (folder / file).replace(folder / TENSORS)
        with refused(model := tied(), text):
            adapters.load(model, folder)


@pytest.mark.parametrize(
    "layers", [{"other": nn.Linear(4, 4)}, {"square": nn.Linear(4, 4)}, {"square": nn.Linear(5, 5)}]
)
def test_a_base_of_another_form(layers, folder):
    with refused(model := nn.ModuleDict(layers), "base_model.model.block.0.lora_A.weight"):
        adapters.load(model, folder)


def test_a_base_with_other_weights_gives_a_warning(folder):
    adapters.load(model := tied(), folder)
    adapters.merge(model)
    adapters.load(model, folder, "again")
    with pytest.warns(TruefitWarning, match="another base"):
        adapters.load(tied(seed=1), folder)


@pytest.mark.parametrize(
    "setting",
    [
        {"peft_type": "IA3"},
        {"bias": "all"},
        {"lora_bias": True},
        {"init_lora_weights": "pissa"},
        {"layer_replication": [[0, 1]]},
        {"target_parameters": ["weight"]},
        {"trainable_token_indices": [0]},
        {"invented_next_year": 1},
        {"target_modules": None},
        {"use_dora": "false"},
        {"lora_alpha": "16"},
    ],
    ids=str,
)
def test_an_unsupported_setting(setting, folder):
    edit(folder, **setting)
    with refused(model := tied(), next(iter(setting))):
        adapters.load(model, folder)


def test_a_minimal_config_has_pefts_defaults_and_the_layer_decides_its_layout(folder):
    (folder / CONFIG).write_text('{"peft_type": "LORA", "target_modules": ["square", "block.0"]}', "utf-8-sig")
    edited, expected, tensors = tied(), tied(), load_file(folder / TENSORS)
    adapters.load(edited, folder)
    for path, turn in (("square", torch.t), ("block.0", torch.clone)):
        a, b = (tensors[f"base_model.model.{path}.lora_{x}.weight"] for x in "AB")
        expected.get_submodule(path).weight.data += turn(b @ a)
    torch.testing.assert_close(edited(TOKENS), expected(TOKENS))


def test_no_config_imports_anything(folder, monkeypatch):
    (folder / "named_by_a_config.py").write_text("class Strategy: ...")
    monkeypatch.syspath_prepend(folder)
    edit(folder, auto_mapping={"parent_library": "named_by_a_config"}, megatron_core="named_by_a_config")
    adapters.load(tied(), folder)
    strategies = {"block": {"_target_": "named_by_a_config.Strategy"}}
    edit(folder, peft_type="TRUEFIT_BOTTLENECK", dim=2, after=["block"], strategies=strategies)
    with refused(model := tied(), "named_by_a_config.Strategy"):
        adapters.load(model, folder)
    assert "named_by_a_config" not in sys.modules

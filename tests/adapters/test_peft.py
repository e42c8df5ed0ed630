"""The real PEFT gives the right answers here."""

import copy
import json

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from tests.adapters.toys import descend, shake, transformer
from tests.support import assert_trains_like_plain_loop, sgd
from truefit import Plan, Task, TruefitWarning, adapters
from truefit.adapters import LoRA
from truefit.adapters.inventory import has_adapters, lora_parameters

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

PATTERNS = {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"1\.self_attn\.q_proj": 3}}
CASES = [
    ("gpt2", {}),
    ("gpt2", {"target_modules": ["c_attn", "c_proj", "wpe"], "use_dora": True}),
    ("llama", {"use_rslora": True}),
    ("llama", {"target_modules": ["embed_tokens", "q_proj", "lm_head"], "modules_to_save": ["norm"]}),
    ("llama", {"target_modules": ["q_proj", "v_proj"], **PATTERNS}),
    ("llama", {"target_modules": ["q_proj", "up_proj"], "layers_to_transform": 1, "layers_pattern": "layers"}),
    ("bert", {"modules_to_save": ["classifier"], "exclude_modules": ["key"]}),
    (
        "bert",
        {"target_modules": ["value", "bert.embeddings.word_embeddings"], "layers_to_transform": [0], "use_dora": True},
    ),
    ("vit", {"target_modules": r".*\.(projection|fc1)", "modules_to_save": ["classifier"]}),
    ("vit", {"target_modules": ["projection", "q_proj"], "use_dora": True}),
]
OURS = {"target_modules": "targets", "modules_to_save": "train", "exclude_modules": "exclude"}


def wrapped(base, **settings):
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    return peft.get_peft_model(copy.deepcopy(base), config).eval()


def assert_same_logits(ours, theirs, batch):
    torch.testing.assert_close(ours(**batch).logits, theirs(**batch).logits, rtol=1e-5, atol=1e-6)


def assert_same_merged_or_not(ours, theirs, base, batch):
    assert (ours(**batch).logits - base(**batch).logits).abs().max() > 1e-4
    assert_same_logits(ours, theirs, batch)
    adapters.merge(ours)
    assert_same_logits(ours, theirs, batch)
    assert_same_logits(ours, theirs.merge_and_unload(), batch)


@pytest.mark.parametrize(("name", "settings"), CASES)
def test_peft_loads_what_we_save(name, settings, tmp_path):
    base, batch = transformer(name)
    ours = copy.deepcopy(base)
    adapters.add(ours, "mine", LoRA(4, 6, **{OURS.get(key, key): value for key, value in settings.items()}))
    assert torch.equal(ours(**batch).logits, base(**batch).logits)
    adapters.save(shake(ours), tmp_path)
    theirs = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path)
    expected = peft.get_peft_model_state_dict(wrapped(base, **settings), save_embedding_layers=False)
    assert load_file(tmp_path / "adapter_model.safetensors").keys() == expected.keys()
    assert_same_merged_or_not(ours, theirs, base, batch)


@pytest.mark.parametrize(("name", "settings"), [*CASES, ("bert", {"task_type": "SEQ_CLS"})])
def test_we_load_what_peft_saves_and_train_it_to_the_same_weights(name, settings, tmp_path):
    base, batch = transformer(name)
    theirs, ours = shake(wrapped(base, **settings)), copy.deepcopy(base)
    theirs.save_pretrained(tmp_path / "start")
    adapters.load(ours, tmp_path / "start")
    for model in (ours, theirs):
        descend(model, lambda model: model(**batch).loss, steps=3)
    adapters.save(ours, tmp_path / "end")
    expected = peft.get_peft_model_state_dict(theirs, save_embedding_layers=False)
    torch.testing.assert_close(load_file(tmp_path / "end/adapter_model.safetensors"), expected, rtol=1e-5, atol=1e-6)
    assert_same_merged_or_not(ours, theirs, base, batch)


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide = nn.Conv1d(4, 4, 3, padding=2, dilation=2, padding_mode="circular")
        self.strided, self.grouped = nn.Conv1d(4, 4, 2, stride=2), nn.Conv1d(4, 4, 1, groups=2)
        self.attention, self.last = nn.MultiheadAttention(4, 2, batch_first=True), nn.Linear(4, 4)

    def forward(self, x):
        x = self.grouped(self.strided(self.wide(x))).mT
        return self.last(self.attention(x, x, x)[0])


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["wide", "strided", "grouped", "last"], "lora_dropout": 0.5},
        {"target_modules": ["strided", "last"], "lora_dropout": 0.5, "use_dora": True},
    ],
)
def test_convolutions_and_dropout_train_as_in_peft(settings, tmp_path):
    torch.manual_seed(0)
    ours, x = Layers(), torch.randn(3, 4, 6)
    theirs = shake(wrapped(ours, **settings))
    theirs.save_pretrained(tmp_path)
    adapters.load(ours, tmp_path)
    for model in (ours, theirs):
        torch.manual_seed(1)
        descend(model, lambda model: model(x).square().mean())
    torch.testing.assert_close(ours(x), theirs(x), rtol=1e-5, atol=1e-6)


def test_attention_has_pefts_keys_and_outputs_and_true_gradients(tmp_path):
    torch.manual_seed(0)
    base, x = Layers().double(), torch.randn(3, 4, 6).double()
    ours, theirs = (
        copy.deepcopy(base),
        shake(wrapped(base, target_modules=["attention"], rank_pattern={"attention": 2})),
    )
    theirs.save_pretrained(tmp_path)
    adapters.load(ours, tmp_path)
    torch.testing.assert_close(ours(x), theirs(x))
    # PEFT unmerges in place before the backward pass, which spoils its gradient, so finite differences judge ours.
    trained = [p for p in ours.parameters() if p.requires_grad]
    assert len(trained) == 4 and torch.autograd.gradcheck(lambda *_: ours(x).square().sum(), trained)


def test_in_bf16_the_adapter_is_float32_and_the_output_is_not(tmp_path):
    base, batch = transformer("llama")
    theirs = shake(wrapped(base.bfloat16()))
    theirs.save_pretrained(tmp_path)
    adapters.load(base, tmp_path)
    assert {p.dtype for p in base.parameters() if p.requires_grad} == {torch.float32}
    torch.testing.assert_close(base(**batch).logits, theirs(**batch).logits)


def test_all_linear_spares_the_heads_and_is_saved_as_a_list(tmp_path):
    for name, task in (("gpt2", None), ("bert", "SEQ_CLS"), ("vit", None)):
        model, _ = transformer(name)
        theirs = wrapped(model, r=8, task_type=task)
        assert lora_parameters(model) == sum(p.numel() for key, p in theirs.named_parameters() if "lora_" in key)
        assert has_adapters(theirs) and not has_adapters(model)
        adapters.add(model, "a", LoRA())
        adapters.save(model, tmp_path)
        config = json.loads((tmp_path / "adapter_config.json").read_text())
        assert has_adapters(model) and config["target_modules"] == theirs.targeted_module_names
        assert config["fan_in_fan_out"] == (name == "gpt2")
    assert lora_parameters(nn.Conv1d(1, 1, 1)) == 0


def test_another_embedding_in_the_file_is_accepted_with_a_warning(tmp_path):
    base, _ = transformer("llama")
    wrapped(base, target_modules=["embed_tokens"]).save_pretrained(tmp_path)
    with pytest.warns(TruefitWarning, match="embed_tokens.base_layer.weight"):
        adapters.load(shake(base), tmp_path)


@pytest.mark.parametrize("plan", [Plan(), Plan(recompute=True), Plan(micro_batch=2, recompute=True)], ids=str)
@pytest.mark.parametrize("by_peft", [True, False])
def test_a_transformer_with_lora_trains_under_every_plan(by_peft, plan):
    model, batch = transformer("bert")
    if by_peft:
        model = wrapped(model.double(), task_type="SEQ_CLS", target_modules=["value"])
    else:
        adapters.add(model.double(), "a", LoRA(targets=["value"], train=["classifier"], use_dora=True))
    rows = [{key: value[row] for key, value in batch.items()} for row in range(5)]
    assert_trains_like_plain_loop(Task(shake(model), rows, optimizer=sgd, batch_size=5, shuffle=False), plan, epochs=1)

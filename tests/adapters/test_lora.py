import copy
import math
import pickle
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from transformers.pytorch_utils import Conv1D

from tests.adapters.toys import TOKENS, descend, portrait, shake, tied, transformer
from tests.support import assert_trains_like_plain_loop, fit, make_task, mlp, points
from truefit import AdapterError, Plan, TruefitWarning, adapters
from truefit.adapters import Bottleneck, LoRA


def adapted(model, spec, name="a"):
    adapters.add(model, name, spec)
    return shake(model)


@pytest.mark.parametrize(("rslora", "scale"), [(False, 6 / 4), (True, 6 / 2)])
def test_the_output_and_the_merged_weight_follow_the_formula(rslora, scale):
    layer, x = nn.Linear(5, 3).double(), torch.randn(2, 5).double()
    weight = layer.weight.detach().clone()
    part = adapted(layer, LoRA(4, 6, use_rslora=rslora)).adapter_layer["a"]
    a, b = part.lora_A.weight, part.lora_B.weight
    assert (a.shape, b.shape, type(layer)) == ((4, 5), (3, 4), nn.Linear) and not layer.weight.requires_grad
    torch.testing.assert_close(layer(input=x), F.linear(x, weight, layer.bias) + scale * x @ a.T @ b.T)
    adapters.merge(layer)
    torch.testing.assert_close(layer.weight, weight + scale * b @ a)


def test_the_factors_start_as_in_peft():
    torch.manual_seed(0)
    model = nn.ModuleDict({"linear": nn.Linear(400, 3), "table": nn.Embedding(3, 400)})
    adapters.add(model, "a", LoRA(targets=["linear", "table"]))
    adapters.add(model, "b", LoRA(init="gaussian"))
    linear, table = model.linear.adapter_layer, model.table.adapter_layer["a"]
    assert 0.99 < linear["a"].lora_A.weight.abs().max() * math.sqrt(400) <= 1
    assert linear["b"].lora_A.weight.std().item() == pytest.approx(1 / 8, rel=0.05)
    assert table.lora_embedding_B.std().item() == pytest.approx(1, rel=0.05)
    assert not linear["a"].lora_B.weight.any() and not table.lora_embedding_A.any()


@pytest.mark.parametrize(("targets", "expected"), [(["fc"], ["fc", "deep.fc"]), ("fc", ["fc"]), (".*_fc", ["my_fc"])])
def test_a_list_matches_endings_and_a_string_the_whole_path(targets, expected):
    model = nn.ModuleDict({"fc": nn.Linear(1, 1), "my_fc": nn.Linear(1, 1), "deep": nn.ModuleDict()})
    model.deep["fc"] = nn.Linear(1, 1)
    adapters.add(model, "a", LoRA(targets=targets))
    assert [path for path, module in model.named_modules() if hasattr(module, "adapter_layer")] == expected


def test_batch_norm_stays_still_so_the_adapter_alone_restores_the_model(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.Flatten(), nn.Linear(8, 2))
    fresh, x = copy.deepcopy(model).eval(), torch.randn(4, 1, 4, 4)
    adapters.add(model, "a", LoRA(2, targets=["0", "4"]))
    adapters.save(descend(model, lambda model: model(x).square().mean()), tmp_path)
    adapters.load(fresh, tmp_path)
    assert torch.equal(fresh(x), model(x))
    adapters.remove(model, "a")
    model.train()(x)
    assert model[1].num_batches_tracked == 1


@pytest.mark.parametrize("plan", [Plan(), Plan(micro_batch=3, recompute=True)], ids=str)
def test_fit_leaves_the_base_as_it_was(plan):
    model = mlp(norm=True).eval()
    before = copy.deepcopy(model.state_dict())
    adapters.add(model, "a", LoRA())
    fit(make_task(model), plan)
    assert all(torch.equal(model.state_dict()[key], value) for key, value in before.items())


def test_what_is_trained_in_full_belongs_to_the_adapter(tmp_path):
    model, fresh = tied(), tied()
    before, recorded = portrait(model), model(TOKENS)
    adapters.add(model, "a", LoRA(train=["head", "norm"]))
    trained = descend(model, lambda model: F.cross_entropy(model(TOKENS), TOKENS))(TOKENS)
    assert model.norm.num_batches_tracked == 5
    adapters.disable(model)
    model.train()(TOKENS)
    assert torch.equal(model.eval()(TOKENS), recorded) and not any(p.requires_grad for p in model.parameters())
    adapters.save(model, tmp_path)
    adapters.load(fresh, tmp_path)
    adapters.enable(model, "a")
    assert torch.equal(model(TOKENS), trained) and torch.equal(fresh(TOKENS), trained)
    adapters.remove(model, "a")
    assert portrait(model) == before


@pytest.mark.parametrize("outputs", [4, 12])
def test_transposed_weights_merge_and_unmerge(outputs):
    layer, x = Conv1D(outputs, 4).double(), torch.randn(3, 4).double()
    weight = layer.weight.detach().clone()
    part = adapted(layer, LoRA(2, 2)).adapter_layer["a"]
    unmerged = layer(x)
    adapters.merge(layer)
    torch.testing.assert_close(layer.weight, weight + (part.lora_B.weight @ part.lora_A.weight).T)
    torch.testing.assert_close(layer(x), unmerged)
    adapters.unmerge(layer)
    assert torch.equal(layer.weight, weight)


def test_removing_a_merged_adapter_unmerges_it():
    layer = nn.Linear(4, 4)
    weight = layer.weight.detach().clone()
    adapters.merge(adapted(layer, LoRA(), "first"))
    adapted(layer, LoRA(), "second")
    adapters.remove(layer, "first")
    adapters.unmerge(layer)
    assert torch.equal(layer.weight, weight)


def test_a_merged_adapter_refuses_to_train():
    model = adapted(mlp(), LoRA(train=["3"]))
    adapters.merge(model)
    before = portrait(model)
    with pytest.raises(AdapterError, match="unmerge"):
        fit(make_task(model), Plan())
    assert portrait(model) == before


def test_a_permanent_merge_leaves_a_plain_model():
    model, plain = adapted(tied(), LoRA(train=["norm"])), tied()
    expected = model(TOKENS)
    with pytest.warns(TruefitWarning, match="'head' were tied"):
        adapters.merge(model, permanent=True)
    assert portrait(model)[1] == portrait(plain)[1] and model.head.weight.requires_grad
    torch.testing.assert_close(model(TOKENS), expected)


def test_weights_that_were_set_aside_follow_a_change_of_dtype():
    model = adapted(tied(torch.float32), LoRA(targets=["embed", "square"], train=["head"]))
    adapters.merge(model)
    adapters.remove(model.double(), "a")
    assert portrait(model) == portrait(tied(torch.float32).double())


class Reads(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(4, 4)])

    def forward(self, x):
        return self.project(self.layers[0](x))

    def project(self, x):
        return x @ self.layers[0].weight


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True), 2)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(
    ("make", "targets"),
    [(Reads, None), (lambda: Doubled(4, 4), None), (encoder, ["out_proj"]), (encoder, ["linear1"]), (encoder, None)],
)
def test_no_adapter_is_skipped_where_a_weight_is_read_directly(make, targets):
    torch.manual_seed(0)
    plain, x = make().double().eval(), torch.randn(2, 3, 4).double()
    model = adapted(copy.deepcopy(plain), LoRA(2, 2, targets))
    for path, layer in plain.named_modules():
        if parts := getattr(model.get_submodule(path), "adapter_layer", None):
            layer.weight.data += (parts["a"].lora_B.weight @ parts["a"].lora_A.weight).detach()
    masks = [{}, {"src_key_padding_mask": torch.tensor([[0, 0, 1], [0, 0, 0]]).bool()}] if make is encoder else [{}]
    for mask in masks:
        for gradients in (False, True):
            with torch.set_grad_enabled(gradients):
                torch.testing.assert_close(model(x, **mask), plain(x, **mask))
    model.train()(x)[..., 0].sum().backward()
    assert all(p.grad.any() for p in model.parameters() if p.requires_grad)


def test_weights_that_are_read_directly_train_in_pieces_and_recomputed():
    torch.manual_seed(0)
    layers = [Reads(), Reads(), nn.Unflatten(1, (1, 4)), encoder(), nn.Flatten(), Doubled(4, 3)]
    task = make_task(adapted(nn.Sequential(*layers).double(), LoRA(2, 2)), points(7))
    assert_trains_like_plain_loop(task, Plan(micro_batch=4, recompute=True), epochs=1)


def test_a_run_resumes_with_its_trained_head(tmp_path):
    whole, stopped, resumed = (make_task(adapted(mlp(norm=True), LoRA(train=["3"]))) for _ in range(3))
    fit(whole, Plan(), max_steps=2)
    fit(stopped, Plan(), max_steps=1, run_dir=tmp_path)
    fit(resumed, Plan(), max_steps=2, run_dir=tmp_path)
    assert portrait(resumed.model) == portrait(whole.model)


def test_dropout_that_cannot_act_is_reported():
    with pytest.warns(TruefitWarning, match="dropout is left out for 'layers.0.self_attn.out_proj'"):
        adapters.add(encoder(), "a", LoRA(dropout=0.1))


def test_t5_may_look_at_the_dtype_of_an_adapted_weight():
    model, batch = transformer("t5")
    unmerged = adapted(model, LoRA(targets=["wo"], dropout=0.1))(**batch).logits
    adapters.merge(model)
    torch.testing.assert_close(model(**batch).logits, unmerged)


def test_the_summary_says_what_trains():
    model = nn.Sequential(nn.Linear(10, 10), nn.Linear(10, 2))
    adapters.add(model, "old", LoRA(1))
    adapters.disable(model)
    adapters.add(model, "new", LoRA(2, train=["1"]))
    assert adapters.summary(model).splitlines() == [
        "adapter  kind  state     modules  parameters",
        "old      LoRA  disabled  2        32",
        "new      LoRA  enabled   2        62",
        "62 of 204 parameters train (30.39%).",
    ]


def test_importing_adapters_imports_no_peer():
    code = "import sys, truefit; truefit.adapters; assert not {'peft', 'transformers', 'pydantic'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


SPECS = {
    "linear": LoRA(2),
    "dora": LoRA(2, targets=["embed", "square", "head"], use_dora=True),
    "head": LoRA(2, targets=["embed"], train=["head", "norm"]),
    "both": LoRA(2, targets=["square"], train=["head", "embed", "block"]),
    "neck": Bottleneck(2, after=["block", "square"]),
}
CALLS = ["add", "add", "enable", "disable", "remove", "merge", "merge", "unmerge", "copy", "pickle"]


@settings(derandomize=True, database=None, deadline=None, max_examples=30)
@given(
    st.sampled_from([torch.float64, torch.bfloat16]),
    st.lists(st.tuples(st.sampled_from(CALLS), st.sampled_from(list(SPECS))), min_size=8, max_size=16),
)
def test_any_sequence_of_calls_gives_the_base_back_bit_for_bit(dtype, calls):
    model, names = tied(dtype), []
    base, plain = portrait(model), model(TOKENS)
    for call, name in calls:
        before = model(TOKENS)
        if call == "add" and name not in names:
            adapters.add(model, name, SPECS[name])
            assert torch.equal(model(TOKENS), before)
            names.append(name)
            adapters.unmerge(model)
            shake(model, len(names))
        elif call in ("enable", "disable", "remove") and names:
            name = name if name in names else names[0]
            getattr(adapters, call)(model, name)
            names = [other for other in names if (call, other) != ("remove", name)]
        elif call in ("merge", "unmerge") and names:
            getattr(adapters, call)(model)
            if dtype == torch.float64:
                torch.testing.assert_close(model(TOKENS), before)
        elif call in ("copy", "pickle"):
            original, model = model, copy.deepcopy(model) if call == "copy" else pickle.loads(pickle.dumps(model))
            adapters.disable(original)
            assert torch.equal(original(TOKENS), plain) and torch.equal(model(TOKENS), before)
    for name in names:
        adapters.remove(model, name)
    assert portrait(model) == base and torch.equal(model(TOKENS), plain)

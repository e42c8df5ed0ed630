"""Fresh stock models at batch 32, against a plain loop on the same device."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch_geometric.data import Batch

from tests.cuda.support import error_of_the_update, plain_updates
from tests.engine.test_transformers import build
from tests.graphs import toys
from tests.support import assert_same_state, fit, make_task
from truefit import Plan, adapters, verify

TEXT = ["gpt2", "bert", "t5", "llama", "mixtral"]


class Recurrent(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.layers = nn.ModuleList(nn.LSTM(8, 8, 2, batch_first=True, dropout=dropout) for _ in range(2))
        self.head = nn.Linear(8, 3)

    def forward(self, inputs):
        for layer in self.layers:
            inputs = inputs + layer(inputs)[0]
        return self.head(inputs[:, -1])


def texts(model):
    rows = []
    for length in [*torch.randint(2, 17, (40,)), *[1] * 8, *torch.randint(2, 17, (16,))]:  # some with no target
        mask = torch.arange(16) < length
        tokens = torch.randint(1, 30, (16,)) * mask
        rows.append({"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.masked_fill(~mask, -100)})
    return make_task(model, rows, loss=None, batch_size=32)


def task_of(name, dropout=0.0):
    torch.manual_seed(0)
    if name in TEXT:
        return texts(build(name, dropout))
    if name == "lora":
        task = texts(build("llama", dropout))
        adapters.add(task.model, "lora", adapters.LoRA())
        return task
    if name == "graphs":
        step = lambda model, graphs: F.cross_entropy(model(graphs), graphs.y)  # noqa: E731
        data = toys.graphs((toys.SIZES * 8)[:64])
        return make_task(toys.Network(), data, step=step, collate=Batch.from_data_list, batch_size=32)
    if name == "vit":
        sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
        config = transformers.ViTConfig(**sizes, image_size=16, patch_size=4, num_labels=3, hidden_dropout_prob=dropout)
        model = transformers.ViTForImageClassification(config)
    elif name == "lstm":
        if not torch.cuda.is_available():
            pytest.skip("the simulated device has no recurrent kernels")
        model = Recurrent(dropout)
    else:
        norm = nn.BatchNorm2d if name == "batch norm" else lambda width: nn.GroupNorm(4, width)
        blocks = [nn.Sequential(nn.Conv2d(32, 32, 3), norm(32), nn.GELU(), nn.Dropout(dropout)) for _ in range(2)]
        model = nn.Sequential(nn.Conv2d(3, 32, 3), *blocks, nn.AvgPool2d(10), nn.Flatten(), nn.Linear(32, 3))
    inputs = torch.randn(64, 6, 8) if name == "lstm" else torch.randn(64, 3, 16, 16)
    return make_task(model, list(zip(inputs, torch.randint(3, (64,)), strict=True)), batch_size=32)


@pytest.fixture
def exact_kernels():
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


def assert_like_a_plain_loop(task, plan, device, tolerance, autocast=None, **options):
    start, (model, losses) = copy.deepcopy(task.model), plain_updates(task, device, epochs=3, autocast=autocast)
    run = fit(task, plan, device=device, max_epochs=3, **options)
    assert run.losses == pytest.approx(losses, rel=tolerance)
    assert error_of_the_update(task.model, model, start) <= tolerance


@pytest.mark.usefixtures("exact_kernels")
@pytest.mark.parametrize("plan", [Plan(micro_batch=4), Plan(micro_batch=5, recompute=True, fused=True)], ids=str)
@pytest.mark.parametrize("name", [*TEXT, "lora", "vit", "convolutions", "lstm", "graphs"])
def test_micro_batches_make_the_update_of_the_whole(accelerator, name, plan):
    if (plan.fused or name == "mixtral") and accelerator.type != "cuda":
        pytest.skip("the simulated device lacks a kernel")
    assert_like_a_plain_loop(task_of(name), plan, accelerator, 1e-4)


@pytest.mark.usefixtures("exact_kernels")
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_trimmed_padding_and_the_loss_in_chunks_do_too(accelerator, name):
    assert_like_a_plain_loop(task_of(name), Plan(micro_batch=4, trim=True, chunked_loss=True), accelerator, 1e-4)


@pytest.mark.usefixtures("exact_kernels")
@pytest.mark.parametrize("name", ["bert", "vit", "batch norm", "lstm", "graphs"])
def test_so_does_a_budget_alone(accelerator, name):
    assert_like_a_plain_loop(task_of(name), None, accelerator, 1e-4, memory="1GB")


@pytest.mark.usefixtures("exact_kernels")
@pytest.mark.parametrize("name", ["gpt2", "t5", "llama", "vit", "batch norm"])
def test_recomputation_has_the_masks_of_the_plain_loop(accelerator, name):
    assert_like_a_plain_loop(task_of(name, 0.2), Plan(recompute=True), accelerator, 1e-4)


@pytest.mark.parametrize("name", ["llama", "vit"])
def test_bf16_in_micro_batches_makes_the_update_of_a_plain_loop_in_bf16(cuda, name):
    assert_like_a_plain_loop(task_of(name), Plan(micro_batch=4, precision="bf16"), cuda, 5e-2, torch.bfloat16)


@pytest.mark.parametrize("precision", [None, "bf16", "fp16"])
@pytest.mark.parametrize("name", ["gpt2", "t5", "llama", "vit", "convolutions", "lstm"])
def test_verify_passes_with_dropout_and_the_default_kernels(cuda, name, precision):
    report = verify(task_of(name, 0.2), Plan(micro_batch=4, recompute=True, precision=precision), device=cuda, steps=2)
    assert report.ok, report


@pytest.mark.parametrize("plan", [Plan(channels_last=True), Plan(compile=True)], ids=str)
def test_verify_passes_other_kernels_for_convolutions(cuda, plan):
    report = verify(task_of("batch norm"), plan, device=cuda, steps=2)
    assert report.ok, report


def test_recomputation_has_the_masks_that_a_recurrent_layer_drew(accelerator):
    plain, recomputed = (
        fit(task_of("lstm", 0.3), plan, max_epochs=3, device=accelerator) for plan in (Plan(), Plan(recompute=True))
    )
    assert recomputed.losses == pytest.approx(plain.losses, rel=1e-6)
    assert_same_state(recomputed.model, plain.model, 1e-6)
    assert plain.losses != fit(task_of("lstm"), max_epochs=3, device=accelerator).losses


def test_a_recurrent_layer_resumes_with_the_same_masks(accelerator, tmp_path):
    fit(task_of("lstm", 0.3), max_steps=3, run_dir=tmp_path, device=accelerator)
    resumed, unbroken = (
        fit(task_of("lstm", 0.3), max_steps=6, run_dir=folder, device=accelerator) for folder in (tmp_path, None)
    )
    assert resumed.losses == pytest.approx(unbroken.losses, rel=1e-6)

"""Offloading from an accelerator, to the host's memory and to disk, under the Trainer and the Engine."""

import copy
import gc

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.data import default_collate

import truefit
from tests.cuda.support import error_of_the_update, only_free, plain_updates
from tests.cuda.test_models import task_of, texts
from tests.planner.hungry import hungry
from tests.support import assert_same_state, fit, make_task, mlp, points
from truefit import Callback, Engine, Plan, Trainer, adapters, verify
from truefit.core.absent import Offloaded
from truefit.core.plan import OFFLOADABLE
from truefit.offload.storage import Tier

ALL = Plan(offload=OFFLOADABLE)


@pytest.fixture(params=["host", "disk"])
def tier(request, monkeypatch, tmp_path):
    """The options of a Trainer or an Engine. Afterwards the disk has been used only if the host had no room."""
    if request.param == "disk":
        monkeypatch.setattr(Tier, "host_room", lambda tier: 0)
    yield {"offload_dir": tmp_path / "offloaded"}
    assert (tmp_path / "offloaded").exists() == (request.param == "disk")


def adamw(parameters):
    return torch.optim.AdamW(parameters, 0.01, foreach=False)


def small_task(**options):
    return make_task(mlp(dropout=0.2, norm=True), points(64), points(32), batch_size=32, optimizer=adamw, **options)


def wide_task():
    """Its weights take 48 MB."""
    torch.manual_seed(0)
    layers = [nn.Sequential(nn.Linear(500, 500), nn.Tanh()) for _ in range(24)]
    model = nn.Sequential(nn.Linear(4, 500), *layers, nn.Linear(500, 3)).double()
    for layer in layers:
        nn.init.orthogonal_(layer[0].weight)
    return make_task(model, points(64), batch_size=32)


def assert_at_home(run):
    state = [value for entry in run.optimizer.state.values() for value in entry.values()]
    assert {(type(tensor), tensor.device.type) for tensor in run.model.parameters()} == {(nn.Parameter, "cpu")}
    assert all(tensor.is_cpu for tensor in state)


@pytest.mark.parametrize("kinds", [*zip(OFFLOADABLE), OFFLOADABLE], ids="+".join)
def test_no_bit_changes(accelerator, tier, kinds):
    model, losses = plain_updates(small_task(), accelerator, epochs=2)
    run = fit(small_task(), Plan(offload=kinds), max_epochs=2, limit_val_batches=0, device=accelerator, **tier)
    assert run.losses == losses
    assert_same_state(run.model, model)
    assert_at_home(run)


@pytest.mark.parametrize("name", ["gpt2", "lora", "vit"])
def test_stock_models_in_checkpointed_micro_batches(accelerator, name):
    task = task_of(name)
    start, (model, _) = copy.deepcopy(task.model), plain_updates(task, accelerator)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        fit(task, Plan(micro_batch=16, recompute=True, offload=OFFLOADABLE), device=accelerator)
    assert error_of_the_update(task.model, model, start) < 1e-4


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision(accelerator, precision):
    task = make_task(mlp(dtype=torch.float32), points(64, dtype=torch.float32), batch_size=32)
    report = verify(task, Plan(precision=precision, offload=OFFLOADABLE), device=accelerator)
    assert report.ok, report


def test_between_updates_the_device_holds_neither_weights_nor_state(accelerator):
    class Held(Callback):
        def on_update(self, run):
            self.size = torch.accelerator.memory_allocated()

    fit(make_task(), device=accelerator)  # for the workspaces that a first update leaves
    gc.collect()
    task, before = wide_task(), torch.accelerator.memory_allocated()
    task.optimizer = adamw
    fit(task, ALL, device=accelerator, callbacks=[held := Held()])
    assert held.size - before < 1_000_000


@pytest.mark.filterwarnings("ignore:A plain loop does not fit")
@pytest.mark.parametrize("memory", [None, "40MB"])
def test_weights_that_exceed_the_card_are_offloaded_unasked(accelerator, memory):
    task = wide_task()
    start, (model, losses) = copy.deepcopy(task.model), plain_updates(task, accelerator)
    with only_free(accelerator, 45_000_000) as held:
        run = fit(task, memory=memory and held + 40_000_000, device=accelerator)
    assert "weights" in run.plan.offload
    assert run.losses == pytest.approx(losses, rel=1e-9)
    assert error_of_the_update(task.model, model, start) < 1e-9
    assert_at_home(run)


@pytest.mark.filterwarnings("ignore:A plain loop does not fit")
@pytest.mark.parametrize(
    "rehearse",
    [
        lambda task, device: verify(task, ALL, steps=1, device=device).ok,
        lambda task, device: "weights" in truefit.find_plan(task, None, device=device).offload,
        lambda task, device: Trainer(device=device).tuner.lr_find(task, num_training=2),
        lambda task, device: Trainer(device=device).evaluate(task),
    ],
    ids=["verify", "find_plan", "lr_find", "evaluate"],
)
def test_so_they_are_for_a_rehearsal(accelerator, rehearse):
    task = wide_task()
    task.val_data, start = points(32), copy.deepcopy(task.model)
    with only_free(accelerator, 45_000_000):
        assert rehearse(task, accelerator)
    assert_same_state(task.model, start)


def test_activations_of_a_batch_that_must_stay_whole(accelerator):
    task = make_task(hungry(8, 12_500, norm=True), points(32), batch_size=32)  # a plain update holds over 100 MB
    model, _ = plain_updates(task, accelerator)
    with only_free(accelerator, 70_000_000):
        fit(task, Plan(offload="activations"), device=accelerator)
    assert_same_state(task.model, model)


def test_validation_and_resuming_under_other_plans(accelerator, tier, tmp_path):
    unbroken = fit(small_task(), max_steps=6, device=accelerator)
    for steps, plan in ((1, ALL), (3, ALL), (4, Plan()), (6, ALL)):
        run = fit(small_task(), plan, max_steps=steps, run_dir=tmp_path / "run", device=accelerator, **tier)
    assert (run.losses, run.metrics) == (unbroken.losses, unbroken.metrics)
    assert_same_state(run.model, unbroken.model)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("plan", [Plan(), ALL], ids=["loaded", "offloaded"])
def test_a_model_that_was_left_in_its_files(accelerator, plan, lora, tmp_path):
    task_of("llama").model.bfloat16().save_pretrained(tmp_path / "base")

    def task_on(model):
        torch.manual_seed(0)
        if lora:
            adapters.add(model, "lora", adapters.LoRA())
        return texts(model)

    kind, options = transformers.AutoModelForCausalLM, {"dtype": torch.float32}
    model, losses = plain_updates(task_on(kind.from_pretrained(tmp_path / "base", **options)), accelerator)
    run = fit(task_on(truefit.from_pretrained(kind, tmp_path / "base", **options)), plan, device=accelerator)
    assert run.losses == pytest.approx(losses, rel=1e-6)
    assert all(parameter.is_cpu for parameter in run.model.parameters())
    found = {name: tensor + 0 for name, tensor in run.model.state_dict().items()}
    torch.testing.assert_close(found, model.state_dict(), rtol=1e-5, atol=1e-7)


def own_loop(task, device, **options):
    model = task.model.to(device)
    engine = Engine(model, loss=F.cross_entropy, optimizer=task.optimizer(list(model.parameters())), **options)
    torch.manual_seed(task.seed)
    losses = []
    for start in [*range(0, len(task.train_data), task.batch_size)] * 2:
        loss = engine.backward([part.to(device) for part in default_collate(task.train_data[start:][:32])])
        engine.step()
        assert loss.device == device
        losses.append(loss.item())
    return engine, losses


@pytest.mark.parametrize("plan", [None, Plan(micro_batch=5, recompute=True)], ids=str)
def test_the_engine_makes_the_updates_of_a_plain_loop(accelerator, plan):
    task = make_task(mlp(), points(64), batch_size=32, optimizer=adamw)
    model, expected = plain_updates(task, accelerator, epochs=2)
    assert own_loop(task, accelerator, plan=plan)[1] == pytest.approx(expected, rel=1e-9)
    assert_same_state(task.model.cpu(), model, 1e-8)


def test_the_engine_keeps_a_budget(accelerator):
    task = make_task(hungry(), points(32), batch_size=32)  # a plain update holds over 100 MB
    _, expected = plain_updates(task, accelerator, epochs=2)
    with only_free(accelerator, 80_000_000) as held:
        _, losses = own_loop(task, accelerator, memory=held + 70_000_000)
    assert losses == pytest.approx(expected, rel=1e-9)


def test_the_engine_offloads_and_its_model_can_then_go_home(accelerator, tier):
    task = small_task()
    model, expected = plain_updates(task, accelerator, epochs=2)
    assert own_loop(task, accelerator, plan=ALL, **tier)[1] == expected
    assert isinstance(task.model[0].weight, Offloaded)
    found = {name: tensor + 0 for name, tensor in task.model.cpu().state_dict().items()}
    torch.testing.assert_close(found, model.state_dict(), rtol=0, atol=0)

"""What goes on around the updates: data, validation, callbacks, checkpoints and planning."""

import copy
import dataclasses
import json

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import save_model
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import truefit
from tests.distributed.layouts import GRID, REPLICAS, SHARDS, STAGES, TiedModel, adamw, every_layout
from tests.support import assert_same_state, fit, make_task, mlp, plain_loop, points, sequences, token_loss
from truefit import Callback, ConfigError, DataError, Plan, Trainer, WeightAverage, adapters
from truefit.core.absent import is_absent
from truefit.planner.spread import balanced


class Counter:
    def reset(self):
        self.rows = 0

    def update(self, output, target):
        self.rows += len(target)

    def compute(self):
        return self.rows


@every_layout
def test_validation_counts_each_row_once(on_ranks, plan):
    """Case E6: the model is right on the first of five rows alone."""
    model, inputs = mlp(), torch.stack([x for x, _ in points(5)])
    targets = (model(inputs).argmax(1) + torch.tensor([0, 1, 1, 1, 1])) % 3
    metrics = {"accuracy": lambda output, target: output.argmax(1) == target, "rows": Counter()}
    task = make_task(model, val_data=list(zip(inputs, targets, strict=True)), metrics=metrics, batch_size=4)
    expected = {"loss": F.cross_entropy(model(inputs), targets).item(), "accuracy": 0.2, "rows": 5}
    for found in on_ranks(plan, lambda: Trainer(device="cpu").evaluate(task, plan)):
        assert found == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("plan", [STAGES, REPLICAS, SHARDS], ids=str)
def test_a_lightning_style_module_with_torchmetrics(on_ranks, plan):
    def train():
        import torchmetrics

        from tests.lightning_modules.modules import Plain

        class Module(Plain):
            def validation_step(self, batch, index):
                super().validation_step(batch, index)
                self.rows.update(len(batch[1]))

            def on_validation_epoch_end(self):
                self.log("rows", self.rows.compute())
                self.validations += 1

        module = Module()
        module.rows, module.validations = torchmetrics.SumMetric(), 0
        task = make_task(module.net, points(17), optimizer=lambda ps: torch.optim.SGD(ps, lr=0.1, momentum=0.9))
        expected, _ = plain_loop(task)
        run = fit(module, plan)
        assert_same_state(module.net, expected, 1e-9)
        x, y = torch.utils.data.default_collate(points(11, seed=5))
        assert run.metrics["val_loss"] == pytest.approx(F.cross_entropy(expected(x), y).item(), rel=1e-9)
        assert (run.metrics["rows"], module.validations) == (11, 1)

    on_ranks(plan, train)


class Noisy(Dataset):
    def __init__(self):
        self.rows, self.loaded = points(12), []

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.loaded.append(index)
        return self.rows[index][0] + torch.randn(4), self.rows[index][1]


def test_a_replica_loads_its_own_rows_with_the_augmentation_of_one_process(on_ranks):
    def train(plan):
        import torch_geometric  # noqa: F401  # telling graphs from other rows must cost no sample

        fit(task := make_task(data=Noisy(), batch_size=5, shuffle=True), plan)
        return task.train_data.loaded, task.model

    order, expected = train(Plan())
    (first, model), (second, _) = on_ranks(REPLICAS, lambda: train(REPLICAS))
    assert first == [order[n] for n in (0, 1, 2, 5, 6, 7, 10)]
    assert second == [order[n] for n in (3, 4, 8, 9, 11)]
    assert_same_state(model, expected, 1e-10)


def test_ranks_start_from_the_model_of_rank_0_and_must_have_the_same_data(on_ranks):
    def train():
        expected, _ = plain_loop(make_task())
        fit(task := make_task(mlp(seed=dist.get_rank())), REPLICAS)
        assert_same_state(task.model, expected, 1e-10)
        loader = DataLoader(points(), 5, sampler=DistributedSampler(points()))
        with pytest.raises(DataError, match="DistributedSampler"):
            fit(make_task(data=loader, shuffle=None), REPLICAS)
        with pytest.raises(DataError, match="DistributedSampler"):
            Trainer(device="cpu").evaluate(make_task(val_data=loader), REPLICAS)

    on_ranks(REPLICAS, train)


class Meddler(Callback):
    def __init__(self):
        self.calls = 0

    def on_update(self, run):
        self.calls += 1
        run.optimizer.param_groups[0]["lr"] /= 2
        run.model[1][2].gain *= 2
        run.model[0].weight.requires_grad = False
        run.model[3].bias.data.clamp_(-0.1, 0.1)
        if run.steps == 3:
            run.stop()


class Gain(nn.Module):
    gain = 1.0

    def forward(self, x):
        return x * self.gain


def test_what_a_callback_changes_on_rank_0_reaches_the_others(on_ranks):
    def train(plan):
        (task := make_task()).model[1][2] = Gain()
        run = fit(task, plan, max_epochs=5, callbacks=[meddler := Meddler()])
        return task.model, run.steps, meddler.calls

    expected = train(Plan())[0]
    results = on_ranks(REPLICAS, lambda: train(REPLICAS))
    assert [result[1:] for result in results] == [(3, 3), (3, 0)]
    for model, _, _ in results:
        assert_same_state(model, expected, 1e-10)


@pytest.mark.parametrize("plan", [REPLICAS, Plan(layers_per_stage=(1, 1))], ids=str)
def test_a_callback_may_anneal_the_loss_and_the_data_and_reset_statistics(on_ranks, plan):
    class Shifted(Noisy):
        def __getitem__(self, index):
            return self.rows[index][0] + self.options["shift"], self.rows[index][1]

    def train(plan):
        class Anneal(Callback):
            def on_update(self, run):
                nonlocal temperature
                temperature *= 2
                data.options["shift"] += 1
                run.model[2][1].reset_running_stats() if run.steps == 3 else None

        temperature, data = 1.0, Shifted()
        data.options = {"shift": 0}
        task = make_task(mlp(norm=True), data, loss=lambda output, y: F.cross_entropy(output / temperature, y))
        fit(task, plan, max_steps=4, callbacks=[Anneal()])
        return task.model

    assert_same_state(on_ranks(plan, lambda: train(plan))[1], train(Plan()), 1e-10)


def test_a_copy_that_a_callback_takes_is_a_plain_model_or_refused(on_ranks):
    class Keep(Callback):
        def on_update(self, run):
            self.model, self.state = copy.deepcopy(run.model), run.model.state_dict()

    def train():
        fit(make_task(mlp(norm=True), points(7)), REPLICAS, callbacks=[keep := Keep()])
        with pytest.raises(ConfigError, match="Keep.on_update takes the model's state_dict"):
            fit(make_task(), SHARDS, callbacks=[Keep()])
        return dist.get_rank() or any("forward" in vars(module) for module in keep.model.modules())

    assert on_ranks(REPLICAS, train)[0] is False


@pytest.mark.parametrize("plan", [REPLICAS, STAGES], ids=str)
def test_a_data_set_with_a_generator_of_its_own(on_ranks, plan):
    class Drawing(Noisy):
        def __getitem__(self, index):
            return torch.randn(4, generator=self.generator).double(), self.rows[index][1]

    def train(plan):
        (data := Drawing()).generator = torch.Generator().manual_seed(0)
        fit(task := make_task(data=data), plan)
        return task.model

    assert_same_state(on_ranks(plan, lambda: train(plan))[0], train(Plan()), 1e-10)


def test_a_callback_cannot_change_weights_that_rank_0_lacks(on_ranks):
    class Shrink(Callback):
        def on_update(self, run):
            for parameter in run.model.parameters():
                if not is_absent(parameter):
                    parameter.data.mul_(0.9)

    def train():
        with pytest.raises(ConfigError, match="Shrink.on_update changes weights.*every_rank"):
            fit(make_task(), STAGES, callbacks=[Shrink()])

    on_ranks(STAGES, train)


def language_task(model=None):
    data = sequences([1, 2, 3, 4, 5, 6, 2, 1, 3])
    schedule = lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)  # noqa: E731
    return make_task(
        model or TiedModel(width=40), data, data, loss=token_loss, optimizer=adamw, scheduler=schedule, batch_size=4
    )


def test_a_checkpoint_goes_on_under_any_other_layout(on_ranks, tmp_path):
    def train(plan, steps):
        task = language_task()
        task.model.blocks[1].norm.requires_grad_(False)
        run = fit(task, plan, max_steps=steps, run_dir=tmp_path, callbacks=[WeightAverage(0.5)])
        return task.model, run.losses

    train(Plan(), 1)
    for steps, plan in enumerate([STAGES, SHARDS, GRID, REPLICAS, STAGES], 2):
        on_ranks(plan, lambda plan=plan, steps=steps: train(plan, steps))
    model, losses = train(Plan(micro_batch=3), 9)
    (task := language_task()).model.blocks[1].norm.requires_grad_(False)
    assert losses == pytest.approx(plain_loop(task, 3)[1], rel=1e-10)
    fit(task, Plan(), max_steps=9, callbacks=[WeightAverage(0.5)])
    assert_same_state(model, task.model, 1e-10)
    assert [json.loads(line)["step"] for line in (tmp_path / "metrics.jsonl").open()] == list(range(1, 10))


@every_layout
def test_a_resumed_run_has_the_same_bits(on_ranks, plan, tmp_path):
    def train(steps, folder):
        task = make_task(mlp(dropout=0.3, norm=plan == REPLICAS), Noisy(), optimizer=adamw, shuffle=True)
        return task.model, fit(task, plan, max_steps=steps, run_dir=tmp_path / folder).losses

    def compare():
        train(3, "stopped")
        (model, losses), (expected, right) = train(6, "stopped"), train(6, "straight")
        assert losses == right
        assert_same_state(model, expected)

    on_ranks(plan, compare)


def test_adapters_resume_on_a_base_that_no_rank_holds_whole(on_ranks, tmp_path):
    def train(plan, steps, folder, shift=0):
        model = TiedModel(width=40)
        model.blocks[1].linear.weight.data += shift
        adapters.add(model, "a", adapters.LoRA(rank=2, targets=["linear"]))
        fit(language_task(model), plan, max_steps=steps, run_dir=folder)
        return model

    def with_another_base():
        with pytest.raises(truefit.CheckpointError, match="another base"):
            train(STAGES, 3, tmp_path, shift=1)

    on_ranks(SHARDS, lambda: train(SHARDS, 2, tmp_path))
    on_ranks(STAGES, with_another_base)
    assert_same_state(on_ranks(STAGES, lambda: train(STAGES, 4, tmp_path))[0], train(Plan(), 4, None), 1e-10)


class HeldBytes(Callback):
    every_rank = True

    def on_update(self, run):
        held = [p for p in run.model.parameters() if not is_absent(p)]
        state = [t for own in run.optimizer.state.values() for t in own.values() if t.ndim]
        gradients = [p.grad for p in run.model.parameters() if p.grad is not None]
        self.bytes = sum(tensor.untyped_storage().nbytes() for tensor in (*held, *gradients, *state))


@pytest.mark.parametrize("plan", [dataclasses.replace(STAGES, layers_per_stage=(3, 3)), SHARDS], ids=str)
def test_a_model_on_the_meta_device_is_held_in_parts(on_ranks, plan, tmp_path):
    whole = TiedModel(6, width=40)
    save_model(whole, tmp_path / "model.safetensors")
    expected, _ = plain_loop(language_task(whole))

    def train():
        with torch.device("meta"):
            task = dataclasses.replace(language_task(), model=TiedModel(6, width=40), train_data=data, val_data=None)
        fit(dataclasses.replace(task, weights=tmp_path), plan, callbacks=[held := HeldBytes()])
        assert_same_state(task.model, expected, 1e-10)
        return held.bytes

    data = language_task().train_data
    assert max(on_ranks(plan, train)) <= 0.6 * 4 * sum(p.nbytes for p in whole.parameters())


def test_weight_files_in_one_process_and_their_errors(tmp_path):
    def on_meta(**options):
        with torch.device("meta"):
            return TiedModel(**options)

    save_model(whole := TiedModel(), tmp_path / "model.safetensors")
    before = (tmp_path / "model.safetensors").read_bytes()
    task = dataclasses.replace(language_task(on_meta()), weights=tmp_path)
    fit(task)
    assert_same_state(task.model, plain_loop(language_task(whole))[0])
    assert (tmp_path / "model.safetensors").read_bytes() == before
    for model, weights, cause in [
        (on_meta(), None, "on the meta device. Give the Task weights"),
        (on_meta(), tmp_path / "absent", "no safetensors file"),
        (on_meta(blocks=3), tmp_path, "no values for blocks.2.norm.weight"),
        (on_meta(width=6), tmp_path, r"has shape \(7, 5\)"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            fit(dataclasses.replace(language_task(model), weights=weights))


def test_stages_are_balanced():
    assert balanced([5, 1, 1, 1, 1, 1], 2) == (1, 5)
    assert balanced([1, 1, 1, 1, 2, 4], 3) in {(4, 1, 1), (3, 2, 1), (2, 3, 1)}
    assert balanced([1] * 12, 4) == (3, 3, 3, 3)


def test_the_planner_takes_replicas_if_they_fit_and_stages_if_rows_are_mixed(on_ranks):
    class Centred(nn.Linear):
        def forward(self, x):
            return super().forward(x - x.mean(0))

    def train(model):
        expected, _ = plain_loop(task := make_task(copy.deepcopy(model), points(4096), batch_size=2048))
        run = fit(task, devices=2)
        assert_same_state(task.model, expected, 1e-9)
        return run.plan

    assert on_ranks(REPLICAS, lambda: train(mlp(norm=True)))[0].replicas == 2
    plan = on_ranks(REPLICAS, lambda: train(nn.Sequential(Centred(4, 4), *mlp()).double()))[0]
    assert (plan.layers_per_stage, plan.micro_batch) == ((1, 1), None)


def test_the_planner_shares_out_a_model_that_no_device_can_hold(on_ranks, tmp_path):
    def plan():
        torch.manual_seed(0)
        blocks = (nn.Sequential(nn.Linear(1024, 1024), nn.Tanh()) for _ in range(24))
        task = make_task(nn.Sequential(nn.Linear(4, 1024), *blocks), points(64, dtype=torch.float32), optimizer=adamw)
        with pytest.raises(truefit.BudgetError, match="each of 2 devices") as refusal:
            truefit.find_plan(task, "100MB", devices=2)
        budget = refusal.value.needed + 20e6
        with pytest.raises(truefit.BudgetError, match="needs a budget of"):
            fit(task, Plan(replicas=2), memory=budget)
        return truefit.find_plan(task, budget, devices=2)

    assert all(found.is_spread for found in on_ranks(REPLICAS, plan))

import copy
import pickle

import lightning
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset

import truefit
from tests.lightning_modules.modules import Lit, Plain, assert_like_lightning, peer, variant
from tests.support import assert_same_state, fit, make_task, mlp, plain_loop, points, sgd, traces_of
from truefit import Plan, Task, Trainer

PLANS = [Plan(), Plan(micro_batch=3), Plan(micro_batch=1, recompute=True)]


@pytest.mark.parametrize("plan", [None, *PLANS], ids=repr)
@pytest.mark.parametrize("kind", [Lit, Plain])
def test_a_module_trains_as_under_lightning(kind, plan):
    run = assert_like_lightning(kind(), plan, twin=Lit())
    assert run.steps == 6
    assert run.metrics["loss"] == run.metrics["val_loss"]


def test_in_a_stated_budget():
    assert_like_lightning(Lit(), memory="100GB")


def test_a_step_may_return_a_dict_and_take_no_index():
    def training_step(self, batch):
        return {"loss": F.cross_entropy(self(batch[0]), batch[1]), "other": 1}

    assert_like_lightning(variant(training_step=training_step), Plan(micro_batch=2))


def counting_step(self, batch, batch_idx):
    loss = F.cross_entropy(self(batch[0]), batch[1])
    return loss / (1 + batch_idx) + 0.1 * self.global_step * loss + 0.3 * self.current_epoch * loss


def counting_validation(self, batch, batch_idx):
    self.log_dict({"index": float(batch_idx), "step": float(self.global_step), "epoch": float(self.current_epoch)})


COUNTING = {"training_step": counting_step, "validation_step": counting_validation}


@pytest.mark.parametrize(("kind", "plan"), [(Lit, PLANS[0]), (Lit, PLANS[1]), (Plain, PLANS[2])])
def test_steps_read_where_the_run_stands(kind, plan):
    assert_like_lightning(variant(kind, **COUNTING), plan, twin=variant(**COUNTING))


def test_a_recomputed_forward_reads_the_same_step():
    module = variant(forward=lambda self, inputs: self.net(inputs * (1 + self.global_step)).tanh())
    module.net = nn.Linear(4, 3).double()
    assert_like_lightning(module, Plan(recompute=True))


def test_verify_tells_the_steps_where_it_stands():
    seen = set()

    def training_step(self, batch, batch_idx):
        seen.add((self.global_step, self.current_epoch, batch_idx))
        return counting_step(self, batch, batch_idx)

    task = Task.of(variant(training_step=training_step))
    for _ in range(2):
        assert truefit.verify(task, Plan(micro_batch=3), steps=4).ok
    assert seen == {(0, 0, 0), (1, 0, 1), (2, 0, 2), (3, 1, 0)}


def halving(optimizer):
    return lr_scheduler.StepLR(optimizer, 1, 0.5)


def plateau(optimizer):
    return lr_scheduler.ReduceLROnPlateau(optimizer, "max", factor=0.5, patience=0)


def one_cycle(module, optimizer):
    scheduler = lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=module.trainer.estimated_stepping_batches)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def by_the_trainer(module, optimizer):
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda _: 1 - module.global_step / (4 * module.trainer.max_epochs))
    return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


FORMS = {
    "list": lambda _, o: [o],
    "two lists": lambda _, o: ([o], [halving(o)]),
    "two schedulers": lambda _, o: ([o], [halving(o), lr_scheduler.ExponentialLR(o, 0.9)]),
    "list of a dict": lambda _, o: [{"optimizer": o, "lr_scheduler": halving(o)}],
    "monitor": lambda _, o: {"optimizer": o, "lr_scheduler": plateau(o), "monitor": "accuracy"},
    "inner monitor": lambda _, o: {"optimizer": o, "lr_scheduler": {"scheduler": plateau(o), "monitor": "val_loss"}},
    "one cycle": one_cycle,
    "by the trainer": by_the_trainer,
}


def scheduled(form, **methods):
    return variant(configure_optimizers=lambda self: FORMS[form](self, Lit.configure_optimizers(self)), **methods)


@pytest.mark.parametrize("form", FORMS)
def test_the_forms_of_configure_optimizers(form):
    assert_like_lightning(scheduled(form), epochs=4)


@pytest.mark.parametrize("form", ["two lists", "inner monitor", "one cycle"])
def test_find_plan_and_verify_leave_no_trace(form):
    module = scheduled(form)
    before = traces_of(module)
    assert truefit.find_plan(module, "100GB") == Plan()
    assert truefit.verify(module, Plan(micro_batch=2, recompute=True)).ok
    assert traces_of(module) == before


class StopAt(truefit.Callback):
    def __init__(self, step):
        self.step = step

    def on_update(self, run):
        if run.steps == self.step:
            run.stop()


@pytest.mark.parametrize("form", ["two lists", "inner monitor", "one cycle"])
def test_a_resumed_run_is_the_run_that_lightning_makes(form, tmp_path):
    def module():
        return scheduled(form, training_step=counting_step)

    assert fit(module(), max_epochs=4, run_dir=tmp_path, callbacks=[StopAt(7)]).steps == 7
    assert_like_lightning(module(), epochs=4, run_dir=tmp_path)


def test_a_run_does_not_resume_with_another_scheduler(tmp_path):
    fit(scheduled("two lists"), run_dir=tmp_path)
    with pytest.raises(truefit.CheckpointError, match="StepLR and ExponentialLR"):
        fit(scheduled("two schedulers"), max_epochs=2, run_dir=tmp_path)


class Data(lightning.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.calls = []

    def prepare_data(self):
        self.calls.append("prepare_data")

    def setup(self, stage):
        self.calls.append(stage)
        self.rows = points(9 * self.trainer.world_size, seed=8)

    def train_dataloader(self):
        return DataLoader(self.rows, batch_size=4)

    def val_dataloader(self):
        return [DataLoader(self.rows[:5], batch_size=4)]


def test_a_datamodule_is_set_up_and_its_loaders_win():
    def setup(self, stage):
        self.net = mlp(seed=len(self.trainer.datamodule.rows))

    module, data = variant(setup=setup), Data()
    expected, logged = peer(module, Data(), max_epochs=1)
    trainer = Trainer(progress=False, device="cpu")
    run = trainer.fit(module, datamodule=data)
    assert_same_state(module, expected)
    assert run.metrics["val_loss"] == pytest.approx(logged["val_loss"])
    assert (data.calls, data.trainer, trainer.datamodule) == (["prepare_data", "fit"], None, data)


def test_an_iterable_from_train_dataloader_gives_batches():
    batches = type("Batches", (IterableDataset,), {"__iter__": lambda self: iter(Lit.train_dataloader(self))})
    assert_like_lightning(variant(train_dataloader=lambda self: batches()))


def test_a_step_reads_its_rate():
    def training_step(self, batch, batch_idx):
        groups = self.optimizers().param_groups, self.trainer.optimizers[0].param_groups
        rates = groups[0][0]["lr"] + groups[1][0]["lr"] + self.lr_schedulers().get_last_lr()[0]
        return rates * Lit.training_step(self, batch, batch_idx)

    assert_like_lightning(scheduled("one cycle", training_step=training_step))


def test_a_resumed_run_that_is_made_longer_follows_the_longer_schedule(tmp_path):
    fit(scheduled("one cycle"), max_epochs=2, run_dir=tmp_path, callbacks=[StopAt(2)])
    with pytest.warns(truefit.TruefitWarning, match="for 6 steps.*one for 12"):
        run = fit(scheduled("one cycle"), max_epochs=4, run_dir=tmp_path)
    assert run.lr == pytest.approx(0.5 / 25 / 1e4)


def test_no_patch_is_seen_by_callbacks_or_left_after_an_error():
    class Saving(truefit.Callback):
        def on_update(self, run):
            assert "log" not in vars(pickle.loads(pickle.dumps(run.model)))

    fit(Plain(), callbacks=[Saving()])
    module = variant(Plain, training_step=lambda self, batch: 1 / 0)
    before = traces_of(module)
    with pytest.raises(ZeroDivisionError):
        fit(module)
    assert traces_of(module) == before


class Parity(nn.Sequential):
    def get_optimizer(self):
        return sgd(self.parameters())

    def get_dataloader(self):
        return DataLoader(points(), batch_size=7)

    def get_loss_function(self):
        return F.cross_entropy


@pytest.mark.parametrize(("num_steps", "limits", "epochs"), [(None, {}, 1), (4, {}, 2), (1, {"max_epochs": 3}, 3)])
def test_a_parity_model(num_steps, limits, epochs):
    model = Parity(*mlp())
    model.num_steps = num_steps
    expected, losses = plain_loop(make_task(copy.deepcopy(model)), epochs)
    assert fit(model, **limits).losses == losses
    assert_same_state(model, expected)


def test_clip_norm_is_lightnings_gradient_clip_val():
    module = Lit()
    expected, _ = peer(module, max_epochs=1, gradient_clip_val=0.05)
    fit(Task.of(module, clip_norm=0.05))
    assert_same_state(module, expected, 1e-12)


def test_mixed_precision():
    module = variant(
        train_dataloader=lambda self: DataLoader(points(dtype=torch.float32), 5),
        val_dataloader=lambda self: DataLoader(points(dtype=torch.float32), 5),
    ).float()
    expected, _ = peer(module, max_epochs=1, precision="bf16-mixed")
    fit(module, Plan(precision="bf16"))
    assert_same_state(module, expected)

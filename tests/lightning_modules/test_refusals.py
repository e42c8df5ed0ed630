import subprocess
import sys

import lightning
import pytest
from torch import nn
from torch.optim import lr_scheduler

from tests.lightning_modules.modules import Lit, Plain, variant
from tests.support import fit, make_task, mlp, sgd
from truefit import ConfigError, Plan, PlanError, Task, Trainer, TruefitWarning


def configured(form):
    return {"configure_optimizers": lambda self: form(sgd(self.parameters()))}


def stepping(optimizer, **config):
    return {"scheduler": lr_scheduler.StepLR(optimizer, 1), **config}


def watching(optimizer, name):
    return [optimizer], [{"scheduler": lr_scheduler.ReduceLROnPlateau(optimizer), "monitor": name}]


@pytest.mark.parametrize(
    ("methods", "cause"),
    [
        (configured(lambda o: [o, o]), "2 optimizers"),
        (configured(lambda o: ({"optimizer": o}, {"optimizer": o})), "2 optimizers"),
        (configured(lambda o: None), "returned NoneType"),
        (configured(lambda o: (o, stepping(o)["scheduler"])), "SGD, StepLR"),
        (configured(lambda o: {"optimizer": o, "scheduler": stepping(o)}), "dict with scheduler"),
        (configured(lambda o: ([o], [stepping(o, frequency=2)])), "frequency=2"),
        (configured(lambda o: ([o], [stepping(o, interval="batch")])), "'batch'"),
        (configured(lambda o: ([o], [stepping(o), stepping(o, interval="step")])), "different moments"),
        (configured(lambda o: watching(o, "f1")), "monitors 'f1'.*val_loss, accuracy"),
        ({"automatic_optimization": False}, "manual optimization"),
        ({"optimizer_step": lambda *_: None}, "Variant.optimizer_step"),
        ({"backward": lambda *_: None}, "Variant.backward"),
        ({"on_after_batch_transfer": lambda *_: None}, "Variant.on_after_batch_transfer"),
        ({"training_step": lambda self, batch, batch_idx, optimizer_idx: None}, "optimizer_idx"),
        ({"training_step": lambda self, dataloader_iter: None}, "dataloader_iter"),
        ({"training_step": lambda self, batch: None}, "returned NoneType"),
        ({"training_step": lambda self, batch: {"cost": 1}}, "the keys cost"),
        ({"training_step": lambda self, batch: self.trainer.strategy}, "self.trainer.strategy"),
        ({"setup": lambda self, stage: self.trainer.max_epochs}, "max_epochs is read during setup"),
        ({"train_dataloader": lambda self: {"a": Lit.train_dataloader(self)}}, "dict of loaders"),
        ({"train_dataloader": lambda self: list(Lit.train_dataloader(self))}, "returned a list"),
        ({"val_dataloader": lambda self: [Lit.val_dataloader(self)] * 2}, "list of loaders"),
        ({"validation_step": lambda self, batch: self.log("all", batch[0])}, "one number"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(methods, cause):
    with pytest.raises(ConfigError, match=cause):
        fit(variant(**methods))


@pytest.mark.parametrize("kind", [Lit, Plain])
def test_hooks_that_are_not_called_are_named(kind):
    data = type("Data", (lightning.LightningDataModule,), {"teardown": print, "train_dataloader": Lit.train_dataloader})
    with pytest.warns(TruefitWarning, match=r"never calls Variant\.on_train_epoch_end, Data\.teardown\. "):
        Task.of(variant(kind, on_train_epoch_end=print, on_test_end=print), data())


def test_lightnings_placeholders_are_no_methods():
    with pytest.raises(ConfigError, match="not LightningModule"):
        Task.of(lightning.LightningModule())
    with pytest.raises(ConfigError, match="has no configure_optimizers or train_dataloader"):
        Task.of(variant(lightning.LightningModule, training_step=print))
    with pytest.warns(TruefitWarning, match="no validation_step"):
        assert Task.of(variant(Plain, validation_step=None)).val_data is None


def test_wrong_things_to_train():
    with pytest.raises(ConfigError, match="not Linear"):
        fit(nn.Linear(1, 1))
    with pytest.raises(ConfigError, match="no train_dataloader method"):
        Task.of(Lit(), [1])
    with pytest.raises(ConfigError, match="Leave the datamodule out"):
        Trainer().fit(make_task(), datamodule=Lit())


def test_a_module_that_mixes_rows_is_not_split():
    module = Lit()
    module.net = mlp(norm=True)
    with pytest.raises(PlanError, match="BatchNorm"):
        fit(module, Plan(micro_batch=2))


def test_lightning_is_not_imported():
    code = "import sys, truefit.task; sys.exit(any('lightning' in name.split('.')[0] for name in sys.modules))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0

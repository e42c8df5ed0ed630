"""Steps that reach beyond their module, against the library's own run."""

import lightning
import pytest
import torch
import torch.nn.functional as F
import transformers

from tests.attaching import toys
from tests.attaching.test_attached_lightning import loader, make_trainer
from tests.support import mlp
from truefit import Plan, TruefitError, attach

PLAN = Plan(micro_batch=12)


class Counter(lightning.Callback):
    count = 0


class Habit(lightning.LightningModule):
    def __init__(self, habit):
        super().__init__()
        self.net, self.unused = mlp(dtype=torch.float32), torch.nn.Linear(3, 3)
        self.habit, self.write, self.returned = habit, self.log, []

    def training_step(self, batch, index):
        (inputs, labels), habit = batch, self.habit
        if habit == "steps its scheduler":
            self.lr_schedulers().step()
        if habit == "freezes a layer":
            self.net[0].requires_grad_(index != 1)
        logits = self.net(inputs)
        if habit == "clips an activation's gradient":
            logits.register_hook(lambda gradient: gradient.clamp(-0.005, 0.005))
        self.write("size", logits.abs().mean(), on_epoch=True, batch_size=32)
        loss = F.cross_entropy(logits, labels * 0 - 100 if habit == "has no target" and index == 1 else labels)
        if habit == "counts on a callback":
            self.trainer.callbacks[0].count += 1
            loss = loss / self.trainer.callbacks[0].count
        if habit == "changes what it has logged":
            self.log("before", loss := loss.view(1))
            loss += 1
        return {"loss": loss, "note": f"{len(labels)} rows" if habit == "returns text" else ""}

    def on_train_batch_end(self, outputs, *_):
        self.returned.append(outputs["note"])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.3, weight_decay=0.1)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
@pytest.mark.parametrize(
    "habit",
    [
        "steps its scheduler",
        "freezes a layer",
        "clips an activation's gradient",
        "has no target",
        "counts on a callback",
        "changes what it has logged",
        "returns text",
    ],
)
def test_under_lightning(habit, tmp_path):
    found = []
    for is_attached in (False, True):
        trainer = make_trainer(
            tmp_path, max_epochs=1, accumulate_grad_batches=3, callbacks=[Counter()], gradient_clip_val=None
        )
        if is_attached:
            attach(trainer, plan=PLAN)
        trainer.fit(module := Habit(habit), loader(96))
        found.append(((module.state_dict(), trainer.callback_metrics), module.returned))
    torch.testing.assert_close(found[1][0], found[0][0], rtol=1e-5, atol=1e-6)
    assert found[1][1] == found[0][1]


class Adversarial(transformers.Trainer):
    """It looks at the loss first, and perturbs the embeddings along its gradient."""

    def training_step(self, model, inputs, num_items_in_batch=None):
        inputs = dict(self._prepare_inputs(inputs))
        with torch.no_grad():
            self.log({"clean": self.compute_loss(model.train(), inputs).item()})
        embedded = model.get_input_embeddings()(inputs.pop("input_ids"))
        (gradient,) = torch.autograd.grad(self.compute_loss(model, inputs | {"inputs_embeds": embedded}), embedded)
        (loss := 3 * self.compute_loss(model, inputs | {"inputs_embeds": embedded + 10 * gradient})).backward()
        return loss.detach()


class Bookkeeper(transformers.Trainer):
    def compute_loss(self, model, inputs, **options):
        self.data_collator.seen += 1
        loss = super().compute_loss(model, inputs, **options) / self.data_collator.seen
        self.state.log_history.append({"own": loss.item()})
        return loss


class Collator(transformers.DataCollatorWithPadding):
    seen = 0


def trainer_of(kind, folder):
    return kind(toys.bert(), toys.arguments(folder), Collator(toys.tokenizer()), toys.labelled(64))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Adversarial, Bookkeeper])
def test_under_transformers(kind, tmp_path):
    found = []
    for is_attached in (False, True):
        trainer = trainer_of(kind, tmp_path)
        if is_attached:
            attach(trainer, plan=PLAN)
        trainer.train()
        found.append((trainer.model.state_dict(), [toys.without_times(entry) for entry in trainer.state.log_history]))
    torch.testing.assert_close(found[1], found[0], rtol=1e-4, atol=1e-6)


@pytest.mark.slow
def test_a_gradient_of_the_returned_losss_gradient_is_refused(tmp_path):
    class Penalised(transformers.Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            torch.autograd.grad(self.compute_loss(model.train(), inputs), model.classifier.weight, create_graph=True)

    attach(trainer := trainer_of(Penalised, tmp_path), plan=PLAN)
    with pytest.raises(TruefitError, match="create_graph"):
        trainer.train()

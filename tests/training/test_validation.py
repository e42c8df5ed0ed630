import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader, default_collate

from tests.distributed.layouts import REPLICAS, STAGES
from tests.support import fit, make_task, mlp, plain_loop, points, sequences, tagger, token_loss
from truefit import ConfigError, DataError, EarlyStopping, Plan, Trainer, find_plan, load_weights


def evaluate(task, plan=None, **options):
    return Trainer(progress=False, device="cpu", **options).evaluate(task, plan)


@pytest.mark.parametrize("plan", [None, Plan(micro_batch=3)])
@pytest.mark.parametrize("batch_size", [1, 4, 10])
def test_every_row_counts_once(batch_size, plan):
    right = [1, 1, 0, 0, 1, 1, 0, 0, 1, 1]
    data = [(torch.tensor([0.0, 1.0]), label) for label in right]
    metrics = {
        "values": lambda out, y: out.argmax(1) == y,
        "mean": lambda out, y: (out.argmax(1) == y).float().mean(),
        "object": torchmetrics.Accuracy("multiclass", num_classes=2),
    }
    found = evaluate(make_task(nn.Identity(), data, data, batch_size=batch_size, metrics=metrics), plan)
    loss = F.cross_entropy(*default_collate(data)).item()
    assert found == pytest.approx({"loss": loss, "values": 0.6, "mean": 0.6, "object": 0.6})


@pytest.mark.parametrize("plan", [None, Plan(micro_batch=1)])
@pytest.mark.parametrize("batch_size", [2, 3])
def test_the_loss_is_weighted_by_tokens_across_batches(batch_size, plan):
    data = sequences([6, 6, 0, 0, 1, 2, 1])
    task = make_task(tagger(), data, data, loss=token_loss, batch_size=batch_size)
    tokens, labels = default_collate(data)
    assert evaluate(task, plan)["loss"] == pytest.approx(token_loss(task.model(tokens), labels).item(), rel=1e-12)


@pytest.mark.parametrize("options", [{}, {"memory": "100GB"}])
def test_batch_norm_is_split_in_validation_and_keeps_its_mode(options):
    task = make_task(mlp(norm=True, dropout=0.5), val_data=points())
    found = evaluate(task, Plan(micro_batch=2), **options)
    assert task.model[1][1].training
    inputs, labels = default_collate(points())
    assert found["loss"] == pytest.approx(F.cross_entropy(task.model.eval()(inputs), labels).item(), rel=1e-12)


def test_a_metric_that_cannot_be_added_up():
    with pytest.raises(ConfigError, match="one value for each sample"):
        evaluate(make_task(val_data=points(), metrics={"worst": lambda out, y: out.max()}))


def test_nothing_to_evaluate():
    with pytest.raises(ConfigError, match="val_data"):
        evaluate(make_task())


NEAR = points(64)
SETS = {"near": NEAR, "far": [(x, (y + 1) % 3) for x, y in NEAR[:40]]}  # what helps on one harms on the other


def named_task(sets=SETS, **options):
    metrics = {"accuracy": lambda out, y: out.argmax(1) == y}
    return make_task(mlp(), NEAR, sets, batch_size=32, metrics=metrics, **options)


def scores_of(model, rows=None):
    found = {}
    for name, data in SETS.items():
        inputs, labels = default_collate(data[:rows])
        found[f"{name}/loss"] = F.cross_entropy(output := model(inputs), labels).item()
        found[f"{name}/accuracy"] = (output.argmax(1) == labels).double().mean().item()
    return {"loss": found["near/loss"]} | found


@pytest.mark.parametrize("options", [{}, {"memory": "100GB"}])
def test_each_named_set_has_its_own_metrics(options):
    task = named_task({"near": SETS["near"], "far": DataLoader(SETS["far"], 32)})
    assert evaluate(task, Plan(micro_batch=16), **options) == pytest.approx(scores_of(task.model), rel=1e-12)
    assert evaluate(task, limit_val_batches=1) == pytest.approx(scores_of(task.model, 32), rel=1e-12)
    expected = scores_of(plain_loop(task)[0])
    trainer = Trainer(progress=False, device="cpu", **options)
    assert trainer.fit(task).metrics == pytest.approx(expected, rel=1e-12)
    assert [len(loader.dataset) for loader in trainer.val_dataloaders] == [64, 40]


def test_best_and_early_stopping_follow_a_named_set_across_a_resume(tmp_path):
    losses = [scores_of(plain_loop(named_task(), epochs)[0])["near/loss"] for epochs in (1, 2, 3)]
    assert losses == sorted(losses, reverse=True)
    for epochs in (2, 9):
        callbacks = [EarlyStopping(2, best="max near/loss")]
        run = fit(named_task(), max_epochs=epochs, run_dir=tmp_path, best="max near/loss", callbacks=callbacks)
    assert (run.epoch, load_weights(mlp(), tmp_path, "best")) == (3, 2)
    with pytest.raises(ConfigError, match="It has loss, near/loss, near/accuracy, far/loss"):
        fit(named_task(), callbacks=[EarlyStopping(best="max accuracy")])


@pytest.mark.parametrize(("mode", "name"), [("min", "near/loss"), ("max", "near/accuracy")])
def test_a_plateau_follows_the_first_set(mode, name):
    schedulers = []
    run = fit(named_task(scheduler=lambda o: schedulers.append(ReduceLROnPlateau(o, mode)) or schedulers[0]))
    assert schedulers[0].best == run.metrics[name]


def test_the_plan_is_sized_for_every_set():
    class Watched(list):
        def __getitem__(self, index):
            read.add(id(self))
            return super().__getitem__(index)

    read, sets = set(), {name: Watched(data) for name, data in SETS.items()}
    find_plan(named_task(sets), "100GB", device="cpu")
    assert read == set(map(id, sets.values()))


@pytest.mark.parametrize("plan", [STAGES, REPLICAS], ids=["stages", "replicas"])
def test_named_sets_on_several_ranks(on_ranks, plan):
    for found in on_ranks(plan, lambda: fit(named_task(), plan).metrics):
        assert found == pytest.approx(scores_of(plain_loop(named_task())[0]), rel=1e-12)


@pytest.mark.parametrize(
    ("sets", "cause"),
    [
        ({}, "Give each set a name"),
        ({0: NEAR}, "Give each set a name"),
        ({"a": NEAR, "b": []}, r"val_data\['b'\] is empty"),
        ({"a": NEAR, "b": DataLoader(NEAR, 100, drop_last=True)}, r"val_data\['b'\] has fewer"),
        ({"x": torch.ones(32, 4), "y": torch.ones(32)}, "columns"),
    ],
)
def test_bad_named_sets(sets, cause):
    with pytest.raises(DataError, match=cause):
        fit(named_task(sets))

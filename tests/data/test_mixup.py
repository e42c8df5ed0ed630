from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, default_collate

from tests.support import assert_same_state, fit, make_task, mlp, points, sgd
from truefit import Callback, ConfigError, DataError, Plan, Trainer, verify
from truefit.data import Mixup
from truefit.optim import Lamb, warmup_cosine

either_target = pytest.mark.parametrize("num_classes", [None, 3])


def mixed_task(mixup, **options):
    return make_task(**{"collate": mixup, "loss": mixup.loss, "metrics": {"accuracy": mixup.accuracy}} | options)


def lam_of(mixup):
    """The weight of the next draw, read from the inputs."""
    return mixup([(torch.tensor(1.0, dtype=torch.float64), 0), (torch.tensor(0.0, dtype=torch.float64), 1)])[0][0]


@either_target
@pytest.mark.parametrize("rows", [1, 2, 7])
def test_inputs_loss_and_accuracy_follow_the_formula(rows, num_classes):
    mixup, (x, y) = Mixup(2.0, num_classes), default_collate(points(rows))
    torch.manual_seed(0)
    lam = lam_of(mixup)
    torch.manual_seed(0)
    inputs, target = mixup(points(rows))
    logits, before = x[:, :3], [row - 1 for row in range(rows)]
    torch.testing.assert_close(inputs, lam * x + (1 - lam) * x[before])
    loss = lam * F.cross_entropy(logits, y) + (1 - lam) * F.cross_entropy(logits, y[before])
    torch.testing.assert_close(mixup.loss(logits, target), loss)
    top = logits.argmax(1)
    torch.testing.assert_close(mixup.accuracy(logits, target), lam * (top == y) + (1 - lam) * (top == y[before]))


@pytest.mark.parametrize("alpha", [0.2, 4])
def test_lam_has_the_moments_of_its_beta_distribution(alpha):
    torch.manual_seed(0)
    draws = torch.stack([lam_of(Mixup(alpha)) for _ in range(500)])
    assert draws.mean() == pytest.approx(0.5, abs=0.06)
    assert draws.var() == pytest.approx(1 / (4 * (2 * alpha + 1)), rel=0.2)


def test_alpha_zero_mixes_nothing():
    torch.testing.assert_close(Mixup(0)(points()), default_collate(points()), rtol=0, atol=0)


@either_target
@pytest.mark.parametrize("micro_batch", [None, 1, 2, 3, 4, 5, 6])
def test_every_micro_batch_makes_the_updates_of_a_plain_loop(micro_batch, num_classes):
    mixup, lams = Mixup(0.5, num_classes), {}

    def noting(samples):
        with torch.random.fork_rng([]):
            lams[len(samples)] = lam_of(mixup)
        return mixup(samples)

    run = fit(task := mixed_task(mixup, collate=noting), Plan(micro_batch=micro_batch))
    model = mlp()
    optimizer = sgd(model.parameters())
    for found, samples in zip(run.losses, (points()[:7], points()[7:]), strict=True):
        (x, y), lam = default_collate(samples), lams[len(samples)]
        logits = model(lam * x + (1 - lam) * x.roll(1, 0))
        loss = lam * F.cross_entropy(logits, y) + (1 - lam) * F.cross_entropy(logits, y.roll(1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        assert found == pytest.approx(loss.item(), rel=1e-12)
    assert lams[7] != lams[3]
    assert_same_state(task.model, model, 1e-12)


@either_target
def test_verify_passes(num_classes):
    report = verify(mixed_task(Mixup(0.5, num_classes), optimizer=Lamb), Plan(micro_batch=3, recompute=True))
    assert report.ok, report


def test_a_run_with_lamb_and_a_schedule_resumes_bit_for_bit(tmp_path):
    class Stop(Callback):
        def on_update(self, run):
            if run.steps == 3:
                run.stop()

    def task():
        recipe = {"optimizer": partial(Lamb, lr=0.05), "scheduler": partial(warmup_cosine, warmup_steps=2)}
        return mixed_task(Mixup(0.5), val_data=points(5, seed=2), shuffle=True, **recipe)

    plan = Plan(micro_batch=3)
    unbroken = fit(task(), plan, max_epochs=4)
    assert fit(task(), plan, max_epochs=4, run_dir=tmp_path, callbacks=[Stop()]).steps == 3
    resumed = fit(task(), plan, max_epochs=4, run_dir=tmp_path)
    assert resumed.losses == unbroken.losses
    assert_same_state(resumed.model, unbroken.model)


HELD_OUT = points(9, seed=2)
WAYS_IN = {
    "the task's collate": lambda: {"val_data": HELD_OUT},
    "inside a lambda": lambda: {"val_data": HELD_OUT, "collate": lambda samples: Mixup(8)(samples)},
    "the training loader's": lambda: {
        "val_data": HELD_OUT,
        "data": DataLoader(points(), 7, collate_fn=Mixup(8)),
        "collate": None,
    },
    "in a loader's worker": lambda: {"val_data": DataLoader(HELD_OUT, 4, num_workers=1)},
}


@pytest.mark.parametrize("options", WAYS_IN.values(), ids=WAYS_IN)
def test_validation_is_not_mixed(options):
    trainer = Trainer(max_epochs=2, progress=False, device="cpu")
    run = trainer.fit(mixed_task(Mixup(8), **options()), Plan(micro_batch=3))
    inputs, labels = default_collate(HELD_OUT)
    logits = run.model(inputs)
    accuracy = (logits.argmax(1) == labels).double().mean()
    assert run.metrics == pytest.approx({"loss": F.cross_entropy(logits, labels).item(), "accuracy": accuracy.item()})
    assert torch.equal(torch.cat([x for x, _ in trainer.val_dataloaders[0]]), inputs)
    assert run.losses == fit(mixed_task(Mixup(8)), Plan(micro_batch=3), max_epochs=2).losses


def test_its_own_collate_comes_first():
    samples = [{"image": x, "label": y} for x, y in points()]
    torch.manual_seed(0)
    found = Mixup(collate=lambda samples: tuple(default_collate(samples).values()))(samples)
    torch.manual_seed(0)
    torch.testing.assert_close(found, Mixup()(points()))


@pytest.mark.parametrize(
    ("sample", "cause"),
    [
        ({"x": torch.ones(2), "y": 0}, "collate="),
        ((torch.ones(2), "cat"), "collate="),
        ((torch.ones(2, dtype=torch.uint8), 0), "uint8"),
        ((torch.ones(2), 0.5), "one integer"),
        ((torch.ones(2), torch.tensor([0, 1])), "one integer"),
        ((torch.ones(2), -100), "-100"),
        ((torch.ones(2), 3), "num_classes is 3"),
    ],
)
def test_samples_that_cannot_be_mixed_are_refused(sample, cause):
    with pytest.raises(DataError, match=cause):
        Mixup(0.5, 3)([sample, sample])


@pytest.mark.parametrize(("name", "value"), [("alpha", -1), ("alpha", torch.nan), ("num_classes", 0), ("collate", 3)])
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(ConfigError, match=name):
        Mixup(**{name: value})

"""Each error names its cause, and the way out."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, IterableDataset

from tests.support import fit, make_task, mlp, points
from truefit import ConfigError, DataError, Plan, Trainer, find_plan, verify


class Nothing(IterableDataset):
    def __iter__(self):
        return iter(())


CASES = {
    "empty": (lambda: make_task(data=[]), DataError, "train_data is empty"),
    "empty validation": (lambda: make_task(val_data=[]), DataError, "val_data is empty"),
    "empty stream": (lambda: make_task(data=Nothing()), DataError, "train_data is empty"),
    "all dropped": (lambda: make_task(data=DataLoader(points(3), 7, drop_last=True)), DataError, "drop_last"),
    "iterator": (lambda: make_task(data=iter(points())), DataError, "only once"),
    "ragged": (lambda: make_task(data=[(torch.ones(n), 0) for n in (4, 5)]), DataError, "collate"),
    "no pair": (lambda: make_task(data=[(*point, 0) for point in points()]), DataError, "step="),
    "no scalar": (lambda: make_task(loss=lambda out, y: out.sum(1)), ConfigError, r"scalar.*\.mean\(\)"),
    "a float": (lambda: make_task(loss=lambda out, y: 1.0), ConfigError, "scalar"),
    "no loss": (lambda: make_task(loss=None), ConfigError, "no loss"),
    "loss class": (lambda: make_task(loss=torch.nn.CrossEntropyLoss), ConfigError, "instance"),
    "loss and step": (lambda: make_task(loss=F.mse_loss, step=max), ConfigError, "not both"),
    "frozen": (lambda: make_task(mlp().requires_grad_(False)), ConfigError, "nothing to train"),
    "detached": (lambda: make_task(loss=lambda out, y: out.detach().mean()), ConfigError, "nothing to train"),
    "other model": (lambda: make_task(optimizer=lambda _: torch.optim.SGD(mlp().parameters())), ConfigError, "none of"),
    "optimizer object": (lambda: make_task(optimizer=torch.optim.SGD(mlp().parameters())), ConfigError, "none of"),
    "batch size": (lambda: make_task(batch_size=0), ConfigError, "batch_size"),
}
USES = {
    "fit": fit,
    "fit in micro-batches": lambda task: fit(task, Plan(micro_batch=2)),
    "verify": lambda task: verify(task, Plan(micro_batch=2)),
    "fit in a budget": lambda task: fit(task, memory="100GB"),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("case", CASES)
def test_a_bad_task(case, use):
    if (case, use) == ("empty validation", "verify"):
        use = "fit"
    build, error, cause = CASES[case]
    with pytest.raises(error, match=cause):
        USES[use](build())


@pytest.mark.parametrize(
    "options",
    [{"memory": "lots"}, {"max_epochs": -1}, {"device": "tpu9"}, {"limit_val_batches": 1.5}, {"callbacks": [print]}],
)
def test_a_bad_trainer_argument(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        Trainer(**options)


def test_something_else_in_place_of_a_task_or_a_plan():
    with pytest.raises(ConfigError, match="Task"):
        find_plan(mlp())
    with pytest.raises(ConfigError, match=r"Plan\(micro_batch=8\)"):
        fit(make_task(), {"micro_batch": 2})

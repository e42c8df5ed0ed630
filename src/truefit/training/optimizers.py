"""What a run does for a schedule-free optimizer, and for a ready one that an earlier run has stepped."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.optim import Optimizer

from truefit.core.absent import is_absent
from truefit.core.optimizers import optimizers_in, parameters_of, set_mode, settings_of, with_modes
from truefit.memory.disk_copy import DiskCopy
from truefit.task import Task, ready_schedulers

_Settings = list[dict[str, Any]]
# By optimizer: its last run's folder, its groups before and after that run, and its schedulers' states before it.
_EARLIER: WeakKeyDictionary[Optimizer, tuple[Path, _Settings, _Settings, _Settings]] = WeakKeyDictionary()


@contextmanager
def eval_weights(optimizer: Optimizer, parameters: Mapping[str, Tensor]) -> Iterator[Mapping[str, Tensor]]:
    """Inside, the weights are those of `optimizer.eval()`. It yields the ones that training goes on from.

    `train()` gives those back only up to rounding, so a run would depend on how often it is validated or saved.
    """
    moved = {p for each in with_modes(optimizer) for p in parameters_of(each) if p.requires_grad or each.state.get(p)}
    kept = DiskCopy({name: p for name, p in parameters.items() if p in moved and not is_absent(p)})
    set_mode(optimizer, training=False)
    try:
        yield kept
    finally:
        back_to_training(optimizer, parameters, kept)


def back_to_training(optimizer: Optimizer, parameters: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> None:
    set_mode(optimizer, training=True)
    for name in weights:
        if not is_absent(parameters[name]):
            parameters[name].data.copy_(weights[name])


@contextmanager
def rewound(task: Task, optimizer: Optimizer, run_dir: Path) -> Iterator[None]:
    """Around a run. If this optimizer made the checkpoints in `run_dir`, it is first set as it was at that start.

    A resume compares rates and schedules as they were built. What the user has changed since stays, and is noticed.
    """
    key, schedulers = optimizers_in(optimizer)[0], [s for s in ready_schedulers(task) if hasattr(s, "state_dict")]
    folder, first, last, states = _EARLIER.get(key, (None, [], [], []))
    if folder == run_dir.resolve() and any(run_dir.glob("checkpoints/step-*")):
        for group, before, after in zip(optimizer.param_groups, first, last, strict=False):
            for name in [name for name in after if name in group and repr(group[name]) == repr(after[name])]:
                if name in before:
                    group[name] = before[name]
                else:
                    del group[name]
        for scheduler, state in zip(schedulers, states, strict=False):
            if state.keys() == scheduler.state_dict().keys():
                scheduler.load_state_dict(state)
    first, states = copy.deepcopy((settings_of(optimizer), [scheduler.state_dict() for scheduler in schedulers]))
    try:
        yield
    finally:
        _EARLIER[key] = run_dir.resolve(), first, copy.deepcopy(settings_of(optimizer)), states

"""The Task: what is learned."""

import copy
import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import KW_ONLY, dataclass
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ConstantLR, LRScheduler, ReduceLROnPlateau
from torch.utils.data import DataLoader, IterableDataset

from truefit.batches.batch_dim import BatchDim, check_batch_dim
from truefit.core.arguments import flag, optional_whole_number, positive_number, whole_number
from truefit.core.errors import ConfigError, DataError
from truefit.core.optimizers import (
    as_optimizer,
    as_scheduler,
    copy_of,
    name_of,
    optimizers_in,
    parameters_of,
    schedulers_in,
    set_mode,
    settings_kept,
    with_modes,
)
from truefit.core.protocols import is_map_style, is_metric_object, roots_of
from truefit.integrations.lightning.reading import task_arguments
from truefit.integrations.lightning.run_info import RunInfo
from truefit.integrations.lightning.steps import Recipe

_EXAMPLES = {
    "loss": "loss=F.cross_entropy",
    "step": "step=lambda model, batch: model(**batch).loss",
    "collate": "collate=torch.utils.data.default_collate",
}
_A_SCHEDULER = "For example: scheduler=lambda optimizer: StepLR(optimizer, 100)"


@dataclass(eq=False, repr=False)
class Task:
    """What is learned: the model, data, loss, optimizer, batch size and seed.

    Attributes:
        model: any module. If it is in eval mode, `fit` calls `train()`; otherwise its submodules keep their modes.
        train_data: a map-style data set, a sequence, an iterable or a DataLoader.
        val_data: the same, for validation. A mapping gives several sets by name, with metrics like "name/loss".
        loss: `loss(output, target)` for batches `(x, y)`, where `output` is `model(x)` or its `.logits`.
            For a batch of graphs, `x` is the batch and `y` its `.y`.
            With neither `loss` nor `step`, a mapping batch goes to `model(**batch).loss`.
        step: `step(model, batch)`, which returns the loss, `(total, count)`, or a dict of "loss" and numbers to log.
        optimizer: an optimizer, a list of them, or a function from the list of trainable parameters to either.
            Default: AdamW with a rate of 1e-3.
        scheduler: optimizer → scheduler. It is also given `total_steps` if it has a parameter of that name.
            Or a ready scheduler of a ready optimizer. Or a list: of ready ones, or of a function for each optimizer.
        batch_size: samples in one update. Default: the loader's, else 32.
        shuffle: default: the loader's, else True. The order depends on `seed` and the epoch alone.
        collate: list of samples → batch. It sees the whole batch of an update.
        clip_norm: the limit on the global gradient norm.
        metrics: name → `fn(output, target)` with one value for each sample or target, or a torchmetrics-style object.
        scheduler_interval: whether the scheduler steps after each "update" or "epoch".
        batch_dim: the dimension of a batch's tensors that has its rows: 1 for time-first sequences. A tuple or a dict
            gives one for each part of the batch.
        seed: seeds the model's random draws, the order of the data and its augmentation.
        weights: for a model on the meta device, the safetensors file or folder that holds its values.
        default_steps: the updates in a run whose Trainer has no limit. Default: one epoch.
        recipe: set by `Task.of` for a module with steps of its own.
    """

    model: nn.Module
    train_data: Any
    val_data: Any = None
    _: KW_ONLY
    loss: Callable[[Any, Any], Tensor] | None = None
    step: Callable[[Any, Any], Any] | None = None
    optimizer: Callable[[list[nn.Parameter]], Any] | Optimizer | Sequence[Optimizer] | None = None
    scheduler: Any = None
    batch_size: int | None = None
    shuffle: bool | None = None
    collate: Callable[[list[Any]], Any] | None = None
    clip_norm: float | None = None
    metrics: Mapping[str, Any] | None = None
    scheduler_interval: str = "update"
    batch_dim: BatchDim = 0
    seed: int = 0
    weights: str | PathLike[str] | None = None
    default_steps: int | None = None
    recipe: Recipe | None = None

    @staticmethod
    def of(
        module: nn.Module,
        datamodule: Any = None,
        *,
        clip_norm: float | None = None,
        seed: int = 0,
        batch_dim: BatchDim = 0,
    ) -> "Task":
        """The Task of a module that carries its own recipe. It is recognised by its methods.

        A parity model has `get_optimizer`, `get_dataloader` and `get_loss_function`. A Lightning-style one has
        `training_step`, `configure_optimizers` and `train_dataloader`, and its `prepare_data` and `setup` run now.
        The loaders of `datamodule` win over the module's. A DataLoader in its place is the training data.
        """
        return Task(module, **task_arguments(module, datamodule), clip_norm=clip_norm, seed=seed, batch_dim=batch_dim)

    def __post_init__(self) -> None:
        if not isinstance(self.model, nn.Module):
            raise ConfigError(f"model must be a torch.nn.Module, not {type(self.model).__name__}.")
        if self.loss is not None and self.step is not None:
            raise ConfigError("A Task takes loss or step, not both: step computes the loss itself.")
        for name, example in _EXAMPLES.items():
            if (value := getattr(self, name)) is not None and not callable(value):
                raise ConfigError(f"{name} must be a function, not {type(value).__name__}. For example: {example}")
        if isinstance(self.loss, type):
            raise ConfigError(f"loss is the class {self.loss.__name__}. Pass an instance: {self.loss.__name__}().")
        _check_schedulers(self, _ready_optimizers(self))
        if self.scheduler_interval not in ("update", "epoch"):
            raise ConfigError(f'scheduler_interval must be "update" or "epoch", not {self.scheduler_interval!r}.')
        self.batch_size = optional_whole_number("batch_size", self.batch_size)
        self.default_steps = optional_whole_number("default_steps", self.default_steps)
        self.seed = whole_number("seed", self.seed, least=0)
        self.batch_dim = check_batch_dim(self.batch_dim)
        if self.weights is not None and not isinstance(self.weights, str | PathLike):
            raise ConfigError(f"weights must be the path of safetensors files, not {type(self.weights).__name__}.")
        if self.shuffle is not None:
            flag("shuffle", self.shuffle)
        if self.clip_norm is not None:
            self.clip_norm = positive_number("clip_norm", self.clip_norm)
        if self.recipe is not None and self.metrics:
            raise ConfigError("The metrics of a Lightning-style module are what it logs. Log them in validation_step.")
        _check_metrics(self.metrics)
        _check_data("train_data", self.train_data)
        _check_validation(self)

    def __repr__(self) -> str:
        return f"Task({type(self.model).__name__} on {type(self.train_data).__name__})"


def as_task(task: Any, datamodule: Any = None) -> Task:
    """A Task, or what `Task.of` takes."""
    if not isinstance(task, Task):
        return Task.of(task, datamodule)
    if datamodule is not None:
        raise ConfigError("A Task has its data already. Leave the datamodule out, or give it to Task.of.")
    return task


def validation_sets(task: Task) -> dict[str, Any]:
    """By name. A single one has the empty name."""
    if isinstance(task.val_data, Mapping):
        return dict(task.val_data)
    return {} if task.val_data is None else {"": task.val_data}


def following(task: Task, run_info: RunInfo) -> AbstractContextManager[None]:
    """Inside, a module that asks its trainer about the run is told of this one."""
    return task.recipe.following(run_info) if task.recipe else nullcontext()


def attached(task: Task) -> AbstractContextManager[None]:
    """For whole updates: a recomputed `forward` runs after the step has returned, and may read `self.global_step`."""
    return task.recipe.attached() if task.recipe else nullcontext()


def build_optimizer(task: Task) -> Optimizer:
    parameters = [p for p in task.model.parameters() if p.requires_grad]
    if not parameters:
        raise ConfigError(
            "There is nothing to train: the model has no parameter with requires_grad=True. "
            "Unfreeze the part that should learn, or add an adapter."
        )
    given = torch.optim.AdamW(parameters, lr=1e-3) if task.optimizer is None else task.optimizer
    optimizer = as_optimizer(given(parameters) if callable(given) else given)
    held = set(parameters_of(optimizer))
    if held.isdisjoint(parameters):
        raise ConfigError(
            "There is nothing to train: the optimizer holds none of this model's trainable parameters. Build it from "
            "this model, after any step that copies it or replaces its parameters, or from the list that it is given."
        )
    own = {parameter for root in roots_of(task).values() for parameter in root.parameters()}
    for each in optimizers_in(optimizer):
        # Another network may have an optimizer of its own. One that mirrors what none trains is of a copy.
        theirs = parameters_of(each)
        if theirs and own.isdisjoint(theirs) and _shapes(theirs) <= _shapes(set(parameters) - held):
            raise ConfigError(
                f"{name_of(each)} holds none of this model's parameters, but others like those that no optimizer "
                "holds. It seems to be built on another copy of the model. Build it from this one."
            )
        closure = inspect.signature(type(each).step).parameters.get("closure")
        if closure is not None and closure.default is closure.empty:
            raise ConfigError(
                f"{name_of(each)} evaluates the loss several times in one step, and truefit computes one "
                "gradient for each update. Use an optimizer whose step() needs no closure."
            )
    return optimizer


def spare_optimizer(task: Task) -> Optimizer:
    """One to step in a trial, in train mode. It is a copy if the Task has or returns the user's own."""
    again, optimizer = build_optimizer(task), build_optimizer(task)
    if set(optimizers_in(optimizer)) & set(optimizers_in(again)):
        optimizer = copy_of(optimizer, shared=task.model.modules())
    weights = {p: p.detach().clone() for each in with_modes(optimizer) if each.state for p in parameters_of(each)}
    set_mode(optimizer, training=True)
    for parameter, values in weights.items():  # `train` has moved them, and would do so again for each copy
        parameter.data.copy_(values)
    return optimizer


def outside_parameters(task: Task, optimizer: Optimizer) -> list[Tensor]:
    """Those that the optimizer trains beside the model's."""
    own = set(task.model.parameters())
    return [parameter for parameter in parameters_of(optimizer) if parameter not in own]


def build_scheduler(task: Task, optimizer: Optimizer, total_steps: Callable[[], int]) -> Any:
    """The task's scheduler, or None. `total_steps` is called only if the scheduler asks: it may read the data."""
    entries, targets = _listed(task.scheduler), optimizers_in(optimizer)
    if not isinstance(task.scheduler, list | tuple):
        targets = [optimizer]
    elif any(map(callable, entries)) and len(entries) != len(targets):
        raise ConfigError(
            f"scheduler is a list of {len(entries)} for {name_of(optimizer)}. Give one function or None for each "
            "optimizer, in their order, or a single function for all."
        )
    schedulers = []
    for number, entry in enumerate(entries):
        if callable(entry):
            asks = "total_steps" in inspect.signature(entry).parameters
            for built in _listed(entry(targets[number], **{"total_steps": total_steps()} if asks else {})):
                if not hasattr(built, "step"):
                    raise ConfigError(f"scheduler returned {type(built).__name__}. {_A_SCHEDULER}")
                schedulers.append(built)
        elif entry is not None:
            schedulers.append(_attached_to_its_optimizer(entry))
    return as_scheduler(schedulers)


def spare_scheduler(task: Task, spare: Optimizer, total_steps: int) -> Any:
    """The scheduler of a `spare_optimizer`. A ready one is copied, and another of the user's optimizer left out."""
    ready, targets = _ready_optimizers(task), [*optimizers_in(spare), spare]
    with settings_kept(ready):  # a function may build on them, and not on what it is given
        built = schedulers_in(build_scheduler(task, spare, lambda: total_steps))
    shared: list[Any] = list(task.model.modules())
    memo = {id(each): each for each in shared} | dict(zip(map(id, ready), targets, strict=False))
    for scheduler in ready_schedulers(task):
        built[built.index(scheduler)] = _attached_to_its_optimizer(copy.deepcopy(scheduler, memo))
    return as_scheduler([each for each in built if getattr(each, "optimizer", spare) in targets])


def ready_schedulers(task: Task) -> list[Any]:
    return [entry for entry in _listed(task.scheduler) if entry is not None and not callable(entry)]


def _attached_to_its_optimizer(scheduler: Any) -> Any:
    """torch's constructors wrap the optimizer's `step`. A copy or a worker's has lost that, and `step` would warn."""
    wraps = isinstance(scheduler, LRScheduler) and not isinstance(scheduler, ReduceLROnPlateau)
    if wraps and "step" not in vars(scheduler.optimizer):
        ConstantLR(scheduler.optimizer, factor=1.0)
    return scheduler


def _ready_optimizers(task: Task) -> list[Optimizer]:
    return [] if task.optimizer is None or callable(task.optimizer) else optimizers_in(as_optimizer(task.optimizer))


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _shapes(parameters: Iterable[Tensor]) -> Counter[torch.Size]:
    return Counter(parameter.shape for parameter in parameters if not nn.parameter.is_lazy(parameter))


def _check_schedulers(task: Task, optimizers: list[Optimizer]) -> None:
    for scheduler in ready_schedulers(task):
        name = type(scheduler).__name__
        if not hasattr(scheduler, "step"):
            raise ConfigError(f"scheduler must be a function or a scheduler, not {name}. {_A_SCHEDULER}")
        bound = getattr(scheduler, "optimizer", None)
        if not optimizers or not (bound is None or bound in optimizers):
            raise ConfigError(
                f"scheduler is a ready {name}, and the Task was not given the optimizer that it was built on. "
                f"Pass that object as optimizer, or give a function. {_A_SCHEDULER}"
            )


def _check_metrics(metrics: Any) -> None:
    if metrics is None:
        return
    if not hasattr(metrics, "items"):
        raise ConfigError('metrics must map names to metrics, like {"accuracy": lambda out, y: out.argmax(1) == y}.')
    for name, metric in metrics.items():
        if name == "loss":
            raise ConfigError('metrics has one named "loss", which is taken by the validation loss. Rename it.')
        if not callable(metric) and not is_metric_object(metric):
            raise ConfigError(f"metrics[{name!r}] must be fn(output, target), or have update, compute and reset.")


def _check_validation(task: Task) -> None:
    sets = validation_sets(task)
    if isinstance(task.val_data, Mapping):
        if not sets or not all(isinstance(name, str) and name for name in sets):
            raise DataError(f'val_data has the keys {list(sets)}. Give each set a name: {{"news": ..., "code": ...}}.')
        if not hasattr(task.train_data, "ndim") and all(hasattr(data, "ndim") for data in sets.values()):
            raise DataError(
                "val_data is a mapping of arrays, which would each be a validation set. "
                "If they are the columns of one, pass StackDataset(**columns)."
            )
    for name, data in sets.items():
        _check_data(f"val_data[{name!r}]" if name else "val_data", data)


def _check_data(name: str, data: Any) -> None:
    if isinstance(data, DataLoader):
        data = data.dataset
    if isinstance(data, str | bytes | Mapping) or not (is_map_style(data) or isinstance(data, Iterable)):
        raise DataError(
            f"{name} must be a data set, a sequence of samples, an iterable or a DataLoader, not {type(data).__name__}."
        )
    if isinstance(data, Iterator) and not isinstance(data, IterableDataset):
        raise DataError(
            f"{name} is an iterator, which can be read only once; planning, epochs and resuming each read the data "
            "again. Pass a list, or an IterableDataset whose __iter__ starts afresh."
        )
    if is_map_style(data) and len(data) == 0:
        raise DataError(f"{name} is empty. Check the path, split or filter that built it.")
    if isinstance(data, tuple) and len(data) == 2 and all(getattr(part, "ndim", 0) for part in data):
        raise DataError(f"{name} is a pair of arrays, which would be two samples. Pass TensorDataset(x, y).")

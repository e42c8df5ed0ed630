"""Kinds of object that are known by what they have, and not by their class."""

from collections.abc import Callable
from os import PathLike
from typing import Any, Protocol

from torch import Tensor, nn
from torch.utils.data import IterableDataset


class TaskLike(Protocol):
    """So much of a Task as this layer needs."""

    model: nn.Module
    loss: Callable[[Any, Any], Tensor] | None
    step: Callable[[Any, Any], Any] | None
    weights: str | PathLike[str] | None
    seed: int


def roots_of(task: TaskLike) -> dict[str, nn.Module]:
    """The model, and the loss if it is a module."""
    return {"model": task.model} | ({"loss": task.loss} if isinstance(task.loss, nn.Module) else {})


def is_map_style(data: Any) -> bool:
    return not isinstance(data, IterableDataset) and hasattr(data, "__getitem__") and hasattr(data, "__len__")


def is_metric_object(metric: Any) -> bool:
    return all(hasattr(metric, method) for method in ("update", "compute", "reset"))

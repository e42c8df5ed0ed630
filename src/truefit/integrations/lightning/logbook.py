"""What `self.log` is given."""

from numbers import Real
from typing import Any, NamedTuple

from torch import Tensor

from truefit.core.errors import ConfigError
from truefit.core.protocols import is_metric_object

_REDUCTIONS = ("mean", "sum", "max", "min")


class Entry(NamedTuple):
    """`weight` is the `batch_size` that was logged with the value, if one was."""

    value: Any
    reduction: str = "mean"
    weight: float | None = None


class Logbook:
    """The values and the metric objects of one call into a module."""

    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        self.objects: dict[str, Any] = {}
        self.collections: list[Any] = []

    def log(self, name: str, value: Any, *_: Any, reduce_fx: Any = "mean", batch_size: Any = None, **__: Any) -> None:
        if is_metric_object(value):
            self.objects[name] = value
            return
        if not is_number(value):
            raise ConfigError(f"self.log({name!r}, ...) takes one number or a metric object. Reduce it with .mean().")
        reduction = str(getattr(reduce_fx, "__name__", reduce_fx)).lower().replace("avg", "mean")
        if reduction not in _REDUCTIONS:
            raise ConfigError(f"self.log({name!r}, reduce_fx={reduction}) must reduce by {', '.join(_REDUCTIONS)}.")
        # The step may go on to change its tensor in place, as in `loss += penalty`.
        self.entries[name] = Entry(value.clone() if isinstance(value, Tensor) else value, reduction, batch_size)

    def log_dict(self, dictionary: Any, *_: Any, **options: Any) -> None:
        if is_metric_object(dictionary):
            self.collections.append(dictionary)
        else:
            for name, value in dictionary.items():
                self.log(name, value, **options)

    def note_result(self, result: Any) -> None:
        """The entry "loss" is the loss that `validation_step` returned, or else the one that it logged."""
        named = result if hasattr(result, "items") else {"loss": result}
        returned = {name: Entry(value) for name, value in named.items() if is_number(value)}
        candidates = {**returned, **self.entries}
        for name in ("loss", "val_loss", *(name for name in candidates if "loss" in str(name).lower())):
            if name in candidates:
                self.entries["loss"] = candidates[name]
                return


def is_number(value: Any) -> bool:
    return isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)

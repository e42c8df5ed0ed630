"""Calling the methods of a Lightning-style module, as a Task's step."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from truefit.core.errors import ConfigError
from truefit.core.protocols import is_metric_object
from truefit.core.state import Attributes
from truefit.integrations.lightning.hooks import defines, takes
from truefit.integrations.lightning.logbook import Logbook, is_number
from truefit.integrations.lightning.run_info import RunInfo
from truefit.integrations.lightning.stand_in import TrainerStandIn, lent

# Split calls watch context variables, so a module that logs in its `forward` is seen to need the whole batch.
_LOGS: ContextVar[dict[str, Any] | None] = ContextVar("logs", default=None)


class Recipe:
    """A module's own steps. The module has `log` and `trainer` from here only while it is being called.

    The Engine runs a step on micro-batches, on a few rows to probe or check it, and again after a failure. So
    every call works on copies of the metric objects' state, which count only if the caller keeps them.

    Attributes:
        has_run: whether a Trainer has said which run this is.
    """

    def __init__(self, module: nn.Module, datamodule: Any) -> None:
        self.module: Any = module
        self.trainer = TrainerStandIn(datamodule)
        self.has_run = False
        self._with_index = {
            name: _takes_index(module, name) for name in ("training_step", "validation_step") if defines(module, name)
        }
        self.take_stock()

    def take_stock(self) -> None:
        """Finds the metric objects and the nested LightningModules, which `setup` may have added to."""
        modules = list(self.module.modules())
        held = (value for module in modules for value in (module, *vars(module).values()))
        self._metrics = list({id(v): v for v in held if is_metric_object(v) and hasattr(v, "__dict__")}.values())
        self._nested = [module for module in modules[1:] if "_trainer" in vars(module)]

    @property
    def run_info(self) -> RunInfo:
        assert self.trainer.run_info is not None
        return self.trainer.run_info

    @contextmanager
    def following(self, run_info: RunInfo) -> Iterator[None]:
        before = self.trainer.run_info, self.has_run
        self.trainer.run_info, self.has_run = run_info, True
        try:
            yield
        finally:
            self.trainer.run_info, self.has_run = before

    @contextmanager
    def attached(self, book: Logbook | None = None) -> Iterator[None]:
        """With no `book`, what is logged goes to the training step that is running, if one is."""
        module, trainer = self.module, self.trainer
        shared = {"log": book.log if book else _log, "log_dict": book.log_dict if book else _log_dict}
        own: dict[str, Any] = dict(shared)
        if "_trainer" in vars(module):  # Lightning's properties read it
            own |= {"_trainer": trainer, "optimizers": lambda *_, **__: next(iter(trainer.optimizers), [])}
        else:
            counts = {"global_step": trainer.global_step, "current_epoch": trainer.current_epoch}
            own |= {"trainer": trainer} | {name: counts[name] for name in counts if not hasattr(module, name)}
        children = dict(module.named_children())
        with ExitStack() as stack:
            stack.enter_context(lent(module, {name: value for name, value in own.items() if name not in children}))
            for nested in self._nested:
                stack.enter_context(lent(nested, shared | {"_trainer": trainer}))
            yield

    def step(self, model: nn.Module, batch: Any) -> Tensor | dict[str, Any]:
        """The Task's step. In eval mode it serves the probes that measure a validation."""
        if not model.training and "validation_step" in self._with_index:
            self.validate(batch, 0)
            return torch.zeros(())
        logs: dict[str, Any] = {}
        with self._on_copies(self._metrics), self.attached(), _logging_to(logs):
            for metric in self._metrics:
                if "validate_args" in vars(metric):  # torchmetrics' checks look across rows, which rules out a split
                    metric.validate_args = False
            result = self._call("training_step", batch, self.run_info.position().batch)
        loss = result.get("loss") if isinstance(result, Mapping) else result
        if not isinstance(loss, Tensor):
            given = f"the keys {', '.join(map(str, result))}" if isinstance(result, Mapping) else type(result).__name__
            raise ConfigError(
                f'training_step must return the loss tensor, or a dict with "loss", and it returned {given}. '
                "To leave batches out, filter them in the loader."
            )
        return {"terms/loss" if name == "loss" else name: value for name, value in logs.items()} | {"loss": loss}

    def validate(self, batch: Any, index: int) -> tuple[Logbook, Callable[[], None]]:
        """What `validation_step` logs, and a function that keeps what it did to attributes and metric objects."""
        book, holders = Logbook(), self._holders()
        with self._on_copies(holders):
            with self.attached(book):
                book.note_result(self._call("validation_step", batch, index))
            return book, Attributes(holders).restore

    def call_hook(self, name: str) -> Logbook:
        book = Logbook()
        if defines(self.module, name):
            with self.attached(book):
                getattr(self.module, name)()
        return book

    @contextmanager
    def undone_on_failure(self) -> Iterator[None]:
        """For a validation, which starts again under a tighter plan if memory runs out."""
        before = Attributes(self._holders())
        try:
            yield
        except BaseException:
            before.restore()
            raise

    def _holders(self) -> list[Any]:
        return [*self.module.modules(), *(metric for metric in self._metrics if not isinstance(metric, nn.Module))]

    @contextmanager
    def _on_copies(self, holders: list[Any]) -> Iterator[None]:
        before = Attributes(holders)
        try:
            for metric in self._metrics:  # they add to their tensors in place
                table = vars(metric)
                table.update({name: value.clone() for name, value in table.items() if isinstance(value, Tensor)})
            yield
        finally:
            before.restore()

    def _call(self, name: str, batch: Any, index: int) -> Any:
        method = getattr(self.module, name)
        return method(batch, index) if self._with_index[name] else method(batch)


def _takes_index(module: nn.Module, name: str) -> bool:
    method = getattr(module, name)
    signature = inspect.signature(method)
    if "dataloader_iter" in signature.parameters or not (takes(method, None) or takes(method, None, 0)):
        raise ConfigError(
            f"{type(module).__name__}.{name}{signature} must take (batch) or (batch, batch_idx): "
            "truefit gives it one batch of one loader, for one optimizer."
        )
    return takes(method, None, 0)


@contextmanager
def _logging_to(logs: dict[str, Any]) -> Iterator[None]:
    token = _LOGS.set(logs)
    try:
        yield
    finally:
        _LOGS.reset(token)


def _log(name: str, value: Any, *_: Any, **__: Any) -> None:
    """A metric object gives its value on this batch, if it has been called with it, as in Lightning."""
    value = getattr(value, "_forward_cache", None) if is_metric_object(value) else value
    if (logs := _LOGS.get()) is not None and is_number(value):
        logs[name] = value.detach().clone() if isinstance(value, Tensor) else value  # `loss += penalty` may follow


def _log_dict(dictionary: Any, *_: Any, **__: Any) -> None:
    for name, value in dictionary.items():
        _log(name, value)

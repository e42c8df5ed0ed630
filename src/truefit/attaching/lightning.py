"""Lightning's Trainer. The Engine runs the module's steps, inside the strategy's autocast and DDP."""

import inspect
import math
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from truefit.attaching.attachment import Attachment, Job, settings_of
from truefit.attaching.libraries import LIGHTNING, derives_from, refuse
from truefit.attaching.step import Forward, deferred
from truefit.core.outside import is_library, package_of
from truefit.integrations.lightning.stand_in import lent
from truefit.planner.budget_guard import STEPS_IF_UNKNOWN

_STEPS = ("training_step", "validation_step", "test_step", "predict_step")


class LightningAttachment(Attachment):
    """It is no callback, so Lightning's checkpoints hold nothing of it."""

    def __init__(self, trainer: Any, *options: Any) -> None:
        super().__init__(trainer, *options)
        _refuse_strategy(trainer.strategy)
        if trainer.lightning_module is not None:
            _refuse_manual_optimization(trainer.lightning_module)
        self._override(trainer.strategy, "connect", self._connect)
        for name in _STEPS:
            self._override(trainer.strategy, name, partial(self._around, name))
        for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
            self._set(loop, "inference_mode", False)  # it hides the operators that checks follow. no_grad stands in

    def _connect(self, method: Callable[..., Any], module: Any) -> Any:
        """The first that the Trainer shows of its module."""
        if self._trainer.state.fn == "fit":
            _refuse_manual_optimization(module)
        return method(module)

    def _around(self, name: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        module = self._trainer.lightning_module
        own = getattr(module, name)
        if "dataloader_iter" in inspect.signature(own).parameters:
            refuse(f"a {name} that takes dataloader_iter", "Have it take the batch.")
        step = self._training_step if name == "training_step" else partial(self._evaluation_step, name)
        with lent(module, {name: partial(step, own)}):
            return method(*args, **kwargs)

    def _training_step(self, own: Callable[..., Any], batch: Any, *args: Any) -> Any:
        trainer, extras = self._trainer, list[dict[str, Any]]()
        _refuse_manual_optimization(trainer.lightning_module)

        def forward(batch: Any) -> Any:
            result = own(batch, *args)
            if not isinstance(result, Mapping) or "loss" not in result:
                return result
            deferred(extras.append)({name: value for name, value in result.items() if name != "loss"})
            return result["loss"]

        job = self._job("training_step", own, forward, batch, None)
        updates, scaler = trainer.estimated_stepping_batches, getattr(trainer.precision_plugin, "scaler", None)
        if 0 < updates < math.inf:
            job.steps = int(updates - trainer.global_step) * trainer.accumulate_grad_batches
        job.optimizer = next(iter(trainer.optimizers), None)
        job.scale = (scaler.get_scale() if scaler else 1.0) / trainer.accumulate_grad_batches
        job.keeps_gradients = True  # Lightning clears them after the step
        loss = self._run(job)
        return {"loss": loss, **extras[0]} if extras else loss

    def _evaluation_step(self, name: str, own: Callable[..., Any], batch: Any, *args: Any) -> Any:
        job = self._job(name, own, lambda batch: own(batch, *args), batch, (name, *args[1:]))  # by loader
        job.steps, job.is_on_all_ranks = 1, False
        return self._run(job)

    def _job(self, name: str, own: Callable[..., Any], forward: Forward, batch: Any, kind: Any) -> Job:
        trainer, module = self._trainer, self._trainer.lightning_module
        loggers = [each for each in module.modules() if derives_from(each, "LightningModule", *LIGHTNING)]
        contexts = [lent(each, {"log": deferred(each.log), "print": deferred(each.print)}) for each in loggers]
        contexts += [lent(module, {name: own}), lent(trainer, {"_loggers": [*map(_Deferring, trainer.loggers)]})]
        contexts += [lent(each, aliases) for each in module.modules() if (aliases := _deferred_aliases(each, loggers))]
        beside = (trainer.datamodule, *trainer.callbacks)
        holders = [(each, ()) for each in beside if each is not None and not is_library(package_of(type(each)))]
        settings = settings_of(trainer.optimizers, (config.scheduler for config in trainer.lr_scheduler_configs))
        return Job(
            forward,
            batch,
            kind,
            {"model": module},
            STEPS_IF_UNKNOWN,
            holders=[*holders, *settings],
            contexts=[*contexts],
        )


def _deferred_aliases(module: Any, loggers: list[Any]) -> dict[str, Any]:
    """For its attributes that hold a bound `log` or `print`, as after `self.write = self.log`."""

    def is_alias(value: Any) -> bool:
        method = value.func if isinstance(value, partial) else value
        return inspect.ismethod(method) and method.__name__ in ("log", "print") and method.__self__ in loggers

    return {name: deferred(value) for name, value in vars(module).items() if is_alias(value)}


class _Deferring:
    """A logger or its `experiment`, which writes what it is given once the step is done."""

    def __init__(self, writer: Any) -> None:
        self._writer = writer

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._writer)

    def __getitem__(self, key: Any) -> Any:
        return self._writer[key]

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._writer, name)
        if name == "experiment":
            return _Deferring(value)
        return deferred(value) if callable(value) and name.startswith(("log", "add_")) else value


def _refuse_strategy(strategy: Any) -> None:
    names = " ".join(kind.__name__ for kind in type(strategy).__mro__)
    if not re.search(r"\b(SingleDevice|DDP)Strategy", names) or re.search("DeepSpeed|XLA", names):
        refuse(type(strategy).__name__, 'Use one device, strategy="ddp", or truefit.Trainer, which can shard a model.')
    if getattr(strategy, "_ddp_kwargs", {}).get("static_graph"):
        refuse("DDP's static_graph", "Leave it off.")


def _refuse_manual_optimization(module: Any) -> None:
    if not module.automatic_optimization:
        refuse(
            "manual optimization (automatic_optimization = False)",
            "Give each loss a truefit.Engine, and call its backward in place of manual_backward.",
        )

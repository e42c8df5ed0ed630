"""Train the model you have on the hardware you have, and prove that it is the same training."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from truefit.core.errors import (
    AdapterError,
    BudgetError,
    CheckpointError,
    ConfigError,
    DataError,
    NonFiniteError,
    PlanError,
    TruefitError,
    TruefitWarning,
    WorkerError,
)
from truefit.core.plan import Plan

if TYPE_CHECKING:
    from truefit.attaching import attach
    from truefit.checkpoint.loading import load_weights
    from truefit.checkpoint.pretrained import from_pretrained
    from truefit.distributed.allocation import allocation
    from truefit.parity.report import Report
    from truefit.parity.verification import verify
    from truefit.planner.search import find_plan
    from truefit.recipes.finetune.chat_data import chat_data
    from truefit.recipes.finetune.commands import finetune
    from truefit.task import Task
    from truefit.training.callbacks import EarlyStopping, WeightAverage
    from truefit.training.engine import Engine
    from truefit.training.logs import TensorBoard
    from truefit.training.run import Callback, Run
    from truefit.training.trainer import Trainer
    from truefit.training.tuning.tuner import Tuner

__all__ = [
    "AdapterError",
    "BudgetError",
    "Callback",
    "CheckpointError",
    "ConfigError",
    "DataError",
    "EarlyStopping",
    "Engine",
    "NonFiniteError",
    "Plan",
    "PlanError",
    "Report",
    "Run",
    "Task",
    "TensorBoard",
    "Trainer",
    "TruefitError",
    "TruefitWarning",
    "Tuner",
    "WeightAverage",
    "WorkerError",
    "allocation",
    "attach",
    "chat_data",
    "find_plan",
    "finetune",
    "from_pretrained",
    "load_weights",
    "verify",
]

# Whatever needs torch is imported on first use, so that `truefit --help` answers at once.
_HOMES = {
    "Callback": "training.run",
    "EarlyStopping": "training.callbacks",
    "Engine": "training.engine",
    "Report": "parity.report",
    "Run": "training.run",
    "Task": "task",
    "TensorBoard": "training.logs",
    "Trainer": "training.trainer",
    "Tuner": "training.tuning.tuner",
    "WeightAverage": "training.callbacks",
    "allocation": "distributed.allocation",
    "chat_data": "recipes.finetune.chat_data",
    "attach": "attaching",
    "find_plan": "planner.search",
    "finetune": "recipes.finetune.commands",
    "from_pretrained": "checkpoint.pretrained",
    "load_weights": "checkpoint.loading",
    "verify": "parity.verification",
}
_PUBLIC_MODULES = ("adapters", "data", "graphs", "models", "optim", "testing")


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"truefit.{_HOMES[name]}"), name)
    if name in _PUBLIC_MODULES:
        return import_module(f"truefit.{name}")
    raise AttributeError(f"module 'truefit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, *_PUBLIC_MODULES])

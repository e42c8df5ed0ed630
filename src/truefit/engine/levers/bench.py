"""What the planner hands a lever, for it to judge its gain. `planner/bench.py` has the workings."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch.optim import Optimizer

from truefit.batches.batch import Batch
from truefit.core.plan import Plan
from truefit.memory.footprint import Footprint
from truefit.memory.trace import Trace
from truefit.task import Task

WORTH_A_CHANGE = 1.07  # a smaller gain is within the error of an estimate, and of a measurement


@dataclass(frozen=True)
class Option:
    """A plan, and its seconds for an update. `footprint` is None if it is too large even to be traced."""

    plan: Plan
    footprint: Footprint | None
    fits: bool
    seconds: float
    measured: bool = False


class Forecast(Protocol):
    budget: int
    caches_gradients: bool

    @property
    def rows_are_alike(self) -> bool: ...
    @property
    def runs_twice(self) -> bool: ...
    def fits(self, plan: Plan) -> bool: ...
    def take_stock(self, also_held: int) -> None: ...


class Bench(Protocol):
    task: Task
    device: torch.device
    optimizer: Optimizer
    batch: Batch
    steps: int
    steps_itself: bool

    @property
    def forecast(self) -> Forecast: ...
    def options(self) -> list[Option]: ...
    def option(self, plan: Plan) -> Option: ...
    def search_with(self, lever: str) -> Option | None: ...
    def faster(self, option: Option, plan: Plan, gain: float) -> Option: ...
    def trace(self, plan: Plan) -> Trace | None: ...
    def product_seconds(self, plan: Plan, least_flops: float) -> float: ...
    def reshaped_seconds(self, option: Option, micro_batches: int, share: float) -> float: ...
    def is_long(self, option: Option) -> bool: ...
    def can_afford_timing(self, option: Option) -> bool: ...
    def gain(self, option: Option, plan: Plan) -> float: ...
    def time_updates(self, plain: Plan, plan: Plan) -> tuple[float, float, float] | None: ...
    def time_calls(self, *calls: Callable[[], object], rounds: int) -> list[float]: ...
    def succeeds(self, attempt: Callable[[], bool]) -> bool: ...
    def can_trim(self, plan: Plan) -> bool: ...

"""What the Runner, the forecast, the planner and the budget guard ask of a lever."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NoReturn

import torch
from torch.optim import Optimizer

from truefit.core.errors import PlanError
from truefit.core.plan import Plan
from truefit.distributed.mesh import ONE_PROCESS, Mesh
from truefit.engine.levers.bench import WORTH_A_CHANGE, Bench, Option
from truefit.memory.trace import Trace
from truefit.task import Task


@dataclass
class Lever:
    """A Runner makes one for each lever that its plan has on. Outside its contexts, nothing has a trace of it."""

    task: Task
    plan: Plan
    device: torch.device
    optimizer: Optimizer
    sized: bool  # whether the plan has no room for what the lever saves
    mesh: Mesh = ONE_PROCESS

    name: ClassVar[str]  # its field of the Plan
    needs_grad_mode: ClassVar[bool] = False  # whether a pass that is only studied must keep gradients on
    needs_one_process: ClassVar[bool] = False
    # With either of these two, `propose` may search again. One that saves is also tried where nothing else fits,
    # and the run is planned anew if it fails.
    saves_memory: ClassVar[bool] = False
    takes_memory: ClassVar[bool] = False
    works_offloaded: ClassVar[bool] = False  # whether the planner tries it on a plan that offloads
    probed: ClassVar[bool] = True  # whether the probes of a training pass run with it
    can_be_faked: ClassVar[bool] = True  # whether they may then run on fake tensors
    rival: ClassVar[str] = ""  # an earlier lever that it must beat, and then replaces
    moves_draws: ClassVar[bool] = False  # whether the random numbers of a whole batch fall on other elements
    fails_in_any_way: ClassVar[bool] = False  # whether any error of torch's counts as its failure
    given_up: ClassVar[str] = "The planner's {name}=True no longer works"  # the warning, which may name the {cause}

    def __post_init__(self) -> None:
        if self.needs_one_process and self.plan.processes > 1:
            self.refuse("cannot be combined with stages or replicas")
        self.prepare()

    def refuse(self, why: str) -> NoReturn:
        raise PlanError(f"{self.name}=True {why}. Leave {self.name} out.")

    def prepare(self) -> None:
        """Finds what it works on, or refuses. If that shows only in a pass, it raises `LeverFailed` there."""

    def training_pass(self) -> AbstractContextManager[None]:
        """Around the forward and backward passes of an update, a check or a probe."""
        return nullcontext()

    def whole_batch_pass(self) -> AbstractContextManager[None]:
        """Inside that, for an update on a full batch that is not split."""
        return nullcontext()

    def validation_pass(self) -> AbstractContextManager[None]:
        return nullcontext()

    def optimizer_step(self) -> AbstractContextManager[None]:
        return nullcontext()

    @classmethod
    def switched(cls, plan: Plan, on: bool = True) -> Plan:
        change: dict[str, Any] = {cls.name: on}
        return replace(plan, **change)

    @classmethod
    def is_probed(cls, task: Task, *, validation: bool, caches_gradients: bool) -> bool:
        return cls.probed and not validation

    @classmethod
    def pass_bytes(cls, trace: Trace, device: torch.device) -> float:
        """What it adds to a training pass, unseen by the probes."""
        return 0

    @classmethod
    def lasting_bytes(cls, task: Task, plan: Plan, device: torch.device, *, rows_are_alike: bool) -> int:
        """What it has yet to take, and will keep for the rest of the run."""
        return 0

    @classmethod
    def suits(cls, bench: Bench) -> bool:
        """Whether the planner is to consider it at all."""
        return True

    @classmethod
    def propose(cls, bench: Bench, best: Option) -> Option | None:
        """What is to replace the best option so far. By default the same with this lever, if that is timed to gain."""
        plan = cls.switched(best.plan)
        gain = bench.gain(best, plan) if bench.can_afford_timing(best) else 0
        return bench.faster(best, plan, gain) if gain > WORTH_A_CHANGE else None

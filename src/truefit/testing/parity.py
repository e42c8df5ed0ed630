"""`assert_parity`: `verify` as an assertion, for as many steps as a model asks."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import torch
from torch import nn

from truefit.core.arguments import counted, flag
from truefit.core.devices import resolve_device
from truefit.core.errors import ConfigError
from truefit.core.plan import Plan, as_plan
from truefit.parity.costs import measure_costs
from truefit.parity.report import Report
from truefit.parity.verification import verify
from truefit.task import Task, as_task

_DEFAULT_STEPS = 3


def assert_parity(
    task_or_module: Task | nn.Module,
    plan: Plan | None = None,
    *,
    steps: int | None = None,
    measure: bool = False,
    device: str | torch.device = "auto",
) -> Report:
    """Raises AssertionError unless the plan makes the updates of a plain loop and the weights move. Leaves no trace.

    Under `Plan()`, with or without `precision`, every tensor must agree to the bit.

    Args:
        steps: by default a module's `num_steps`, else 3.
        measure: also runs each side by itself, and puts their step time and peak memory in the Report.
    """
    __tracebackhide__ = True
    task, plan, device = as_task(task_or_module), as_plan(Plan() if plan is None else plan), resolve_device(device)
    steps = task.default_steps or _DEFAULT_STEPS if steps is None else steps
    if flag("measure", measure) and plan.processes > 1:
        raise ConfigError(f"measure=True times one process, and {plan} has {plan.processes}. Time Trainer.fit instead.")
    to_the_bit = replace(plan, precision=None) == Plan()
    with _deterministic() if to_the_bit else nullcontext():
        report = verify(task, plan, steps=steps, device=device)
    if to_the_bit:
        report.comparisons = [replace(comparison, tolerance=0.0) for comparison in report.comparisons]
    if not report.ok:
        raise AssertionError(str(report))
    if not report.moved:
        raise AssertionError(
            f"No weight moved in {counted(steps, 'step')}, so the comparison shows nothing. Look for a learning rate "
            "or a gradient of zero; under a warm-up, ask for more steps."
        )
    if measure:
        report.plain_cost, report.cost = measure_costs(task, plan, steps, device)
    return report


@contextmanager
def _deterministic() -> Iterator[None]:
    """Some kernels add in another order each time, so that a plain loop would not even agree with itself."""
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=warn_only or not enabled)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)

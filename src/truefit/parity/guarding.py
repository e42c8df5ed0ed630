"""Keeping the Engine's turn from changing the weights that the Reference starts from."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from truefit.batches.batch import Batch
from truefit.core.copy_on_write import weights_guarded
from truefit.engine.probe_runner import ProbeRunner
from truefit.engine.quiet import Quiet
from truefit.engine.runner import Runner, retry
from truefit.parity.report import Report
from truefit.planner.probes import trial


@contextmanager
def guarded(runner: Runner, batch: Batch, quiet: Quiet, report: Report) -> Iterator[None]:
    """A guard watches each operator, and what is watched is not compiled, so the comparison would be an empty one.

    For a compiled pass, an eager one therefore finds out beforehand which tensors are written to.
    """
    model, plan = runner.task.model, runner.plan
    split = batch.rows > (plan.micro_batch or batch.rows)
    if plan.compile and split:
        report.note("Micro-batches of a batch run eagerly, so compiled code was not compared on split batches.")
    if split or not plan.compile:
        with weights_guarded(model), quiet:
            yield
        return
    probe = ProbeRunner(runner, replace(plan, compile=False))
    with trial(runner), weights_guarded(model) as written:
        retry(lambda: probe.rehearse(batch, audit=False))
    try:
        yield
    finally:
        for tensor, value in reversed(written.items()):
            tensor.data.copy_(value)

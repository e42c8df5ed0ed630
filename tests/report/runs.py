"""Run folders to report on."""

import json

import torch

from tests.support import fit, make_task, points
from truefit.training.run_report.page import write_report


def events_in(run_dir, kind=None):
    lines = map(json.loads, (run_dir / "journal.jsonl").read_text().splitlines())
    return [line for line in lines if kind in (None, line["event"])]


def page_of(run_dir):
    return write_report(run_dir).read_text("utf-8")


def scored_task(model=None, name="accuracy"):
    return make_task(model, points(28), points(), metrics={name: lambda output, target: output.argmax(1) == target})


def fail_at(step, run_dir, error, task=None, plan=None, **options):
    """Runs until the loss of that step, which raises. Without a plan that splits, a loss is computed once a step."""
    task = task or make_task(data=points(70))
    loss, calls = task.loss, iter(range(1, step))

    def failing(output, target):
        if torch.is_grad_enabled() and next(calls, None) is None:
            raise error
        return loss(output, target)

    task.loss = failing
    try:
        fit(task, plan, run_dir=run_dir, **options)
    except type(error):
        return
    raise AssertionError("the run did not get that far")

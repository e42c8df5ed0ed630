"""The whole idea on bundled data: a budget that a plain loop exceeds, a plan, the proof, and the training."""

import subprocess
import sys

import torch
import torch.nn.functional as F

from truefit.core.arguments import format_bytes
from truefit.core.devices import resolve_device
from truefit.core.plan import describe
from truefit.memory import gauge
from truefit.parity.verification import verify
from truefit.recipes.digits import BATCH_SIZE, digits_task
from truefit.training.trainer import Trainer

_EPOCHS = 22
_SHARE_OF_THE_PLAIN_NEED = 0.4


def run_demo() -> bool:
    """Prints each finding as it comes. True if the plan was verified and kept its budget."""
    task = digits_task()
    size = sum(parameter.numel() for parameter in task.model.parameters())
    print(
        f"A ViT of {size / 1e6:.1f}M parameters learns {len(task.train_data):,} digits, {BATCH_SIZE} at a time.",
        flush=True,
    )
    plain = subprocess.run([sys.executable, "-m", __name__], stdout=subprocess.PIPE, text=True, check=True)
    runtime, plain_peak = map(int, plain.stdout.split())
    budget = round(runtime + _SHARE_OF_THE_PLAIN_NEED * (plain_peak - runtime))
    print(
        f"A plain loop peaks at {format_bytes(plain_peak)}, of which Python and torch hold {format_bytes(runtime)}.\n"
        f"Budget: {format_bytes(budget)}",
        flush=True,
    )
    run = Trainer(max_epochs=_EPOCHS, memory=budget).fit(task)
    print(f"Plan: {describe(run.plan)}")
    print(
        f"Peak memory: {format_bytes(run.peak_memory)}, against the plain loop's {format_bytes(plain_peak)}", flush=True
    )
    report = verify(digits_task(), run.plan)
    print(f"Verify: {report}")
    print(f"Validation accuracy: {run.metrics['accuracy']:.1%}")
    return report.ok and run.peak_memory <= budget


def _measure_plain_loop() -> None:
    """Prints what a process holds once it has trained on one row, and its peak over a few plain updates."""
    task, device = digits_task(), resolve_device("auto")
    model = task.model.to(device)
    optimizer = torch.optim.AdamW(model.parameters())

    def update(rows: int) -> None:
        images, labels = (tensor.to(device) for tensor in task.train_data[:rows])
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()

    with gauge.PeakMeter(device) as meter:
        update(1)
        runtime = gauge.used(device)
        for _ in range(3):
            update(BATCH_SIZE)
    print(runtime, meter.peak)


if __name__ == "__main__":
    _measure_plain_loop()

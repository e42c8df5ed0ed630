"""Real memory, in a fresh process: the kernel's peak, in training and in evaluation."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import truefit
from tests.attaching import test_attached_lightning as under_lightning
from tests.attaching import test_attached_transformers, toys

ROOM = 250_000_000


def status(name):
    return int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0]) * 1024


def measured(run):
    """What it returns, and the bytes that it has taken."""
    Path("/proc/self/clear_refs").write_text("5")
    start = status("VmRSS")
    return run(lambda trainer: truefit.attach(trainer, memory=start + ROOM)), status("VmHWM") - start


def language_model(folder, attach):
    """Its logits take 330 MB."""
    data = [{"input_ids": row, "labels": row} for row in toys.tokens(32, longest=130)]
    model = toys.llama(vocab_size=20_000)
    trainer = test_attached_transformers.language_model(folder, model=model, data=data)
    attach(trainer)
    return [trainer.train().training_loss, trainer.evaluate(data)["eval_loss"]]


def wide_module(folder, attach):
    """Each hidden layer's output takes 260 MB. The first batch is skipped, and so says nothing of that."""

    class Skipping(under_lightning.Plain):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) if self.current_epoch else None

    module = Skipping()
    module.net = nn.Sequential(nn.Linear(4, 2**15), nn.Tanh(), nn.Linear(2**15, 3))
    data = torch.utils.data.DataLoader(under_lightning.points(2000, dtype=torch.float32), 2000)
    attach(trainer := under_lightning.make_trainer(folder, max_epochs=2, check_val_every_n_epoch=2))
    trainer.fit(module, data, data)
    return [trainer.callback_metrics[name].item() for name in ("fit_epoch", "val_loss")]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_training_and_evaluation_keep_to_the_budget(tmp_path):
    command = [sys.executable, "-m", "tests.attaching.test_attached_budgets", str(tmp_path)]
    output = subprocess.run(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, check=True).stdout
    for run, (found, peak) in zip(RUNS, json.loads(output.splitlines()[-1]), strict=True):
        assert peak <= ROOM, run.__name__
        assert found == pytest.approx(run(tmp_path, lambda _: None), rel=1e-4), run.__name__


RUNS = (language_model, wide_module)

if __name__ == "__main__":
    print(json.dumps([measured(partial(run, sys.argv[1])) for run in RUNS]))

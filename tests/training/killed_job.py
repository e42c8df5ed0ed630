"""A job with every source of randomness, and the means to kill it. `python -m tests.training.killed_job RUN_DIR`."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]


def train(run_dir, epochs=3, workers=2, announce=None):
    """Returns the losses and the weights, as lists."""
    import numpy as np
    import torch
    from torch.utils.data import DataLoader, Dataset

    import truefit
    from tests.support import mlp, points

    def noise():
        return 0.1 * (torch.randn(4) + np.random.rand() + random.random())

    class Augmented(Dataset):
        samples = points(42, dtype=torch.float32)

        def __len__(self):
            return len(self.samples)

        def __getitem__(self, index):
            return self.samples[index][0] + noise(), self.samples[index][1]

    class Announce(truefit.Callback):
        def on_update(self, run):
            if announce:
                announce(run.steps)

    model = mlp(dropout=0.3, norm=True, dtype=torch.float32)
    model.register_forward_pre_hook(lambda _, inputs: inputs[0] + noise())
    task = truefit.Task(
        model,
        DataLoader(Augmented(), 4, shuffle=True, num_workers=workers),
        points(dtype=torch.float32),
        loss=torch.nn.functional.cross_entropy,
        scheduler=lambda optimizer, total_steps: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps),
    )
    options = {"run_dir": run_dir, "checkpoint_every": 2} if run_dir else {}
    callbacks = [Announce(), truefit.WeightAverage(0.9)]
    run = truefit.Trainer(max_epochs=epochs, callbacks=callbacks, progress=False, device="cpu", **options).fit(task)
    return {"losses": run.losses, "weights": {name: value.tolist() for name, value in model.state_dict().items()}}


def start(run_dir, epochs=3):
    """The job in a process group of its own. It prints each step, and last its result."""
    command = [sys.executable, "-m", "tests.training.killed_job", str(run_dir), str(epochs)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=ROOT, text=True, start_new_session=True, **pipes)


def kill_once(run_dir, draw, *, in_a_save, epochs=3):
    """Starts the job, and kills it and its workers at a drawn moment. True if a save was left unfinished."""
    with start(run_dir, epochs) as job:
        for _ in range(draw.randint(1, 4)):
            assert job.stdout.readline().strip().isdigit(), job.stderr.read()
        if in_a_save:
            while job.poll() is None and not is_saving(run_dir):
                pass
        else:
            time.sleep(draw.uniform(0, 0.01))
        os.killpg(job.pid, signal.SIGKILL)
    assert job.returncode == -signal.SIGKILL
    return is_saving(run_dir)


def is_saving(run_dir):
    return any(files for _, _, files in os.walk(Path(run_dir) / ".saving"))


if __name__ == "__main__":
    print(json.dumps(train(sys.argv[1], int(sys.argv[2]), announce=lambda step: print(step, flush=True))))

"""Kills one run many times with SIGKILL, and compares its end with a run that was never stopped.

python benchmarks/kills.py [KILLS]

The job is that of the tests. Each start is forked from this process, which saves importing torch each time.
"""

import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parents[1]))
from tests.training import killed_job


def start(run_dir: str, epochs: int, pipe) -> None:
    os.setsid()
    sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115
    pipe.send(killed_job.train(run_dir, epochs, announce=pipe.send))


def main(kills: int) -> None:
    torch.set_num_threads(1)  # a thread pool does not survive a fork
    epochs, draw, in_saves = kills, random.Random(0), 0
    expected = killed_job.train(None, epochs, workers=0)
    with tempfile.TemporaryDirectory() as run_dir:
        for number in range(kills + 1):
            mine, theirs = multiprocessing.Pipe(duplex=False)
            job = multiprocessing.get_context("fork").Process(target=start, args=(run_dir, epochs, theirs))
            job.start()
            theirs.close()
            if number == kills:
                break
            for _ in range(draw.randint(1, 6)):
                mine.recv()
            time.sleep(draw.uniform(0, 0.01))
            while number % 2 and job.is_alive() and not killed_job.is_saving(run_dir):
                pass
            os.killpg(job.pid, signal.SIGKILL)
            job.join()
            assert job.exitcode == -signal.SIGKILL, "the run ended before all kills were made"
            in_saves += killed_job.is_saving(run_dir)
        while not isinstance(found := mine.recv(), dict):
            pass
        job.join()
        logged = [json.loads(line)["loss"] for line in (Path(run_dir) / "metrics.jsonl").read_text().splitlines()]
    same = found == expected and logged == expected["losses"]
    print(f"{kills} kills, {in_saves} of them inside a save, over {len(logged)} updates.")
    print(f"Losses, weights and metrics.jsonl are {'bit-identical to' if same else 'NOT'} those of an unbroken run.")
    sys.exit(not same)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100)

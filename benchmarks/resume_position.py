"""The time from `fit` to the first update of a resumed run, at several places in an epoch of slow samples."""

import shutil
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.data import Dataset

import truefit

PLACES, BATCH_SIZE, ROUNDS = (10, 1000, 3000), 8, 7


class Slow(Dataset):
    """A millisecond for each sample, once `slow` is set: reading up to the last place would take 24 seconds."""

    slow = False

    def __len__(self) -> int:
        return (PLACES[-1] + 100) * BATCH_SIZE

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        time.sleep(0.001 * self.slow)
        return torch.randn(8), index % 2


class FirstUpdate(truefit.Callback):
    def on_update(self, run: truefit.Run) -> None:
        self.time = time.perf_counter()


def train(data: Slow, steps: int, run_dir: Path, *callbacks: truefit.Callback) -> None:
    task = truefit.Task(torch.nn.Linear(8, 2), data, loss=F.cross_entropy, batch_size=BATCH_SIZE)
    truefit.Trainer(max_steps=steps, run_dir=run_dir, callbacks=callbacks, progress=False).fit(task)


def main() -> None:
    data, seconds = Slow(), {place: [] for place in PLACES}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for place in PLACES:
            train(data, place, folder / str(place))
        data.slow = True
        for _ in range(ROUNDS):
            for place in PLACES:
                copy = shutil.copytree(folder / str(place), folder / "copy")
                start = time.perf_counter()
                train(data, place + 1, copy, first := FirstUpdate())
                seconds[place].append(first.time - start)
                shutil.rmtree(copy)
    for place, times in seconds.items():
        ratio = statistics.median(times) / statistics.median(seconds[PLACES[0]])
        print(f"after {place:5} updates: {statistics.median(times) * 1000:.0f} ms, {ratio:.2f} of the first")


if __name__ == "__main__":
    main()

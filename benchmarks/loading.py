"""The time of a run with and without `prefetch`, on data that waits and on data that computes."""

import io
import statistics
import sys
import time
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import Dataset, TensorDataset

import truefit

STEPS, BATCH_SIZE, SIDE, ROUNDS = 100, 16, 32, 4


class Waiting(Dataset):
    """A millisecond for each sample, as from a network disk."""

    def __len__(self) -> int:
        return STEPS * BATCH_SIZE

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        time.sleep(0.001)
        return torch.randn(3, SIDE, SIDE), index % 10


class Decoding(Waiting):
    """A random crop of a JPEG of 256 by 256 pixels."""

    def __init__(self) -> None:
        pixels = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((256, 256)).save(file := io.BytesIO(), "JPEG")
        self.jpeg = file.getvalue()

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        left, top = np.random.randint(32, size=2)
        image = Image.open(io.BytesIO(self.jpeg)).resize((SIDE, SIDE), box=(left, top, left + 224, top + 224))
        return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255, index % 10


def tensors() -> Dataset:
    count = STEPS * BATCH_SIZE
    return TensorDataset(torch.randn(count, 3, SIDE, SIDE), torch.arange(count) % 10)


def task_for(data: Dataset) -> truefit.Task:
    torch.manual_seed(0)
    layers = [layer for width in (3, 32, 32) for layer in (nn.Conv2d(width, 32, 3, padding=1), nn.ReLU())]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))
    return truefit.Task(model, data, loss=F.cross_entropy, batch_size=BATCH_SIZE)


def train(data: Dataset, plan: truefit.Plan) -> tuple[float, list[float]]:
    task, start = task_for(data), time.perf_counter()
    run = truefit.Trainer(max_epochs=1, progress=False, device="cpu").fit(task, plan)
    return time.perf_counter() - start, run.losses


def measure(name: str, make: Callable[[], Dataset]) -> None:
    data, plain, ratios = make(), [], []
    picked = truefit.find_plan(task_for(data), device="cpu").prefetch
    for number in range(ROUNDS):
        order = (True, False) if number % 2 else (False, True)
        runs = {on: train(data, truefit.Plan(prefetch=on)) for on in order}
        (without, expected), (with_it, losses) = runs[False], runs[True]
        assert losses == expected
        plain.append(without)
        ratios.append(with_it / without)
    print(
        f"{name}: {statistics.median(plain) / STEPS * 1000:.1f} ms an update, and with prefetch "
        f"{statistics.median(ratios):.2f} of that ({min(ratios):.2f} to {max(ratios):.2f}). "
        f"The planner turns it {'on' if picked else 'off'}.",
        flush=True,
    )


def main() -> None:
    makers = {"waiting": Waiting, "decoding": Decoding, "tensors": tensors}
    for name in sys.argv[1:] or makers:
        measure(name, makers[name])


if __name__ == "__main__":
    main()

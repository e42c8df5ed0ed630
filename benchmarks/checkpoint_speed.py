"""Time to save and to load ViT-B with AdamW state, as a ratio to torch.save and torch.load.

    python benchmarks/checkpoint_speed.py [--rounds 7] [--folder DIR] [--device cuda]

The two sides take turns, and each ratio is formed within one round. Both sync to the disk, remove the save before, and
read from the page cache. truefit's times include its checksums. Its load ends with the values in the model and the
optimizer, so it is compared both with torch.load alone and with torch.load followed by load_state_dict.
"""

import argparse
import os
import platform
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import ViTConfig, ViTForImageClassification

from truefit.checkpoint.store import Contents, Store

Times = dict[str, float]
COMPARISONS = [("save", "torch.save"), ("load", "torch.load"), ("load", "torch.load + load_state_dict")]


def vit_after_one_update(device: torch.device) -> Contents:
    model = ViTForImageClassification(ViTConfig()).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    return Contents({"model": model}, optimizer, dict(model.named_parameters()), {}, {})


def seconds(work: Callable[[], object], device: torch.device) -> float:
    start = time.perf_counter()
    work()
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - start


def time_truefit(store: Store, step: int, contents: Contents, device: torch.device) -> Times:
    def load() -> None:
        checkpoint = store.latest()  # reads and checks every file, whatever the store has seen before
        assert checkpoint is not None
        checkpoint.restore(contents)

    saving = seconds(lambda: store.save(step, contents), device)
    contents.optimizer.state.clear()  # as in a new process
    return {"save": saving, "load": seconds(load, device)}


def time_torch(folder: Path, step: int, contents: Contents, device: torch.device) -> Times:
    model, optimizer, path, loaded = contents.modules["model"], contents.optimizer, folder / f"{step}.pt", {}

    def save() -> None:
        with path.open("wb") as file:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
            file.flush()
            os.fsync(file.fileno())
        (folder / f"{step - 1}.pt").unlink(missing_ok=True)

    def put_in_place() -> None:
        model.load_state_dict(loaded["model"])
        optimizer.load_state_dict(loaded["optimizer"])

    saving = seconds(save, device)
    optimizer.state.clear()
    reading = seconds(lambda: loaded.update(torch.load(path, weights_only=True)), device)
    placing = seconds(put_in_place, device)
    return {"torch.save": saving, "torch.load": reading, "torch.load + load_state_dict": reading + placing}


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f}–{max(values):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", type=Path, default=Path(), help="on the disk to measure; needs 3.2 GB")
    parser.add_argument("--device", type=torch.device, default="cpu")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be 1 or more")
    contents, rounds = vit_after_one_update(arguments.device), []
    with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
        folder = Path(name)
        store = Store(folder / "run", keep_last=1)
        for step in range(arguments.rounds + 1):
            times: Times = {}
            for ours in (True, False) if step % 2 else (False, True):
                if ours:
                    times |= time_truefit(store, step, contents, arguments.device)
                else:
                    times |= time_torch(folder, step, contents, arguments.device)
            rounds.append(times)
        size = (folder / f"{arguments.rounds}.pt").stat().st_size
    del rounds[0]  # it warms up, and has no earlier save to remove
    print(f"ViT-B with AdamW, {size / 1e9:.2f} GB, on {arguments.device}; torch {torch.__version__}, ", end="")
    print(f"{platform.machine()}, {os.cpu_count()} cores. Median (least–most) of {len(rounds)} rounds.\n")
    print("| truefit | against | truefit, s | torch, s | ratio |\n|---|---|---|---|---|")
    for mine, theirs in COMPARISONS:
        columns = zip(*((times[mine], times[theirs], times[mine] / times[theirs]) for times in rounds), strict=True)
        print(f"| {mine} | {theirs} | {' | '.join(spread(list(column)) for column in columns)} |")


if __name__ == "__main__":
    main()

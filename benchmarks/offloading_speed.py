"""The speed of offloaded training, as a share of that of the same training in memory.

    python benchmarks/offloading_speed.py [--model NAME] [--folder DIR] [--rounds 2]

The sides take turns in one process, and each one's fastest update after the first counts. "Cold" drops the model's
files and the scratch file from the page cache before each update. It needs Linux.
"""

import argparse
import os
import time
from contextlib import suppress
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import truefit
from truefit.checkpoint.pretrained import source_files

JOBS = {  # tokens in an update, and what is offloaded
    "LoRA": (1024, ("weights",)),
    "every weight": (4096, ("weights", "gradients", "optimizer")),
}


def drop_from_the_cache(*folders):
    """Every open file in them, which includes those that have no name."""
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if any(link.readlink().is_relative_to(folder) for folder in folders):
                os.fsync(int(link.name))
                os.posix_fadvise(int(link.name), 0, 0, os.POSIX_FADV_DONTNEED)


def disk_rates(folder, size=2**30):
    """Megabytes a second, written and read."""
    path, block = folder / "rate", os.urandom(2**24)
    with path.open("w+b", buffering=0) as file:
        path.unlink()
        start = time.perf_counter()
        for _ in range(size // len(block)):
            file.write(block)
        drop_from_the_cache(folder)
        middle = time.perf_counter()
        file.seek(0)
        while file.read(len(block)):
            pass
    return size / 1e6 / (middle - start), size / 1e6 / (time.perf_counter() - middle)


def engine_for(name, job, offload, folder):
    model = truefit.from_pretrained(AutoModelForCausalLM, name, dtype=torch.float32).train()
    files = {file.path.resolve().parent for file in source_files(model)}
    torch.manual_seed(0)
    if job == "LoRA":
        truefit.adapters.add(model, "lora", truefit.adapters.LoRA(rank=8))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-5)
    plan = truefit.Plan(chunked_loss=True, offload=offload)
    return truefit.Engine(model, optimizer=optimizer, plan=plan, offload_dir=folder), files


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--folder", type=Path, default=Path())
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    folder = options.folder.resolve()
    print("The disk writes {:.0f} MB/s and reads {:.0f} MB/s.".format(*disk_rates(folder)))
    for job, (tokens, offload) in JOBS.items():
        resident, _ = engine_for(options.model, job, (), folder)
        offloaded, files = engine_for(options.model, job, offload, folder)
        rows = torch.randint(1000, (tokens // 256, 256))

        def seconds(engine, rows=rows):
            start = time.perf_counter()
            engine.backward({"input_ids": rows, "labels": rows})
            engine.step(clip_norm=1.0)
            return time.perf_counter() - start

        for engine in (resident, offloaded):
            seconds(engine, rows[:1])  # which loads the weights, and makes the optimizer's state
        times = {"resident": [], "warm": [], "cold": []}
        for side in list(times) * options.rounds:
            if side == "cold":
                drop_from_the_cache(folder, *files)
            times[side].append(seconds(resident if side == "resident" else offloaded))
        best, warm, cold = map(min, times.values())
        print(f"{job}, {tokens} tokens: {best:.1f} s in memory; {best / warm:.2f}x warm, {best / cold:.2f}x cold")


if __name__ == "__main__":
    main()

"""How time and memory grow with ten times the job, beside a plain loop's, and whether memory is flat in a long run.

python benchmarks/growth.py [samples | steps | layers | llama | flat ...]

Every side runs in a fresh process, and validates and saves at the same updates. Start-up lasts until the first update
is made, so it includes planning and the first check. Memory is what the job adds to Python and its imports.
"""

import argparse
import functools
import itertools
import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from outside import end_phase, run_fresh


class Job(NamedTuple):
    model: str = "mlp"
    samples: int = 100_000
    steps: int = 6
    layers: int = 2
    batch_size: int = 32
    length: int = 128
    width: int = 128
    every: int = 6  # updates between two validations and saves


LLAMA = Job("llama", samples=1000, layers=4, batch_size=16, length=64, width=64)
LONG = Job(samples=1000, steps=10_000, layers=1, batch_size=8, length=8, width=16, every=100)
MARKS = (1000, 2000, 5000, 10_000)
PARTS = {name: (Job(), name) for name in ("samples", "steps", "layers")} | {"llama": (LLAMA, "layers")}
SIDES = {"plain": "plain loop", "halves recomputed": "halves, recomputed", "budget": "planned for a budget"}
LONG_SIDES = {"halves": "halves", "recomputed": "recomputed", "budget": SIDES["budget"]}
ROOM = 160_000_000  # the budget, beyond what the process holds with its model and data
TOKENS = 100


def build(job: Job):
    import torch
    from torch import nn
    from torch.utils.data import TensorDataset

    import truefit

    class Block(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    class Embedding(nn.Embedding):
        def forward(self, tokens):
            return super().forward(tokens.long())

    torch.manual_seed(0)
    width, counts = job.width, (job.samples, job.batch_size)
    if job.model == "llama":  # its blocks share one cache of keys and values, which grows with each of them
        import transformers

        sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_attention_heads": 2, "vocab_size": TOKENS}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=job.layers, **sizes))
        data = [[{"input_ids": row, "labels": row} for row in torch.randint(TOKENS, (n, job.length))] for n in counts]
        return truefit.Task(model, *data, batch_size=job.batch_size)
    blocks = [Block(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU()) for _ in range(job.layers)]
    model = nn.Sequential(Embedding(TOKENS, width), *blocks, nn.Flatten(), nn.Linear(job.length * width, 10))
    data = [
        TensorDataset(torch.randint(TOKENS, (n, job.length), dtype=torch.uint8), torch.randint(10, (n,)))
        for n in counts
    ]
    return truefit.Task(model, *data, loss=nn.functional.cross_entropy, batch_size=job.batch_size)


def plain(task, job: Job, folder: Path, note) -> str:
    import torch
    from loops import loss_of
    from torch.utils.data import DataLoader

    model, optimizer = task.model, torch.optim.AdamW(task.model.parameters())
    epochs = itertools.repeat(DataLoader(task.train_data, job.batch_size, shuffle=True))
    for step, batch in zip(range(1, job.steps + 1), itertools.chain.from_iterable(epochs), strict=False):
        optimizer.zero_grad()
        loss_of(task, model, batch).backward()
        optimizer.step()
        note(step)
        if step % job.every == 0:
            with torch.no_grad():
                sum(loss_of(task, model.eval(), each).item() for each in DataLoader(task.val_data, job.batch_size))
            torch.save([model.train().state_dict(), optimizer.state_dict()], folder / "last.pt")
    return ""


def fit(side: str, task, job: Job, folder: Path, note) -> str:
    import psutil

    import truefit

    class Noting(truefit.Callback):
        def on_update(self, run: truefit.Run) -> None:
            note(run.steps)

    options = {"checkpoint_every": job.every, "validate_every": job.every, "callbacks": [Noting()], "progress": False}
    memory = psutil.Process().memory_info().rss + ROOM if side == "budget" else None
    trainer = truefit.Trainer(max_steps=job.steps, memory=memory, run_dir=folder, **options)
    given = truefit.Plan(micro_batch=job.batch_size // 2 if "halves" in side else None, recompute="recomputed" in side)
    return repr(trainer.fit(task, None if memory else given).plan)


def child(side: str, fields: str) -> dict:
    import psutil
    import torch

    job, process = Job(*json.loads(fields)), psutil.Process()
    torch.optim.AdamW(build(job._replace(samples=10, layers=1)).model.parameters())  # both import on first use
    times, resident = [], []

    def note(step: int) -> None:
        if job != LONG or step % 1000 == 0:
            times.append(time.perf_counter())
        if step in MARKS:
            resident.append(process.memory_info().rss)

    end_phase()
    imports, task = process.memory_info().rss, build(job)
    train = plain if side == "plain" else functools.partial(fit, side)
    if job == LONG:  # two run at once
        torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        plan = train(task, job, Path(folder), note)
        total = time.perf_counter() - start
    if job == LONG:
        return {"resident": resident, "early": times[1] - times[0], "late": times[-1] - times[-2]}
    update = min(later - earlier for earlier, later in itertools.pairwise(times))  # one with no check or save
    return {"start": times[0] - start, "update": update, "total": total, "imports": imports, "plan": plan}


@functools.cache
def run(side: str, job: Job) -> dict:
    return run_fresh(__file__, "--child", side, json.dumps(job))


def figures(result: dict) -> tuple[float, ...]:
    return result["start"], result["update"] * 1000, result["total"], (result["peak"] - result["imports"]) / 1e6


def grow(small: Job, field: str) -> None:
    large = small._replace(**{field: 10 * getattr(small, field)})
    print(f"\n{small.model}: from {getattr(small, field):,} to {getattr(large, field):,} {field}.\n")
    print("| Side | Start-up, s | An update, ms | In all, s | Peak, MB |\n" + "|---" * 5 + "|")
    for side, name in SIDES.items():
        pairs = zip(figures(run(side, small)), figures(run(side, large)), strict=True)
        cells = (f"{number(before)} → {number(after)} ({after / before:.1f}×)" for before, after in pairs)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    print(f"\nPlanned: {run('budget', small)['plan']} → {run('budget', large)['plan']}")


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:#.2g}"


def flat() -> None:
    print("\nResident MB after so many updates, and the seconds of the second and the last thousand of them.\n")
    print(f"| Side | {' | '.join(f'{m:,}' for m in MARKS)} | Seconds |\n" + "|---" * (len(MARKS) + 2) + "|")
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda side: run(side, LONG), LONG_SIDES))
    for name, result in zip(LONG_SIDES.values(), results, strict=True):
        sizes = " | ".join(f"{size / 1e6:.1f}" for size in result["resident"])
        print(f"| {name} | {sizes} | {result['early']:.2f} → {result['late']:.2f} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(child(*sys.argv[2:])))
    else:
        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument("parts", nargs="*", default=[*PARTS, "flat"])
        parts = parser.parse_args().parts
        if unknown := set(parts) - {*PARTS, "flat"}:
            parser.error(f"There is no part {unknown.pop()!r}.")
        for part in parts:
            flat() if part == "flat" else grow(*PARTS[part])

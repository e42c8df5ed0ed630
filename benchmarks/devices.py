"""Two processes against one, each with one thread, beside torch's DDP.

python benchmarks/devices.py [speed [PIXELS] | brief [PIXELS] | memory | vit_base]

speed:    the time of an update, with loading. The sides take turns, and each ratio is formed within a round.
brief:    one round of that, for DDP, replicas and stages alone.
memory:   what each process holds of a model that is mostly weights, built on the meta device, and its peak.
vit_base: google/vit-base-patch16-224 on stages (3, 3, 3, 3) with recomputation: each stage's peak, and `verify`.
"""

import dataclasses
import itertools
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
import workloads
from safetensors.torch import save_model
from torch.nn.parallel import DistributedDataParallel

import truefit
from truefit import Plan
from truefit.core.absent import is_absent

STEPS, UNCHECKED = 7, slice(4, 7)  # the Engine checks itself at updates 1, 2, 4 and 8
WARM_UP, PLAIN_STEPS = 2, 5
SIDES = {
    "2 replicas": Plan(replicas=2),
    "2 stages": Plan(layers_per_stage=(4, 4), micro_batch=4),
}
MORE_SIDES = {
    "2 shards": Plan(replicas=2, shard=True),
    "2 devices, planned": None,
    "1 process, micro-batches of 4": Plan(micro_batch=4),
}


def vit_task() -> truefit.Task:
    torch.manual_seed(0)
    return workloads.vit(layers=8, image_size=int(sys.argv[2]) if sys.argv[2:] else 224)


def timed_loop(task: truefit.Task) -> tuple[float, list[float]]:
    """From the end of one update to the end of the next, as the Stopwatch has it."""
    ends: list[float] = []

    def optimizer(parameters: list[torch.nn.Parameter]) -> torch.optim.Optimizer:
        (made := task.optimizer(parameters)).register_step_post_hook(lambda *_: ends.append(time.perf_counter()))
        return made

    losses = workloads.plain_loop(dataclasses.replace(task, optimizer=optimizer), PLAIN_STEPS)[0]
    return statistics.median(end - start for start, end in itertools.pairwise(ends[WARM_UP - 1 :])), losses


def timed(plan: Plan | None) -> tuple[float, list[float]]:
    devices = plan.processes if plan else 2
    torch.set_num_threads(devices)  # the workers share them out
    stopwatch, task = workloads.Stopwatch(), dataclasses.replace(vit_task(), batch_size=64)
    run = truefit.Trainer(max_steps=STEPS, devices=devices, callbacks=[stopwatch], progress=False).fit(task, plan)
    return statistics.median(stopwatch.seconds[UNCHECKED]), run.losses


def ddp_rank(rank: int, folder: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", rank=rank, world_size=2, store=dist.FileStore(f"{folder}/store", 2))
    task = vit_task()
    task.model, task.batch_size = DistributedDataParallel(task.model.train()), 32
    task.train_data = torch.utils.data.Subset(task.train_data, range(rank, len(task.train_data), 2))
    seconds = timed_loop(task)[0]
    if rank == 0:
        Path(folder, "seconds").write_text(str(seconds))
    dist.destroy_process_group()


def speed(rounds: int = 3, sides: dict[str, Plan | None] = SIDES | MORE_SIDES) -> None:
    ratios: dict[str, list[float]] = {}
    worst = 0.0
    for _ in range(rounds):
        torch.set_num_threads(1)
        plain, losses = timed_loop(dataclasses.replace(vit_task(), batch_size=64))
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(ddp_rank, (folder,), 2)
            found = {"DDP on 2": float(Path(folder, "seconds").read_text())}
        for name, plan in sides.items():
            found[name], own = timed(plan)
            worst = max(worst, *(abs(a - b) for a, b in zip(own[:PLAIN_STEPS], losses, strict=True)))
        for name, own_seconds in found.items():
            ratios.setdefault(name, []).append(plain / own_seconds)
    print(f"Speed against a plain loop with one thread, which takes {plain:.2f} s an update:")
    for name, values in ratios.items():
        spread = f" ({min(values):.2f}–{max(values):.2f})" if rounds > 1 else ""
        print(f"  {name:30} {statistics.median(values):.2f}{spread}")
    print(f"Largest difference in a loss: {worst:.1e}")


class RankMemory(truefit.Callback):
    """Each rank writes what it holds after an update, and the kernel's figure for its peak."""

    every_rank = True

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def on_update(self, run: truefit.Run) -> None:
        parameters = list(run.model.parameters())
        tensors = [*(p for p in parameters if not is_absent(p)), *(p.grad for p in parameters if p.grad is not None)]
        tensors += [tensor for state in run.optimizer.state.values() for tensor in state.values()]
        figures = {"held": sum(tensor.nbytes for tensor in tensors), "peak": peak()}
        (self.folder / f"rank-{dist.get_rank()}.json").write_text(json.dumps(figures))

    def read(self, ranks: int) -> list[dict[str, int]]:
        return [json.loads((self.folder / f"rank-{rank}.json").read_text()) for rank in range(ranks)]


def peak() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def wide_vit() -> torch.nn.Module:
    return truefit.models.ViT(image_size=32, patch_size=8, num_classes=10)


def write_wide_vit(_: int, path: Path) -> None:
    save_model(wide_vit(), path)


def memory() -> None:
    data = [(torch.randn(3, 32, 32), row % 10) for row in range(32)]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        torch.multiprocessing.spawn(write_wide_vit, (folder / "model.safetensors",))
        plans = [Plan(layers_per_stage=(6, 6), micro_batch=4), Plan(replicas=2, shard=True), None]
        for plan, budget in zip(plans, ("1.3GB", "1.5GB", "1.2GB"), strict=True):
            with torch.device("meta"):
                model = wide_vit()
            whole = 4 * sum(parameter.nbytes for parameter in model.parameters())
            task = truefit.Task(model, data, loss=F.cross_entropy, batch_size=16, weights=folder)
            memory_of = RankMemory(folder)
            trainer = truefit.Trainer(max_steps=3, memory=budget, devices=2, callbacks=[memory_of], progress=False)
            run = trainer.fit(task, plan)
            print(f"{run.plan} in {budget}, expected to peak at {run.expected_memory / 1e6:.0f} MB")
            for rank, own in enumerate(memory_of.read(2)):
                print(
                    f"  rank {rank}: {own['held'] / whole:.1%} of {whole / 1e6:.0f} MB, peak {own['peak'] / 1e6:.0f} MB"
                )
    print(f"The launcher peaked at {peak() / 1e6:.0f} MB.")


def vit_base() -> None:
    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    import finetune_vit

    plan = Plan(layers_per_stage=(3, 3, 3, 3), micro_batch=4, recompute=True)
    task = dataclasses.replace(finetune_vit.task(), val_data=None)
    print(truefit.allocation(task.model, plan))
    with tempfile.TemporaryDirectory() as name:
        start, memory_of = time.perf_counter(), RankMemory(Path(name))
        run = truefit.Trainer(max_steps=3, memory="1.5GB", callbacks=[memory_of]).fit(task, plan)
        print("Losses", *(f"{loss:.6f}" for loss in run.losses), f"in {time.perf_counter() - start:.0f} s")
        print("Peaks, MB:", *(f"{own['peak'] / 1e6:.0f}" for own in memory_of.read(4)))
    print(truefit.verify(task, plan, steps=2))


if __name__ == "__main__":
    jobs = {"speed": speed, "brief": lambda: speed(1, SIDES), "memory": memory, "vit_base": vit_base}
    jobs[sys.argv[1] if sys.argv[1:] else "speed"]()

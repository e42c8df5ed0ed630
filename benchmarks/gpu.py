"""truefit on a CUDA GPU, beside a plain loop and the best of several loops that are tuned by hand for the same budget.

python benchmarks/gpu.py [NAME ...] [--steps 24] [--small]

The weights and the data are random, so nothing is downloaded. It ends within eight minutes, and exits with 1 unless
every job has run and truefit's update takes at most 3% longer than the best tuned one. `--small` only shows that the
script works.
"""

import argparse
import gc
import os
import statistics
import sys
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch.utils.data import TensorDataset
from workloads import Stopwatch, adamw

import truefit
from truefit.core.devices import resolve_device
from truefit.core.plan import describe
from truefit.memory import gauge, heap

PLANNED_STEPS = 1000
TRIAL_STEPS = 4
TARGET = 1.03
SECONDS = 7.5 * 60  # and the imports
DEVICE = resolve_device("auto")
SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


class Job(NamedTuple):
    build: Callable[[bool], truefit.Task]
    budget: float
    precision: str | None
    sizes: tuple[int, ...]  # of the micro-batches that are tried by hand


class Result(NamedTuple):
    losses: list[float]
    seconds: list[float]
    whole: float
    peak: int
    plan: str

    @property
    def update(self) -> float:
        """Without updates 1, 2, 4, 8, ..., at which truefit checks itself. `whole` has them."""
        return statistics.median(time for step, time in enumerate(self.seconds, 1) if step & (step - 1))


def vit(small: bool) -> truefit.Task:
    side = 32 if small else 224
    config = transformers.ViTConfig(num_labels=100, image_size=side, **SMALL if small else {})
    with DEVICE:
        model = transformers.ViTForImageClassification(config)
    data = TensorDataset(torch.randn(512, 3, side, side), torch.randint(100, (512,)))

    def step(model: torch.nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
        return F.cross_entropy(model(batch[0]).logits, batch[1])

    return truefit.Task(model, data, step=step, batch_size=256, shuffle=False, optimizer=adamw)


def llama(small: bool, padded: bool = False) -> truefit.Task:
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 16, "num_attention_heads": 16}
    sizes, length, words = (SMALL, 32, 100) if small else (sizes, 1024, 32000)
    with DEVICE:
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=words, use_cache=False))
    mask = torch.arange(length) < torch.randint(length // 16 if padded else length, length + 1, (64, 1))
    tokens = torch.randint(1, words, (64, length)) * mask
    data = TensorDataset(tokens, mask.long(), tokens.masked_fill(~mask, -100))

    def step(model: torch.nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
        return model(input_ids=batch[0], attention_mask=batch[1] if padded else None, labels=batch[2]).loss

    return truefit.Task(model, data, step=step, batch_size=32, shuffle=False, optimizer=adamw)


JOBS = {
    "vit": Job(vit, 8e9, "bf16", (128, 86, 64, 32)),
    "llama": Job(llama, 20e9, "bf16", (16, 11, 8, 4)),
    "llama_padded": Job(lambda small: llama(small, padded=True), 20e9, "bf16", (16, 11, 8, 4)),
    "vit_fp32": Job(vit, 8e9, None, (64, 43, 32)),
}


def by_hand(task: truefit.Task, job: Job, steps: int, size: int | None = None, checkpoint: bool = False) -> Result:
    """With no `size`, the plain loop. With one, it has the budget, pinned data and a fused optimizer."""
    model, tuned, losses, seconds = task.model.train(), size is not None, [], []
    on_cuda = tuned and DEVICE.type == "cuda"
    tensors = [tensor.pin_memory() if on_cuda else tensor for tensor in task.train_data.tensors]
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=on_cuda or None)
    if checkpoint:
        model.gradient_checkpointing_enable()
    started = last = time.perf_counter()
    with heap.capped(DEVICE, job.budget) if tuned else nullcontext():
        for step in range(steps):
            batch, total = [tensor.split(task.batch_size)[step % 2] for tensor in tensors], 0
            for part in zip(*(tensor.split(size or task.batch_size) for tensor in batch), strict=True):
                with torch.autocast(DEVICE.type, torch.bfloat16, enabled=job.precision is not None):
                    loss = task.step(model, [tensor.to(DEVICE, non_blocking=True) for tensor in part])
                loss = loss * (targets(part[-1]) / targets(batch[-1]))
                loss.backward()
                total += loss.detach()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(total.item())
            seconds.append(time.perf_counter() - last)
            last = time.perf_counter()
    plan = f"micro-batches of {size}{', checkpointed' * checkpoint}" if tuned else ""
    return Result(losses, seconds, last - started, torch.accelerator.max_memory_reserved(), plan)


def targets(labels: torch.Tensor) -> int:
    return len(labels) if labels.ndim == 1 else int((labels[:, 1:] != -100).sum())


def with_truefit(task: truefit.Task, job: Job, steps: int) -> Result:
    started = time.perf_counter()
    plan = truefit.find_plan(task, job.budget, steps=PLANNED_STEPS, precision=job.precision)
    planning, watch = time.perf_counter() - started, Stopwatch()
    run = truefit.Trainer(max_steps=steps, memory=job.budget, progress=False, callbacks=[watch]).fit(task, plan)
    torch.accelerator.synchronize()
    about = f"{describe(run.plan)}; planned in {planning + watch.planning:.1f} s"
    peak = torch.accelerator.max_memory_reserved()
    return Result(run.losses, watch.seconds, time.perf_counter() - started, peak, about)


def race(job: Job, steps: int, small: bool) -> dict[str, Result]:
    """A plain loop that does not fit on the card is left out."""
    torch.manual_seed(0)
    task = job.build(small)
    job = job._replace(budget=int(min(job.budget, 0.9 * gauge.capacity(DEVICE))))
    weights = {name: tensor.to("cpu", copy=True) for name, tensor in task.model.state_dict().items()}

    def afresh(side: Callable[..., Result], *arguments: object) -> Result:
        task.model.load_state_dict(weights)
        task.model.zero_grad()
        task.model.gradient_checkpointing_disable()
        gc.collect()
        torch.accelerator.empty_cache()
        torch.accelerator.reset_peak_memory_stats()
        return side(task, job, *arguments)

    tried: dict[tuple[int, bool], float] = {}
    for size in job.sizes:
        for checkpoint in (False, True):  # it costs time, so it is tried only where it is needed
            try:
                tried[size, checkpoint] = afresh(by_hand, TRIAL_STEPS, size, checkpoint).update
                break
            except torch.OutOfMemoryError:
                continue
    if not tried:
        sys.exit(f"No loop that is tuned by hand fits in {job.budget / 1e9:.1f} GB. Use a larger card.")
    results = {}
    with suppress(torch.OutOfMemoryError):
        results["plain"] = afresh(by_hand, steps)
    return results | {
        "tuned by hand": afresh(by_hand, steps, *min(tried, key=tried.get)),
        "truefit": afresh(with_truefit, steps),
    }


def show(name: str, results: dict[str, Result]) -> bool:
    """Prints a row for each side. True if the target is met."""
    tuned = results["tuned by hand"]
    for side, result in results.items():
        error = max(abs(a - b) / b for a, b in zip(result.losses, results.get("plain", tuned).losses, strict=True))
        print(
            f"| {name} | {side} | {result.update * 1e3:.0f} | {result.update / tuned.update:.2f} | {result.whole:.1f} "
            f"| {result.peak / 1e9:.2f} | {error:.0e} | {result.plan} |",
            flush=True,
        )
    return results["truefit"].update <= TARGET * tuned.update


def give_up() -> None:
    print("\nThe time is up. Run the other jobs by name.", flush=True)
    os._exit(1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--small", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.names) - set(JOBS):
        parser.error(f"There is no {min(unknown)}. The names are {', '.join(JOBS)}.")
    if options.steps < TRIAL_STEPS:
        parser.error(f"--steps must be at least {TRIAL_STEPS}.")
    if DEVICE.type in ("cpu", "mps"):
        parser.error("There is no CUDA device here.")
    clock = threading.Timer(SECONDS, give_up)
    clock.daemon = True
    clock.start()
    card = torch.cuda.get_device_name() if DEVICE.type == "cuda" else DEVICE.type
    print(f"{card}, torch {torch.__version__}, transformers {transformers.__version__}\n")
    print("| Job | Side | An update, ms | Against tuned | Whole run, s | Reserved, GB | Error of a loss | Plan |")
    print("|---" * 8 + "|")
    missed = [name for name in options.names if not show(name, race(JOBS[name], options.steps, options.small))]
    print(f"\nWithin 3% of the best loop that is tuned by hand: {'not ' + ', '.join(missed) if missed else 'all'}.")
    sys.exit(bool(missed))

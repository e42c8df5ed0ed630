"""truefit on a CUDA GPU, beside a plain loop and the best of several loops that are tuned by hand for the same budget.

python benchmarks/gpu.py [NAME ...] [--steps 24]

The weights and the data are random, so nothing is downloaded. The budgets are for a card of 80 GB, on which the plain
loops fit.
"""

import argparse
import gc
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch.utils.data import TensorDataset
from workloads import Stopwatch, adamw

import truefit
from truefit.core.plan import describe

PLANNED_STEPS = 1000
TRIAL_STEPS = 4


class Job(NamedTuple):
    build: Callable[[], truefit.Task]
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


def vit() -> truefit.Task:
    with torch.device("cuda"):
        model = transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=100))
    data = TensorDataset(torch.randn(512, 3, 224, 224), torch.randint(100, (512,)))

    def step(model: torch.nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
        return F.cross_entropy(model(batch[0]).logits, batch[1])

    return truefit.Task(model, data, step=step, batch_size=256, shuffle=False, optimizer=adamw)


def llama(shortest: int = 1024) -> truefit.Task:
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 16, "num_attention_heads": 16}
    with torch.device("cuda"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, use_cache=False))
    mask = torch.arange(1024) < torch.randint(shortest, 1025, (64, 1))
    tokens = torch.randint(1, 32000, (64, 1024)) * mask
    data = TensorDataset(tokens, mask.long(), tokens.masked_fill(~mask, -100))

    def step(model: torch.nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
        return model(input_ids=batch[0], attention_mask=batch[1] if shortest < 1024 else None, labels=batch[2]).loss

    return truefit.Task(model, data, step=step, batch_size=32, shuffle=False, optimizer=adamw)


JOBS = {
    "vit": Job(vit, 8e9, "bf16", (128, 86, 64, 32)),
    "vit_fp32": Job(vit, 8e9, None, (64, 43, 32)),
    "llama": Job(llama, 20e9, "bf16", (16, 11, 8, 4)),
    "llama_padded": Job(lambda: llama(64), 20e9, "bf16", (16, 11, 8, 4)),
}


def by_hand(task: truefit.Task, job: Job, steps: int, size: int | None = None, checkpoint: bool = False) -> Result:
    """With no `size`, the plain loop. With one, it has the budget, pinned data and a fused optimizer."""
    model, tuned, losses, seconds = task.model.train(), size is not None, [], []
    tensors = [tensor.pin_memory() if tuned else tensor for tensor in task.train_data.tensors]
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=tuned or None)
    (model.gradient_checkpointing_enable if checkpoint else model.gradient_checkpointing_disable)()
    torch.cuda.set_per_process_memory_fraction(job.budget / torch.cuda.mem_get_info()[1] if tuned else 1.0)
    started = last = time.perf_counter()
    try:
        for step in range(steps):
            batch, total = [tensor.split(task.batch_size)[step % 2] for tensor in tensors], 0
            for part in zip(*(tensor.split(size or task.batch_size) for tensor in batch), strict=True):
                with torch.autocast("cuda", torch.bfloat16, enabled=job.precision is not None):
                    loss = task.step(model, [tensor.to("cuda", non_blocking=True) for tensor in part])
                loss = loss * (targets(part[-1]) / targets(batch[-1]))
                loss.backward()
                total += loss.detach()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(total.item())
            seconds.append(time.perf_counter() - last)
            last = time.perf_counter()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
        model.gradient_checkpointing_disable()
    plan = f"micro-batches of {size}{', checkpointed' * checkpoint}" if tuned else ""
    return Result(losses, seconds, last - started, torch.cuda.max_memory_reserved(), plan)


def targets(labels: torch.Tensor) -> int:
    return len(labels) if labels.ndim == 1 else int((labels[:, 1:] != -100).sum())


def with_truefit(task: truefit.Task, job: Job, steps: int) -> Result:
    started = time.perf_counter()
    plan = truefit.find_plan(task, job.budget, steps=PLANNED_STEPS, precision=job.precision)
    planning, watch = time.perf_counter() - started, Stopwatch()
    run = truefit.Trainer(max_steps=steps, memory=job.budget, progress=False, callbacks=[watch]).fit(task, plan)
    torch.cuda.synchronize()
    about = f"{describe(run.plan)}; planned in {planning + watch.planning:.1f} s"
    return Result(run.losses, watch.seconds, time.perf_counter() - started, torch.cuda.max_memory_reserved(), about)


def race(job: Job, steps: int) -> dict[str, Result]:
    torch.manual_seed(0)
    task = job.build()
    weights = {name: tensor.cpu() for name, tensor in task.model.state_dict().items()}

    def afresh(side: Callable[..., Result], *arguments: object) -> Result:
        task.model.load_state_dict(weights)
        task.model.zero_grad()
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        return side(task, job, *arguments)

    tried: dict[tuple[int, bool], float] = {}
    for size in job.sizes:
        for checkpoint in (False, True):  # it costs time, so it is tried only where it is needed
            try:
                tried[size, checkpoint] = afresh(by_hand, TRIAL_STEPS, size, checkpoint).update
                break
            except torch.OutOfMemoryError:
                continue
    return {
        "plain": afresh(by_hand, steps),
        "tuned by hand": afresh(by_hand, steps, *min(tried, key=tried.get)),
        "truefit": afresh(with_truefit, steps),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--steps", type=int, default=24)
    options = parser.parse_args()
    if unknown := set(options.names) - set(JOBS):
        parser.error(f"There is no {min(unknown)}. The names are {', '.join(JOBS)}.")
    if not torch.cuda.is_available():
        parser.error("There is no CUDA device here.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}\n")
    print("| Job | Side | An update, ms | Against tuned | Whole run, s | Reserved, GB | Error of a loss | Plan |")
    print("|---" * 8 + "|")
    for name in options.names:
        results = race(JOBS[name], options.steps)
        for side, result in results.items():
            error = max(abs(a - b) / b for a, b in zip(result.losses, results["plain"].losses, strict=True))
            ratio = result.update / results["tuned by hand"].update
            print(
                f"| {name} | {side} | {result.update * 1e3:.0f} | {ratio:.2f} | {result.whole:.1f} "
                f"| {result.peak / 1e9:.2f} | {error:.0e} | {result.plan} |",
                flush=True,
            )

"""truefit beside plain PyTorch and its peers, in fresh processes that take turns.

python benchmarks/peers.py [convnet | vit | lora | further_conv | further_text ...] [--text FILE] [--rounds 3]

`lora` takes its speeches from a text file in which blank lines part them. The peers get the size of piece with which
a hand-written loop is fastest inside the budget. An update is timed from one optimizer step to the next.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from outside import run_fresh


class Job(NamedTuple):
    budget: float | None
    batch_size: int
    sizes: tuple[int, ...]  # of the pieces that are tried for the peers
    steps: int
    timed: slice  # truefit checks a split at updates 1, 2, 4, 8, ...
    peers: tuple[str, ...]


ALL = ("lightning", "fabric", "accelerate", "transformers")
JOBS = {
    "convnet": Job(None, 4, (4,), 1000, slice(10, None), ALL[:3]),
    "vit": Job(1.2e9, 64, (4, 8), 3, slice(2, 3), ALL),
    "lora": Job(1.6e9, 32, (1, 2), 3, slice(2, 3), ALL),
    "further_conv": Job(None, 128, (), 7, slice(4, 7), ()),
    "further_text": Job(None, 32, (), 7, slice(4, 7), ()),
}
PLANNED_STEPS = 1000


def build(name: str, text: str):
    import torch
    import torch.nn.functional as F
    import workloads
    from torch.utils.data import TensorDataset

    import truefit

    torch.manual_seed(0)
    job = JOBS[name]
    if name == "convnet":
        model = truefit.testing.ConvNet()
        data, optimizer = model.get_dataloader().dataset, lambda _: model.get_optimizer()
        return truefit.Task(model, data, loss=F.cross_entropy, batch_size=4, shuffle=False, optimizer=optimizer)
    if name == "lora":
        return speeches(text, job.steps * job.batch_size)
    task = (
        workloads.vit(12, 224) if name == "vit" else workloads.convnet() if name == "further_conv" else workloads.bert()
    )
    for module in task.model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    rows = [row % len(task.train_data) for row in range(job.steps * job.batch_size)]
    if isinstance(task.train_data, TensorDataset):
        task.train_data = torch.utils.data.Subset(task.train_data, rows)
    else:
        task.train_data = [task.train_data[row] for row in rows]
    return task


def speeches(text: str, count: int):
    import torch
    import transformers

    import truefit

    name, rates = "distilbert/distilgpt2", dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, **rates)
    truefit.adapters.add(model, "lora", truefit.adapters.LoRA(targets=["c_attn"]))
    parts = Path(text).read_text(encoding="utf-8").split("\n\n")
    options = {"padding": "max_length", "truncation": True, "max_length": 128, "return_tensors": "pt"}
    found = tokenizer(parts[:: len(parts) // count][:count], **options)
    rows = [
        {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}
        for tokens, mask in zip(found["input_ids"], found["attention_mask"], strict=True)
    ]
    return truefit.Task(model, rows, batch_size=32, shuffle=False, optimizer=lambda p: torch.optim.AdamW(p, lr=1e-4))


def child(name: str, side: str, size: str, text: str, folder: str) -> dict:
    import loops
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    import truefit

    job, task, result = JOBS[name], build(name, text), {}
    trained, times = [parameter for parameter in task.model.parameters() if parameter.requires_grad], []

    def note(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if optimizer.param_groups[0]["params"][0] is not trained[0] or hasattr(optimizer, "optimizer"):
            return  # the planner's stand-in, or a peer's wrapper
        if not times:
            found, path = torch.cat([parameter.grad.flatten() for parameter in trained]), Path(folder, "gradient.pt")
            if not path.exists():
                torch.save(found, path)
            right = torch.load(path)
            result["error"] = float((found - right).norm() / right.norm())
        times.append(time.perf_counter())

    register_optimizer_step_post_hook(note)
    if side.startswith("truefit"):
        start, plan = time.perf_counter(), truefit.Plan()
        if side != "truefit Plan()":
            precision = "bf16" if side.endswith("bf16") else None
            plan = truefit.find_plan(task, job.budget, steps=PLANNED_STEPS, precision=precision)
            result |= {"planning": time.perf_counter() - start, "plan": truefit.core.plan.describe(plan)}
        truefit.Trainer(max_steps=job.steps, progress=False).fit(task, plan)
    else:
        getattr(loops, side)(task, job.steps, int(size))
    seconds = [later - earlier for earlier, later in zip([times[0], *times], times, strict=False)]
    return result | {"seconds": statistics.median(seconds[job.timed])}


def limit(name: str, text: str) -> dict:
    """The seconds that a plain update's matrix products would take at the best rate that this machine reaches."""
    import loops
    import torch

    from truefit.memory.ledger import Ledger

    task, square = build(name, text), torch.randn(2048, 2048)
    with Ledger() as ledger:
        loops.loss_of(task, task.model.train(), torch.utils.data.default_collate([task.train_data[0]])).backward()
    times = []
    for _ in range(5):
        start = time.perf_counter()
        square @ square
        times.append(time.perf_counter() - start)
    return {"seconds": ledger.trace().flops.sum() * task.batch_size / (2 * 2048**3 / min(times))}


def compare(name: str, text: str, rounds: int) -> None:
    job, results = JOBS[name], {}
    with tempfile.TemporaryDirectory() as folder:

        def run(side: str, size: int) -> dict:
            return run_fresh(__file__, "--child", name, side, size, text, folder)

        for _ in range(rounds):
            found = {"plain": run("plain", job.batch_size)}
            tried = {size: run("plain", size) for size in job.sizes if size < job.batch_size}
            found |= {f"plain, pieces of {size}": result for size, result in tried.items()}
            fitting = [size for size in tried if tried[size]["peak"] <= job.budget]
            size = min(fitting, key=lambda size: tried[size]["seconds"], default=job.batch_size)
            found |= {f"{peer}, pieces of {size}" if tried else peer: run(peer, size) for peer in job.peers}
            own = ["truefit Plan()", "truefit"] if name == "convnet" else ["truefit", "truefit bf16"][: 1 + bool(tried)]
            found |= {side: run(side, 0) for side in own}
            for side, result in found.items():
                results.setdefault(side, []).append(result | {"ratio": result["seconds"] / found["plain"]["seconds"]})
    plain = statistics.median(result["seconds"] for result in results["plain"])
    floor = run_fresh(__file__, "--limit", name, text)["seconds"] / plain
    print(
        f"\n{name}: a plain update takes {plain:.3g} s, and its matrix products alone would take {floor:.2f} of that.\n"
    )
    print("| Side | Time against plain | Peak, MB | Error of the gradient | Planning, s | Plan |\n" + "|---" * 6 + "|")
    for side, own in results.items():
        ratios, last = [result["ratio"] for result in own], own[-1]
        spread = f" ({min(ratios):.2f}–{max(ratios):.2f})" * (len(ratios) > 1)
        planning = f"{last['planning']:.1f}" if "planning" in last else ""
        peak = max(result["peak"] for result in own) / 1e6
        print(
            f"| {side} | {statistics.median(ratios):.2f}{spread} | {peak:,.0f} | {last['error']:.0e} | {planning} | "
            f"{last.get('plan', '')} |",
            flush=True,
        )


if __name__ == "__main__":
    if sys.argv[1:2] in (["--child"], ["--limit"]):
        print(json.dumps((child if sys.argv[1] == "--child" else limit)(*sys.argv[2:])))
    else:
        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument("names", nargs="*", default=list(JOBS))
        parser.add_argument("--text", default="")
        parser.add_argument("--rounds", type=int, default=3)
        options = parser.parse_args()
        if "lora" in options.names and not Path(options.text).is_file():
            parser.error("lora needs --text FILE.")
        for job_name in options.names:
            compare(job_name, options.text, options.rounds)

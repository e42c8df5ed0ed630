"""all-MiniLM-L6-v2 with in-batch negatives: a plain loop, and truefit in a quarter of that loop's memory.

python benchmarks/in_batch_negatives.py [--pairs 256] [--steps 4] [--memory 2GB]

The step calls the model twice and scores every first sentence against every second, so no micro-batch has a loss of
its own. Dropout is on.
"""

import argparse
import itertools
import json
import re
import statistics
import time
from typing import Any

from outside import run_fresh

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TOKENS = 64


def neighbouring_sentences(count: int) -> list[tuple[str, str]]:
    """From Python's reference manual. No sentence comes twice, as it would then be its own negative."""
    from pydoc_data.topics import topics

    paragraphs = (" ".join(paragraph.split()) for text in topics.values() for paragraph in text.split("\n\n"))
    sentences = (sentence for paragraph in paragraphs for sentence in re.split(r"(?<=[.?!]) (?=[A-Z])", paragraph))
    prose = list(dict.fromkeys(sentence for sentence in sentences if len(sentence.split()) >= 5))
    return list(itertools.islice(itertools.cycle(zip(prose[::2], prose[1::2], strict=False)), count))


def build(pairs: int, steps: int) -> Any:
    import torch
    import torch.nn.functional as F
    from transformers import AutoModel, AutoTokenizer

    import truefit

    tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def collate(rows: list[tuple[str, str]]) -> list[dict[str, torch.Tensor]]:
        options = {"padding": True, "truncation": True, "max_length": TOKENS, "return_tensors": "pt"}
        return [dict(tokenizer(list(side), **options)) for side in zip(*rows, strict=True)]

    def embed(model: torch.nn.Module, tokens: dict[str, torch.Tensor]) -> torch.Tensor:
        mask = tokens["attention_mask"][..., None]
        return F.normalize((model(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1), dim=1)

    def step(model: torch.nn.Module, batch: list[dict[str, torch.Tensor]]) -> torch.Tensor:
        scores = 20 * embed(model, batch[0]) @ embed(model, batch[1]).T
        return F.cross_entropy(scores, torch.arange(len(scores), device=scores.device))

    return truefit.Task(
        AutoModel.from_pretrained(MODEL),
        neighbouring_sentences(pairs * steps),
        step=step,
        collate=collate,
        batch_size=pairs,
        shuffle=False,
        optimizer=lambda parameters: torch.optim.AdamW(parameters, lr=2e-5),
    )


def child(side: str, pairs: int, steps: int, memory: str) -> dict[str, Any]:
    import torch
    import workloads

    import truefit

    task = build(pairs, steps)
    start = time.perf_counter()
    if side == "plain":
        # A DataLoader would draw a seed of its own, and so move the dropout masks.
        batches = [task.collate(task.train_data[first : first + pairs]) for first in range(0, pairs * steps, pairs)]
        model = task.model.train()
        optimizer, losses, seconds = task.optimizer(list(model.parameters())), [], []
        torch.manual_seed(task.seed)
        for batch in batches:
            before = time.perf_counter()
            optimizer.zero_grad()
            loss = task.step(model, batch)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            seconds.append(time.perf_counter() - before)
        return {"losses": losses, "seconds": seconds, "total": time.perf_counter() - start, "plan": "a plain loop"}
    stopwatch = workloads.Stopwatch()
    run = truefit.Trainer(max_steps=steps, memory=memory, device="cpu", callbacks=[stopwatch], progress=False).fit(task)
    total, plan = time.perf_counter() - start, f"{run.plan} in {memory}, by {run.way}"
    return {"losses": run.losses, "seconds": stopwatch.seconds, "total": total, "plan": plan}


def main(pairs: int, steps: int, memory: str | None) -> None:
    def update(result: dict[str, Any]) -> float:
        return statistics.median(result["seconds"][1:] or result["seconds"])

    def measure(*arguments: str) -> dict[str, Any]:
        result = run_fresh(__file__, "--pairs", pairs, "--steps", steps, *arguments)
        print(result["plan"])
        print(f"  peak {result['peak'] / 1e6:.0f} MB, {result['total']:.1f} s in all, {update(result):.2f} s an update")
        print("  losses", *(f"{loss:.6f}" for loss in result["losses"]), flush=True)
        return result

    plain = measure("--side", "plain")
    planned = measure("--side", "truefit", "--memory", memory or f"{plain['peak'] // 4_000_000}MB")
    print(
        f"truefit takes {planned['peak'] / plain['peak']:.2f} of the memory, {planned['total'] / plain['total']:.2f} "
        f"of the time with planning, and {update(planned) / update(plain):.2f} of an update's time"
    )
    difference = max(abs(a - b) for a, b in zip(plain["losses"], planned["losses"], strict=True))
    print(f"largest difference in a loss: {difference:.1e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pairs", type=int, default=256, help="in one update")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--memory", help="another budget: with few pairs, a quarter does not hold the libraries")
    parser.add_argument("--side", choices=["plain", "truefit"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        print(json.dumps(child(options.side, options.pairs, options.steps, options.memory)))
    else:
        main(options.pairs, options.steps, options.memory)

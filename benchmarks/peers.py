"""truefit beside plain PyTorch and its peers, in fresh processes that take turns.

python benchmarks/peers.py [NAME ...] [--text FILE] [--rounds 1] [--bf16] [--out FOLDER]

`lora` takes its speeches from a text file in which blank lines part them. The peers get the micro-batch with which
a hand-written loop is fastest inside the budget. An update is timed from one optimizer step to the next, and each turn
gives one ratio to the plain loop's turn. Each round starts all processes anew. The whole run is all that follows the
building of the model: planning, checks, and a peer's own imports too.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import chart
from outside import end_phase, run_fresh, run_in_turns


class Job(NamedTuple):
    title: str
    budget: float | None
    batch_size: int
    turns: int
    turn: int = 1  # updates
    sizes: tuple[int, ...] = ()  # of the micro-batches that are tried for the peers
    peers: tuple[str, ...] = ()
    planned_steps: int = 1000


PEERS = ("Lightning", "Fabric", "Accelerate", "transformers")
BF16_SIDES = ("plain in bf16", "truefit in bf16")
JOBS = {
    "convnet": Job("ConvNet, batch 4", None, 4, 80, 50, (), (*PEERS[:3], "tuned by hand")),
    "vit": Job("ViT, batch 64, under 1.2 GB", 1.2e9, 64, 30, 1, (4, 8), PEERS, 30),
    "tiny": Job("A tiny MLP in four micro-batches", None, 32, 40, 50, (8,)),
    "lora": Job("LoRA on distilgpt2, under 1.6 GB", 1.6e9, 32, 7, 1, (1, 2), PEERS),
    "further_conv": Job("Another small ConvNet, batch 8", None, 8, 40, 50),
    "further_vision": Job("Swin, batch 48, under 1.2 GB", 1.2e9, 48, 7),
    "further_text": Job("Llama, batch 32, under 1.6 GB", 1.6e9, 32, 7),
}
Results = dict[str, list[dict]]


def child(name: str, side: str, size: str, turns: str, text: str, folder: str) -> dict:
    import loops
    import races
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    import truefit

    job, result, steps = JOBS[name], {}, int(turns) * JOBS[name].turn
    task = races.build(name, steps * job.batch_size, text)
    trained = [parameter for parameter in task.model.parameters() if parameter.requires_grad]
    times, started = [], time.perf_counter()

    def note(optimizer: torch.optim.Optimizer, *_: object) -> None:
        nonlocal started
        if optimizer.param_groups[0]["params"][0] is not trained[0] or hasattr(optimizer, "optimizer"):
            return  # the planner's stand-in, or a peer's wrapper
        if not times:
            found, path = [parameter.grad for parameter in trained], Path(folder, "gradient.pt")
            if not path.exists():
                torch.save(found, path)
            right = torch.load(path, mmap=True)
            wrong = torch.stack([(a - b).norm() for a, b in zip(found, right, strict=True)])
            result["error"] = float(wrong.norm() / torch.nn.utils.get_total_norm(right))
        times.append(time.perf_counter() - started)
        if len(times) % job.turn == 0:
            end_phase()
        started = time.perf_counter()

    register_optimizer_step_post_hook(note)
    precision = "bf16" if side.endswith("bf16") else None
    if side == "truefit" and job.planned_steps == steps:
        run = truefit.Trainer(max_steps=steps, memory=job.budget, progress=False).fit(task)
        result |= {"losses": run.losses, "plan": truefit.core.plan.describe(run.plan)}
    elif side.startswith("truefit"):
        start, plan = time.perf_counter(), truefit.Plan(micro_batch=int(size) if int(size) < job.batch_size else None)
        if side != "truefit, given":
            plan = truefit.find_plan(task, job.budget, steps=max(steps, job.planned_steps), precision=precision)
            result |= {"planning": time.perf_counter() - start, "plan": truefit.core.plan.describe(plan)}
        result["losses"] = truefit.Trainer(max_steps=steps, progress=False).fit(task, plan).losses
    elif side.startswith("plain"):
        result["losses"] = loops.plain(task, steps, int(size), bf16=bool(precision))
    else:
        getattr(loops, side.lower().replace(" ", "_"))(task, steps, int(size))
    # truefit checks itself at updates 1, 2, 4, 8, ..., which a long run does not notice.
    timed = [turn for turn in range(2, int(turns) + 1) if job.turn > 1 or turn & (turn - 1)]
    return result | {
        "whole": sum(times),
        "seconds": [statistics.median(times[(n - 1) * job.turn : n * job.turn]) for n in timed],
    }


def limit(name: str, text: str) -> dict:
    """The seconds that a plain update's matrix products would take at the best rate that this machine reaches."""
    import loops
    import races
    import torch

    from truefit.engine.levers.onednn import Products
    from truefit.memory.ledger import Ledger

    task, square = races.build(name, 1, text), torch.randn(2048, 2048)
    with Ledger() as ledger:
        loops.loss_of(task, task.model.train(), torch.utils.data.default_collate([task.train_data[0]])).backward()
    times = []
    for way in (nullcontext, Products(torch.nn.Linear(2048, 2048)).applied) * 10:  # BLAS and oneDNN
        with way():
            start = time.perf_counter()
            square @ square
            times.append(time.perf_counter() - start)
    rate = 2 * 2048**3 / min(times)
    return {"seconds": ledger.trace().flops.sum() * task.batch_size / rate, "rate": rate}


def race(name: str, text: str, rounds: int, bf16: bool) -> Results:
    job, results = JOBS[name], Results()
    with tempfile.TemporaryDirectory() as folder:

        def run(sides: dict[str, tuple[str, int]], turns: int) -> dict[str, dict]:
            jobs = {label: ("--child", name, *side, turns, text, folder) for label, side in sides.items()}
            return run_in_turns(__file__, jobs)

        sides = {side: (side, job.batch_size) for side in ["plain", "truefit", *BF16_SIDES * bf16]}
        if job.budget is None:
            sides["truefit, Plan()"] = "truefit, given", job.batch_size
        if job.sizes:
            tried = run({size: ("plain", size) for size in job.sizes}, 3)
            Path(folder, "gradient.pt").unlink()
            fitting = [size for size in tried if job.budget is None or tried[size]["peak"] <= job.budget]
            size = min(fitting, key=lambda size: tried[size]["seconds"])
            sides[f"truefit, micro-batches of {size}"] = "truefit, given", size
            # Single rows are the yardstick of a target.
            sides |= {f"plain, micro-batches of {n}": ("plain", n) for n in job.sizes if n in (1, size)}
            sides |= {f"{peer}, micro-batches of {size}": (peer, size) for peer in job.peers}
        else:
            sides |= {peer: (peer, job.batch_size) for peer in job.peers}
        for _ in range(rounds):
            found = run(sides, job.turns)
            plain = found["plain"]
            for side, result in found.items():
                result["ratios"] = [a / b for a, b in zip(result["seconds"], plain["seconds"], strict=True)]
                result["whole_ratio"] = result["whole"] / plain["whole"]
                if "losses" in result:
                    result["loss"] = max(abs(a - b) for a, b in zip(result["losses"], plain["losses"], strict=True))
                results.setdefault(side, []).append({key: result[key] for key in result.keys() - {"losses"}})
    return results


def bar(side: str, rounds: list[dict]) -> chart.Bar:
    lower, median, upper = statistics.quantiles([r for each in rounds for r in each["ratios"]], method="inclusive")
    return chart.Bar(side, median, lower, upper)


def show(name: str, results: Results, floor: dict) -> None:
    plain = statistics.median(seconds for result in results["plain"] for seconds in result["seconds"])
    print(
        f"\n{name}: a plain update takes {plain:.3g} s. At {floor['rate'] / 1e9:.0f} GFLOP/s its matrix products alone "
        f"would take {floor['seconds'] / plain:.2f} of that.\n\n"
        "| Side | An update against plain | The whole run | Peak, MB | Error of the gradient | Of a loss "
        "| Planning, s | Plans |\n" + "|---" * 8 + "|"
    )
    for side, rounds in results.items():
        _, ratio, least, most = bar(side, rounds)
        worst = {key: max(r[key] for r in rounds) for key in ("peak", "error", "loss", "planning") if key in rounds[0]}
        cells = [
            side,
            f"{ratio:.2f}" + f" ({least:.2f}–{most:.2f})" * (least < most),
            f"{statistics.median(result['whole_ratio'] for result in rounds):.2f}",
            f"{worst['peak'] / 1e6:,.0f}",
            *(f"{worst[key]:.0e}" if key in worst else "" for key in ("error", "loss")),
            f"{worst['planning']:.1f}" if "planning" in worst else "",
            "; ".join(dict.fromkeys(result.get("plan", "") for result in rounds)),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def keep(name: str, results: Results, folder: Path) -> None:
    """The chart has every job that has been kept in the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.json").write_text(json.dumps(results, indent=1))
    groups = {}
    for each, job in JOBS.items():
        if job.peers and (path := folder / f"{each}.json").exists():
            bars = [bar(*pair) for pair in json.loads(path.read_text()).items() if "bf16" not in pair[0]]
            groups[job.title] = sorted(bars, key=lambda bar: bar.ratio)
    if groups:
        (folder / "peers.svg").write_text(chart.draw(groups), encoding="utf-8")


if __name__ == "__main__":
    if sys.argv[1:2] in (["--child"], ["--limit"]):
        print(json.dumps((child if sys.argv[1] == "--child" else limit)(*sys.argv[2:])))
    else:
        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument("names", nargs="*", default=list(JOBS), help=", ".join(JOBS))
        parser.add_argument("--text", default="")
        parser.add_argument("--rounds", type=int, default=1)
        parser.add_argument("--bf16", action="store_true", help="adds rows in bf16, which many CPUs are slow at")
        parser.add_argument("--out", type=Path, help="a folder for the results as JSON, and their chart")
        options = parser.parse_args()
        if unknown := set(options.names) - set(JOBS):
            parser.error(f"There is no {min(unknown)}. The names are {', '.join(JOBS)}.")
        if "lora" in options.names and not Path(options.text).is_file():
            parser.error("lora needs --text FILE.")
        for job_name in options.names:
            outcome = race(job_name, options.text, options.rounds, options.bf16)
            show(job_name, outcome, run_fresh(__file__, "--limit", job_name, options.text))
            if options.out:
                keep(job_name, outcome, options.out)

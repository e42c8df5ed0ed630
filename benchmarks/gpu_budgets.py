"""Whether budgets hold on a CUDA GPU, and how good the forecast is. Each workload has a process of its own.

python benchmarks/gpu_budgets.py [NAME ...]

The budgets are shares of a plain loop's reserved memory. Nothing is timed, so the processes run side by side.
"""

import gc
import json
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

NAMES = ("mlp", "convnet", "resnet", "vit", "gpt2", "bert", "t5", "graph", "late_long_batch", "batch_norm")
SHARES = (0.3, 0.5, 0.75)
STEPS = 6


def measure(name: str) -> list[str]:
    import torch
    import workloads

    import truefit
    from truefit.core.plan import describe

    def train(budget: float | None) -> tuple[truefit.Run, int]:
        task = workloads.build(name)
        for module in task.model.modules():  # with no dropout, every plan has the same losses
            for rate in ("p", "dropout"):
                if isinstance(getattr(module, rate, None), float):
                    setattr(module, rate, 0.0)
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        trainer = truefit.Trainer(max_steps=STEPS, memory=budget, progress=False)
        return trainer.fit(task, None if budget else truefit.Plan()), torch.cuda.max_memory_reserved()

    (plain, most), rows = train(None), []
    for share in SHARES:
        row = f"| {name} | {most / 1e6:,.0f} | {share * most / 1e6:,.0f} "
        with warnings.catch_warnings(record=True, action="always", category=truefit.TruefitWarning) as caught:
            try:
                run, peak = train(share * most)
            except truefit.BudgetError as error:
                rows.append(f"{row}| | | | | refused: {str(error).splitlines()[0]} |")
                continue
        error = max(abs(a - b) / b for a, b in zip(run.losses, plain.losses, strict=True))
        ran_out = sum("Out of memory" in str(warning.message) for warning in caught)
        rows.append(
            f"{row}| {peak / 1e6:,.0f} | {run.expected_memory / 1e6:,.0f} | {ran_out} | {error:.0e} "
            f"| {describe(run.plan)} |"
        )
    return rows


def in_a_process(name: str) -> list[str]:
    result = subprocess.run([sys.executable, __file__, "--child", name], stdout=subprocess.PIPE, text=True, check=False)
    return [f"| {name} | failed |"] if result.returncode else json.loads(result.stdout.splitlines()[-1])


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(measure(sys.argv[2])))
    else:
        print(
            "| Workload | Plain, MB | Budget | Peak | Forecast | Ran out | Error of a loss | Plan |\n"
            + "|---" * 8
            + "|"
        )
        with ThreadPoolExecutor(len(NAMES)) as pool:
            for lines in pool.map(in_a_process, sys.argv[1:] or NAMES):
                print(*lines, sep="\n", flush=True)

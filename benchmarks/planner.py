"""Is the planner right about memory, and does it pick the fastest plan? It takes about half an hour.

python benchmarks/planner.py [WORKLOAD ...]

Each workload gets three budgets between the smallest that works and a plain loop's peak. For each, one fresh process
plans a run of 200 updates and makes the first 6, and another times the chosen plan against its rivals.
"""

import json
import math
import statistics
import sys
import time
from dataclasses import replace

from outside import end_phase, run_fresh

NAMES = ("mlp", "convnet", "resnet", "vit", "gpt2", "bert", "t5", "graph")
SHARES = (0.1, 0.35, 0.7)
PLANNED_STEPS, MADE_STEPS = 200, 6
MICRO_BATCH_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)


def plain(name: str) -> dict:
    import workloads

    import truefit

    task = workloads.build(name)
    try:
        truefit.find_plan(task, 1)
    except truefit.BudgetError as error:
        smallest = error.needed
    workloads.plain_loop(task, 3)
    return {"smallest": smallest}


def fit(name: str, budget: str) -> dict:
    import workloads

    import truefit
    from truefit.core.plan import describe

    class Stop(truefit.Callback):
        def on_start(self, run: truefit.Run) -> None:
            end_phase()  # planning times rivals that may take more than the chosen plan

        def on_update(self, run: truefit.Run) -> None:
            if run.steps == MADE_STEPS:
                run.stop()

    task = workloads.build(name)
    stopwatch = workloads.Stopwatch()
    run = truefit.Trainer(max_steps=PLANNED_STEPS, memory=budget, callbacks=[stopwatch, Stop()], progress=False).fit(
        task
    )
    planning = stopwatch.planning / (PLANNED_STEPS * statistics.median(stopwatch.seconds))
    return {
        "plan": run.plan.to_json(),
        "text": describe(run.plan),
        "expected": run.expected_memory,
        "planning": planning,
    }


def race(name: str, budget: str, chosen_json: str) -> dict:
    """Times every micro_batch with the least checkpointing that fits, and more of it where batches stay whole."""
    import torch
    import workloads

    from truefit import Plan, PlanError
    from truefit.core.structure import find_blocks
    from truefit.data.source import Source
    from truefit.planner.batch_shape import BatchShape
    from truefit.planner.forecast import Forecast
    from truefit.task import build_optimizer
    from truefit.training.task_engine import TaskEngine

    task, chosen = workloads.build(name), replace(Plan.from_json(chosen_json), heap_limit=None)
    engine, batch = TaskEngine(task, Plan(), torch.device("cpu"), build_optimizer(task)), Source(task).first()
    forecast = Forecast(engine.runner, int(budget))
    forecast.add(BatchShape(batch))
    forecast.take_stock(sum(batch.sizes))
    blocks, whole_only = len(find_blocks(task.model)), name == "resnet"
    rivals = {chosen}
    for size in {None} if whole_only else {math.ceil(batch.rows / n) if n > 1 else None for n in MICRO_BATCH_COUNTS}:
        counts = range(blocks + 1) if whole_only else sorted({0, 1, blocks // 2, blocks})
        fitting = [p for k in counts if forecast.fits(p := Plan(micro_batch=size, recompute=k or False, heap="pooled"))]
        lean = [p for k in counts if forecast.fits(p := Plan(micro_batch=size, recompute=k or False, heap="lean"))]
        rivals |= {*fitting[:: 2 if whole_only else len(counts)], *(() if fitting else lean[:1])}
    rivals |= {replace(chosen, heap=kind) for kind in (None, "pooled") if forecast.fits(replace(chosen, heap=kind))}

    def seconds(plan: Plan) -> float:
        with engine.within(int(budget)) as guard:
            saved = guard.state_dict() | {"plan": plan.to_json()}
            guard.choose(None, 0, saved)  # as on a resume, with no probe
            engine.runner.steps, times = 100, []
            for _ in range(3):
                start = time.perf_counter()
                engine.update(batch)
                times.append(time.perf_counter() - start)
        return min(times[1:])

    first = {}
    for plan in rivals:
        try:
            first[plan] = seconds(plan)
        except PlanError:
            continue
    # The least of many noisy times is too low, so the winner must win again, taking turns with the chosen plan.
    winner = min(first, key=first.get)
    ratios = [seconds(chosen) / seconds(winner) for _ in range(3)] if winner != chosen else [1.0]
    return {"ratio": max(statistics.median(ratios), 1), "tried": len(first), "winner": repr(winner)}


def main(names: list[str]) -> None:
    errors, ratios, over = [], [], 0
    print("workload  budget  predicted  measured   error  time/fastest  tried  planning  plan")
    for name in names:
        ends = run_fresh(__file__, "--", "plain", name)
        for share in SHARES:
            budget = round(ends["smallest"] + share * (ends["peak"] - ends["smallest"]))
            run = run_fresh(__file__, "--", "fit", name, budget)
            result = run_fresh(__file__, "--", "race", name, budget, run["plan"])
            errors.append(abs(error := run["expected"] / run["peak"] - 1))
            ratios.append(result["ratio"])
            over += max(run["peak"], run["earlier_peak"]) > budget
            print(
                f"{name:8} {budget / 1e6:7.0f} {run['expected'] / 1e6:10.0f} {run['peak'] / 1e6:9.0f} {error:+7.1%} "
                f"{result['ratio']:13.2f} {result['tried']:6} {run['planning']:9.1%}  {run['text']}",
                f"against {result['winner']}" * (result["ratio"] > 1.1),
                flush=True,
            )
    print(f"Over budget, in planning or training: {over} of {len(errors)}.")
    print(f"Error of the prediction: median {statistics.median(errors):.1%}, worst {max(errors):.1%}.")
    print(f"Time against the fastest plan: median {statistics.median(ratios):.2f}, worst {max(ratios):.2f}.")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--"]:
        print(json.dumps({"plain": plain, "fit": fit, "race": race}[sys.argv[2]](*sys.argv[3:])))
    else:
        main(sys.argv[1:] or list(NAMES))

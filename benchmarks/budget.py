"""A plain loop beside an Engine and the Trainer in a budget: peak memory from outside, time an update, and losses.

python benchmarks/budget.py [vit224 | finetune_vit | late_long_batch | batch_norm]
"""

import json
import sys
from pathlib import Path

from outside import run_fresh

JOBS = {"vit224": ("1GB", 6), "finetune_vit": ("3GB", 6), "late_long_batch": ("700MB", 6), "batch_norm": ("950MB", 6)}


def child(name: str, side: str) -> None:
    import workloads

    import truefit

    memory, steps = JOBS[name]
    if name == "finetune_vit":
        sys.path.append(str(Path(__file__).parents[1] / "examples"))
        import finetune_vit

        task = finetune_vit.task()
        task.shuffle = False
    else:
        task = workloads.build(name)
    if side != "trainer":
        losses, seconds = workloads.plain_loop(task, steps, memory if side == "engine" else None)
        title = f"that loop with an Engine in {memory}" if side == "engine" else "a plain loop"
        print(json.dumps({"losses": losses, "seconds": seconds, "plan": title}))
        return
    stopwatch = workloads.Stopwatch()
    trainer = truefit.Trainer(
        max_steps=steps, memory=memory, callbacks=[stopwatch], limit_val_batches=1, progress=False
    )
    run = trainer.fit(task)
    print(json.dumps({"losses": run.losses, "seconds": stopwatch.seconds, "plan": f"{run.plan} in {memory}"}))


def main(name: str) -> None:
    plain, *planned = (run_fresh(__file__, name, side) for side in ("plain", "engine", "trainer"))
    for result in (plain, *planned):
        ratio = sum(result["seconds"][4:]) / sum(plain["seconds"][4:])
        print(f"{result['plan']}: peak {result['peak'] / 1e6:.0f} MB, {ratio:.2f} of the plain loop's time")
        print("  losses", *(f"{loss:.6f}" for loss in result["losses"]))
    difference = max(abs(a - b) for each in planned for a, b in zip(plain["losses"], each["losses"], strict=True))
    print(f"largest difference in a loss: {difference:.1e}")


if __name__ == "__main__":
    if sys.argv[2:]:
        child(*sys.argv[1:])
    else:
        main(sys.argv[1] if sys.argv[1:] else "vit224")

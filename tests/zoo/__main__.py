"""Prints the zoo's table: how each model is split into micro-batches of 4, and how far that ends from a plain loop."""

import sys
from collections import Counter

from tests.support import fit
from tests.zoo.comparison import PlainLoop
from tests.zoo.registry import ZOO
from truefit import Plan, PlanError


def measure(case):
    """The outcome, the way and the last column."""
    expected = PlainLoop(case())
    try:
        run = fit(case(), Plan(micro_batch=4))
    except Exception as error:
        message = " ".join(getattr(error, "cause", repr(error)).split()).replace("|", "\\|")
        outcome = "refused" if isinstance(error, PlanError) else "crashed"
        return outcome, "", f"{outcome}: {message}"
    errors, way = expected.errors_of(run), run.way.split(",")[0]
    if errors.within(case.tolerance):
        return "exact", way, f"{errors.update:.0e}"
    return "wrong", way, f"**{errors.update:.0e}** (buffers {errors.buffers:.0e}, losses {errors.losses:.0e})"


def main(names):
    if unknown := [name for name in names if name not in ZOO]:
        raise SystemExit(f"The zoo has no {', '.join(unknown)}. It has {', '.join(ZOO)}.")
    outcomes, ways = Counter(dict.fromkeys(("exact", "wrong", "crashed", "refused"), 0)), Counter()
    print("| Model | Family | Way | Relative error of the update |\n|---|---|---|---|")
    for name in names:
        outcome, way, result = measure(ZOO[name])
        outcomes[outcome] += 1
        ways[way] += 1
        print(f"| {name} | {ZOO[name].family} | {way} | {result} |", flush=True)
    by_outcome = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items())
    by_way = ", ".join(f"{count} by {way}" for way, count in ways.most_common() if way)
    print(f"\n{len(names)} models: {by_outcome}; {by_way}.")


if __name__ == "__main__":
    main(sys.argv[1:] or sorted(ZOO, key=lambda name: ZOO[name].family))

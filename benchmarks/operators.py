"""Runs the table of PyG operators through `op_harness` under several plans, and prints a table of the results.

    python benchmarks/operators.py results.jsonl [--columns recomputed bf16 compiled] [--seeds 1] [--minutes 25]

Each result is appended to the file as it comes, and what is there already is not run again.
"""

import argparse
import json
import math
import sys
import time
import warnings
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.testing.operator_table import GROUPS, OPERATORS, case
from truefit import Plan
from truefit.testing import op_harness
from truefit.testing.operators.values import dense, named_tensors

PLANS = {
    "recomputed": Plan(recompute=True),
    "bf16": Plan(recompute=True, precision="bf16"),
    "compiled": Plan(compile=True),
}


def distance_from_float32(name: str, output: object) -> float:
    exact, rounded = named_tensors(op_harness(*case(name)), ""), named_tensors(output, "")
    pairs = [(dense(exact[key]), dense(rounded[key])) for key in exact if exact[key].is_floating_point()]
    return max((((a - b).norm() / a.norm()).item() if a.shape == b.shape else 1.0 for a, b in pairs), default=0.0)


def run(name: str, column: str, seeds: int) -> dict[str, object]:
    counters = torch._dynamo.utils.counters
    torch.compiler.reset()
    counters.clear()
    try:
        outputs = [op_harness(*case(name, seed), plan=PLANS[column], seed=seed) for seed in range(seeds)]
    except Exception as error:
        return {"failure": f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"}
    if column == "compiled":
        graphs = counters["stats"]["unique_graphs"]
        return {"note": f"{graphs} graph{'s' * (graphs != 1)}"}
    return {"note": f"{distance_from_float32(name, outputs[0]):.1%}"} if column == "bf16" else {}


def table(results: dict[tuple[str, str], dict], columns: list[str]) -> str:
    def cell(result: dict | None) -> str:
        if result is None:
            return "not run"
        if result.get("failure", "").startswith(("ImportError", "ModuleNotFoundError")):
            return "needs a package"
        return "**fails**" if "failure" in result else ", ".join(filter(None, ["ok", result.get("note")]))

    lines = []
    for group, names in GROUPS.items():
        lines += ["", f"### {group}", "", f"| Operator | {' | '.join(columns)} |", "|---" * (1 + len(columns)) + "|"]
        lines += [
            f"| {name} | {' | '.join(cell(results.get((name, column))) for column in columns)} |" for name in names
        ]
    lines.append("")
    for column in columns:
        done = [name for name in OPERATORS if (name, column) in results]
        failures = {name: why for name in done if (why := results[name, column].get("failure"))}
        lines.append(f"{column}: {len(done) - len(failures)} of {len(done)} pass")
        lines += [f"- {name}: {why}" for name, why in failures.items()]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--columns", nargs="+", choices=PLANS, default=list(PLANS))
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--minutes", type=float, default=math.inf, help="after which no operator is started")
    options = parser.parse_args()
    end = time.monotonic() + 60 * options.minutes
    warnings.simplefilter("ignore")
    options.results.touch()
    results = {(row["name"], row["column"]): row for row in map(json.loads, options.results.read_text().splitlines())}
    for column in options.columns:
        for name in OPERATORS:
            if (name, column) not in results and time.monotonic() < end:
                results[name, column] = row = {"name": name, "column": column} | run(name, column, options.seeds)
                with options.results.open("a") as file:
                    print(json.dumps(row), file=file)
    print(table(results, options.columns))


if __name__ == "__main__":
    main()

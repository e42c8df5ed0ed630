"""The plans of earlier starts, in the user's cache folder. Each spares the search, and none a check."""

import json
import os
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from truefit.batches.batch import Batch
from truefit.core.plan import Plan
from truefit.engine.levers import levers_of
from truefit.engine.runner import Runner
from truefit.memory.footprint import Footprint
from truefit.planner.bench import Bench
from truefit.planner.choice import Choice
from truefit.planner.planner import Planner

_VARIABLE = "TRUEFIT_PLAN_CACHE"
_SUFFIX = ".plan.json"
_MOST_PLANS = 1000
_SAME_BOUND = 0.01  # of the budget, which the margin of a forecast covers
_WORTH_A_SEARCH = 0.1  # of the budget, that has come free


def cache_folder() -> Path | None:
    """None if the cache is switched off, or the user has no home."""
    given = os.environ.get(_VARIABLE, "").strip()
    if given.lower() in ("0", "off", "false", "no"):
        return None
    with suppress(ImportError, KeyError, OSError, RuntimeError):
        import platformdirs  # here, since `truefit doctor` must start without it

        return Path(given).expanduser() if given else platformdirs.user_cache_path("truefit") / "plans"
    return None


class CachedPlan:
    """One entry. `resident` is the memory that was in use before planning."""

    def __init__(self, folder: Path, key: str, runner: Runner, planner: Planner, resident: int) -> None:
        self._file, self._runner, self._planner, self._resident = folder / f"{key}{_SUFFIX}", runner, planner, resident

    def recall(self, batch: Batch | None, steps: int) -> Choice | None:
        """Its plan, if that still fits, is exact, and is not far tighter than it need be."""
        runner, choice = self._runner, None
        keeps_logs = runner.keeps_logs
        with suppress(Exception):  # what is not the entry's fault comes again in the search
            choice = self._tried(json.loads(self._file.read_bytes()), batch, steps)
        if choice is None and runner.keeps_logs != keeps_logs:
            runner.keeps_logs, self._planner.candidates.method_known = keeps_logs, False
        return choice

    def keep(self, choice: Choice) -> None:
        if choice.footprint is None:
            return
        entry: dict[str, Any] = {"plan": choice.plan.to_json(), "reason": choice.reason}
        entry["need"] = self._need(choice.footprint)
        entry |= {"keeps_logs": self._runner.keeps_logs, "worst_case": self._planner.forecast.assumes_the_worst}
        folder = self._file.parent
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", suffix=_SUFFIX, dir=folder, delete=False) as file:
                json.dump(entry, file)
            Path(file.name).replace(self._file)
            if len(files := list(folder.glob(f"*{_SUFFIX}"))) > _MOST_PLANS:
                min(files, key=os.path.getmtime).unlink()

    def _tried(self, entry: dict[str, Any], batch: Batch | None, steps: int) -> Choice | None:
        plan, forecast, candidates = Plan.from_json(entry["plan"]), self._planner.forecast, self._planner.candidates
        if (plan.precision, plan.exact, plan.processes) != (candidates.base.precision, True, 1):
            return None
        self._runner.keeps_logs &= entry["keeps_logs"]
        forecast.settle(plan.offload)
        if not (self._fitting(plan) or (not entry["worst_case"] and forecast.size_by_rows() and self._fitting(plan))):
            return None
        if batch is not None and candidates.splits_training(plan):
            if not candidates.method_known:
                candidates.learn_method(batch, plan)
            if candidates.refusal:
                return None
        if batch is not None and not self._levers_agree(plan, Bench(self._runner, candidates, batch, steps)):
            return None
        if not (footprint := self._fitting(plan)):
            return None
        if self._need(footprint) < entry["need"] - _WORTH_A_SEARCH * forecast.budget:
            return None
        self._planner.resume_from(plan, steps)
        return Choice(plan, entry["reason"] + " An earlier start has found this plan.", forecast.budget, footprint)

    def _levers_agree(self, plan: Plan, bench: Bench) -> bool:
        """As in the search, the gradients are compared with those of the same plan without them."""
        plain = plan
        for lever in levers_of(plan):
            plain = plain if lever.saves_memory or lever.name in ("trim", "fused") else lever.switched(plain, False)
        if plan.compile:
            if bench.time_updates(plain, plan) is None:
                return False
            bench.forecast.take_stock(sum(bench.batch.sizes))  # the compiler stays in memory
        eager = replace(plan, compile=False)
        return eager == plain or bench.succeeds(lambda: bench.agree(plain, eager))

    def _fitting(self, plan: Plan) -> Footprint | None:
        forecast = self._planner.forecast
        footprint = forecast.footprint(plan)
        return footprint if footprint and footprint.bound <= (1 + _SAME_BOUND) * forecast.budget else None

    def _need(self, footprint: Footprint) -> int:
        """What may differ between two starts. The runtime's share would count what a search leaves behind."""
        return self._resident + footprint.activations + footprint.data

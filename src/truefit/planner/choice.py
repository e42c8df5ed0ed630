"""What the planner considered and chose, as text and as data."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from truefit.core.arguments import format_bytes
from truefit.core.plan import Plan, describe
from truefit.distributed.allocation import Allocation
from truefit.engine.levers.bench import Option
from truefit.memory.footprint import Footprint
from truefit.planner.disk import DiskUse

_USE_WORKERS = " prefetch starts no process: to load batches ahead, use a DataLoader with num_workers."


@dataclass(frozen=True)
class Choice:
    plan: Plan
    reason: str
    budget: int | None = None
    footprint: Footprint | None = None
    considered: tuple[Option, ...] = ()
    allocation: Allocation | None = None
    disk: DiskUse | None = None

    def headline(self) -> str:
        """The plan and why, in two lines."""
        expected = ""
        if self.footprint and self.budget:
            expected = f", expected to peak at {format_bytes(self.footprint.total)} of {format_bytes(self.budget)}"
        disk = f" {self.disk}" if self.disk else ""
        return f"Plan: {describe(self.plan)}{expected}.\n{self.reason}{disk}{_USE_WORKERS * self.plan.prefetch}"

    def __str__(self) -> str:
        where = ", on the fullest device" if self.allocation else ""
        lines = [self.headline(), "", f"Memory at the peak{where}:", str(self.footprint), ""]
        lines += [*([str(self.allocation), ""] if self.allocation else ()), "Plans considered:"]
        lines.append(f"  {'memory':>9}  {'an update':>10}")
        for option in self.worth_showing():
            memory = format_bytes(option.footprint.total) if option.footprint else "too much"
            time = f"{'' if option.measured else '~'}{option.seconds:.3g} s" if option.footprint else ""
            verdict = "  <- chosen" if option.plan == self.plan else "" if option.fits else "  (does not fit)"
            lines.append(f"  {memory:>9}  {time:>10}  {describe(option.plan)}{verdict}")
        return "\n".join([*lines, "Times with ~ are estimates.", "", repr(self.plan)])

    def worth_showing(self) -> list[Option]:
        """The best for each layout, or on one device for each size of micro-batch and number of recomputed blocks."""

        def merit(option: Option) -> tuple[bool, bool, float]:
            return option.plan != self.plan, not option.fits, option.seconds

        best: dict[Any, Option] = {}
        for option in self.considered:
            plan = option.plan
            key = (plan.layers_per_stage, plan.shard) if self.allocation else (plan.micro_batch, repr(plan.recompute))
            best[key] = min(best.get(key, option), option, key=merit)
        if self.allocation or not best:
            return list(best.values())
        chosen = min(best.values(), key=merit)
        return [option for option in best.values() if option.seconds <= 2 * chosen.seconds or option.plan == Plan()]

    def to_dict(self) -> dict[str, Any]:
        return {
            "plan": json.loads(self.plan.to_json()),
            "reason": self.reason,
            "budget": self.budget,
            "memory": self.footprint and self.footprint.to_dict(),
            "allocation": self.allocation and self.allocation.to_list(),
            "disk": self.disk and asdict(self.disk),
            "considered": [_as_dict(option) for option in self.considered],
        }


def _as_dict(option: Option) -> dict[str, Any]:
    return {
        "plan": json.loads(option.plan.to_json()),
        "memory": option.footprint and option.footprint.total,
        "fits": option.fits,
        "seconds": option.seconds if option.footprint else None,
        "measured": option.measured,
    }

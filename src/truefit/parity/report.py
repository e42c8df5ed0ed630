"""The outcome of a comparison with plain PyTorch, tensor by tensor."""

import json
import math
from dataclasses import asdict, dataclass, field
from typing import Any

from truefit.core.arguments import counted, format_bytes
from truefit.core.plan import Plan


@dataclass(frozen=True)
class Comparison:
    """`kind` is "loss", "gradient", "buffer" or "weight". `error` is relative."""

    step: int
    kind: str
    name: str
    error: float
    tolerance: float

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance

    def __str__(self) -> str:
        what = {"loss": "the loss", "gradient": f"the gradient of {self.name!r}"}.get(self.kind)
        what = what or f"the {self.kind} {self.name!r}"
        return f"{what} at step {self.step} (relative error {self.error:.1e}, tolerance {self.tolerance:.1e})"


@dataclass(frozen=True)
class Cost:
    """The median time of an update after the first three, and the most memory in use, as a budget counts it."""

    step_seconds: float
    peak_memory: int

    def __str__(self) -> str:
        return f"{self.step_seconds * 1e3:,.1f} ms a step and {format_bytes(self.peak_memory)} at the peak"


@dataclass(repr=False)
class Report:
    """As text, it names the first tensor that differs.

    Attributes:
        comparisons: every one that was made, in order.
        notes: what was done to make the comparison possible.
        failure: why the plan could not be run, if it could not.
        moved: whether any weight changed in the steps that were compared.
        cost: of the plan, if it was measured.
        plain_cost: of the plain loop, likewise.
    """

    plan: Plan
    comparisons: list[Comparison] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    failure: str | None = None
    moved: bool = False
    cost: Cost | None = None
    plain_cost: Cost | None = None

    @property
    def ok(self) -> bool:
        return self.failure is None and bool(self.comparisons) and all(c.ok for c in self.comparisons)

    def __bool__(self) -> bool:
        return self.ok

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def __str__(self) -> str:
        costs = [f"The plan takes {self.cost}; a plain loop takes {self.plain_cost}."] if self.cost else []
        return "\n".join([self._verdict(), *costs, *self.notes])

    __repr__ = __str__

    def to_dict(self) -> dict[str, Any]:
        """Values that JSON can hold. An infinite error is None."""
        comparisons = [
            {**asdict(c), "error": c.error if math.isfinite(c.error) else None, "ok": c.ok} for c in self.comparisons
        ]
        return {
            "ok": self.ok,
            "verdict": self._verdict(),
            "plan": json.loads(self.plan.to_json()),
            "notes": self.notes,
            "comparisons": comparisons,
            "cost": self.cost and asdict(self.cost),
            "plain_cost": self.plain_cost and asdict(self.plain_cost),
        }

    def _verdict(self) -> str:
        if wrong := [c for c in self.comparisons if not c.ok]:
            # A gradient says where the fault is, which a loss cannot.
            tensor = next((c for c in wrong if c.kind != "loss"), wrong[0])
            also = f" So does {wrong[0]}." if tensor is not wrong[0] else ""
            return (
                f"MISMATCH: {self.plan} does not make the update of plain PyTorch. The first tensor that differs is "
                f"{tensor}.{also} In all, {len(wrong)} of {len(self.comparisons)} comparisons fail."
            )
        if self.failure or not self.comparisons:
            return f"NOT VERIFIED: {self.plan} could not be compared. {self.failure or 'No batch had a target.'}"
        worst = max(self.comparisons, key=lambda c: c.error and c.error / c.tolerance)
        steps = counted(len({c.step for c in self.comparisons}), "step")
        detail = f"The closest to its tolerance is {worst}." if worst.error else "All are identical."
        return f"OK: {self.plan} matches plain PyTorch in {len(self.comparisons)} comparisons over {steps}. {detail}"

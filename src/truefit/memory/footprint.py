"""What takes the memory at the peak of a run."""

from dataclasses import asdict, dataclass

from truefit.core.arguments import format_bytes

LABELS = {
    "runtime": "Python, torch and what else the process holds",
    "weights": "weights",
    "gradients": "gradients",
    "optimizer": "optimizer state",
    "activations": "activations and temporaries",
    "data": "batches and loader workers",
    "allocator": "freed, but kept by the allocator",
}


@dataclass(frozen=True)
class Footprint:
    """Bytes at the peak.

    Attributes:
        returned: what the allocator would keep too, if the budget let it.
        bound: the smallest budget that is safe.
    """

    runtime: int
    weights: int
    gradients: int
    optimizer: int
    activations: int
    data: int
    allocator: int
    returned: int
    bound: int

    @property
    def total(self) -> int:
        return sum(getattr(self, name) for name in LABELS)

    def to_dict(self) -> dict[str, int]:
        return {**asdict(self), "total": self.total}

    def __str__(self) -> str:
        rows = [(getattr(self, name), label) for name, label in LABELS.items() if getattr(self, name)]
        return "\n".join(f"  {format_bytes(size):>9}  {label}" for size, label in [*rows, (self.total, "in all")])

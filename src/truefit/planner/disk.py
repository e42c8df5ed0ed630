"""The disk that a plan needs, and how much it writes."""

import math
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from truefit.core.arguments import format_bytes
from truefit.core.errors import BudgetError, warn
from truefit.core.plan import Plan
from truefit.engine.runner import Runner
from truefit.memory.optimizer import optimizer_memory
from truefit.offload.storage import Tier
from truefit.planner.forecast import Forecast
from truefit.planner.offloadable import Offloadable

_WEARING = 2e12  # bytes. A consumer's SSD is rated for a few hundred times that in its life


class Checkpoints(NamedTuple):
    folder: Path
    kept: int
    with_frozen: bool


@dataclass(frozen=True)
class DiskUse:
    """Bytes. `written` is what an update writes."""

    offloaded: int
    checkpoints: int
    written: int

    def __str__(self) -> str:
        share = f", {format_bytes(self.checkpoints)} of it for checkpoints" if self.checkpoints else ""
        total, written = format_bytes(self.offloaded + self.checkpoints), format_bytes(self.written)
        return f"It needs {total} of disk{share}, and writes {written} in an update."

    def require_room(self, tier: Tier, checkpoints: Checkpoints | None) -> None:
        """What the run has written already counts as room."""
        needs = [(tier.folder, self.offloaded - tier.disk_size)] if self.offloaded else []
        if checkpoints is not None:
            present = sum(
                file.stat().st_size
                for name in ("checkpoints/*/*", "frozen/*")
                for file in checkpoints.folder.glob(name)
            )
            needs.append((checkpoints.folder, self.checkpoints - present))
        by_disk: dict[int, int] = {}
        for folder, size in needs:
            existing = next(path for path in (folder, *folder.parents) if path.exists())
            disk = existing.stat().st_dev
            by_disk[disk] = by_disk.get(disk, 0) + max(size, 0)
            if by_disk[disk] > (free := shutil.disk_usage(existing).free):
                raise BudgetError(
                    f"The disk of {folder} has {format_bytes(free)} free, which is too little for this plan. {self} "
                    "Free some space, keep fewer checkpoints, raise memory, or set offload_dir to another disk."
                )

    def warn_of_wear(self, steps: int) -> None:
        if (total := self.written * steps) > _WEARING:
            warn(
                f"{steps:,} updates will write about {total / 1e12:.1f} TB, which wears an SSD. More memory, a larger "
                "batch_size or LoRA would write less."
            )


def disk_use(runner: Runner, plan: Plan, forecast: Forecast | None, checkpoints: Checkpoints | None) -> DiskUse:
    """With no `forecast` nothing has been probed, and activations are left out."""
    optimizer = optimizer_memory(runner.optimizer)
    sizes = forecast.offloadable if forecast else Offloadable(runner, optimizer)
    rows = forecast.largest().rows if forecast and forecast.batch_shapes else runner.batch_size or 1
    micro_batches = math.ceil(rows / (plan.micro_batch or rows))
    activations = forecast.offloaded_activations(plan) if forecast else 0
    size = sizes.on_the_tier(plan.offload, activations)
    on_disk = max(size - runner.offloading.tier.host_room(), 0)
    trained = sum(p.nbytes for p in runner.gradients.parameters.values() if p.requires_grad)
    saved = (checkpoints.kept + 1) * (trained + optimizer.state) if checkpoints else 0  # the oldest goes last
    if checkpoints and checkpoints.with_frozen:
        saved += sum(p.nbytes for p in runner.gradients.parameters.values() if not p.requires_grad)
    written = sizes.written(plan, micro_batches, activations) * on_disk / (size or 1)
    return DiskUse(round(on_disk), saved, round(written))

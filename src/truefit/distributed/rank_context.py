"""What a rank is started with, by a launcher of ours or by torchrun."""

import atexit
import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from truefit.core.errors import PlanError
from truefit.core.weight_files import Stored, locate
from truefit.distributed.local_weights import LocalWeights, Trained, load_other_state, other_state
from truefit.distributed.world import World, backend_for
from truefit.task import Task


@dataclass
class RankContext:
    """`launched` is true under our launcher, and false under torchrun.

    Attributes:
        stored: the weights that are in files.
        folder: where a launched worker leaves the trained weights, if they are wanted.
        signal: one that the launcher has had.
    """

    world: World
    stored: dict[str, Stored]
    launched: bool = False
    folder: Path | None = None
    report: Callable[[Trained], None] = lambda _: None
    signal: int | None = None

    def sync_from_rank_zero(self, task: Task) -> None:
        """Under torchrun each rank has built a model of its own. All take rank 0's buffers, and later its weights."""
        if self.launched:
            return
        forms = {name: (tuple(p.shape), p.dtype, p.requires_grad) for name, p in task.model.named_parameters()}
        first = self.world.once(lambda: forms)
        odd = next((name for name in first | forms if first.get(name) != forms.get(name)), None)
        error = PlanError(f"{odd} differs between ranks 0 and {self.world.rank}. Build the same model on every rank.")
        self.world.agree(None, error if odd else None)
        load_other_state(task, self.world.once(lambda: other_state(task, lambda *_: True)))

    def return_weights(self, local_weights: LocalWeights) -> None:
        if not self.launched:
            local_weights.gather_all()
        elif self.folder is not None:
            self.report(local_weights.write(self.folder))


def is_in_group() -> bool:
    """Whether something else, such as torchrun, has started this process as one of several."""
    return dist.is_available() and _world_size() > 1


@contextmanager
def world_of_group(device: torch.device, timeout: float) -> Iterator[World]:
    if device.type != "cpu":
        device = torch.device(device.type, int(os.environ.get("LOCAL_RANK", device.index or 0)))
        torch.accelerator.set_device_index(device)
    if not dist.is_initialized():
        # It stays for later runs, since a group cannot be joined twice.
        dist.init_process_group(backend_for(device), timeout=timedelta(seconds=timeout))
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    with closing(World(device, timeout)) as world:
        yield world


@contextmanager
def context_in_group(task: Task, processes: int, device: torch.device, timeout: float) -> Iterator[RankContext]:
    if (size := _world_size()) != processes:
        raise PlanError(
            f"The plan needs {processes} processes, which is its stages times its replicas, and {size} were started. "
            "Start as many, or change the plan."
        )
    with world_of_group(device, timeout) as world:
        yield RankContext(world, locate(task.model, task.weights))


def _world_size() -> int:
    if dist.is_initialized():
        return dist.get_world_size()
    started = all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))
    return int(os.environ["WORLD_SIZE"]) if started else 1

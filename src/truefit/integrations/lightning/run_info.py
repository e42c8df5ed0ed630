"""What a module may ask its trainer: how long the run is, and where it stands."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

_NOMINAL_STEPS = 1000


class Position(NamedTuple):
    """`current_epoch`, `batch_idx` and `global_step` as Lightning counts them, and the last validation's results."""

    epoch: int = 0
    batch: int = 0
    steps: int = 0
    metrics: Mapping[str, Any] = {}


@dataclass
class RunInfo:
    """A run. The defaults serve `find_plan` and `verify`, which have none, and need only a length that they stay in.

    The lengths are functions since they may read the data.
    """

    total_steps: Callable[[], int] = lambda: _NOMINAL_STEPS
    epoch_batches: Callable[[], int] = lambda: _NOMINAL_STEPS
    max_epochs: int | None = _NOMINAL_STEPS
    max_steps: int | None = _NOMINAL_STEPS
    position: Callable[[], Position] = Position

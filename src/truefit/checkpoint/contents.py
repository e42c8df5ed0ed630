"""What a checkpoint is made from, and restored into."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from truefit.offload.storage import Tier


@dataclass
class Contents:
    """All that the next update depends on.

    Attributes:
        modules: `"model"`, and `"loss"` if that is a module. Their parameters, buffers and extra state are saved.
        optimizer: its state and groups are saved by the names in `parameters`.
        parameters: every parameter that the optimizer may hold, also those that belong to no module.
        identity: plain values that say which Task this is, under names that an error can show.
        state: the rest, such as the scheduler's state, random states and the position in the data.
        read: gives the values of a tensor, which may be absent from this process. Absent ones are not restored.
        tier: where the optimizer's state is restored to if it takes more than `room` bytes.
    """

    modules: dict[str, nn.Module]
    optimizer: Optimizer
    parameters: dict[str, Tensor]
    identity: dict[str, Any]
    state: dict[str, Any]
    read: Callable[[Tensor], Tensor] = Tensor.detach
    tier: Tier | None = None
    room: float = math.inf

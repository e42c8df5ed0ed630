"""Running a model outside the Trainer: on its device, inside the budget, and with no gradients."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from truefit.core import randomness
from truefit.core.arguments import format_bytes
from truefit.core.devices import autocast, resolve_device
from truefit.core.errors import BudgetError
from truefit.core.placement import placed
from truefit.core.state import modes_kept
from truefit.engine.offloading import weights_lent
from truefit.memory import gauge, heap
from truefit.offload.moving import move_in, move_out
from truefit.offload.storage import WHOLE, Tier
from truefit.offload.tensor import OffloadedTensor
from truefit.recipes.finetune.settings import Machine
from truefit.task import Task

_FIRST_PASS = 40_000_000  # what generating imports, and the kernels' own buffers
_LOGITS_AT_ONCE = 512  # positions: a chunk of the loss, and its product
_LIVE_IN_A_BLOCK = 4  # tensors as wide as its widest layer


@contextmanager
def inferring(model: Any, machine: Machine, tokens: int) -> Iterator[torch.device]:
    """Of the weights that are offloaded, as many are loaded for the while as leave room for a pass of `tokens`."""
    device, task = resolve_device(machine.device), Task(model, [None])
    tier = Tier(device, machine.offload_dir)
    heap.release(device)
    with (
        left_in_files(model, machine),
        weights_lent(task, tier, machine.memory, None),
        placed(task, device),
        modes_kept(list(model.modules())),
        randomness.aside(device),
        heap.set_to(device, "lean"),
        autocast(device, machine.precision),
        torch.no_grad(),
    ):
        budget = min(machine.memory or gauge.capacity(device), gauge.capacity(device))
        room = budget - gauge.used(device) - _working_memory(model, tokens, _LOGITS_AT_ONCE)
        for weight in (weight for weight in model.parameters() if isinstance(weight, OffloadedTensor)):
            if weight.backing.sources and weight.nbytes < room:
                room -= weight.nbytes
                move_in(weight)
        model.eval()
        yield device


@contextmanager
def left_in_files(model: nn.Module, machine: Machine) -> Iterator[None]:
    """Weights that are loaded inside are let go again. A later plan would otherwise have to write them to disk."""
    offloaded = [weight for weight in model.parameters() if isinstance(weight, OffloadedTensor)]
    stored: list[Any] = [(weight, weight.detach().clone()) for weight in offloaded if weight.backing.sources]
    yield
    tier = Tier(randomness.CPU, machine.offload_dir)
    for weight, source in stored:
        move_out(weight, tier, source)
    heap.release(randomness.CPU)


def require_room(model: Any, machine: Machine, tokens: int) -> None:
    """For generating, on a CPU. An accelerator says by itself when it is full."""
    needed = gauge.used(randomness.CPU) + _working_memory(model, tokens, 1)
    if machine.memory and needed > machine.memory and resolve_device(machine.device).type == "cpu":
        needed = -(-round(needed * 1.02) // 10**7) * 10**7
        raise BudgetError(
            f"Generating takes about {format_bytes(needed)} with Python and its libraries, and --memory is "
            f"{format_bytes(machine.memory)}. Raise it, or lower --max-tokens.",
            needed,
        )


def _working_memory(model: Any, tokens: int, scored: int) -> int:
    """An estimate from above: keys and values, one block's activations, logits, and what weights are read into."""
    config, table = model.config.get_text_config(), model.get_input_embeddings().weight
    vocabulary, width = table.shape
    heads = getattr(config, "num_attention_heads", None) or 1
    cached = 2 * width * (getattr(config, "num_key_value_heads", None) or heads) / heads
    cached *= getattr(config, "num_hidden_layers", 1)
    widest = max((n for weight in model.parameters() for n in weight.shape if n != vocabulary), default=width)
    read = max((min(w.numel(), WHOLE) for w in model.parameters() if isinstance(w, OffloadedTensor)), default=0)
    elements = tokens * (cached + _LIVE_IN_A_BLOCK * (widest + width)) + scored * vocabulary + 1.5 * read
    return _FIRST_PASS + round(elements * table.itemsize)

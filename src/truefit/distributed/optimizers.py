"""Whether an optimizer gives the same step when each rank sees only some of the parameters."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from truefit.core import randomness
from truefit.core.absent import is_absent
from truefit.core.errors import PlanError
from truefit.core.optimizers import optimizers_in, set_mode
from truefit.core.torch_private import has_step_hooks

_ONE_BY_ONE = ("torch.optim.", "truefit.", "transformers.")
_SCALES = (1e3, 1e-2, 1.0, 30.0)


def fit_to_share(optimizer: Optimizer) -> None:
    """Refuses one that takes statistics over all parameters, and drops what it has made for those of other ranks."""
    for each in optimizers_in(optimizer):
        if not type(each).__module__.startswith(_ONE_BY_ONE) and (cause := _coupling(each)):
            raise PlanError(
                f"{type(each).__name__} cannot be used with stages or shard, where each rank updates some of the "
                f"parameters: {cause}. Use replicas alone, or another optimizer, with the Task's clip_norm for a "
                "global limit."
            )
    for key in [key for key in optimizer.state if isinstance(key, Tensor) and is_absent(key)]:
        del optimizer.state[key]


@contextmanager
def hooks_watched(optimizer: Optimizer) -> Iterator[None]:
    """Around a step. A hook that changes gradients may do so by their norm, of which a rank sees only a part."""

    def sums(member: Optimizer) -> str:
        gradients = (p.grad for group in member.param_groups for p in group["params"] if p.grad is not None)
        return repr([gradient.sum().item() for gradient in gradients])

    def compare(member: Optimizer, *_: Any) -> None:
        if sums(member) != before[member]:
            raise PlanError(
                "A hook of the optimizer changes gradients, and under stages or shard it sees only some of them. Use "
                "the Task's clip_norm, or replicas alone."
            )

    with ExitStack() as stack:
        before = {each: sums(each) for each in {optimizer, *optimizers_in(optimizer)} if has_step_hooks(each)}
        for each in before:
            stack.enter_context(each.register_step_pre_hook(compare))
        yield


def _coupling(optimizer: Optimizer) -> str | None:
    accepted = inspect.signature(type(optimizer)).parameters
    open_ended = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
    settings = {name: value for name, value in optimizer.defaults.items() if name in accepted}
    try:
        try:
            results = [_steps(optimizer, settings, others=others) for others in (False, True)]
        except TypeError:
            if not open_ended:
                raise
            results = [_steps(optimizer, optimizer.defaults, others=others) for others in (False, True)]
    except Exception as error:
        return f"a small one could not be built from its defaults, to see that it treats them apart ({error})"
    return None if torch.equal(*results) else "its step for one depends on the gradients of the others"


def _steps(like: Optimizer, settings: dict[str, Any], *, others: bool) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    first, second = (torch.randn(8, 8, generator=generator).requires_grad_() for _ in range(2))
    optimizer = type(like)([first, second], **settings)
    set_mode(optimizer, training=True)
    for step, scale in enumerate(_SCALES):
        first.grad = torch.randn(8, 8, generator=generator).abs() * scale
        gradient = torch.randn(8, 8, generator=generator) * 3 * scale
        second.grad = gradient if others else None
        with randomness.aside():
            randomness.seed_all(step)
            optimizer.step()
    return first.detach()

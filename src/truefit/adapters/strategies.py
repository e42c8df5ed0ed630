"""How an adapter's output joins the signal that went into it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from truefit.adapters.errors import BadArgument, check_number
from truefit.adapters.registry import instantiate, is_config, register_target
from truefit.core import auxiliary


class AbstractAdapterStrategy:
    """`module` is the one that the adapter belongs to. Its mode says whether this is training."""

    def forward(self, input: Any, adapter: nn.Module, *, module: nn.Module) -> Any:
        raise NotImplementedError

    def __call__(self, input: Any, adapter: nn.Module, *, module: nn.Module) -> Any:
        return self.forward(input, adapter, module=module)


@register_target
class ResidualAddAdapterStrategy(AbstractAdapterStrategy):
    """`input + adapter(input)`.

    Attributes:
        stochastic_depth: the chance that a call in training drops the whole branch.
        l2_lambda: the weight of a loss term: the batch's mean of each sample's squared change.
    """

    def __init__(self, stochastic_depth: float = 0.0, l2_lambda: float = 0.0) -> None:
        check_number("stochastic_depth", stochastic_depth, most=1)
        check_number("l2_lambda", l2_lambda)
        self.stochastic_depth, self.l2_lambda = stochastic_depth, l2_lambda

    def forward(self, input: Tensor, adapter: nn.Module, *, module: nn.Module) -> Tensor:
        check_number("stochastic_depth", self.stochastic_depth, most=1)
        branch = adapter(input)
        if module.training and self.stochastic_depth > 0:
            # A factor, not a Python branch: the graph is the same at each call, and every weight has a gradient.
            survival = 1 - self.stochastic_depth
            kept = torch.empty((), device=branch.device).bernoulli_(survival)
            branch = branch * kept / (survival or 1)
        result = input + branch
        if module.training and self.l2_lambda > 0 and any(p.requires_grad for p in adapter.parameters()):
            change = (result - input).to(torch.promote_types(result.dtype, torch.float32))
            penalties = self.l2_lambda * change.square().reshape(len(change), -1).sum(1)
            if auxiliary.register(adapter, auxiliary.LOSS, penalties.mean()):
                auxiliary.access_enabled.update((module, adapter))
        return result


@register_target
class ReturnResultAdapterStrategy(AbstractAdapterStrategy):
    """The adapter's output alone. A list, tuple or dict is unpacked into its arguments."""

    def forward(self, input: Any, adapter: nn.Module, *, module: nn.Module) -> Any:
        if isinstance(input, Mapping):
            return adapter(**input)
        return adapter(*input) if isinstance(input, list | tuple) else adapter(input)


@dataclass
class ResidualAddAdapterStrategyConfig:
    stochastic_depth: float = 0.0
    l2_lambda: float = 0.0
    _target_: str = "truefit.adapters.ResidualAddAdapterStrategy"


@dataclass
class ReturnResultAdapterStrategyConfig:
    _target_: str = "truefit.adapters.ReturnResultAdapterStrategy"


def as_strategy(value: Any) -> Any:
    """A strategy from itself or its config. None is the residual one."""
    if value is None:
        return ResidualAddAdapterStrategy()
    strategy = instantiate(value) if is_config(value) and not callable(value) else value
    if isinstance(strategy, type | nn.Module) or not callable(strategy):
        raise BadArgument(f"{value!r} is no strategy. Pass one such as ResidualAddAdapterStrategy(), or its config.")
    return strategy

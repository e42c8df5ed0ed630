"""Small trainable changes to a frozen model: LoRA, in PEFT's format, and bottlenecks, with NeMo's names.

>>> from torch import nn
>>> model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))
>>> add(model, "task", LoRA(rank=4, train=["2"]))
>>> summary(model).splitlines()[-1]
'642 of 4,802 parameters train (13.37%).'
"""

from truefit.adapters.access import AccessMixin
from truefit.adapters.folder import load, save
from truefit.adapters.inventory import summary
from truefit.adapters.linear_adapter import LinearAdapter, LinearAdapterConfig
from truefit.adapters.mixin import AdapterModuleMixin
from truefit.adapters.operations import add, disable, enable, merge, remove, unmerge
from truefit.adapters.registry import get_registered_adapter, register_adapter, register_target
from truefit.adapters.specs import Bottleneck, LoRA
from truefit.adapters.strategies import (
    AbstractAdapterStrategy,
    ResidualAddAdapterStrategy,
    ResidualAddAdapterStrategyConfig,
    ReturnResultAdapterStrategy,
    ReturnResultAdapterStrategyConfig,
)

__all__ = [
    "AbstractAdapterStrategy",
    "AccessMixin",
    "AdapterModuleMixin",
    "Bottleneck",
    "LinearAdapter",
    "LinearAdapterConfig",
    "LoRA",
    "ResidualAddAdapterStrategy",
    "ResidualAddAdapterStrategyConfig",
    "ReturnResultAdapterStrategy",
    "ReturnResultAdapterStrategyConfig",
    "add",
    "disable",
    "enable",
    "get_registered_adapter",
    "load",
    "merge",
    "register_adapter",
    "register_target",
    "remove",
    "save",
    "summary",
    "unmerge",
]

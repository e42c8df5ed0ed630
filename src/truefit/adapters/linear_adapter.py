"""The bottleneck: a narrow feed-forward layer that starts as zero."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from truefit.adapters.access import AccessMixin
from truefit.adapters.errors import BadArgument, check_number, check_size, listed
from truefit.adapters.registry import register_target
from truefit.adapters.strategies import as_strategy

_ACTIVATIONS = {
    "identity": nn.Identity,
    "hardtanh": nn.Hardtanh,
    "relu": nn.ReLU,
    "selu": nn.SELU,
    "swish": nn.SiLU,
    "silu": nn.SiLU,
    "gelu": nn.GELU,
}


@register_target
class LinearAdapter(nn.Module, AccessMixin):
    """LayerNorm, Linear(in_features, dim), activation, Linear(dim, in_features), dropout. "post" puts the norm last."""

    def __init__(
        self,
        in_features: int,
        dim: int,
        activation: str = "swish",
        norm_position: str = "pre",
        dropout: float = 0.0,
        adapter_strategy: Any = None,
    ) -> None:
        super().__init__()
        check_size("in_features", in_features)
        check_size("dim", dim)
        check_number("dropout", dropout, most=1)
        if not isinstance(activation, str) or activation not in _ACTIVATIONS:
            raise BadArgument(f"activation must be one of {listed(_ACTIVATIONS)}, not {activation!r}.")
        if norm_position not in ("pre", "post"):
            raise BadArgument(f'norm_position must be "pre" or "post", not {norm_position!r}.')
        self.adapter_strategy = as_strategy(adapter_strategy)
        layers = [
            nn.Linear(in_features, dim, bias=False),
            _ACTIVATIONS[activation](),
            nn.Linear(dim, in_features, bias=False),
        ]
        layers.insert(0 if norm_position == "pre" else len(layers), nn.LayerNorm(in_features))
        self.module = nn.Sequential(*layers)
        self.dropout = nn.Dropout(dropout) if dropout else nn.Identity()
        for parameter in layers[-1].parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        return self.dropout(self.module(x))


@dataclass
class LinearAdapterConfig:
    in_features: int
    dim: int
    activation: str = "swish"
    norm_position: str = "pre"
    dropout: float = 0.0
    adapter_strategy: Any = None
    _target_: str = "truefit.adapters.LinearAdapter"
